"""Activations, normalisation and products."""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from netfit.formats.caffe import geometry
from netfit.formats.caffe.conversions.context import ConversionContext
from netfit.formats.onnx.builder import Weight, computed
from netfit.formats.onnx.weights import Array


def relu(ctx: ConversionContext) -> ir.Value:
    slope = ctx.layer.block("relu_param").get("negative_slope", 0.0)
    return ctx.op("LeakyRelu", ctx.bottom, alpha=slope) if slope else ctx.op("Relu", ctx.bottom)


def prelu(ctx: ConversionContext) -> ir.Value:
    slopes = ctx.params[0]
    return ctx.op("PRelu", ctx.bottom, _aligned(ctx, slopes, 2 if slopes.dims else len(ctx.shape), "slope"))


def elu(ctx: ConversionContext) -> ir.Value:
    return ctx.op("Elu", ctx.bottom, alpha=ctx.layer.block("elu_param").get("alpha", 1.0))


def swish(ctx: ConversionContext) -> ir.Value:
    gate = ctx.op("Sigmoid", ctx.affine(ctx.bottom, ctx.layer.block("swish_param").get("beta", 1.0)))
    return ctx.op("Mul", ctx.bottom, gate)


def clip(ctx: ConversionContext) -> ir.Value:
    block = ctx.layer.block("clip_param")
    if "min" not in block or "max" not in block:
        raise ctx.layer.error("needs a min and a max in its clip_param")
    return ctx.op("Clip", ctx.bottom, block.get("min"), block.get("max"))


def threshold(ctx: ConversionContext) -> ir.Value:
    above = ctx.op("Greater", ctx.bottom, ctx.layer.block("threshold_param").get("threshold", 0.0))
    return ctx.op("Cast", above, to=ir.DataType.FLOAT)


def power(ctx: ConversionContext) -> ir.Value:
    exponent = ctx.layer.block("power_param").get("power", 1.0)
    value = _shifted(ctx, "power_param")
    return value if exponent == 1 else ctx.op("Pow", value, exponent)


def exp(ctx: ConversionContext) -> ir.Value:
    return ctx.op("Exp", ctx.affine(_shifted(ctx, "exp_param"), _log_of_base(ctx, "exp_param")))


def log(ctx: ConversionContext) -> ir.Value:
    return ctx.affine(ctx.op("Log", _shifted(ctx, "log_param")), 1 / _log_of_base(ctx, "log_param"))


def _shifted(ctx: ConversionContext, block: str) -> ir.Value:
    return ctx.affine(ctx.bottom, ctx.layer.block(block).get("scale", 1.0), ctx.layer.block(block).get("shift", 0.0))


def _log_of_base(ctx: ConversionContext, block: str) -> float:
    base = ctx.layer.block(block).get("base", -1)
    if base != -1 and not (base > 0 and base != 1):
        raise ctx.layer.error("needs a base above 0 other than 1, or -1 for e")
    return 1.0 if base == -1 else math.log(base)


def softmax(ctx: ConversionContext) -> ir.Value:
    return ctx.op("Softmax", ctx.bottom, axis=geometry.class_axis(ctx.layer, ctx.shape))


def eltwise(ctx: ConversionContext) -> ir.Value:
    block = ctx.layer.block("eltwise_param")
    kind = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[block.get("operation", "SUM")]
    terms = ctx.bottoms
    if kind == "Add" and "coeff" in block:
        terms = [ctx.affine(term, factor) for term, factor in zip(terms, block.all("coeff"), strict=True)]
    return functools.reduce(functools.partial(ctx.op, kind), terms)


