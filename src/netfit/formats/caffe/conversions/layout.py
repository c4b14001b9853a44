"""Layers that move or pick values without changing them."""

from __future__ import annotations

from math import prod

import onnx_ir as ir

from netfit.formats.caffe import geometry
from netfit.formats.caffe.conversions.context import ConversionContext


def concat(ctx: ConversionContext) -> ir.Value:
    return ctx.op("Concat", *ctx.bottoms, axis=geometry.joining_axis(ctx.layer, ctx.shape))


def slices(ctx: ConversionContext) -> list[ir.Value]:
    axis = geometry.joining_axis(ctx.layer, ctx.shape)
    even = axis == 0 and "slice_point" not in ctx.layer.block("slice_param")
    sizes = None if even else ctx.graph.constant([(shape or ())[axis] for shape in ctx.node.tops])
    return ctx.graph.ops("Split", len(ctx.node.tops), ctx.bottom, sizes, name=ctx.layer.name, axis=axis)


def crop(ctx: ConversionContext) -> ir.Value:
    first, offsets = geometry.crop_offsets(ctx.layer, ctx.shape)
    spans = {axis: (start, start + ctx.top_shape[axis]) for axis, start in enumerate(offsets, first)}
    return ctx.cut(ctx.bottom, {axis: span for axis, span in spans.items() if span != (0, ctx.shape[axis])})


def reshape(ctx: ConversionContext) -> ir.Value:
    """Also Flatten. The first axis takes up the batch, even where the file spells the batch out."""
    if not ctx.top_shape:
        return ctx.op("Squeeze", ctx.bottom)
    block = ctx.layer.block("reshape_param")
    dims = block.child("shape").all("dim") if block.get("axis", 0) == 0 else []
    if -1 in dims[1:] and dims[0] and ctx.top_shape[:1] != ctx.shape[:1]:  # the batch moves to a later axis
        return ctx.op("Reshape", ctx.bottom, [*dims, *ctx.top_shape[len(dims) :]])
    return ctx.op("Reshape", ctx.bottom, [0 if ctx.top_shape[:1] == ctx.shape[:1] else -1, *ctx.top_shape[1:]])


def shuffle_channel(ctx: ConversionContext) -> ir.Value:
    group = ctx.layer.block("shuffle_channel_param").get("group", 1)
    grouped = ctx.op("Reshape", ctx.bottom, [0, group, ctx.shape[1] // group, prod(ctx.shape[2:])])
    return ctx.op("Reshape", ctx.op("Transpose", grouped, perm=[0, 2, 1, 3]), [0, *ctx.shape[1:]])


def tile(ctx: ConversionContext) -> ir.Value:
    return ctx.op("Tile", ctx.bottom, [new // old for old, new in zip(ctx.shape, ctx.top_shape, strict=True)])


def embed(ctx: ConversionContext) -> ir.Value:
    rows = ctx.op("Gather", ctx.weight(ctx.params[0], "weight"), _indices(ctx, ctx.bottom))
    return ctx.op("Add", rows, ctx.bias()) if len(ctx.params) > 1 else rows


def batch_reindex(ctx: ConversionContext) -> ir.Value:
    return ctx.op("Gather", ctx.bottom, _indices(ctx, ctx.bottoms[1]))


def _indices(ctx: ConversionContext, value: ir.Value) -> ir.Value:
    return ctx.op("Cast", value, to=ir.DataType.INT64)


def argmax(ctx: ConversionContext) -> ir.Value:
    block = ctx.layer.block("argmax_param")
    count, with_values = block.get("top_k", 1), block.get("out_max_val")
    if "axis" in block:
        axis = geometry.axis_of(ctx.layer, ctx.shape, block.get("axis"))
        return _largest(ctx, ctx.bottom, axis, count, values=with_values)
    flat = ctx.op("Flatten", ctx.bottom)
    parts = [_largest(ctx, flat, 1, count, values=values) for values in ((False, True) if with_values else (False,))]
    return ctx.op("Reshape", ctx.op("Concat", *parts, axis=1), [0, *ctx.top_shape[1:]])


def _largest(ctx: ConversionContext, value: ir.Value, axis: int, count: int, *, values: bool) -> ir.Value:
    """The largest values, or their places. Among equals Caffe takes the last, and TopK the first."""
    if count == 1:
        if values:
            return ctx.op("ReduceMax", value, axes=[axis])
        return ctx.op("Cast", ctx.op("ArgMax", value, axis=axis, select_last_index=1), to=ir.DataType.FLOAT)
    size = ctx.shape[axis] if value is ctx.bottom else prod(ctx.shape[1:])
    backwards = ctx.op("Slice", value, [-1], [-size - 1], [axis], [-1])
    best, places = ctx.graph.ops("TopK", 2, backwards, ctx.graph.constant([count]), name=ctx.layer.name, axis=axis)
    return best if values else ctx.affine(ctx.op("Cast", places, to=ir.DataType.FLOAT), -1.0, size - 1)
