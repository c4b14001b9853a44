"""Attention as one operator, from an Attention node or from MatMul, Softmax and MatMul."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.matching import maker, number, pattern_fields, required
from netfit.inference_engine.graph.node import Node, UnsupportedError, need
from netfit.inference_engine.graph.operators import Mask, Operator
from netfit.inference_engine.graph.tensors import FLOAT, Tensor
from netfit.shapes import Shape
from netfit.tiling.analysis import Cut, Dependency

MOST_MASKS, MOST_WIDTH = 3, 4096
"""As in loops/attention.c."""

FAR = 1 << 40
"""A reach that takes in every key."""
_KNOWN = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale", "softcap", "softmax_precision"}
_KNOWN |= {"left_window_size", "right_window_size"}
_STEPS = ("Add", "Div", "MatMul", "Mul", "Where")
_MOST_STEPS = 8


class _Scores(NamedTuple):
    product: Node
    scale: float = 1.0
    masks: tuple[tuple[Mask, Tensor], ...] = ()


def spelled_out(node: Node) -> Iterator[Operator]:
    """`node` is the product with the values. PyTorch's exporters put a guard against NaN after the Softmax."""
    guard = maker(node, 0, "Where")
    softmax = required(maker(guard, 2, "Softmax") if guard else maker(node, 0, "Softmax"))
    need(not guard or (required(maker(guard, 0, "IsNaN")).input() is softmax.output() and number(guard, 1) == 0))
    shape = softmax.output().shape
    need(len(shape) in (3, 4) and softmax.axis(softmax.get("axis", 1 if node.opset < 13 else -1)) == len(shape) - 1)
    scores = _scores(softmax, 0, _MOST_STEPS)
    queries, keys, values = *scores.product.inputs(), node.input(1)
    need(scores.product.output().shape == shape and queries.shape[:-1] == shape[:-1] == node.output().shape[:-1])
    need(len(keys.shape) == len(values.shape) == len(shape) and values.shape[-1] <= MOST_WIDTH)
    inputs = [queries, keys, values, *(tensor for _, tensor in scores.masks)]
    need(len(set(inputs)) == len(inputs) and len(scores.masks) <= MOST_MASKS)
    need(all(_suits(tensor, shape) for tensor in inputs[3:]))
    yield ops.Attention(
        **pattern_fields(node, "Attention", inputs),
        scale=scores.scale,
        masks=tuple(mask for mask, _ in scores.masks),
        keys_transposed=True,
        blind_result=0.0 if guard else math.nan,
        hides_nan=bool(guard),
    )


def _scores(node: Node, position: int, depth: int) -> _Scores:
    """An input as a product that is scaled and then masked."""
    step = required(maker(node, position, *_STEPS) if depth else None)
    kind = step.node.op_type
    if kind == "MatMul":
        return _Scores(step)
    for place in {"Div": (0,), "Where": (1, 2)}.get(kind, (0, 1)):
        with contextlib.suppress(UnsupportedError):
            before = _scores(step, place, depth - 1)
            if kind == "Add":
                return before._replace(masks=(*before.masks, _added(step, 1 - place)))
            value = number(step, 3 - place if kind == "Where" else 1 - place)
            if kind == "Where":
                need(value is not None and step.filled(0).dtype == np.bool_)
                mask = Mask("fill", None, value) if place == 1 else Mask("fill", value, None)
                return before._replace(masks=(*before.masks, (mask, step.filled(0))))
            need(value and not before.masks)
            return before._replace(scale=before.scale * (value or 1) ** (-1 if kind == "Div" else 1))
    raise UnsupportedError


def _added(node: Node, position: int) -> tuple[Mask, Tensor]:
    """A choice between two numbers is read from its condition, at a quarter of the size."""
    choice = maker(node, position, "Where")
    if choice and choice.filled(0).dtype == np.bool_ and None not in (pair := (number(choice, 1), number(choice, 2))):
        return Mask("choose", *pair), choice.filled(0)
    return Mask("add"), node.input(position)


