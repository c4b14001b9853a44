"""Adding one Darknet layer's nodes to an ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from netfit.formats.darknet.shapes import NetworkShapes, SizedLayer
from netfit.formats.onnx.builder import GraphBuilder, Weight
from netfit.shapes import Shape


@dataclass
class Conversion:
    """A whole network on its way to ONNX."""

    graph: GraphBuilder
    shapes: NetworkShapes
    image: ir.Value
    tensors: Callable[[SizedLayer], Mapping[str, Weight]]
    outputs: dict[int, ir.Value] = field(default_factory=dict)
    """What each layer passes on, in the shape of its `passed`."""
    weights: dict[int, dict[str, ir.Value]] = field(default_factory=dict)


@dataclass(frozen=True)
class Nodes:
    """Calling it adds a node named after the layer; an input that is not a value becomes a constant."""

    whole: Conversion
    sized: SizedLayer

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = (each if each is None or isinstance(each, ir.Value) else self._constant(each) for each in inputs)
        return self.whole.graph.op(kind, *values, name=self.sized.layer.name, **attributes)

    @property
    def input(self) -> ir.Value:
        index = self.sized.layer.position
        return self.whole.outputs[index - 1] if index else self.whole.image

    def weights(self, index: int | None = None) -> dict[str, ir.Value]:
        """Its stored tensors by name, or those of the layer `index`."""
        sized, made = self.sized if index is None else self.whole.shapes.layers[index], self.whole.weights
        layer = sized.layer
        if layer.position not in made:
            tensors = self.whole.tensors(sized).items()
            made[layer.position] = {key: self.whole.graph.weight(f"{layer.name}.{key}", each) for key, each in tensors}
        return made[layer.position]

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        """`shape` leaves out the batch."""
        return self("Reshape", value, [0, *shape])

    def slice(self, value: ir.Value, start: int, stop: int, axis: int = 1, step: int = 1) -> ir.Value:
        return self("Slice", value, [start], [stop], [axis], None if step == 1 else [step])

    def join(self, values: list[ir.Value], axis: int = 1) -> ir.Value:
        return self("Concat", *values, axis=axis) if len(values) > 1 else values[0]

    def refuse_if(self, condition: bool, reason: str) -> None:
        if condition:
            problem = f"cannot be converted to ONNX: {reason}; change the layer, or keep this network in Darknet"
            raise self.whole.shapes.network.error(self.sized.layer, problem)

    def _constant(self, values: Any) -> ir.Value:
        name, graph = f"{self.sized.layer.name}.constant", self.whole.graph
        return graph.weight(name, values) if isinstance(values, Weight) else graph.constant(values, name)
