"""The graph builder that every format's lowering uses.

graph = GraphBuilder("tiny")
image = graph.input("image", (3, 32, 32))
kernel = graph.weight("conv.weight", random((8, 3, 3, 3), Role.KERNEL, "conv.weight"))
graph.output(graph.op("Relu", graph.op("Conv", image, kernel, name="conv", pads=[1] * 4)), "features")
model = graph.build()
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from netfit import __version__
from netfit.formats.onnx.weights import Role, Weight, WeightFile, computed, find_weights, random

__all__ = ["BATCH", "OPSET", "GraphBuilder", "Role", "Weight", "WeightFile", "computed", "find_weights", "random"]

OPSET = 17
BATCH = "batch"
_IR_VERSION = 8


class GraphBuilder:
    """Adds nodes in the order they run. Names are made unique; those of inputs and outputs are kept as given."""

    def __init__(self, name: str) -> None:
        name = name.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8, and ONNX's must.
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name=name or "network")
        self._values: dict[str, ir.Value] = {}
        self._repeats: Counter[str] = Counter()
        self._ports: set[ir.Value] = set()

    def input(
        self, name: str, shape: Sequence[int | str], dtype: ir.DataType = ir.DataType.FLOAT, *, batch: bool = True
    ) -> ir.Value:
        """An input of `shape` behind a free batch axis; with `batch=False`, `shape` is all of it."""
        value = ir.Value(shape=ir.Shape([BATCH, *shape] if batch else shape), type=ir.TensorType(dtype))
        self._graph.inputs.append(self._name_port(value, name))
        return value

    def weight(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        """An initializer, usually a lazy `Weight`."""
        value = self._name(ir.Value(shape=ir.Shape(tensor.shape.numpy()), type=ir.TensorType(tensor.dtype)), name)
        value.const_value, tensor.name = tensor, value.name
        self._graph.register_initializer(value)
        return value

    def constant(self, values: ArrayLike, name: str = "constant") -> ir.Value:
        """A small initializer. Python's integers become int64 and its floats float32; an array keeps its type."""
        array = np.asarray(values)
        if array.dtype == np.float64 and not isinstance(values, np.ndarray):
            array = array.astype(np.float32)
        return self.weight(name, ir.Tensor(array))

    def op(self, kind: str, /, *inputs: ir.Value | None, name: str = "", **attributes: Any) -> ir.Value:
        """A node with one output. An input or an attribute that is None is left out."""
        return self.ops(kind, 1, *inputs, name=name, **attributes)[0]

    def ops(
        self, kind: str, count: int, /, *inputs: ir.Value | None, name: str = "", **attributes: Any
    ) -> list[ir.Value]:
        """A node with `count` outputs. Write a float attribute as a float: `alpha=1.0`."""
        outputs = [self._name(ir.Value(), name or kind) for _ in range(count)]
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        kept = {key: value for key, value in attributes.items() if value is not None}
        self._graph.append(ir.node(kind, given, kept, outputs=outputs, name=outputs[0].name))
        return outputs

    def output(self, value: ir.Value, name: str, shape: Sequence[int | str] | None = None) -> None:
        """Make `value` the next output. Its `shape`, without the batch, is inferred on export if not given."""
        if value in self._ports or value.producer() is None:
            value = self.op("Identity", value)
        if shape is not None:
            value.shape = ir.Shape([BATCH, *shape])
        self._graph.outputs.append(self._name_port(value, name))

    def build(self) -> ir.Model:
        """The finished model, less the initializers that no node uses."""
        for name in [name for name, value in self._graph.initializers.items() if not value.uses()]:
            del self._graph.initializers[name]
        return ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="netfit", producer_version=__version__)

    def _name(self, value: ir.Value, wanted: str) -> ir.Value:
        name = wanted = wanted or "value"
        while name in self._values:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        value.name = name
        self._values[name] = value
        return value

    def _name_port(self, value: ir.Value, name: str) -> ir.Value:
        """An input or output takes its name from any inner value that has it."""
        holder = self._values.get(name)
        if holder is not None and holder is not value and holder not in self._ports:
            self._name(holder, name)
            del self._values[name]
        self._ports.add(value)
        return value if holder is value else self._name(value, name)
