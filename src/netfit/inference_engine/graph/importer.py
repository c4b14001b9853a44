"""From an ONNX model and the shapes of its inputs to the engine's graph."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from netfit.errors import SettingError
from netfit.formats.onnx.shapes import Shapes
from netfit.formats.onnx.weights import Weight
from netfit.inference_engine.graph.fusion import fuse
from netfit.inference_engine.graph.node import Node, UnsupportedError
from netfit.inference_engine.graph.operators import EMBEDDED_BYTES, Feed, Fetch, Graph, Operator, OrtFallback, Reshape
from netfit.inference_engine.graph.order import min_peak_order
from netfit.inference_engine.graph.rules import RESHAPES, RULES
from netfit.inference_engine.graph.tensors import FLOAT, Tensor
from netfit.shapes import Shape

_VARIADIC = ("Concat", "Einsum", "Max", "Mean", "Min", "Sum")
"""ONNX Runtime crashes on a gap among the inputs of these, and hangs on a convolution's empty filters."""


def import_graph(model: ir.Model, shapes: Shapes, sizes: Mapping[str, Shape]) -> Graph:
    return _Importer(model, shapes, sizes).graph()


class _Importer:
    def __init__(self, model: ir.Model, shapes: Shapes, sizes: Mapping[str, Shape]) -> None:
        self.model, self.resolved = model, shapes.resolve(sizes)
        self.fed = [value for value in model.graph.inputs if value.name in sizes]
        self.tensors: dict[ir.Value, Tensor] = {}
        self.plain_copies: dict[Tensor, Tensor] = {}
        self.operators: list[Operator] = []
        self.deferred: list[ir.Node] = []
        """Nodes that make or follow from what no arena can hold. ONNX Runtime runs them together, last."""
        self.deferred_values = {value for value in self.fed if not self._fits_arena(value)}

    def graph(self) -> Graph:
        inputs = {str(value.name): self._tensor(value) for value in self.fed}
        for node in self.model.graph:
            self._add(node)
        outputs = list(dict.fromkeys(self.model.graph.outputs))
        self.operators += [
            Fetch(str(value.name), "Output", (self._tensor(value),), ())
            for value in outputs
            if value not in self.deferred_values
        ]
        if fetched := [value for value in outputs if value in self.deferred_values]:
            fed = [value for value in self.fed if value in self.deferred_values]
            self.operators.append(replace(self._ort_fallback(self.deferred, ()), fed=fed, fetched=fetched))
        feeds = [Feed(name, "Input", (), (tensor,)) for name, tensor in inputs.items()]
        return Graph(
            min_peak_order(fuse(_needed([*feeds, *self.operators]))),
            inputs,
            tuple(str(value.name) for value in outputs),
            sum(len(graph) + len(graph.initializers) for graph in self.model.graphs()),
            tuple(map(str, self.resolved.unknown)),
        )

    def _fits_arena(self, value: ir.Value) -> bool:
        """Whether it is a tensor of a known size, and of a type that NumPy has by itself."""
        info, open_sets = self.resolved.info.get(value), (self.resolved.unsure, self.resolved.bounded)
        if info is None or info.dtype is None or info.items is not None or not info.complete:
            return False
        return (
            self._dtype(value).isbuiltin == 1
            and self._dtype(value).kind in "biuf"
            and not any(value in each for each in open_sets)
        )

    def _dtype(self, value: ir.Value) -> np.dtype[Any]:
        dtype = self.resolved.info[value].dtype
        return dtype.numpy() if dtype else FLOAT

    def _tensor(self, value: ir.Value) -> Tensor:
        if value not in self.tensors:
            info, source = self.resolved.info[value], value.const_value if value.is_initializer() else None
            if source is None and info.values is not None:
                source = ir.Tensor(info.values)
            self.tensors[value] = Tensor(str(value.name), tuple(info.shape or ()), self._dtype(value), source)
        return self.tensors[value]

    def _add(self, node: ir.Node) -> None:
        results = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        if not self.deferred_values.isdisjoint(_reads([node])) or not all(map(self._fits_arena, results)):
            self.deferred.append(node)
            self.deferred_values.update(node.outputs)
        elif not all(self._tensor(value).source for value in results) and not self._pass_through(node, results):
            if own := self._convert(node):
                self.operators += own
            else:
                self._add_ort_fallback(node, results)

    def _add_ort_fallback(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        op = self._ort_fallback([node], results)
        gap = node.op_type in _VARIADIC and None in node.inputs
        if gap or ("Conv" in node.op_type and not all(each.size for each in op.embedded.values())):
            raise SettingError(f"node {op.name} ({op.kind}) has a missing or empty input; export the model again")
        outputs = tuple(replace(each, plain=True) if each.is_image else each for each in op.outputs)
        self.operators.append(replace(op, outputs=outputs))
        for image, plain in zip(op.outputs, outputs, strict=True):
            if image.is_image:
                self.plain_copies[image] = plain
                self.operators.append(Reshape(image.name, "Layout", (plain,), (image,)))

    def _plain(self, tensor: Tensor) -> Tensor:
        """The tensor laid out as ONNX has it. A copy that turns out to be needless is dropped later."""
        if tensor.is_image and tensor not in self.plain_copies:
            self.plain_copies[tensor] = copy = replace(tensor, plain=True)
            if tensor.source is None:
                self.operators.append(Reshape(tensor.name, "Layout", (tensor,), (copy,)))
        return self.plain_copies.get(tensor, tensor)

    def _pass_through(self, node: ir.Node, results: Sequence[ir.Value]) -> bool:
        """Give the result its input's tensor, if the node only renames that or reshapes a constant."""
        if node.domain or not node.inputs or node.inputs[0] is None or results != [node.outputs[0]]:
            return False
        source, result = self._tensor(node.inputs[0]), self._tensor(results[0])
        copies = node.op_type in ("Identity", "Cast", *RESHAPES) or (node.op_type == "Dropout" and not _trains(node))
        if not copies or (source.dtype, source.elements) != (result.dtype, result.elements):
            return False
        if source.shape == result.shape:
            self.tensors[results[0]] = source
        elif isinstance(source.source, Weight):
            self.tensors[results[0]] = replace(result, source=source.source.reshaped(result.shape))
        elif source.source is not None:
            self.tensors[results[0]] = replace(result, source=ir.Tensor(source.source.numpy().reshape(result.shape)))
        return self.tensors[results[0]] is not result

    def _convert(self, node: ir.Node) -> list[Operator]:
        if not node.domain and node.op_type in RULES:
            with contextlib.suppress(UnsupportedError):
                given = Node(node, self.model.opset_imports.get("", 1), self._tensor)
                return list(RULES[node.op_type](given)) if given.is_well_formed() else []
        return []

    def _ort_fallback(self, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> OrtFallback:
        read = {value: self._tensor(value) for value in _reads(nodes) if value not in self.deferred_values}
        embedded = {
            value: tensor.source
            for value, tensor in read.items()
            if tensor.source is not None and (tensor.size <= EMBEDDED_BYTES or not self._fits_arena(value))
        }
        values = [value for value in read if value not in embedded]
        made = (self.resolved.info.get(value) for node in _with_subgraphs(nodes) for value in node.outputs)
        return OrtFallback(
            str(nodes[0].name or nodes[0].outputs[0].name) if nodes else "inputs",
            nodes[0].op_type if len(nodes) == 1 else f"{len(nodes)} nodes",
            tuple(self._plain(read[value]) for value in values),
            tuple(map(self._tensor, results)),
            nodes=nodes,
            model=self.model,
            values=values,
            embedded=embedded,
            results=results,
            inner_bytes=sum(info.size for info in made if info) + sum(map(self._column_bytes, nodes)),
        )

    def _column_bytes(self, node: ir.Node) -> int:
        """The most that a convolution in ONNX Runtime gathers: every tap at every place of one sample."""
        if "Conv" not in node.op_type:
            return 0
        shapes = [self.resolved.info[value].shape or () for value in (*node.inputs, node.outputs[0]) if value]
        spatial = [shape for shape in shapes if len(shape) > 2]
        places = max((math.prod(shape[2:]) for shape in spatial), default=0)
        return FLOAT.itemsize * places * math.prod(spatial[1][1:]) if len(spatial) > 2 else 0


def _trains(dropout: ir.Node) -> bool:
    mode = dropout.inputs[2] if len(dropout.inputs) > 2 else None
    return mode is not None and (mode.const_value is None or bool(mode.const_value.numpy().any()))


def _with_subgraphs(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                yield from attribute.as_graph().all_nodes()


def _reads(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """The values of the main graph that the nodes use, those that their subgraphs capture included."""
    used = (value for node in _with_subgraphs(nodes) for value in node.inputs if value is not None)
    return list(dict.fromkeys(value for value in used if value.graph is nodes[0].graph))


def _needed(operators: Sequence[Operator]) -> list[Operator]:
    """Without the operators that no output depends on."""
    wanted: set[Tensor] = set()
    kept = []
    for op in reversed(operators):
        if not op.outputs or not wanted.isdisjoint(op.outputs):
            kept.append(op)
            wanted.update(op.inputs)
    return kept[::-1]
