"""Attention's operands as loops/attention.c takes them. The structures mirror loops/loops.h."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.attention import FAR, MOST_MASKS
from netfit.inference_engine.kernels.arrays import Values
from netfit.inference_engine.kernels.attention import by_heads

_Count, _Float = ctypes.c_int64, ctypes.c_float
_ADD, _CHOOSE, _FILL_TRUE, _FILL_FALSE = range(4)


class _Strided(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((name, _Count) for name in ("sample", "head", "row", "group")))


class _Mask(ctypes.Structure):
    _fields_ = (("values", _Strided), ("mode", _Count), ("if_true", _Float), ("if_false", _Float))


class AttentionJob(ctypes.Structure):
    _fields_ = (
        *((name, _Strided) for name in ("result", "query", "key", "value")),
        ("masks", _Mask * MOST_MASKS),
        *((name, _Count) for name in ("mask_count", "samples", "heads", "queries", "keys", "key_width", "value_width")),
        *((name, _Count) for name in ("keys_transposed", "first_reach", "last_reach", "hides_nan")),
        *((name, _Float) for name in ("scale", "softcap", "blind_result")),
    )


def attention_job(op: ops.Attention, arrays: Sequence[Values], top: int) -> AttentionJob:
    """`arrays` are the result and the inputs, for the queries from `top` on."""
    out, queries, keys, values, *masks = by_heads(op, arrays)
    samples, heads, rows, width = out.shape
    job = AttentionJob(*(_strided(each, heads) for each in (out, queries, keys, values)))
    for index, (mask, array) in enumerate(zip(op.masks, masks, strict=True)):
        fill = _FILL_FALSE if mask.if_true is None else _FILL_TRUE
        mode = {"add": _ADD, "choose": _CHOOSE, "fill": fill}[mask.mode]
        job.masks[index] = _Mask(_strided(array, heads), mode, mask.if_true or 0, mask.if_false or 0)
        job.masks[index].values.row *= array.shape[2] > 1
    job.mask_count, job.samples, job.heads, job.queries, job.keys = len(masks), samples, heads, rows, op.keys
    job.key_width, job.value_width, job.keys_transposed = queries.shape[3], width, op.keys_transposed
    job.first_reach, job.last_reach = (top + each for each in op.reach or (-FAR, FAR))
    job.hides_nan, job.scale, job.softcap, job.blind_result = op.hides_nan, op.scale, op.softcap, op.blind_result
    return job


def _strided(array: Values, heads: int) -> _Strided:
    """An axis of length 1 may have any stride, and the BLAS wants rows no nearer than their length."""
    sample, head, row, _ = (stride * (size > 1) for stride, size in zip(array.strides, array.shape, strict=True))
    address = array.__array_interface__["data"][0]
    return _Strided(address, sample, head, row or array.shape[3] * array.itemsize, heads // array.shape[1])