def _suits(mask: Tensor, scores: Shape) -> bool:
    """Whether it has a value for each key, and otherwise broadcasts to the scores."""
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    return len(mask.shape) <= len(scores) and mask.shape[-1:] == scores[-1:] and all(a in (1, b) for a, b in pairs)


def _node(node: Node) -> Iterator[Operator]:
    queries, keys, values = map(node.input, range(3))
    rank, outputs = len(queries.shape), node.node.outputs
    need(node.attributes.keys() <= _KNOWN and node.get("softmax_precision", 1) == 1 and not node.has(6))
    need(rank in (3, 4) and len(keys.shape) == len(values.shape) == rank and node.has(4) == node.has(5))
    need(not any(each.uses() or each.is_graph_output() for each in outputs[3 if node.has(4) else 1 :]))
    heads = (
        (node.get("q_num_heads", 0), node.get("kv_num_heads", 0)) if rank == 3 else (queries.shape[1], keys.shape[1])
    )
    folded = heads if rank == 3 else (1, 1)
    need(min(heads) > 0 and heads[0] % heads[1] == 0 and values.shape[-1] <= MOST_WIDTH * folded[1])
    width = queries.shape[-1] // folded[0]
    need((queries.shape[-1], keys.shape[-1]) == (width * folded[0], width * folded[1]))
    need(
        keys.shape[:-1] == values.shape[:-1] and keys.shape[0] == queries.shape[0] and not values.shape[-1] % folded[1]
    )
    joins = [_joined(node, place) for place in (1, 2)] if node.has(4) else []
    past = node.any_input(4).shape[2] if joins else 0
    masks = [node.filled(3)] if node.has(3) else []
    scores = queries.shape[0], heads[0], queries.shape[-2], past + keys.shape[-2]
    need(all(each.dtype in (FLOAT, np.bool_) and _suits(each, scores) for each in masks))
    inputs = queries, *([each.primary for each in joins] or (keys, values)), *masks
    yield from joins
    yield ops.Attention(
        **node.fields(*inputs, output=node.output()),
        cuts=_by_samples(inputs, scores[0]) if joins else {},
        scale=node.get("scale", width**-0.5),
        masks=tuple(Mask("add") if each.dtype == FLOAT else Mask("choose", 0.0, -math.inf) for each in masks),
        heads=heads if rank == 3 else None,
        softcap=node.get("softcap", 0.0),
        reach=_reach(node, past),
        blind_result=0.0,
    )


def _joined(node: Node, place: int) -> Operator:
    """The past keys or values, and then the new."""
    past, new = node.any_input(place + 3), node.input(place)
    need(past.dtype == FLOAT and len(new.shape) == 4 and past.cut_to(2, new.shape[2]).shape == new.shape)
    present = replace(new.cut_to(2, past.shape[2] + new.shape[2]), name=f"{new.name}/present", source=None)
    if place < len(node.node.outputs) and node.node.outputs[place].name:
        need(node.output(place).shape == present.shape)
        present = node.output(place)
    parts = [past, new] if past.elements else [new]
    return ops.Concat(**node.fields(*parts, output=present), cuts=_by_samples(parts, new.shape[0]), axes=(2,))


def _by_samples(inputs: Sequence[Tensor], batch: int) -> dict[int, Cut]:
    return {0: Cut(tuple(Dependency(0) if x.shape[:1] == (batch,) and len(x.shape) == 4 else None for x in inputs))}


def _reach(node: Node, past: int) -> tuple[int, int] | None:
    left, right = node.get("left_window_size", -1), 0 if node.get("is_causal") else node.get("right_window_size", -1)
    if max(left, right) < 0:
        return None
    return past - (min(left, FAR) if left >= 0 else FAR), past + (min(right, FAR) if right >= 0 else FAR)


RULES: dict[str, Callable[[Node], Iterator[Operator]]] = {"Attention": _node}
