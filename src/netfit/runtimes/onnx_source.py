"""A model of any format as the ONNX graph that ONNX Runtime, or the engine, would be given."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

import onnx_ir as ir

from netfit import formats
from netfit.formats import Lowering, Model, Weights
from netfit.formats.onnx.folding import attribute_values
from netfit.formats.onnx.shapes import Resolved, Shapes
from netfit.runtimes.replay import Layer
from netfit.shapes import InputSpec, Shape

Frozen: TypeAlias = tuple[tuple[str, Shape], ...]
"""Shapes by name, in a form that can key a cache."""

PRECISIONS = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}

_SHAPE_TYPES = (ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.STRING)
_KERNEL_AT = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}
_PRODUCTS = {"Gemm", "FusedGemm", "QGemm", "MatMul", "MatMulInteger", "QLinearMatMul", "MatMulNBits", "FusedMatMul"}
_PRODUCTS |= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
_UNCOUNTED = {"Einsum", "Attention", "If", "Loop", "Scan"}


class Source:
    """An ONNX graph with what its runtimes ask of it: layers, weights, and shapes for given inputs."""

    def __init__(self, model: ir.Model, *, converted: bool) -> None:
        self.graph, self.converted = model.graph, converted
        self.shapes = Shapes(model)
        self.inputs = self.shapes.inputs
        self.nodes = {node: index for index, node in enumerate(model.graph.all_nodes())}
        """Each node, those of subgraphs included, with its layer's index."""
        self.attributes = {node: attribute_values(node) for node in self.nodes}
        self.weights = {
            value: value.const_value
            for graph in model.graphs()
            for value in graph.initializers.values()
            if value.const_value is not None
        }
        self.owners = {
            value: min(map(self.nodes.__getitem__, value.consumers()), default=None) for value in self.weights
        }
        self._parameters: Counter[int | None] = Counter()
        for value, tensor in self.weights.items():
            if tensor.dtype not in _SHAPE_TYPES and tensor.size > 1:
                self._parameters[self.owners[value]] += tensor.size
        self.parameters = self._parameters.total()
        self.resolve = functools.lru_cache(maxsize=8)(self._resolve)

    @functools.cached_property
    def precision(self) -> str:
        """That of most of the weights, or else of the inputs."""
        counts = Counter({value.dtype: 1 for value in self.graph.inputs})
        for tensor in self.weights.values():
            counts[tensor.dtype] += tensor.size
        return max(PRECISIONS, key=lambda name: counts[PRECISIONS[name]])

    def _resolve(self, inputs: Frozen, bounds: Frozen) -> Resolved:
        return self.shapes.resolve(dict(inputs), dict(bounds))

    def layers(self, resolved: Resolved, batch: int) -> list[Layer]:
        layers = []
        for node, index in self.nodes.items():
            ran = bool(node.outputs) and node.outputs[0] in resolved.info
            shape = resolved.shape(node.outputs[0]) if ran else None
            flops = None if shape is None else self._flops(node, shape, resolved)
            name = node.name or (node.outputs[0].name if node.outputs else None) or node.op_type
            layers.append(Layer(str(name), str(node.op_type), shape, self._parameters[index], flops and flops // batch))
        return layers

    def _flops(self, node: ir.Node, shape: Shape, resolved: Resolved) -> int | None:
        """Those of products alone; None where they are not known."""
        kind = node.op_type
        if kind not in _KERNEL_AT and kind not in _PRODUCTS and kind not in ("ConvTranspose", "LSTM", "GRU", "RNN"):
            return None if node.domain or kind in _UNCOUNTED else 0
        inputs = [(value and resolved.info[value].shape) or (1,) for value in node.inputs] + [(1,)] * 4
        if kind in _KERNEL_AT:
            return 2 * math.prod(shape) * math.prod(inputs[_KERNEL_AT[kind]][1:])
        if kind in _PRODUCTS:
            return 2 * math.prod(shape) * inputs[0][0 if kind == "Gemm" and self.attributes[node].get("transA") else -1]
        if kind == "ConvTranspose":
            return 2 * math.prod(inputs[0]) * math.prod(inputs[1][1:])
        return 2 * math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


def source_of(model: Model[Any], spec: InputSpec | None) -> Source:
    """Another format is converted for the input size, as `netfit export` would; an ONNX file is taken as it is."""
    spec = None if model.format == "onnx" else spec
    return _source(model, tuple(spec.items()) if isinstance(spec, Mapping) else spec, named=isinstance(spec, Mapping))


def bind(model: Model[Any], batch: int | None, spec: InputSpec | None) -> tuple[Source, Frozen]:
    """The graph for a batch and an `input` setting, and the full shape of each of its inputs."""
    source = source_of(model, spec)
    given = None if source.converted and not isinstance(spec, Mapping) else spec
    return source, tuple(source.inputs.bind(batch, given).items())


@functools.lru_cache(maxsize=8)
def _source(model: Model[Any], spec: Any, *, named: bool) -> Source:
    if model.format == "onnx":
        return Source(model.network, converted=False)
    return Source(formats.to_onnx(model, Lowering(Weights.RANDOM, dict(spec) if named else spec)), converted=True)
