"""One node as a rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from netfit.formats.onnx.shapes import Resolved
from netfit.shapes import Shape
from netfit.tiling.analysis.dependency import Cut, Dependency, SizeOperand


class NoCutError(Exception):
    """The work cannot be cut along this axis, or it is not certain that it can."""


def require(condition: object) -> None:
    """Give up on the cut unless `condition` holds."""
    if not condition:
        raise NoCutError


@dataclass(frozen=True)
class Operands:
    """A node whose inputs and used results all have known shapes."""

    node: ir.Node
    opset: int
    resolved: Resolved
    result: Shape

    def attribute(self, name: str, default: Any = None) -> Any:
        """The attribute's value, or `default` if the node leaves it out."""
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def has(self, position: int) -> bool:
        """Whether that input is given."""
        return position < len(self.node.inputs) and self.node.inputs[position] is not None

    def value(self, position: int) -> ir.Value:
        """An input that the operator cannot do without."""
        value = self.node.inputs[position] if self.has(position) else None
        if value is None:
            raise NoCutError
        return value

    def shape(self, position: int = 0) -> Shape:
        """That of an input."""
        return self.resolved.info[self.value(position)].shape or ()

    def numbers(self, position: int, attribute: str = "") -> list[Any]:
        """A list that is an input, or in older opsets an attribute; empty if left out. A caller may not choose it."""
        if not self.has(position):
            return list(self.attribute(attribute, ()))
        if 0 in self.shape(position):
            return []
        values = self.resolved.info[self.value(position)].values
        if values is None or self.value(position).is_graph_input():
            raise NoCutError
        return list(values.ravel().tolist())

    def axis(self, default: int) -> int:
        """The `axis` attribute, counted from the front of the first input."""
        axis: int = self.attribute("axis", default)
        return axis + len(self.shape()) if axis < 0 else axis

    def broadcast(self, position: int, axis: int) -> Dependency | None:
        """What the result's `axis` reads of an input that is lined up with it from the last axis."""
        if not self.has(position):
            return None
        shape = self.shape(position)
        own = axis - len(self.result) + len(shape)
        return Dependency(own) if own >= 0 and shape[own] == self.result[axis] else None

    def only_first_result(self) -> None:
        """Give up if another result is used, for an operator whose other results have other axes or meanings."""
        require(not any(value.uses() or value.is_graph_output() for value in self.node.outputs[1:]))

    def cut(
        self, reads: Mapping[int, Dependency | None], *, size: SizeOperand | None = None, positional: bool = False
    ) -> Cut:
        """A cut that needs the whole of every input that `reads` does not name."""
        positions = range(len(self.node.inputs))
        return Cut(tuple(reads.get(each) if self.has(each) else None for each in positions), size, positional)


Rule: TypeAlias = Callable[[Operands, int], Cut]
"""The cut along one axis of a node's result. It raises `NoCutError` if there is none."""
