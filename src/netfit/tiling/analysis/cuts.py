"""The cuts of a model's nodes, for one set of input shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from netfit.formats.onnx.shapes import Resolved
from netfit.shapes import Shape
from netfit.tiling.analysis import arithmetic_rules, movement_rules, product_rules, window_rules
from netfit.tiling.analysis.dependency import Cut
from netfit.tiling.analysis.operands import NoCutError, Operands

_RULES = arithmetic_rules.RULES | movement_rules.RULES | product_rules.RULES | window_rules.RULES


def used_results(node: ir.Node) -> list[ir.Value]:
    """The outputs that a node or the caller reads."""
    return [value for value in node.outputs if value.uses() or value.is_graph_output()]


class Cuts:
    """Says of each node where its work can be cut. An operator without a rule, or an unsure shape, has no cut."""

    def __init__(self, model: ir.Model, resolved: Resolved) -> None:
        self.graph, self.resolved = model.graph, resolved
        self._opset = model.opset_imports.get("", 1)
        self._found: dict[ir.Node, Mapping[int, Cut]] = {}

    def shape(self, value: ir.Value) -> Shape | None:
        """None unless it is a tensor whose shape follows from those of the model's inputs."""
        info = self.resolved.info.get(value)
        if info is None or info.items is not None or not info.complete or value in self.resolved.bounded:
            return None
        return self.resolved.shape(value)

    def of(self, node: ir.Node) -> Mapping[int, Cut]:
        """By axis of the node's results, how a slice along it is made."""
        if node not in self._found:
            self._found[node] = self._find(node)
        return self._found[node]

    def _find(self, node: ir.Node) -> dict[int, Cut]:
        rule = _RULES.get(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)
        results = [self.shape(value) for value in used_results(node)]
        sources = [self.shape(value) for value in node.inputs if value is not None]
        if rule is None or not results or not results[0] or 0 in results[0] or None in (*results, *sources):
            return {}
        operands, cuts = Operands(node, self._opset, self.resolved, results[0]), {}
        for axis, length in enumerate(results[0]):
            if all(shape and shape[axis : axis + 1] == (length,) for shape in results):
                # A malformed node may have a list that is too short; whatever runs it will say so.
                with contextlib.suppress(NoCutError, IndexError, ValueError, TypeError, ZeroDivisionError):
                    cuts[axis] = rule(operands, axis)
        return cuts
