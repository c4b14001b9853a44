"""What each type of layer touches at load, going forward and going backward. Each follows its `x_layer.cpp`."""

from __future__ import annotations

from netfit.formats.caffe.graph import Node
from netfit.formats.caffe.inputs import SOURCE_KINDS
from netfit.formats.caffe.shapes import RULES
from netfit.runtimes.caffe.layers import base, common, data, losses, normalization, vision
from netfit.runtimes.caffe.layers.base import Context, Layer

__all__ = ["PREFETCHING_KINDS", "Context", "Layer", "layer_class"]

PREFETCHING_KINDS = ("Data", "ImageData", "WindowData")

# A class that is named after a type models that type. These types have their class under another name.
_CLASSES: dict[str, type[Layer]] = {
    **dict.fromkeys(PREFETCHING_KINDS, data.Prefetching),
    **dict.fromkeys(("ReLU", "Sigmoid", "TanH"), base.Activation),
    "ArgMax": base.OnHost,
    "Deconvolution": vision.Convolution,
    "Embed": common.InnerProduct,
    "Im2col": base.AlwaysPropagating,
    "Reshape": base.View,
}
for _module in (base, common, data, losses, normalization, vision):
    _CLASSES |= {kind: each for kind, each in vars(_module).items() if kind in RULES or kind in SOURCE_KINDS}


def layer_class(node: Node, context: Context) -> type[Layer]:
    """A type that is not listed has no buffers of its own; nor are any counted for a node that is not known."""
    kind = node.layer.kind
    if not node.known:
        return Layer
    if kind in ("Concat", "Slice") and len(node.bottoms) == len(node.tops):
        return base.View
    if context.prefetch == 0 and kind in (*PREFETCHING_KINDS, "MemoryData", "HDF5Data"):
        return data.Input
    return _CLASSES.get(kind, Layer)
