"""Convolution, pooling and resizing."""

from __future__ import annotations

from math import prod

import numpy as np
import onnx_ir as ir

from netfit.formats.caffe import geometry
from netfit.formats.caffe.conversions.context import ConversionContext
from netfit.formats.caffe.geometry import Window
from netfit.formats.onnx.builder import computed


def convolution(ctx: ConversionContext) -> list[ir.Value]:
    kind = "ConvTranspose" if ctx.layer.kind == "Deconvolution" else "Conv"
    kernel, bias = ctx.weight(ctx.params[0], "weight"), ctx.bias()
    attributes, group = _attributes(ctx), ctx.layer.block("convolution_param").get("group", 1)
    if ctx.layer.kind == "ConvolutionDepthwise":
        group = ctx.shape[1]
    return [ctx.op(kind, bottom, kernel, bias, group=group, **attributes) for bottom in ctx.bottoms]


def im2col(ctx: ConversionContext) -> ir.Value:
    """A convolution of each channel with one filter for each place in the window."""
    attributes, channels = _attributes(ctx), ctx.shape[1]
    places = prod(attributes["kernel_shape"])
    shape = (channels * places, 1, *attributes["kernel_shape"])
    kernel = computed(shape, lambda: np.tile(np.eye(places, dtype=np.float32), (channels, 1)))
    return ctx.op("Conv", ctx.bottom, ctx.weight(kernel, "weight"), group=channels, **attributes)


def _attributes(ctx: ConversionContext) -> dict[str, list[int]]:
    axis, window = geometry.convolution_window(ctx.layer, ctx.shape)
    if axis != 1 or not window.kernel:
        raise ctx.layer.error("cannot be converted: ONNX needs the channels on axis 1, with more axes after them")
    padded = zip(ctx.shape[2:], window.pad, window.extent, strict=True)
    if ctx.layer.kind != "Deconvolution" and any(side + 2 * pad < extent for side, pad, extent in padded):
        raise ctx.layer.error("cannot be converted: its kernel is larger than its padded bottom; use a larger input")
    return {
        "kernel_shape": [*window.kernel],
        "strides": [*window.stride],
        "pads": [*window.pad, *window.pad],
        "dilations": [*window.dilation],
    }


def pooling(ctx: ConversionContext) -> ir.Value:
    if len(ctx.layer.tops) > 1:
        raise ctx.layer.error("cannot be converted with its mask as a second top; remove that top")
    method = ctx.layer.block("pooling_param").get("pool", "MAX")
    return _pool(ctx, method, geometry.pooling_window(ctx.layer, ctx.shape))


def spatial_pyramid(ctx: ConversionContext) -> ir.Value:
    method = ctx.layer.block("spp_param").get("pool", "MAX")
    levels = [_pool(ctx, method, window) for window in geometry.pyramid_windows(ctx.layer, ctx.shape)]
    if len(levels) == 1:
        return levels[0]
    return ctx.op("Concat", *(ctx.op("Flatten", level) for level in levels), axis=1)


def _pool(ctx: ConversionContext, method: str, window: Window) -> ir.Value:
    """Caffe's rounding becomes padding at the far edges, since runtimes disagree on what ceil_mode does there."""
    if method == "STOCHASTIC":
        raise ctx.layer.error("cannot be converted with STOCHASTIC pooling; use MAX or AVE")
    sides, kind = ctx.shape[2:], "MaxPool" if method == "MAX" else "AveragePool"
    if window.kernel == sides and not any(window.pad):
        return ctx.op(f"Global{kind}", ctx.bottom)
    axes = zip(geometry.pooled_size(ctx.layer, sides, window), sides, *window[:3], strict=True)
    ends = [max((size - 1) * stride + kernel - pad - side, 0) for size, side, kernel, stride, pad in axes]
    if any(end >= kernel for end, kernel in zip(ends, window.kernel, strict=True)):
        raise ctx.layer.error("cannot be converted: its last window holds no values; change the input size by one")
    sliding = {"kernel_shape": [*window.kernel], "strides": [*window.stride]}
    overhang = [max(end - pad, 0) for end, pad in zip(ends, window.pad, strict=True)]
    if method == "MAX" or not any(window.pad):
        return ctx.op(kind, ctx.bottom, pads=[*window.pad, *ends], **sliding)
    if not any(overhang):
        return ctx.op(kind, ctx.bottom, pads=[*window.pad, *ends], count_include_pad=1, **sliding)
    # An average counts the declared padding, but not the overhang (pooling_layer.cpp Forward_cpu).
    inside = [end - over for end, over in zip(ends, overhang, strict=True)]
    padded = ctx.op("Pad", ctx.bottom, [0, 0, *window.pad, 0, 0, *inside])
    return ctx.op(kind, padded, pads=[0, 0, *overhang], **sliding)


def interp(ctx: ConversionContext) -> ir.Value:
    """Bilinear with the corners aligned, after cutting off any negative padding."""
    block = ctx.layer.block("interp_param")
    begin, end = block.get("pad_beg", 0), block.get("pad_end", 0)
    if begin > 0 or end > 0 or min(ctx.shape[2:]) + begin + end < 1:
        raise ctx.layer.error("needs pad_beg and pad_end of 0 or less, and some values left between them")
    value = ctx.cut(ctx.bottom, {axis: (-begin, ctx.shape[axis] + end) for axis in (2, 3) if begin or end})
    sizes = ctx.op("Concat", ctx.op("Shape", value, end=2), ctx.top_shape[2:], axis=0)
    return ctx.op("Resize", value, None, None, sizes, mode="linear", coordinate_transformation_mode="align_corners")
