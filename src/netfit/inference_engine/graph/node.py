"""One ONNX node as a conversion rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import onnx
import onnx_ir as ir

from netfit import limits
from netfit.formats.onnx.folding import attribute_values
from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph.tensors import FLOAT, Tensor


class UnsupportedError(Exception):
    """Our kernels do not cover this form of the operator, so ONNX Runtime runs it."""


def need(condition: object) -> None:
    if not condition:
        raise UnsupportedError


class OperatorFields(TypedDict):
    name: str
    kind: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: Sequence[ir.Node]


@dataclass
class Node:
    node: ir.Node
    opset: int
    tensor: Callable[[ir.Value], Tensor]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return attribute_values(self.node)

    def is_well_formed(self) -> bool:
        """Whether it has the inputs and the types of attribute that the standard gives its operator."""
        try:
            schema = onnx.defs.get_schema(self.node.op_type, min(self.opset, onnx.defs.onnx_opset_version()))
        except onnx.defs.SchemaError:
            return False
        declared: dict[str, Any] = dict(schema.attributes)  # The stubs leave out that its types are enumerations.
        types = {name: attribute.type.name for name, attribute in declared.items()}
        return schema.min_input <= len(self.node.inputs) <= schema.max_input and all(
            types.get(name) == attribute.type.name for name, attribute in self.node.attributes.items()
        )

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def has(self, position: int) -> bool:
        return position < len(self.node.inputs) and self.node.inputs[position] is not None

    def any_input(self, position: int) -> Tensor:
        value = self.node.inputs[position] if self.has(position) else None
        if value is None:
            raise UnsupportedError
        return self.tensor(value)

    def input(self, position: int = 0) -> Tensor:
        return _computable(self.any_input(position))

    def inputs(self) -> list[Tensor]:
        return [self.input(position) for position in range(len(self.node.inputs))]

    def image(self) -> Tensor:
        need(len(self.input().shape) == 4)
        return self.input()

    def output(self, position: int = 0) -> Tensor:
        return _computable(self.tensor(self.node.outputs[position]))

    def filled(self, position: int) -> Tensor:
        """An input of any type that the arena holds."""
        tensor = self.any_input(position)
        need(tensor.elements and tensor.dtype.isbuiltin == 1 and tensor.dtype.kind in "biuf")
        return tensor

    def result(self, position: int = 0) -> Tensor:
        """An output of any type."""
        tensor = self.tensor(self.node.outputs[position])
        need(tensor.elements)
        return tensor

    def constant(self, position: int) -> ir.TensorProtocol:
        source = self.any_input(position).source
        if source is None:
            raise UnsupportedError
        return source

    def setting(self, position: int, attribute: str = "") -> Any:
        """A list given as a small constant input, or in older opsets as an attribute; None if it is left out."""
        if not self.has(position):
            return self.get(attribute)
        need(self.any_input(position).dtype.kind in "if" and self.any_input(position).elements <= 2 * limits.RANK)
        values: Array = self.constant(position).numpy()
        return values.ravel().tolist() or None

    def integers(self, position: int, attribute: str = "") -> list[int]:
        """A setting that must be whole numbers; empty if it is left out."""
        need(not self.has(position) or self.any_input(position).dtype.kind == "i")
        return list(self.setting(position, attribute) or ())

    def axis(self, axis: int) -> int:
        rank = len(self.any_input(0).shape)
        need(-rank <= axis < rank)
        return axis % rank

    def fields(self, *inputs: Tensor, output: Tensor | None = None) -> OperatorFields:
        """The fields that every operator has. The inputs default to the node's first."""
        if output is None:
            need(not any(value.uses() or value.is_graph_output() for value in self.node.outputs[1:]))
        result, inputs = output or self.result(), inputs or (self.input(),)
        name = self.node.name or result.name
        return OperatorFields(name=name, kind=self.node.op_type, inputs=inputs, outputs=(result,), nodes=(self.node,))


def _computable(tensor: Tensor) -> Tensor:
    need(tensor.dtype == FLOAT and tensor.elements)
    return tensor
