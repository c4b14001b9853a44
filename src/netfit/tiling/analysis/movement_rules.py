"""Cuts of operators that move, pick or repeat values."""

from __future__ import annotations

import math

from netfit.tiling.analysis.dependency import Cut, Dependency, SizeOperand
from netfit.tiling.analysis.operands import NoCutError, Operands, Rule, require

_TO_THE_END = 2**31 - 1
"""Exporters write this, or more, for a slice that has no end."""


def _regrouped(node: Operands, axis: int) -> Dependency:
    """A slice of the result is a slice of the source if as many values come before the axis in both."""
    source, length, outer = node.shape(), node.result[axis], math.prod(node.result[:axis])
    for own, size in enumerate(source):
        if math.prod(source[:own]) == outer and (size > 1) == (length > 1):
            require(size % length == 0 or length % size == 0)
            return Dependency.scaled(own, size, length)
    raise NoCutError


def _reshape(node: Operands, axis: int) -> Cut:
    target, read = node.numbers(1), _regrouped(node, axis)
    # A 0 copies the source's length at that place, which must not be a piece's unless both are cut there.
    copied = {place for place, size in enumerate(target) if size == 0}
    require(read.axis == axis or copied.isdisjoint((axis, read.axis)))
    return node.cut({0: read}, size=SizeOperand(1, axis) if target[axis] > 0 else None)


def _flatten(node: Operands, axis: int) -> Cut:
    read = _regrouped(node, axis)
    require((read.axis >= node.axis(1)) == axis)
    return node.cut({0: read})


def _squeeze(node: Operands, axis: int) -> Cut:
    """With no axes given it would also drop the axis of a piece of length 1."""
    rank = len(node.shape())
    dropped = {each % rank for each in node.numbers(1, "axes")}
    kept = [each for each in range(rank) if (each not in dropped if dropped else node.shape()[each] != 1)]
    return node.cut({0: Dependency(kept[axis])}, positional=not dropped)


def _unsqueeze(node: Operands, axis: int) -> Cut:
    added = {each % len(node.result) for each in node.numbers(1, "axes")}
    require(axis not in added)
    return node.cut({0: Dependency(axis - sum(each < axis for each in added))})


def _transpose(node: Operands, axis: int) -> Cut:
    return node.cut({0: Dependency(node.attribute("perm", range(len(node.result))[::-1])[axis])})


def _concat(node: Operands, axis: int) -> Cut:
    require(axis != node.axis(0))
    return node.cut(dict.fromkeys(range(len(node.node.inputs)), Dependency(axis)))


def _split(node: Operands, axis: int) -> Cut:
    require(axis != node.axis(0))
    return node.cut({0: Dependency(axis)})


def _slice(node: Operands, axis: int) -> Cut:
    count = math.prod(node.shape(1)) if node.has(1) else len(node.attribute("starts", ()))
    axes = [each % len(node.result) for each in node.numbers(3, "axes") or range(count)]
    if axis not in axes:
        return node.cut({0: Dependency(axis)})
    entry, length = axes.index(axis), node.shape()[axis]
    start, end = node.numbers(1, "starts")[entry], node.numbers(2, "ends")[entry]
    step = (node.numbers(4) or [1] * count)[entry]
    require(step > 0)
    # An end that is worked out, and comes to the length, is the length. A stored one is so only for this input.
    open_ended = end >= _TO_THE_END or (end == length and node.has(2) and node.value(2).producer() is not None)
    if (start, step, open_ended) == (0, 1, True):
        return node.cut({0: Dependency(axis)})
    first = start if start >= 0 else max(start + length, 0)
    read = Dependency.window(axis, step, 1, -first, first)
    return node.cut({0: read}, positional=start < 0 or not (open_ended or end < 0))


def _pad(node: Operands, axis: int) -> Cut:
    axes = [each % len(node.result) for each in node.numbers(3) or range(len(node.result))]
    pads = node.numbers(1, "pads")
    front, back = pads[axes.index(axis) :: len(axes)] if axis in axes else (0, 0)
    if not (front or back):
        return node.cut({0: Dependency(axis)})
    if node.attribute("mode", "constant") == "constant":
        return node.cut({0: Dependency.window(axis, 1, 1, front, -front)})
    require(node.attribute("mode") in ("edge", "reflect") and min(front, back) >= 0)
    return node.cut({0: Dependency.window(axis, 1, 1, front + 2 * back, front)})


def _expand(node: Operands, axis: int) -> Cut:
    target = node.numbers(1)
    entry = axis - len(node.result) + len(target)
    size = SizeOperand(1, entry) if entry >= 0 and target[entry] > 1 else None
    return node.cut({0: node.broadcast(0, axis)}, size=size)


def _constant_of_shape(node: Operands, axis: int) -> Cut:
    return node.cut({}, size=SizeOperand(0, axis))


def _tile(node: Operands, axis: int) -> Cut:
    require(node.numbers(1)[axis] == 1)
    return node.cut({0: Dependency(axis)})


def _gather(node: Operands, axis: int) -> Cut:
    """The indices' axes take the place of the axis that they pick from."""
    picked, index_rank = node.axis(0), len(node.shape(1))
    if picked <= axis < picked + index_rank:
        return node.cut({1: Dependency(axis - picked)})
    return node.cut({0: Dependency(axis if axis < picked else axis - index_rank + 1)})


def _gather_elements(node: Operands, axis: int) -> Cut:
    if axis == node.axis(0):
        return node.cut({1: Dependency(axis)})
    require(node.shape(0)[axis] == node.result[axis])
    return node.cut(dict.fromkeys((0, 1), Dependency(axis)))


def _gather_nd(node: Operands, axis: int) -> Cut:
    require(axis < len(node.shape(1)) - 1)
    return node.cut({0: Dependency(axis) if axis < node.attribute("batch_dims", 0) else None, 1: Dependency(axis)})


def _triangle(node: Operands, axis: int) -> Cut:
    return node.cut({0: Dependency(axis)}, positional=axis >= len(node.result) - 2)


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
