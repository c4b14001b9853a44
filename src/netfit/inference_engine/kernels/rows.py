"""Kernels that compute strip by strip, with a few temporary arrays of a strip's size."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.operators import Window
from netfit.inference_engine.kernels.arrays import Values
from netfit.inference_engine.kernels.context import Kernel, Operands
from netfit.inference_engine.kernels.convolution import taps
from netfit.inference_engine.kernels.functions import FUNCTIONS
from netfit.inference_engine.kernels.views import Band, Strip


def pointwise(op: ops.Pointwise, operands: Operands) -> Kernel:
    def run(strip: Strip) -> None:
        values = operands.inputs[0].rows(strip) * 1
        operands.store(op, values, strip, range(values.shape[1]), 0, operands.xp.empty_like(values))

    return operands.by_strips(op, [*operands.outputs, *operands.inputs], run)


def _window_taps(operands: Operands, window: Window, strip: Strip, fill: float) -> Iterator[Values]:
    source, rows = operands.inputs[0], strip.bottom - strip.top
    _, _, width, channels = operands.outputs[0].tensor.extent
    shape = window.span(0, rows), window.span(1, width), channels
    padded = operands.xp.empty(shape, dtype=source.array.dtype, device=source.array.device)
    source.copy_padded(padded, strip.sample, (strip.top * window.stride[0] - window.pad[0], -window.pad[1]), 0, fill)
    return taps(padded, window, rows, width)


def depthwise(op: ops.Convolution, operands: Operands) -> Kernel:
    xp, weights = operands.xp, operands.inputs[1].array

    def run(strip: Strip) -> None:
        sums = xp.zeros_like(operands.outputs[0].rows(strip))
        part = xp.empty_like(sums)
        for tap, values in enumerate(_window_taps(operands, op.window, strip, 0)):
            sums += xp.multiply(values, xp.asarray(weights[tap], dtype=sums.dtype), out=part)
        operands.store(op, sums, strip, range(sums.shape[1]), 0, part)

    return operands.by_strips(op, operands.row_views(op), run)


def pool(op: ops.Pool, operands: Operands) -> Kernel:
    combine, fill = (operands.xp.maximum, -math.inf) if op.mode == "max" else (operands.xp.add, 0)
    down, across = (operands.context.arrays.from_host(_shares(op, axis)) for axis in (0, 1))

    def run(strip: Strip) -> None:
        out = operands.outputs[0].rows(strip)
        out[...] = fill
        for values in _window_taps(operands, op.window, strip, fill):
            combine(out, values, out=out)
        if op.mode == "average":
            out *= down[strip.top : strip.bottom, None, None] * across[:, None]

    return operands.by_strips(op, operands.outputs, run)


def _shares(op: ops.Pool, axis: int) -> Array:
    """For each result along an axis, one over the number of taps that count."""
    window, size = op.window, op.inputs[0].shape[2 + axis]
    starts = np.arange(op.primary.shape[2 + axis]) * window.stride[axis] - window.pad[axis]
    places = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]
    low, high = (-window.pad[axis], size + window.pad_end[axis]) if op.count_padding else (0, size)
    return np.asarray(1 / np.maximum(((low <= places) & (places < high)).sum(1), 1), np.float32)


def elementwise(op: ops.Elementwise, operands: Operands) -> Kernel:
    function, xp = FUNCTIONS[op.function], operands.xp

    def run(_band: Band | None, *arrays: Values) -> None:
        function(xp, *(each[None] for each in arrays), *op.parameters)  # NumPy makes a number of an array of no axes.

    return operands.by_bands(op, run)


def normalize(op: ops.Normalize, operands: Operands) -> Kernel:
    xp = operands.xp

    def run(strip: Strip) -> None:
        source = operands.inputs[0].rows(strip)
        values = source - (xp.mean(source, axis=2, keepdims=True) if op.centred else 0)
        squares = values * values
        values /= xp.sqrt(xp.mean(squares, axis=2, keepdims=True) + op.epsilon)
        operands.store(op, values, strip, range(values.shape[1]), 0, squares)

    return operands.by_strips(op, [*operands.outputs, *operands.inputs], run)


def response_norm(op: ops.ResponseNorm, operands: Operands) -> Kernel:
    xp, source, target = operands.xp, operands.inputs[0], operands.outputs[0]
    channels, before = op.primary.extent.channels, (op.size - 1) // 2

    def run(strip: Strip) -> None:
        values = source.rows(strip)
        squares = values * values
        sums = squares * 1
        for shift in range(1, min(op.size - before, channels)):
            sums[..., :-shift] += squares[..., shift:]
            if shift <= before:
                sums[..., shift:] += squares[..., :-shift]
        sums *= op.alpha / op.size
        sums += op.bias
        if op.beta == 0.75:  # Nearly every network's, and several times faster than a power.
            xp.multiply(xp.sqrt(sums, out=sums), xp.sqrt(sums, out=squares), out=sums)
        else:
            sums **= op.beta
        xp.divide(values, sums, out=target.rows(strip))

    return operands.by_strips(op, [target, source], run)


def resize(op: ops.Resize, operands: Operands) -> Kernel:
    source, target, place = operands.inputs[0], operands.outputs[0], operands.context.arrays.from_host
    (above, below, down), (left, right, across) = (_neighbours(op, axis) for axis in (0, 1))
    above, below = place(above % source.kept), place(below % source.kept)
    left, right, down, across = place(left), place(right), place(down[:, None, None]), place(across[:, None])

    def run(strip: Strip) -> None:
        sample, rows = source.array[strip.sample], slice(strip.top, strip.bottom)
        if op.rounding:
            target.rows(strip)[...] = sample[above[rows]][:, left]
        else:
            blend = _blend(sample[above[rows]], sample[below[rows]], down[rows])
            target.rows(strip)[...] = _blend(blend[:, left], blend[:, right], across)

    return operands.by_strips(op, [target], run)


def _blend(one: Values, other: Values, share: Values) -> Values:
    """It uses both as scratch."""
    one *= 1 - share
    other *= share
    one += other
    return one


def _neighbours(op: ops.Resize, axis: int) -> tuple[Array, Array, Array]:
    """For each result along an axis: the source's two nearest places, and the second's share.

    The arithmetic is in float32, as in ONNX Runtime's upsamplebase.h, so that ties round the same way.
    """
    size, count, scale = op.inputs[0].shape[2 + axis], op.primary.shape[2 + axis], np.float32(op.scales[axis])
    places: Array = np.arange(count, dtype=np.float32)
    if op.coordinates == "align_corners":
        places = places * np.float32(size - 1) / np.float32(max(count - 1, 1))
    elif op.coordinates == "asymmetric":
        places = places / scale
    elif count > 1 or op.coordinates == "half_pixel":
        places = (places + 0.5) / scale - 0.5
    if op.rounding:
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(op.rounding, 0)
        places = (np.ceil if op.rounding in ("ceil", "round_prefer_floor") else np.floor)(places + shift)
    places = np.clip(places, 0, size - 1)
    first = places.astype(np.int64)
    return first, np.ceil(places).astype(np.int64), (places - first).astype(np.float32)
