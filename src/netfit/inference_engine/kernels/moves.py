"""Kernels that move values or reduce whole axes."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise

import numpy as np

from netfit.errors import SettingError
from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.kernels.arrays import Values
from netfit.inference_engine.kernels.context import Kernel, Operands
from netfit.inference_engine.kernels.views import Band, along, unbroken

_FEW_CHANNELS = 4
"""NumPy interleaves so few channels several times faster one by one."""
_GAP_BYTES, _PIECE_BYTES = 32 << 10, 512 << 10
"""Rows of a table that lie this near each other are read in one call, of up to this size."""


def _present_slice(op: ops.Copy, operands: Operands, whole: Values) -> Values:
    if op.sample_axis is None:
        return whole
    caller, length = operands.context.caller, op.primary.shape[op.sample_axis]
    start = caller.first_sample * length // caller.samples
    return along(whole, op.sample_axis, Band(start, start + length))


def feed(op: ops.Feed, operands: Operands) -> Kernel:
    context, by_planes = operands.context, op.primary.is_image and op.primary.shape[1] <= _FEW_CHANNELS

    def run(band: Band | None, out: Values) -> None:
        given = _present_slice(op, operands, context.caller.feeds[op.name])
        values = context.arrays.from_host(along(given, op.primary.row_axis, band))
        for channel in [(slice(None), each) for each in range(op.primary.shape[1])] if by_planes else [...]:
            out[channel] = values[channel]

    return operands.by_bands(op, run)


def fetch(op: ops.Fetch, operands: Operands) -> Kernel:
    context = operands.context

    def run(band: Band | None, values: Values) -> None:
        result = _present_slice(op, operands, context.caller.results[op.name])
        along(result, op.primary.row_axis, band)[...] = context.arrays.to_host(values)

    return operands.by_bands(op, run)


def take_samples(op: ops.TakeSamples, operands: Operands) -> Kernel:
    def run(_band: Band | None, out: Values, whole: Values) -> None:
        out[...] = _present_slice(op, operands, whole)

    return operands.by_bands(op, run)


def concat(op: ops.Concat, operands: Operands, in_place: list[bool]) -> Kernel:
    """`in_place` says which inputs were written where they belong."""
    (axis,) = op.axes
    spans = [Band(*pair) for pair in pairwise(accumulate((tensor.shape[axis] for tensor in op.inputs), initial=0))]

    def run(_band: Band | None, out: Values, *parts: Values) -> None:
        for part, span, done in zip(parts, spans, in_place, strict=True):
            if not done:
                along(out, axis, span)[...] = part

    return operands.at_once(lambda: None) if all(in_place) else operands.by_bands(op, run)


def take_slice(op: ops.Slice, operands: Operands) -> Kernel:
    source, axis = operands.inputs[0], op.primary.row_axis or 0
    sizes = zip(op.starts, op.steps, op.primary.shape, strict=True)
    spans = [slice(start, start + step * (size - 1) + 1, step) for start, step, size in sizes]
    others = (*spans[:axis], slice(None, None, op.steps[axis]), *spans[axis + 1 :])

    def run(band: Band | None, out: Values) -> None:
        if band is None or not source.is_ring:
            out[...] = along(source.logical[tuple(spans)], axis, band)
            return
        first, last = (op.starts[axis] + row * op.steps[axis] for row in (band.top, band.bottom - 1))
        if first // source.kept == last // source.kept:
            out[...] = source.band(axis, Band(first, last + 1))[others]
            return
        for row in range(band.bottom - band.top):
            run(Band(band.top + row, band.top + row + 1), along(out, axis, Band(row, row + 1)))

    return operands.by_bands(op, run, reads=False)


def pad(op: ops.Pad, operands: Operands) -> Kernel:
    source, axis = operands.inputs[0], op.primary.row_axis or 0
    inside = [slice(start, start + size) for start, size in zip(op.before, op.inputs[0].shape, strict=True)]

    def run(band: Band | None, out: Values) -> None:
        out[...] = op.value
        top, bottom = band or (0, op.primary.shape[axis])
        rows = max(top - op.before[axis], 0), min(bottom - op.before[axis], op.inputs[0].shape[axis])
        for piece in unbroken(*rows, bottom - top, [source]):
            place = slice(piece.top + op.before[axis] - top, piece.bottom + op.before[axis] - top)
            out[(*inside[:axis], place, *inside[axis + 1 :])] = source.band(axis, piece)

    return operands.by_bands(op, run, reads=False)


def transpose(op: ops.Transpose, operands: Operands) -> Kernel:
    def run(_band: Band | None, out: Values, values: Values) -> None:
        out[...] = operands.xp.moveaxis(values, op.order, tuple(range(len(op.order))))

    return operands.by_bands(op, run)


def reshape(op: ops.Reshape, operands: Operands) -> Kernel:
    """The side that is no image takes the other's shape without a copy."""

    def run(_band: Band | None, out: Values, values: Values) -> None:
        shape = (values if op.inputs[0].is_image else out).shape
        out.reshape(shape)[...] = values.reshape(shape)

    return operands.by_bands(op, run)


