"""From the ONNX graph, with its shapes for one input, to the graph that ONNX Runtime has after reading the file."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from netfit.formats.onnx.shapes import Resolved
from netfit.formats.onnx.tensors import EXTERNAL
from netfit.formats.onnx.writer import PROTOBUF_BYTES
from netfit.runtimes.onnx_source import Source
from netfit.runtimes.ort.graph import Graph, Op, ShapeInfo, Tensor

_SHAPED_BY_VALUES = {
    *("Reshape", "Expand", "Slice", "Resize", "Upsample", "Tile", "Pad", "TopK", "Split", "Squeeze", "Unsqueeze"),
    *("OneHot", "Range", "ConstantOfShape"),
}
_SPATIAL = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "Upsample", "Pad", "QLinearConv"}
_NEVER_FOLDED = {"DequantizeLinear", "Dropout", "If", "Loop", "Scan", "Enter", "Multinomial", "Bernoulli"}


def is_foldable(op: Op) -> bool:
    """optimizer/constant_folding.cc: a node of constants, or the shape of a tensor whose axes are all fixed."""
    if op.kind == "Shape":
        return all(tensor.sized is ShapeInfo.FIXED for tensor in op.inputs)
    stays = op.kind in _NEVER_FOLDED or op.kind.startswith("Random")
    return not stays and all(tensor.constant for tensor in op.inputs)


class GraphImporter:
    """Builds the graph of one session."""

    def __init__(self, source: Source, resolved: Resolved, types: Mapping[ir.DataType, ir.DataType], *, folds: bool):
        """`types` replaces element types, for a model as it would be after conversion to another precision."""
        self._source, self._resolved, self._types, self._folds = source, resolved, types, folds
        self._graph = Graph()
        self._tensors: dict[ir.Value, Tensor] = {}
        declared = source.inputs.declared.values()
        free = {dim for dims in declared for dim in dims or ("",) if isinstance(dim, str)}
        self._free_sizes = bool(free - set(source.inputs.batch_names))

    def build(self) -> Graph:
        self._read_weights()
        for value in self._source.graph.inputs:
            if not value.is_initializer():
                self._graph.inputs.append(self._tensor(value))
                self._graph.inputs[-1].sized = _declared_size(value)
        self._add_nodes(self._source.graph)
        for value in self._source.graph.outputs:
            self._tensor(value).is_output = True
        self._graph.sweep()
        return self._graph

    def _read_weights(self) -> None:
        source, graph, embedded = self._source, self._graph, []
        total = sum(self._tensor(value).size for value in source.weights)
        for value, stored in source.weights.items():
            tensor, layer = self._tensor(value), source.owners[value]
            tensor.constant = not value.is_graph_input()  # The caller could replace one that is also an input.
            graph.weights[tensor] = layer
            if stored.meta.get(EXTERNAL) or total > PROTOBUF_BYTES:
                graph.loading.unread[tensor] = tensor.size, layer
            else:
                embedded.append((tensor, tensor.size, layer))
        graph.loading.read_file(embedded)

    def _tensor(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            info = self._resolved.info.get(value)
            dtype = (info and info.dtype) or ir.DataType.FLOAT
            shape = (0,) if info is None or info.shape is None else info.shape
            self._tensors[value] = Tensor(shape, self._types.get(dtype, dtype), values=info and info.values)
        return self._tensors[value]

    def _add_nodes(self, graph: ir.Graph) -> None:
        for node in graph:
            if not node.outputs or node.outputs[0] not in self._resolved.info:
                continue  # A branch that is not taken.
            inputs = [self._tensor(value) for value in node.inputs if value is not None]
            attributes, layer = self._source.attributes[node], self._source.nodes[node]
            for body in attributes.values():
                if isinstance(body, ir.Graph):
                    inputs += self._add_body(body, inputs, layer)
            wanted = [value for value in node.outputs[1:] if value.name]
            op = Op(
                str(node.op_type),
                inputs,
                [self._tensor(value) for value in (node.outputs[0], *wanted)],
                layer,
                attributes,
            )
            self._graph.add(op)
            self._mark_outputs(op, data_dependent=node.outputs[0] in self._resolved.bounded)

    def _add_body(self, body: ir.Graph, inputs: list[Tensor], layer: int) -> list[Tensor]:
        """One trip through a subgraph runs in line, and its node then reads the results."""
        if body.inputs:
            self._graph.add(Op("Enter", list(inputs), [self._tensor(value) for value in body.inputs], layer))
        self._add_nodes(body)
        return [self._tensor(value) for value in body.outputs]

    def _mark_outputs(self, op: Op, *, data_dependent: bool) -> None:
        constant = self._folds and is_foldable(op)
        sized = ShapeInfo.FIXED if constant else ShapeInfo.HIDDEN if data_dependent else self._sized(op)
        for tensor in op.outputs:
            tensor.constant, tensor.sized = constant, sized

    def _sized(self, op: Op) -> ShapeInfo:
        """As far as ONNX's own shape inference sees, which follows names but computes nothing with them."""
        if op.kind in ("Shape", "Size"):
            return ShapeInfo.FIXED
        sized = max((tensor.sized for tensor in op.inputs), default=ShapeInfo.FIXED)
        if op.kind in _SHAPED_BY_VALUES:
            deciding = op.inputs if op.kind in ("Range", "ConstantOfShape") else op.inputs[1:]
            if not all(tensor.constant for tensor in deciding):
                return ShapeInfo.HIDDEN
        if op.kind == "Reshape" and (target := op.inputs[-1].values) is not None:
            return sized if 0 in target else ShapeInfo.HIDDEN if sized and -1 in target else ShapeInfo.FIXED
        return ShapeInfo.HIDDEN if sized and self._free_sizes and op.kind in _SPATIAL else sized


def _declared_size(value: ir.Value) -> ShapeInfo:
    if value.shape is None or any(not isinstance(dim, int) and not dim.value for dim in value.shape):
        return ShapeInfo.HIDDEN
    return ShapeInfo.FIXED if value.shape.is_static() else ShapeInfo.NAMED
