"""Attention and matrix products on arrays, a block of queries at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.kernels.arrays import Values
from netfit.inference_engine.kernels.context import Kernel, Operands
from netfit.inference_engine.kernels.views import Band
from netfit.inference_engine.planning.allowances import query_rows


def product(op: ops.Product, operands: Operands) -> Kernel:
    def run(_band: Band | None, out: Values, left: Values, right: Values) -> None:
        operands.context.arrays.multiply_into(out, left, right)

    return operands.by_bands(op, run)


def by_heads(op: ops.Attention, arrays: Sequence[Values]) -> list[Values]:
    """The result and the inputs, each with axes for samples, heads, rows and columns."""
    if op.heads is None:
        return [each[(None,) * (4 - len(each.shape))] for each in arrays]
    counts = op.heads[0], op.heads[0], op.heads[1], op.heads[1]
    split = [each.reshape(*each.shape[:2], n, -1).swapaxes(1, 2) for each, n in zip(arrays, counts, strict=False)]
    return [*split, *(each[(None,) * (4 - len(each.shape))] for each in arrays[4:])]


def attention(op: ops.Attention, operands: Operands) -> Kernel:
    step = query_rows(op, operands.context.request)

    def run(band: Band | None, *arrays: Values) -> None:
        out, queries, keys, values, *masks = by_heads(op, arrays)
        samples, heads, rows, _ = out.shape

        def block(item: tuple[int, int, int], _worker: int) -> None:
            sample, head, top = item
            q, k, v, *own = (x[sample % len(x), head * x.shape[1] // heads] for x in (queries, keys, values, *masks))
            scores = q[top : top + step] @ (k if op.keys_transposed else k.T)
            own = [each if len(each) == 1 else each[top : top + step] for each in own]
            weights = _weights(op, operands, scores, own, top + (band.top if band else 0))
            out[sample, head, top : top + step] = weights @ v

        operands.context.pool.each(block, itertools.product(range(samples), range(heads), range(0, rows, step)))

    return operands.by_bands(op, run, shared=False)


def _weights(op: ops.Attention, operands: Operands, scores: Values, masks: Sequence[Values], first: int) -> Values:
    """From the products of the queries from `first` on."""
    xp = operands.xp
    scores *= op.scale
    if op.softcap > 0:
        scores = op.softcap * xp.tanh(scores / op.softcap)
    for (mode, *choices), mask in zip(op.masks, masks, strict=True):
        if mode == "add":
            scores += mask
        else:
            pair = (scores if x is None else xp.full_like(scores[:1, :1], x) for x in choices)
            scores = xp.where(mask, *pair) + (scores if mode == "choose" else 0)
    for row in range(len(scores)) if op.reach else ():
        low, high = (first + row + each for each in op.reach or ())
        scores[row, : max(low, 0)] = scores[row, max(high + 1, 0) :] = -math.inf
    top = xp.amax(scores, axis=1, keepdims=True)
    scores -= top
    xp.exp(scores, out=scores)
    scores /= xp.sum(scores, axis=1, keepdims=True)
    scores[(~xp.isfinite(top) if op.hides_nan else top == -math.inf)[:, 0]] = op.blind_result
    return scores
