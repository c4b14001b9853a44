"""Layer norm, RMS norm and GELU as exporters spell them out in arithmetic. Each is found from its last node."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.attention import spelled_out
from netfit.inference_engine.graph.matching import maker, number, pattern_fields, required
from netfit.inference_engine.graph.node import Node, UnsupportedError, need
from netfit.inference_engine.graph.operators import Operator
from netfit.inference_engine.graph.tensors import Tensor

_Polynomial: TypeAlias = Mapping[tuple[int, int], float]
"""Each coefficient, by the powers of x and of a gate."""

_ARITHMETIC = ("Add", "Div", "Mul", "Pow")
_DEPTH = 5
_ROOT = math.sqrt(2 / math.pi)
_GATED: _Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_GELUS: dict[str, tuple[str, _Polynomial]] = {
    "Erf": ("Gelu", {(1, 0): math.sqrt(0.5)}),
    "Tanh": ("GeluTanh", {(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT}),
}


def _gelu(node: Node) -> Iterator[Operator]:
    """x / 2 * (1 + gate(p(x))), in any order."""
    for gate in (each for each in _ancestors(node, 3) if each.node.op_type in _GELUS):
        function, inside = _GELUS[gate.node.op_type]
        for x in dict.fromkeys(x for each in _ancestors(gate, _DEPTH) for x in each.inputs() if not x.source):
            with contextlib.suppress(UnsupportedError):
                need(x.shape == node.output().shape and _matches(_operand(gate, 0, [x], _DEPTH), inside))
                need(_matches(_result(node, [x, gate.output()], _DEPTH), _GATED))
                yield ops.Activation(**pattern_fields(node, "Gelu", [x]), function=function)
                return
    raise UnsupportedError


def _ancestors(node: Node, depth: int) -> Iterator[Node]:
    """Those that are reached through arithmetic."""
    for position in range(len(node.node.inputs)) if depth else ():
        if found := maker(node, position, *_ARITHMETIC, *_GELUS):
            yield found
            yield from _ancestors(found, depth - 1) if found.node.op_type in _ARITHMETIC else ()


def _operand(node: Node, position: int, variables: Sequence[Tensor], depth: int) -> _Polynomial:
    if (tensor := node.input(position)) in variables:
        return {(1, 0) if tensor is variables[0] else (0, 1): 1.0}
    if (value := number(node, position)) is not None:
        return {(0, 0): value}
    need(depth)
    return _result(required(maker(node, position, *_ARITHMETIC)), variables, depth - 1)


def _result(node: Node, variables: Sequence[Tensor], depth: int) -> _Polynomial:
    kind, left, right = node.node.op_type, *(_operand(node, position, variables, depth) for position in (0, 1))
    if kind == "Add":
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in {*left, *right}}
    if kind == "Mul":
        return _times(left, right)
    value = number(node, 1) or 0
    need(value == 3 if kind == "Pow" else value)
    return _times(left, _times(left, left) if kind == "Pow" else {(0, 0): 1 / value})


def _times(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    product: dict[tuple[int, int], float] = defaultdict(float)
    for (i, j), one in left.items():
        for (k, m), other in right.items():
            product[i + k, j + m] += one * other
    return product


def _matches(found: _Polynomial, wanted: _Polynomial) -> bool:
    return found.keys() == wanted.keys() and all(
        math.isclose(found[each], wanted[each], rel_tol=1e-6) for each in wanted
    )


def _normalization(node: Node) -> Iterator[Operator]:
    """x / sqrt(mean(x * x) + epsilon), where x may be another tensor less its mean."""
    place, root = _root_divided_by(node)
    total, x = required(maker(root, 0, "Add")), node.input(place)
    side = int(number(total, 0) is not None)
    epsilon, mean = number(total, 1 - side), required(maker(total, side, "ReduceMean"))
    square, axis = required(maker(mean, 0, "Mul", "Pow")), _reduced_axis(mean)
    need(square.input() is x and (number(square, 1) == 2 if square.node.op_type == "Pow" else square.input(1) is x))
    need(epsilon is not None and x.shape == node.output().shape)
    of_image = axis == 1 and x.is_image
    need(of_image or axis == len(x.shape) - 1)
    difference = maker(node, place, "Sub")
    centre = difference and maker(difference, 1, "ReduceMean")
    centred = bool(difference and centre and centre.input() is difference.input() and _reduced_axis(centre) == axis)
    fields = pattern_fields(node, "LayerNorm" if centred else "RMSNorm", [required(centre).input() if centred else x])
    yield ops.Normalize(**fields, epsilon=epsilon or 0.0, centred=centred, of_image=of_image)


def _root_divided_by(node: Node) -> tuple[int, Node]:
    """The place of the input that is divided, and the Sqrt."""
    if node.node.op_type == "Div":
        return 0, required(maker(node, 1, "Sqrt"))
    for place in (0, 1):
        inverse = maker(node, 1 - place, "Div", "Reciprocal")
        if inverse and (inverse.node.op_type == "Reciprocal" or number(inverse, 0) == 1):
            return place, required(maker(inverse, len(inverse.node.inputs) - 1, "Sqrt"))
    raise UnsupportedError


def _reduced_axis(mean: Node) -> int:
    axes = mean.integers(1, "axes")
    need(len(axes) == 1 and mean.get("keepdims", 1) == 1)
    return mean.axis(axes[0])


PATTERNS: dict[str, Sequence[Callable[[Node], Iterator[Operator]]]] = {
    "Div": [_normalization],
    "MatMul": [spelled_out],
    "Mul": [_gelu, _normalization],
}
"""By the kind of their last node."""
