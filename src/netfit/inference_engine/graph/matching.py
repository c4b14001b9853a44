"""Looking back from a node for the others of a pattern."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from netfit.inference_engine.graph.node import Node, OperatorFields, UnsupportedError, need
from netfit.inference_engine.graph.tensors import FLOAT, Tensor


def maker(node: Node, position: int, *kinds: str) -> Node | None:
    """The well-formed node of one of those kinds that makes an input, looking past nodes that change nothing."""
    value = node.node.inputs[position] if node.has(position) else None
    while value is not None and (found := value.producer()) is not None and not found.domain:
        source = found.inputs[0] if found.inputs else None
        if source is None or node.tensor(source) is not node.tensor(value):
            made = replace(node, node=found)
            return made if found.op_type in kinds and value is found.outputs[0] and made.is_well_formed() else None
        value = source
    return None


def required(found: Node | None) -> Node:
    """Give up on the pattern unless the node was found."""
    if found is None:
        raise UnsupportedError
    return found


def number(node: Node, position: int) -> float | None:
    """An input's value, if it is one constant float."""
    tensor = node.any_input(position)
    if tensor.source is None or tensor.elements != 1 or tensor.dtype != FLOAT:
        return None
    return float(tensor.source.numpy().item())


def pattern_fields(last: Node, kind: str, inputs: Sequence[Tensor]) -> OperatorFields:
    """For an operator that stands for all that lies between `inputs` and the result of `last`.

    The inner nodes have operators of their own already, which are dropped unless something else reads them.
    """
    nodes: dict[ir.Node, None] = {}

    def visit(node: ir.Node) -> None:
        for value in filter(None, node.inputs):
            tensor, source = last.tensor(value), value.producer()
            if source is not None and source not in nodes and tensor not in inputs and tensor.source is None:
                visit(source)
        nodes[node] = None

    visit(last.node)
    need(len(nodes) > 1)
    return last.fields(*inputs) | {"kind": kind, "nodes": tuple(nodes)}