def lrn(ctx: ConversionContext) -> ir.Value:
    block = ctx.layer.block("lrn_param")
    size, alpha, beta = block.get("local_size", 5), block.get("alpha", 1.0), block.get("beta", 0.75)
    if block.get("norm_region") != "WITHIN_CHANNEL":
        return ctx.op("LRN", ctx.bottom, size=size, alpha=alpha, beta=beta, bias=block.get("k", 1.0))
    squares = ctx.op("Mul", ctx.bottom, ctx.bottom)
    mean = ctx.op("AveragePool", squares, kernel_shape=[size] * 2, pads=[size // 2] * 4, count_include_pad=1)
    return ctx.op("Mul", ctx.bottom, ctx.op("Pow", ctx.affine(mean, alpha, 1.0), -beta))  # Caffe ignores k here


def batch_norm(ctx: ConversionContext) -> ir.Value:
    block, channels = ctx.layer.block("batch_norm_param"), ctx.shape[1:2]
    epsilon = block.get("eps", 1e-5)
    if not block.get("use_global_stats", True):
        centred, variance = _moments(ctx, ctx.bottom, [0, *range(2, len(ctx.shape))])
        return ctx.op("Div", centred, ctx.op("Sqrt", ctx.op("Add", variance, epsilon)))
    means, variances, weight = ctx.params
    inputs = (
        ctx.weight(computed(channels, lambda: np.ones(channels)), "scale"),
        ctx.weight(computed(channels, lambda: np.zeros(channels)), "bias"),
        ctx.weight(computed(channels, _average, means, weight), "mean"),
        ctx.weight(computed(channels, _average, variances, weight), "variance"),
    )
    return ctx.op("BatchNormalization", ctx.bottom, *inputs, epsilon=epsilon)


def _average(sums: Array, weight: Array) -> Array:
    """BatchNorm stores weighted sums, and their total weight as its third blob."""
    return sums / weight if weight[0] else np.zeros_like(sums)


def mvn(ctx: ConversionContext) -> ir.Value:
    block, value = ctx.layer.block("mvn_param"), ctx.bottom
    if len(ctx.shape) < 4:
        value = ctx.op("Unsqueeze", value, list(range(len(ctx.shape), 4)))
    axes = [1, 2, 3] if block.get("across_channels") else [2, 3]
    if not block.get("normalize_variance", True):
        return ctx.op("Sub", value, ctx.op("ReduceMean", value, axes=axes))
    centred, variance = _moments(ctx, value, axes)
    return ctx.op("Div", centred, ctx.op("Add", ctx.op("Sqrt", variance), block.get("eps", 1e-9)))


def _moments(ctx: ConversionContext, value: ir.Value, axes: list[int]) -> tuple[ir.Value, ir.Value]:
    centred = ctx.op("Sub", value, ctx.op("ReduceMean", value, axes=axes))
    return centred, ctx.op("ReduceMean", ctx.op("Mul", centred, centred), axes=axes)


def scale_or_bias(ctx: ConversionContext) -> ir.Value:
    _, end = geometry.broadcast_span(ctx.layer, ctx.node.bottoms)
    trailing = list(range(end - len(ctx.shape), 0))
    operands = [ctx.op("Unsqueeze", other, trailing) if trailing else other for other in ctx.bottoms[1:]]
    kinds = ("Mul", "Add") if ctx.layer.kind == "Scale" else ("Add",)
    for param, kind in zip(ctx.params, kinds[len(operands) :], strict=False):
        operands.append(_aligned(ctx, param, end, "scale" if kind == "Mul" else "bias"))
    value = ctx.bottom
    for kind, operand in zip(kinds, operands, strict=False):
        value = ctx.op(kind, value, operand)
    return value


def _aligned(ctx: ConversionContext, param: Weight, end: int, role: str) -> ir.Value:
    """A parameter whose last axis meets the bottom's axis `end - 1`, shaped for ONNX's broadcasting."""
    return ctx.weight(param.reshaped(param.dims + (1,) * (len(ctx.shape) - end)), role)


def inner_product(ctx: ConversionContext) -> ir.Value:
    axis = len(ctx.top_shape) - 1
    rows = ctx.bottom if (axis, len(ctx.shape)) == (1, 2) else ctx.op("Flatten", ctx.bottom, axis=axis)
    by_output = int(not ctx.layer.block("inner_product_param").get("transpose"))
    product = ctx.op("Gemm", rows, ctx.weight(ctx.params[0], "weight"), ctx.bias(), transB=by_output)
    return product if axis == 1 else ctx.op("Reshape", product, [-1, *ctx.top_shape[1:]])


def reduction(ctx: ConversionContext) -> ir.Value:
    block, axes = ctx.layer.block("reduction_param"), list(range(len(ctx.top_shape), len(ctx.shape)))
    operation = block.get("operation", "SUM")
    if operation == "SUM":
        value = ctx.op("ReduceSum", ctx.bottom, axes, keepdims=0)
    else:
        kind = {"ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}[operation]
        value = ctx.op(kind, ctx.bottom, axes=axes, keepdims=0)
    return ctx.affine(value, block.get("coeff", 1.0))
