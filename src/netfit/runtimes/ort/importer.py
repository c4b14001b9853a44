"""From the ONNX graph, with its shapes for one input, to the graph that ONNX Runtime has after reading the file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from netfit.formats.onnx.inputs import declared_dims
from netfit.formats.onnx.resolved import Resolved, Trips
from netfit.formats.onnx.tensors import EXTERNAL
from netfit.formats.onnx.writer import PROTOBUF_BYTES
from netfit.runtimes.onnx_source import Source
from netfit.runtimes.ort.graph import HANDED_ON, Body, Graph, Op, ShapeInfo, Tensor

_SHAPED_BY_VALUES = {
    *("Reshape", "Expand", "Slice", "Resize", "Upsample", "Tile", "Pad", "TopK", "Split", "Squeeze", "Unsqueeze"),
    *("OneHot", "Range", "ConstantOfShape"),
}
_SPATIAL = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "Upsample", "Pad", "QLinearConv"}
_NEVER_FOLDED = {"DequantizeLinear", "Dropout", "If", "Loop", "Scan", HANDED_ON, "Multinomial", "Bernoulli"}


def is_foldable(op: Op) -> bool:
    """optimizer/constant_folding.cc: a node of constants, or the shape of a tensor whose axes are all fixed."""
    if op.kind == "Shape":
        return all(tensor.sized is ShapeInfo.FIXED for tensor in op.inputs)
    stays = op.kind in _NEVER_FOLDED or op.kind.startswith("Random")
    return not stays and all(tensor.constant for tensor in op.inputs)


@dataclass
class _Scope:
    """A graph that is being built, with the shapes of one run of it."""

    graph: Graph
    resolved: Resolved
    tensors: dict[ir.Value, Tensor] = field(default_factory=dict)


class GraphImporter:
    """Builds the graph of one session."""

    def __init__(self, source: Source, resolved: Resolved, types: Mapping[ir.DataType, ir.DataType], *, folds: bool):
        """`types` replaces element types, for a model as it would be after conversion to another precision."""
        self._source, self._types, self._folds = source, types, folds
        self._main = _Scope(Graph(source.graph), resolved)
        declared = source.inputs.declared.values()
        free = {dim for dims in declared for dim in dims or ("",) if isinstance(dim, str)}
        self._free_sizes = bool(free - set(source.inputs.batch_names))

    def build(self) -> Graph:
        """The main graph, whose If, Loop and Scan nodes hold their subgraphs."""
        self._read_weights()
        graph = self._main.graph
        for value in self._source.graph.inputs:
            if not value.is_initializer():
                graph.inputs.append(self._tensor(self._main, value))
                graph.inputs[-1].sized = _declared_size(value)
        graph.has_pattern = None not in self._source.inputs.declared.values()
        self._fill(self._main)
        return graph

    def _read_weights(self) -> None:
        """Those of subgraphs are read with the rest, so the main graph holds them all."""
        source, graph, embedded = self._source, self._main.graph, []
        total = sum(self._tensor(self._main, value).size for value in source.weights)
        for value, stored in source.weights.items():
            tensor, layer = self._tensor(self._main, value), source.owners[value]
            tensor.constant = not value.is_graph_input()  # The caller could replace one that is also an input.
            graph.weights[tensor] = layer
            if stored.meta.get(EXTERNAL) or total > PROTOBUF_BYTES:
                graph.loading.unread[tensor] = tensor.size, layer
            else:
                embedded.append((tensor, tensor.size, layer))
        graph.loading.read_file(embedded)

    def _tensor(self, scope: _Scope, value: ir.Value) -> Tensor:
        if value not in scope.tensors:
            info = scope.resolved.info.get(value)
            dtype = (info and info.dtype) or ir.DataType.FLOAT
            shape = (0,) if info is None or info.shape is None else info.shape
            scope.tensors[value] = Tensor(shape, self._types.get(dtype, dtype), values=info and info.values)
        return scope.tensors[value]

    def _fill(self, scope: _Scope) -> None:
        graph = scope.graph
        self._add_nodes(scope, graph.source)
        graph.outputs = [self._tensor(scope, value) for value in graph.source.outputs]
        for tensor in graph.outputs:
            tensor.is_output = True
        graph.sweep()

    def _add_nodes(self, scope: _Scope, source: ir.Graph) -> None:
        for node in source:
            if not node.outputs:
                continue
            inputs = [self._tensor(scope, value) for value in node.inputs if value is not None]
            wanted = [
                node.outputs[0],
                *(value for value in node.outputs[1:] if value.name or node in scope.resolved.trips),
            ]
            outputs = [self._tensor(scope, value) for value in wanted]
            op = Op(str(node.op_type), inputs, outputs, self._source.nodes[node], self._source.attributes[node])
            trips = scope.resolved.trips.get(node, ())
            if self._folds and op.kind == "If" and len(trips) == 1 and inputs[0].constant:
                self._inline(scope, op, trips[0])
                continue
            scope.graph.add(op)
            if trips:
                self._add_bodies(scope, op, trips)
            self._mark_outputs(op, data_dependent=node.outputs[0] in scope.resolved.bounded)
            for value, tensor in zip(wanted, outputs, strict=True):
                if declared_dims(value) == tensor.shape:
                    tensor.sized = ShapeInfo.FIXED
                elif _declared_size(value) is ShapeInfo.NAMED:  # The file's own shapes count beside those inferred.
                    tensor.sized = min(tensor.sized, ShapeInfo.NAMED)

    def _inline(self, scope: _Scope, op: Op, branch: Trips) -> None:
        """constant_folding.cc `ConstantFoldIfNode`: an If on a constant gives way to the branch that it takes."""
        inner = replace(scope, resolved=branch.resolved)
        self._add_nodes(inner, branch.body)
        for value, output in zip(branch.body.outputs, op.outputs, strict=True):
            copy = scope.graph.add(Op("Identity", [self._tensor(inner, value)], [output], op.layer))
            self._mark_outputs(copy, data_dependent=False)

    def _add_bodies(self, scope: _Scope, op: Op, trips: Sequence[Trips]) -> None:
        """The node reads what its subgraphs do, so even a branch that is never taken keeps its weights."""
        explicit, seen, bodies = op.inputs, set(), []
        reads = {body: self._reads(body) for body in op.attributes.values() if isinstance(body, ir.Graph)}
        scope.graph.rewire(op, [*explicit, *(self._tensor(scope, value) for each in reads.values() for value in each)])
        for source, resolved, repeats in trips:
            inner = _Scope(Graph(source, None if source in seen else (scope.graph, op)), resolved)
            seen.add(source)
            for value in reads[source]:
                _borrow(inner, value, scope.tensors[value])
            inner.graph.inputs = [self._tensor(inner, value) for value in source.inputs]
            _size_inputs(inner.graph, op.kind, explicit)
            self._fill(inner)
            if op.kind == "Loop":
                _share_carried(inner.graph)
            bodies.append(Body(inner.graph, repeats))
        op.bodies = bodies

    def _reads(self, body: ir.Graph) -> list[ir.Value]:
        """What a subgraph takes from the graph around it, its own weights included."""
        weights = (value for graph in (body, *body.subgraphs()) for value in graph.initializers.values())
        return [*self._source.shapes.outer_values(body), *filter(self._source.weights.__contains__, weights)]

    def _mark_outputs(self, op: Op, *, data_dependent: bool) -> None:
        constant = self._folds and is_foldable(op)
        sized = ShapeInfo.FIXED if constant else ShapeInfo.HIDDEN if data_dependent else self._sized(op)
        for tensor in op.outputs:
            tensor.constant, tensor.sized = constant, sized

    def _sized(self, op: Op) -> ShapeInfo:
        """As far as ONNX's own shape inference sees, which follows names but computes nothing with them."""
        if op.kind in ("Shape", "Size"):
            return ShapeInfo.FIXED
        if op.bodies:
            results = (tensor.sized for body in op.bodies for tensor in (*body.graph.inputs, *body.graph.outputs))
            return ShapeInfo.HIDDEN if op.kind == "Loop" else max(results, default=ShapeInfo.FIXED)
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


def _borrow(inner: _Scope, value: ir.Value, outer: Tensor) -> None:
    graph = inner.graph
    tensor = inner.tensors[value] = outer.like()
    tensor.values, tensor.implicit = outer.values, value.graph is not graph.source
    graph.borrowed[tensor] = outer
    if tensor.constant:
        graph.weights[tensor] = None


def _size_inputs(body: Graph, kind: str, fed: Sequence[Tensor]) -> None:
    """A Scan passes its shapes on to its body. A Loop's may change, so only what the body declares is known."""
    if kind == "Scan":
        for tensor, outer in zip(body.inputs, fed, strict=False):
            tensor.sized = outer.sized
    else:
        for tensor, value in zip(body.inputs, body.source.inputs, strict=True):
            tensor.sized = _declared_size(value)


def _share_carried(body: Graph) -> None:
    """A Loop's body copies neither an input that it hands on (allocation_planner.cc) nor a sequence that it extends."""
    for op in body.ops:
        if op.kind == "Identity" and op.output.is_output and not op.inputs[0].producer:
            op.kind = HANDED_ON
        elif op.kind == "SequenceInsert" and op.output.is_output and op.inputs[0] in body.inputs:
            op.output.shape = op.inputs[1].shape