def gather(op: ops.Gather, operands: Operands) -> Kernel:
    def run(_band: Band | None, out: Values, data: Values, indices: Values) -> None:
        _check_indices(op, indices, data.shape[op.axis])
        out[...] = data[(*[slice(None)] * op.axis, indices)]

    return operands.by_bands(op, run)


def gather_elements(op: ops.GatherElements, operands: Operands) -> Kernel:
    def run(_band: Band | None, out: Values, data: Values, indices: Values) -> None:
        _check_indices(op, indices, data.shape[op.axis])
        places = list(map(operands.context.arrays.from_host, np.indices(indices.shape, sparse=True)))
        out[...] = data[(*places[: op.axis], indices, *places[op.axis + 1 :])]

    return operands.by_bands(op, run)


def gather_tuples(op: ops.GatherTuples, operands: Operands) -> Kernel:
    def run(_band: Band | None, out: Values, data: Values, indices: Values) -> None:
        places = tuple(indices[..., axis] for axis in range(indices.shape[-1]))
        for each, count in zip(places, data.shape, strict=False):
            _check_indices(op, each, count)
        out[...] = data[places]

    return operands.by_bands(op, run)


def lookup(op: ops.Lookup, operands: Operands) -> Kernel:
    arrays, count = operands.context.arrays, op.table.dims[0]
    row_bytes = op.table.nbytes // count

    def run(_band: Band | None, out: Values, given: Values) -> None:
        indices = arrays.to_host(given)
        _check_indices(op, indices, count)
        wanted, places = np.unique(indices.astype(np.int64) % count, return_inverse=True)
        rows = np.empty((len(wanted), *op.table.dims[1:]), op.primary.dtype)
        apart = (np.diff(wanted) * row_bytes > _GAP_BYTES) | (np.diff(wanted * row_bytes // _PIECE_BYTES) > 0)
        for low, high in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(wanted)]):
            first = int(wanted[low])
            piece = op.table.rows(first, int(wanted[high - 1]) + 1)
            rows[low:high] = piece if len(piece) == high - low else piece[wanted[low:high] - first]
        out[...] = arrays.from_host(np.asarray(rows[places.reshape(indices.shape)]))

    return operands.by_bands(op, run, shared=False)


def _check_indices(op: ops.Operator, indices: Values, count: int) -> None:
    for index in (int(indices.min()), int(indices.max())):
        if not -count <= index < count:
            raise SettingError(
                f"node {op.name} ({op.kind}) is given the index {index}, and has only {count:,} entries; "
                "check the input's values and size"
            )


def softmax(op: ops.Softmax, operands: Operands) -> Kernel:
    xp = operands.xp

    def run(_band: Band | None, out: Values, values: Values) -> None:
        xp.subtract(values, xp.amax(values, axis=op.axes, keepdims=True), out=out)
        xp.exp(out, out=out)
        out /= xp.sum(out, axis=op.axes, keepdims=True)

    return operands.by_bands(op, run)


def reduce(op: ops.Reduce, operands: Operands) -> Kernel:
    function = operands.xp.amax if op.mode == "max" else operands.xp.sum
    sizes = {axis: op.inputs[0].shape[axis] for axis in op.axes}
    share = 1 / math.prod(sizes.values()) if op.mode == "mean" else 1

    def run(_band: Band | None, out: Values, values: Values) -> None:
        # One axis at a time and the longest first, which keeps sums accurate and temporaries small.
        for axis in sorted(sizes, key=lambda axis: -sizes[axis]):
            values = function(values, axis=axis, keepdims=True)
        values *= share
        out[...] = values.reshape(out.shape)

    return operands.by_bands(op, run)
