"""Kernels that move values or reduce whole axes."""

from __future__ import annotations

import math
from itertools import accumulate

from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.kernels.arrays import Values
from netfit.inference_engine.kernels.context import Kernel, Operands
from netfit.inference_engine.kernels.views import Strip, channels_first

_FEW_CHANNELS = 4
"""NumPy interleaves so few channels several times faster one by one."""


def feed(op: ops.Feed, operands: Operands) -> Kernel:
    context, target = operands.context, operands.outputs[0]
    if not op.primary.is_image:
        return operands.at_once(lambda: _copy(target.logical, context.arrays.from_host(context.caller.feeds[op.name])))

    def run(strip: Strip) -> None:
        values = context.arrays.from_host(context.caller.feeds[op.name][strip.sample, :, strip.top : strip.bottom])
        out = channels_first(target.rows(strip))
        for planes in zip(out, values, strict=True) if len(values) <= _FEW_CHANNELS else [(out, values)]:
            _copy(*planes)

    return operands.by_strips(op, [target], run)


def fetch(op: ops.Fetch, operands: Operands) -> Kernel:
    context, source = operands.context, operands.inputs[0]
    if not op.primary.is_image:
        return operands.at_once(lambda: _copy(context.caller.results[op.name], context.arrays.to_host(source.logical)))

    def run(strip: Strip) -> None:
        values = channels_first(context.arrays.to_host(source.rows(strip)))
        context.caller.results[op.name][strip.sample, :, strip.top : strip.bottom] = values

    return operands.by_strips(op, [source], run)


def _copy(target: Values, source: Values) -> None:
    target[...] = source


def concat(op: ops.Concat, operands: Operands, in_place: list[bool]) -> Kernel:
    """`in_place` says which inputs were written where they belong."""
    target, (axis,) = operands.outputs[0], op.axes
    starts = accumulate((tensor.shape[axis] for tensor in op.inputs), initial=0)
    parts = [
        (view, slice(start, start + view.tensor.shape[axis]))
        for view, start, done in zip(operands.inputs, starts, in_place, strict=False)
        if not done
    ]

    def run_whole() -> None:
        for view, span in parts:
            target.logical[(slice(None),) * axis + (span,)] = view.logical

    def run(strip: Strip) -> None:
        for view, span in parts:
            target.rows(strip)[..., span] = view.rows(strip)

    if op.across_channels and parts:
        return operands.by_strips(op, [target, *operands.inputs], run)
    return operands.at_once(run_whole)


def take_slice(op: ops.Slice, operands: Operands) -> Kernel:
    source, target = operands.inputs[0], operands.outputs[0]
    sizes = zip(op.starts, op.steps, op.primary.shape, strict=True)
    spans = tuple(slice(start, start + step * (size - 1) + 1, step) for start, step, size in sizes)
    if not op.primary.is_image:
        return operands.at_once(lambda: _copy(target.logical, source.logical[spans]))
    inside = source.array[spans[0], :, spans[3], spans[1]]

    def run(strip: Strip) -> None:
        for row, out in enumerate(target.rows(strip), strip.top):
            out[...] = inside[strip.sample, (op.starts[2] + row * op.steps[2]) % source.kept]

    return operands.by_strips(op, [target], run)


def pad(op: ops.Pad, operands: Operands) -> Kernel:
    source, target = operands.inputs[0].logical, operands.outputs[0].logical
    inside = tuple(slice(start, start + size) for start, size in zip(op.before, source.shape, strict=True))

    def run() -> None:
        target[...] = op.value
        target[inside] = source

    return operands.at_once(run)


def transpose(op: ops.Transpose, operands: Operands) -> Kernel:
    moved = operands.xp.moveaxis(operands.inputs[0].logical, op.order, tuple(range(len(op.order))))
    return operands.at_once(lambda: _copy(operands.outputs[0].logical, moved))


def reshape(_op: ops.Reshape, operands: Operands) -> Kernel:
    """The side that is no image is contiguous, and so takes the other's shape without a copy."""
    source, target = operands.inputs[0], operands.outputs[0]
    shape = (source if source.tensor.is_image else target).tensor.shape
    return operands.at_once(lambda: _copy(target.logical.reshape(shape), source.logical.reshape(shape)))


def softmax(op: ops.Softmax, operands: Operands) -> Kernel:
    xp, source, target = operands.xp, operands.inputs[0], operands.outputs[0]

    def run(out: Values, values: Values, axes: tuple[int, ...]) -> None:
        xp.subtract(values, xp.amax(values, axis=axes, keepdims=True), out=out)
        xp.exp(out, out=out)
        out /= xp.sum(out, axis=axes, keepdims=True)

    if op.across_channels:
        return operands.by_strips(op, [target, source], lambda strip: run(target.rows(strip), source.rows(strip), (2,)))
    return operands.at_once(lambda: run(target.logical, source.logical, op.axes))


def reduce(op: ops.Reduce, operands: Operands) -> Kernel:
    source, target = operands.inputs[0], operands.outputs[0]
    function = operands.xp.amax if op.mode == "max" else operands.xp.sum
    sizes = {axis: source.tensor.shape[axis] for axis in op.axes}
    share = 1 / math.prod(sizes.values()) if op.mode == "mean" else 1

    def run(out: Values, values: Values, axes: list[int]) -> None:
        for axis in axes:  # One at a time and the longest first, which keeps sums accurate and temporaries small.
            values = function(values, axis=axis, keepdims=True)
        operands.xp.multiply(values, share, out=out)

    if op.across_channels:
        return operands.by_strips(op, [target, source], lambda strip: run(target.rows(strip), source.rows(strip), [2]))
    return operands.at_once(lambda: run(target.logical, source.logical, sorted(sizes, key=lambda axis: -sizes[axis])))
