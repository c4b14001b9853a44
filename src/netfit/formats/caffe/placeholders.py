"""Input sizes that a file states only because it must state some."""

from __future__ import annotations

from collections.abc import Sequence

from netfit.formats.caffe.forks import rcnn
from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.sources import Source

_MAY_MAKE_AN_IMAGE = ("Concat", "Deconvolution", "Embed", "InnerProduct", "Interp", "Reshape", "Tile", "Upsample")


def with_placeholders(sources: Sequence[Source], layers: Sequence[LayerSpec]) -> list[Source]:
    """`sources`, with no size for a 1x1 image, and with py-faster-rcnn's real size in place of the one it writes."""
    return [_checked(source, layers) for source in sources]


def _checked(source: Source, layers: Sequence[LayerSpec]) -> Source:
    if source.layer.kind != "Input" or len(source.axes) != 4:
        return source
    sides: tuple[int | None, ...]
    if source.sizes[2:] == (1, 1) and _meets_a_window(source.blob, layers):
        sides = None, None
    elif source.sizes[2:] == rcnn.WRITTEN_IMAGE and any(layer.kind == "ProposalLayer" for layer in layers):
        sides = rcnn.LARGEST_IMAGE
    else:
        return source
    axes = (axis._replace(size=side) for axis, side in zip(source.axes[2:], sides, strict=True))
    return source._replace(axes=(*source.axes[:2], *axes), placeholder=True)


def _meets_a_window(blob: str, layers: Sequence[LayerSpec]) -> bool:
    """Whether a kernel larger than one pixel slides over it. A vector written as Nx100x1x1 meets none."""
    pixels = {blob}
    for layer in layers:
        if layer.kind not in _MAY_MAKE_AN_IMAGE and layer.has_rules and not pixels.isdisjoint(layer.bottoms):
            blocks = layer.block("convolution_param"), layer.block("pooling_param")
            fields = "kernel_size", "kernel_h", "kernel_w"
            if any(size > 1 for block in blocks for field in fields for size in block.all(field)):
                return True
            pixels.update(layer.tops)
    return False
