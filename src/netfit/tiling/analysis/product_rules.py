"""Cuts of matrix products and of attention."""

from __future__ import annotations

import math

from netfit.tiling.analysis.dependency import Cut, Dependency
from netfit.tiling.analysis.operands import Operands, Rule, require


def _factors(node: Operands, axis: int, left: int, right: int) -> dict[int, Dependency | None]:
    """A row of a product reads a row of the left factor, a column one of the right, and a batch both."""
    ranks = len(node.shape(left)), len(node.shape(right))
    require(min(ranks) > 1)
    if axis == len(node.result) - 1:
        return {right: Dependency(ranks[1] - 1)}
    if axis == len(node.result) - 2:
        return {left: Dependency(ranks[0] - 2)}
    return {left: node.broadcast(left, axis), right: node.broadcast(right, axis)}


def _matmul(node: Operands, axis: int) -> Cut:
    return node.cut(_factors(node, axis, 0, 1))


def _quantized_matmul(right: int, parameters: tuple[tuple[int, ...], ...]) -> Rule:
    """`parameters` are the scales and zero points of the left factor, of the right one, and of the result."""

    def rule(node: Operands, axis: int) -> Cut:
        reads = _factors(node, axis, 0, right)
        for factor, positions in zip((0, right, None), parameters, strict=True):
            if factor is None or reads.get(factor):
                require(all(math.prod(node.shape(each)) == 1 for each in positions if node.has(each)))
        return node.cut(reads)

    return rule


def _packed_matmul(node: Operands, axis: int) -> Cut:
    require(axis < len(node.result) - 1)
    return node.cut({0: Dependency(axis)})


def _gemm(node: Operands, axis: int) -> Cut:
    require(len(node.shape(0)) == len(node.shape(1)) == 2)
    transposed = bool(node.attribute(("transA", "transB")[axis]))
    return node.cut({axis: Dependency(axis ^ transposed), 2: node.broadcast(2, axis)})


def _einsum(node: Operands, axis: int) -> Cut:
    left, arrow, result = node.attribute("equation", "").replace(" ", "").partition("->")
    require(arrow)
    label, reads = _labels(result, len(node.result))[axis], {}
    for position, term in enumerate(left.split(",")):
        labels = _labels(term, len(node.shape(position)))
        require(labels.count(label) < 2)
        if label in labels and node.shape(position)[labels.index(label)] == node.result[axis]:
            reads[position] = Dependency(labels.index(label))
    return node.cut(reads)


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis. Those under an ellipsis are numbered from the last, as they broadcast."""
    front, _, back = term.partition("...")
    return [*front, *map(str, range(rank - len(front) - len(back), 0, -1)), *back]


def _attention(node: Operands, axis: int) -> Cut:
    """The inputs are Q, K, V, a mask, the past K and V, and each sample's number of keys.

    Q is [samples, heads, queries, width], or [samples, queries, heads * width].
    """
    rank = len(node.result)
    require(axis < rank - 1)
    role = axis if rank == 4 or axis == 0 else 2  # The axis of the scores, which the mask is lined up with.
    mask = node.shape(3) if node.has(3) else ()
    own = role - 4 + len(mask)
    reads = {0: Dependency(axis), 3: Dependency(own) if own >= 0 and mask[own] == node.result[axis] else None}
    if role == 0:
        return node.cut(reads | dict.fromkeys((1, 2, 4, 5, 6), Dependency(0)))
    node.only_first_result()
    if role == 1:
        require(not node.attribute("q_num_heads") and not node.attribute("kv_num_heads"))
        return node.cut(reads | dict.fromkeys((1, 2, 4, 5), Dependency.scaled(1, node.shape(1)[1], node.result[1])))
    # Any attribute but these, such as is_causal or a window, makes a query's keys depend on its place.
    harmless = ("scale", "softcap", "softmax_precision", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode")
    placed = any(name not in harmless and (name, node.attribute(name)) not in _OFF for name in node.node.attributes)
    return node.cut(reads, positional=placed or node.has(6))


_OFF = (("is_causal", 0), ("left_window_size", -1), ("right_window_size", -1))


def _rotary_embedding(node: Operands, axis: int) -> Cut:
    """The angles are picked by position ids of [samples, tokens], or else are themselves [samples, tokens, width]."""
    rank = len(node.result)
    require(axis < rank - 1)
    if rank == 4 and axis == 1:
        require(not node.attribute("num_heads"))
        return node.cut({0: Dependency(1)})
    own, tables = min(axis, 1), (3,) if node.has(3) else (1, 2)
    require(all(node.shape(each)[own : own + 1] == (node.result[axis],) for each in tables))
    return node.cut({0: Dependency(axis)} | dict.fromkeys(tables, Dependency(own)))


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MatMulInteger": _quantized_matmul(1, ((2,), (3,), ())),
    "QLinearMatMul": _quantized_matmul(3, ((1, 2), (4, 5), (6, 7))),
    "RotaryEmbedding": _rotary_embedding,
    "com.microsoft.MatMulNBits": _packed_matmul,
}
