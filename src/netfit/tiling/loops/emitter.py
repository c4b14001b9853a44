"""Adding nodes to a graph, with arithmetic on indices that is done at once wherever its operands are known."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Integers: TypeAlias = int | NDArray[np.int64] | ir.Value
"""A whole number or an array of them, known now or worked out when the model runs."""


def fresh_names(model: ir.Model) -> Iterator[str]:
    """Names that no tensor or node of the model has."""
    nodes = list(model.graph.all_nodes())
    values = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    taken = {value.name for value in values} | {each.name for node in nodes for each in node.outputs}
    taken |= {node.name for node in nodes}
    return (name for number in itertools.count() if (name := f"tiling_{number}") not in taken)


class Emitter:
    """Appends to `graph`, which is to be sorted afterwards. It uses only what is the same in every opset from 11."""

    def __init__(self, graph: ir.Graph, names: Iterator[str]) -> None:
        self.graph, self.names = graph, names

    def value(self, given: Integers) -> ir.Value:
        """A tensor of the graph."""
        if isinstance(given, ir.Value):
            return given
        tensor = ir.Tensor(np.asarray(given, np.int64), name=next(self.names))
        value = ir.Value(name=tensor.name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def op(self, kind: str, *inputs: Integers, **attributes: Any) -> ir.Value:
        """A node with one output."""
        result = ir.Value(name=next(self.names))
        self.graph.append(ir.node(kind, [*map(self.value, inputs)], attributes, outputs=[result], name=result.name))
        return result

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """That of one axis, as a scalar."""
        return self.op("Gather", self.op("Shape", value), axis)

    def add(self, left: Integers, right: Integers) -> Integers:
        return self._arithmetic("Add", np.add, left, right, 0)

    def subtract(self, left: Integers, right: Integers) -> Integers:
        return self._arithmetic("Sub", np.subtract, left, right, 0)

    def multiply(self, left: Integers, right: Integers) -> Integers:
        return self._arithmetic("Mul", np.multiply, left, right, 1)

    def product(self, factors: Sequence[Integers]) -> Integers:
        return functools.reduce(self.multiply, factors) if factors else 1

    def divide(self, left: Integers, right: int) -> Integers:
        """Rounds down. `left` must not be negative."""
        return self._arithmetic("Div", np.floor_divide, left, right, 1)

    def least(self, left: Integers, right: Integers) -> Integers:
        """Min takes integers only from opset 12."""
        if isinstance(left, ir.Value) or isinstance(right, ir.Value):
            return self.op("Where", self.op("Less", left, right), left, right)
        return np.asarray(np.minimum(left, right))

    def excess(self, left: Integers, right: Integers) -> Integers:
        """By how much `left` is the greater, or 0."""
        return self.subtract(left, self.least(left, right))

    def count_to(self, stop: Integers) -> Integers:
        """0, 1, 2 and so on, below `stop`."""
        return self.op("Range", 0, stop, 1) if isinstance(stop, ir.Value) else np.arange(int(stop), dtype=np.int64)

    def vector(self, scalars: Sequence[Integers]) -> Integers:
        """The scalars as one axis, such as a shape."""
        if not any(isinstance(each, ir.Value) for each in scalars):
            return np.array(scalars, np.int64)
        one = np.array([1])
        parts = (self.op("Reshape", each, one) if isinstance(each, ir.Value) else one * each for each in scalars)
        return self.op("Concat", *parts, axis=0)

    def _arithmetic(self, kind: str, now: Callable[..., Any], left: Integers, right: Integers, idle: int) -> Integers:
        if not isinstance(left, ir.Value) and not isinstance(right, ir.Value):
            return np.asarray(now(left, right))
        return left if isinstance(right, int) and right == idle else self.op(kind, left, right)
