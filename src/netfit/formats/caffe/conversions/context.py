"""One layer as it is being converted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from netfit.formats.caffe.graph import Node
from netfit.formats.onnx.builder import GraphBuilder, Weight


class ConversionContext:
    def __init__(self, graph: GraphBuilder, node: Node, bottoms: list[ir.Value], params: list[Weight]) -> None:
        self.graph, self.node, self.layer, self.bottoms, self.params = graph, node, node.layer, bottoms, params
        self.shape = node.bottoms[0] if bottoms else ()
        self.top_shape = node.tops[0] or ()

    @property
    def bottom(self) -> ir.Value:
        return self.bottoms[0]

    def op(self, kind: str, *inputs: ir.Value | float | Sequence[float] | None, **attributes: Any) -> ir.Value:
        """A node named after the layer. A number or a list among the inputs becomes a constant."""
        values = [each if each is None or isinstance(each, ir.Value) else self.graph.constant(each) for each in inputs]
        return self.graph.op(kind, *values, name=self.layer.name, **attributes)

    def weight(self, tensor: Weight, role: str) -> ir.Value:
        return self.graph.weight(f"{self.layer.name}.{role}", tensor)

    def bias(self) -> ir.Value | None:
        return self.weight(self.params[1], "bias") if len(self.params) > 1 else None

    def affine(self, value: ir.Value, scale: float, shift: float = 0.0) -> ir.Value:
        """`scale * value + shift`, with no node for a step that changes nothing."""
        value = value if scale == 1 else self.op("Mul", value, float(scale))
        return value if shift == 0 else self.op("Add", value, float(shift))

    def cut(self, value: ir.Value, spans: dict[int, tuple[int, int]]) -> ir.Value:
        """Keep `[start, end)` of each of the given axes."""
        if not spans:
            return value
        starts, ends = zip(*spans.values(), strict=True)
        return self.op("Slice", value, starts, ends, list(spans))
