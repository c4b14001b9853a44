"""What each type of layer touches at load, going forward and going backward. Each follows its `x_layer.cpp`."""

from __future__ import annotations

from netfit.formats.caffe import forks
from netfit.formats.caffe.graph import Node
from netfit.formats.caffe.shapes import RULES
from netfit.formats.caffe.sources import SOURCE_KINDS
from netfit.runtimes.caffe.layers import base, common, data, losses, normalization, rcnn, ssd, vision
from netfit.runtimes.caffe.layers.base import Context, Layer

__all__ = ["PREFETCHING_KINDS", "Context", "Layer", "layer_class"]

PREFETCHING_KINDS = ("Data", "ImageData", "WindowData")

_KINDS = {*RULES, *SOURCE_KINDS, *forks.KINDS}
_IN_PYTHON = ("AnchorTargetLayer", "ProposalTargetLayer", "Python", "RoIDataLayer")

# A class that is named after a type models that type. These types have their class under another name.
_CLASSES: dict[str, type[Layer]] = {
    **dict.fromkeys(PREFETCHING_KINDS, data.Prefetching),
    **dict.fromkeys(("ReLU", "Sigmoid", "TanH"), base.Activation),
    **dict.fromkeys(data.FORK_PREFETCH, data.CopyingPrefetcher),
    **dict.fromkeys((*_IN_PYTHON, "DetectionEvaluate", "MatWrite", "SegAccuracy"), base.ForwardOnHost),
    "ArgMax": base.OnHost,
    "Deconvolution": vision.Convolution,
    "Embed": common.InnerProduct,
    "Im2col": base.AlwaysPropagating,
    "PSROIPooling": rcnn.ROIPooling,
    "Reshape": base.View,
}
for _module in (base, common, data, losses, normalization, rcnn, ssd, vision):
    _CLASSES |= {kind: each for kind, each in vars(_module).items() if kind in _KINDS}


def layer_class(node: Node, context: Context) -> type[Layer]:
    """A type that is not listed has no buffers of its own."""
    kind = node.layer.kind
    if not node.known:
        return base.Unknown
    if kind == "DepthwiseConvolution":  # Its GPU kernels need no buffer; its CPU code is Convolution's.
        return base.AlwaysPropagating if context.memory.gpu else vision.Convolution
    if kind in ("Concat", "Slice") and len(node.bottoms) == len(node.tops):
        return base.View
    if context.prefetch == 0 and kind in (*PREFETCHING_KINDS, *data.FORK_PREFETCH, "MemoryData", "HDF5Data"):
        return data.Input
    return _CLASSES.get(kind, Layer)
