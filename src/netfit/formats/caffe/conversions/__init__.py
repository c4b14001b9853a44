"""The ONNX nodes that compute what each layer's Forward_cpu does in phase TEST."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from netfit.formats.caffe.conversions import arithmetic, layout, ssd, windows
from netfit.formats.caffe.conversions.context import ConversionContext


def _single(kind: str) -> Callable[[ConversionContext], ir.Value]:
    return lambda ctx: ctx.op(kind, ctx.bottom)


CONVERSIONS: dict[str, Callable[[ConversionContext], ir.Value | Sequence[ir.Value]]] = {
    "AbsVal": _single("Abs"),
    "ArgMax": layout.argmax,
    "BatchNorm": arithmetic.batch_norm,
    "BatchReindex": layout.batch_reindex,
    "Bias": arithmetic.scale_or_bias,
    "BNLL": _single("Softplus"),
    "Clip": arithmetic.clip,
    "Concat": layout.concat,
    "Convolution": windows.convolution,
    "ConvolutionDepthwise": windows.convolution,
    "Crop": layout.crop,
    "Deconvolution": windows.convolution,
    "DepthwiseConvolution": windows.convolution,
    "DetectionOutput": ssd.detection_output,
    "Dropout": lambda ctx: ctx.bottom,
    "Eltwise": arithmetic.eltwise,
    "ELU": arithmetic.elu,
    "Embed": layout.embed,
    "Exp": arithmetic.exp,
    "Flatten": layout.reshape,
    "Im2col": windows.im2col,
    "InnerProduct": arithmetic.inner_product,
    "Interp": windows.interp,
    "Log": arithmetic.log,
    "LRN": arithmetic.lrn,
    "MVN": arithmetic.mvn,
    "Normalize": ssd.normalize,
    "Parameter": lambda ctx: ctx.weight(ctx.params[0], "weight"),
    "Permute": ssd.permute,
    "Pooling": windows.pooling,
    "Power": arithmetic.power,
    "PReLU": arithmetic.prelu,
    "PriorBox": ssd.prior_box,
    "Reduction": arithmetic.reduction,
    "ReLU": arithmetic.relu,
    "ReLU6": lambda ctx: ctx.op("Clip", ctx.bottom, 0.0, 6.0),
    "Reshape": layout.reshape,
    "Scale": arithmetic.scale_or_bias,
    "ShuffleChannel": layout.shuffle_channel,
    "Sigmoid": _single("Sigmoid"),
    "Slice": layout.slices,
    "Softmax": arithmetic.softmax,
    "Split": lambda ctx: ctx.bottoms * len(ctx.layer.tops),
    "SPP": windows.spatial_pyramid,
    "Swish": arithmetic.swish,
    "TanH": _single("Tanh"),
    "Threshold": arithmetic.threshold,
    "Tile": layout.tile,
}
