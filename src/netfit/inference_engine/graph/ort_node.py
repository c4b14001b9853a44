"""One node as a model of its own, for ONNX Runtime to run."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import onnx
import onnx_ir as ir

from netfit.formats.onnx.folding import attribute_values
from netfit.shapes import Shape

EMBEDDED_BYTES = 64
"""A constant this small, such as an axis or a scale, goes into the model that ONNX Runtime is given."""

_PLAIN_ATTRIBUTES = {ir.AttributeType[kind + many] for kind in ("INT", "FLOAT", "STRING") for many in ("", "S")}


_EXPANDED = {"CausalConvWithState", "LinearAttention"}
"""ONNX Runtime has no kernel for these, and needs their inputs' shapes to write them out as other operators."""


class Port(NamedTuple):
    """One input of a node."""

    type: ir.TypeProtocol
    shape: Shape | None = None


@dataclass(frozen=True, eq=False)
class OrtNode:
    """Its model leaves the inputs' shapes out wherever it can, so that one session serves every size."""

    node: ir.Node
    model: ir.Model
    inputs: Mapping[ir.Value, Port]
    embedded: Mapping[ir.Value, ir.TensorProtocol]
    """Constants that go into the node's own model."""
    results: Sequence[ir.Value]

    @cached_property
    def needs_shapes(self) -> bool:
        return self.node.op_type in _EXPANDED or len(list(with_subgraphs(self.node))) > 1

    @cached_property
    def signature(self) -> Hashable:
        """Equal for nodes that differ only in what they are fed, and so can share a session."""
        node = self.node
        known: dict[ir.Value | None, Hashable] = {
            value: (index, str(port.type), self.needs_shapes and port.shape)
            for index, (value, port) in enumerate(self.inputs.items())
        }
        plain = all(each.type in _PLAIN_ATTRIBUTES and name != "seed" for name, each in node.attributes.items())
        if not plain or any(each.dtype.is_string() or each.nbytes > EMBEDDED_BYTES for each in self.embedded.values()):
            return node, tuple(known.values())
        known |= {value: (each.dtype, each.shape.numpy(), each.tobytes()) for value, each in self.embedded.items()}
        results = tuple(value in self.results for value in node.outputs)
        return node.op_identifier(), repr(attribute_values(node)), tuple(map(known.get, node.inputs)), results

    def serialized(self) -> bytes:
        model = onnx.ModelProto(ir_version=max(self.model.ir_version, 4))
        model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in self.model.opset_imports.items())
        graph = model.graph
        graph.name = "fallback"
        graph.node.append(ir.serde.serialize_node(self.node))
        for value, port in self.inputs.items():
            shape = ir.Shape(port.shape) if self.needs_shapes and port.shape is not None else None
            graph.input.append(ir.serde.serialize_value(ir.Value(name=value.name, type=port.type, shape=shape)))
        for value, constant in self.embedded.items():
            graph.initializer.append(ir.serde.serialize_tensor(constant))
            graph.initializer[-1].name = str(value.name)
        graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in self.results)
        return model.SerializeToString()


def name_of(node: ir.Node) -> str:
    """What messages call a node."""
    return str(node.name or node.outputs[0].name)


def with_subgraphs(node: ir.Node) -> Iterator[ir.Node]:
    """The node, and all that lie inside it."""
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def reads(node: ir.Node) -> list[ir.Value]:
    """The values from outside that a node uses, those that its subgraphs capture included."""
    nodes = list(with_subgraphs(node))
    bodies = [each.as_graph() for n in nodes for each in n.attributes.values() if each.type == ir.AttributeType.GRAPH]
    used = [*(value for each in nodes for value in each.inputs), *(value for body in bodies for value in body.outputs)]
    inner = {value for body in bodies for value in (*body.inputs, *body.initializers.values())}
    inner.update(value for each in nodes for value in each.outputs)
    return list(dict.fromkeys(value for value in used if value is not None and value not in inner))
