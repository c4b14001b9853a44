"""Input sizes that a file states only because it must state some."""

from __future__ import annotations

from collections.abc import Sequence

from netfit.formats.caffe.forks import rcnn
from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.sources import Source

_KERNEL_FIELDS = ("kernel_size", "kernel_h", "kernel_w")
_MAY_MAKE_AN_IMAGE = ("Concat", "Deconvolution", "Embed", "InnerProduct", "Interp", "Reshape", "Tile", "Upsample")


def with_placeholders(sources: Sequence[Source], layers: Sequence[LayerSpec]) -> list[Source]:
    """`sources`, with no size for a 1x1 image, and with py-faster-rcnn's real size in place of the one it writes."""
    images = {source.sizes[2:] for source in sources if _is_written_image(source)}
    real: dict[str, tuple[int | None, ...]] = {}
    if (1, 1) in images:
        windowed = _under_a_window(layers)
        real |= {each.blob: (None, None) for each in sources if each.sizes[2:] == (1, 1) and each.blob in windowed}
    if rcnn.WRITTEN_IMAGE in images and any(layer.kind == "ProposalLayer" for layer in layers):
        real |= {each.blob: rcnn.LARGEST_IMAGE for each in sources if each.sizes[2:] == rcnn.WRITTEN_IMAGE}
    return [
        _resized(each, real[each.blob]) if each.blob in real and _is_written_image(each) else each for each in sources
    ]


def _is_written_image(source: Source) -> bool:
    return source.layer.kind == "Input" and len(source.axes) == 4


def _resized(source: Source, sides: tuple[int | None, ...]) -> Source:
    axes = (axis._replace(size=side) for axis, side in zip(source.axes[2:], sides, strict=True))
    return source._replace(axes=(*source.axes[:2], *axes), placeholder=True)


def _under_a_window(layers: Sequence[LayerSpec]) -> set[str]:
    """The blobs whose pixels reach a kernel larger than one pixel. A vector written as Nx100x1x1 reaches none."""
    blobs: set[str] = set()
    for layer in reversed(layers):
        if layer.has_rules and layer.kind not in _MAY_MAKE_AN_IMAGE:
            blocks = layer.block("convolution_param"), layer.block("pooling_param")
            sizes = (size for block in blocks for field in _KERNEL_FIELDS for size in block.all(field))
            if max(sizes, default=1) > 1 or not blobs.isdisjoint(layer.tops):
                blobs.update(layer.bottoms)
    return blobs
