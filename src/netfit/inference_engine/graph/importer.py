"""From an ONNX model and the shapes of its inputs to the engine's graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from netfit.errors import SettingError
from netfit.formats.onnx.shapes import Info, Resolved, Shapes, Unknown
from netfit.formats.onnx.weights import Weight
from netfit.inference_engine.graph.fusion import fuse
from netfit.inference_engine.graph.half import HALF, conversion, narrowed, widened
from netfit.inference_engine.graph.node import Node, UnsupportedError
from netfit.inference_engine.graph.operator_cuts import cuts_of
from netfit.inference_engine.graph.operators import Feed, Fetch, Graph, Operator, OrtFallback, Reshape, same_slices
from netfit.inference_engine.graph.order import min_peak_order
from netfit.inference_engine.graph.ort_node import (
    EMBEDDED_BYTES,
    OrtNode,
    Port,
    name_of,
    reads,
    with_subgraphs,
)
from netfit.inference_engine.graph.ort_scratch import scratch_bytes
from netfit.inference_engine.graph.patterns import PATTERNS
from netfit.inference_engine.graph.rules import RESHAPES, RULES
from netfit.inference_engine.graph.size_operands import has_unknown_size_operand, takes_sizes_from_data
from netfit.inference_engine.graph.tensors import FLOAT, Tensor
from netfit.inference_engine.graph.unplanned import Unplanned, peak_bytes
from netfit.shapes import Shape
from netfit.tiling.analysis import AxisRole, Cuts, Layouts
from netfit.tiling.analysis.cuts import used_results

_ROWS = (AxisRole.ROWS, AxisRole.TOKENS, AxisRole.QUERIES)
_VARIADIC = ("Concat", "Einsum", "Max", "Mean", "Min", "Sum")
"""ONNX Runtime crashes on a gap among the inputs of these, and hangs on a convolution's empty filters."""


def import_graph(model: ir.Model, shapes: Shapes, sizes: Mapping[str, Shape]) -> Graph:
    return _Importer(model, shapes, sizes).graph()


class _Importer:
    def __init__(self, model: ir.Model, shapes: Shapes, sizes: Mapping[str, Shape]) -> None:
        self.model, self.shapes = model, shapes
        self.fed = [value for value in model.graph.inputs if not value.is_initializer()]
        self.resolved = _resolved(shapes, sizes)
        self.cuts = Cuts(model, self.resolved)
        self.layouts = Layouts(self.cuts)
        self.unknown = list(self.resolved.unknown)
        self.tensors: dict[ir.Value, Tensor] = {}
        self.copies: dict[Tensor, Tensor] = {}
        """Of each tensor of four axes, the one that lies the other way."""
        self.operators: list[Operator] = []
        self.deferred: list[ir.Node] = []
        """Nodes that make or follow from what no arena can hold. They run last."""
        self.deferred_values = {value for value in self.fed if not self._fits_arena(value)}

    def graph(self) -> Graph:
        inputs = {str(value.name): self._tensor(value) for value in self.fed if value in self.resolved.info}
        for node in self.model.graph:
            self._add(node)
        outputs = list(dict.fromkeys(self.model.graph.outputs))
        self.deferred_values.update(value for value in outputs if not self._fits_arena(value))
        placed = {str(value.name): self._tensor(value) for value in outputs if value not in self.deferred_values}
        self.operators += [Fetch(name, "Output", (x,), (), cuts=same_slices(x, 1)) for name, x in placed.items()]
        if fetched := [value for value in outputs if value in self.deferred_values]:
            self.operators.append(self._unplanned(fetched))
        feeds = [Feed(name, "Input", (), (tensor,), cuts=same_slices(tensor, 0)) for name, tensor in inputs.items()]
        return Graph(
            min_peak_order(fuse(_needed([*feeds, *self.operators]))),
            {str(value.name): self._declared(value) for value in self.fed if value.name in inputs},
            {str(value.name): self._declared(value) if value.name in placed else None for value in outputs},
            sum(len(graph) + len(graph.initializers) for graph in self.model.graphs()),
            tuple(map(str, self.unknown)),
        )

    def _fits_arena(self, value: ir.Value) -> bool:
        """Whether it is a tensor of a known size, and of a type that NumPy has by itself."""
        info, open_sets = self.resolved.info.get(value), (self.resolved.unsure, self.resolved.bounded)
        if info is None or info.dtype is None or info.items is not None or not info.complete:
            return False
        return (
            not isinstance(value.type, ir.SequenceType | ir.OptionalType)
            and self._dtype(value).isbuiltin == 1
            and self._dtype(value).kind in "biuf"
            and not any(value in each for each in open_sets)
        )

    def _dtype(self, value: ir.Value) -> np.dtype[Any]:
        dtype = self.resolved.info.get(value, Info()).dtype
        return dtype.numpy() if dtype else FLOAT

    def _tensor(self, value: ir.Value) -> Tensor:
        if value not in self.tensors:
            info = self.resolved.info.get(value, Info())
            source, shape = value.const_value if value.is_initializer() else None, tuple(info.shape or ())
            if source is None and info.values is not None:
                source = ir.Tensor(info.values)
            tensor = widened(Tensor(str(value.name), shape, self._dtype(value), source))
            if tensor.dtype == FLOAT and self.layouts.is_image(value):
                tensor = tensor.laid_out(image=True)
            elif source is None and len(shape) > 1:
                roles = (axis for axis, role in enumerate(self.layouts.of(value)[:-1]) if role in _ROWS)
                tensor = replace(tensor, row_axis=next(roles, len(shape) - 2))
            self.tensors[value] = tensor
        return self.tensors[value]

    def _add(self, node: ir.Node) -> None:
        results = used_results(node)
        if node.op_type in _VARIADIC and None in node.inputs:
            raise SettingError(f"node {name_of(node)} ({node.op_type}) has a missing input; export the model again")
        filters = (value.const_value for value in node.inputs if value and "Conv" in node.op_type)
        if any(each is not None and not each.size for each in filters):
            raise SettingError(f"node {name_of(node)} ({node.op_type}) has empty filters; export the model again")
        follows = not self.deferred_values.isdisjoint(reads(node))
        unsure = _stops_when_told(node) or any(
            has_unknown_size_operand(each, self.resolved.info) for each in with_subgraphs(node)
        )
        if unsure and not follows and self.resolved.unsure.isdisjoint(results):
            self.unknown += [Unknown(value, node, ()) for value in results[-1:]]
        if follows or unsure or node.op_type == "Optional" or not all(map(self._fits_arena, results)):
            self.deferred.append(node)
            self.deferred_values.update(node.outputs)
        elif not all(self._tensor(value).source for value in results) and not self._pass_through(node, results):
            for op in self._convert(node) or self._ort_fallback(node, results):
                self._append(op if op.cuts or not op.nodes else replace(op, cuts=cuts_of(op, self.cuts, self._tensor)))

    def _declared(self, value: ir.Value) -> Tensor:
        """A tensor for the value, of the type that the model gives it."""
        return narrowed(self._tensor(value)) if self._dtype(value) == HALF else self._tensor(value)

    def _for_onnx_runtime(self, value: ir.Value) -> Tensor:
        """The same, filled."""
        tensor = self._declared(value)
        if tensor is not self._tensor(value) and tensor.source is None:
            self.operators.append(conversion(self._tensor(value), tensor))
        return tensor

    def _append(self, op: Operator) -> None:
        """With a copy before or after it, for each tensor that does not lie as its kernel needs."""
        wanted, made_image = op.layouts()
        inputs = tuple(map(self._laid_out, op.inputs, wanted))
        made = tuple(
            each.laid_out(image=bool(made_image)) if _differs(each, made_image) else each for each in op.outputs
        )
        self.operators.append(
            op if (inputs, made) == (op.inputs, op.outputs) else replace(op, inputs=inputs, outputs=made)
        )
        for result, copy in zip(op.outputs, made, strict=True):
            if copy is not result:
                self.copies[result] = copy
                self.operators.append(_layout_copy(copy, result))

    def _laid_out(self, tensor: Tensor, image: bool | None) -> Tensor:
        """A copy that turns out to be needless is dropped later."""
        if not _differs(tensor, image):
            return tensor
        if tensor not in self.copies:
            self.copies[tensor] = tensor.laid_out(image=bool(image))
            if tensor.source is None:
                self.operators.append(_layout_copy(tensor, self.copies[tensor]))
        return self.copies[tensor]

    def _pass_through(self, node: ir.Node, results: Sequence[ir.Value]) -> bool:
        """Give the result its input's tensor, if the node only renames that or reshapes a constant."""
        if node.domain or not node.inputs or node.inputs[0] is None or results != [node.outputs[0]]:
            return False
        source, result = self._tensor(node.inputs[0]), self._tensor(results[0])
        copies = node.op_type in ("Identity", "Cast", *RESHAPES) or (node.op_type == "Dropout" and not _trains(node))
        copies = copies or (node.op_type == "Expand" or self._keeps_order(node))
        rounds = self._dtype(results[0]) == HALF != self._dtype(node.inputs[0])
        if not copies or rounds or (source.dtype, source.elements) != (result.dtype, result.elements):
            return False
        if source.shape == result.shape:
            self.tensors[results[0]] = source
        elif isinstance(source.source, Weight):
            self.tensors[results[0]] = replace(result, source=source.source.reshaped(result.shape))
        elif source.source is not None:
            self.tensors[results[0]] = replace(result, source=ir.Tensor(source.source.numpy().reshape(result.shape)))
        return self.tensors[results[0]] is not result

    def _keeps_order(self, node: ir.Node) -> bool:
        """Whether it is a Slice that steps forward."""
        steps = self.resolved.info[node.inputs[4]].values if len(node.inputs) > 4 and node.inputs[4] else np.ones(1)
        return node.op_type == "Slice" and steps is not None and bool((steps > 0).all())

    def _convert(self, node: ir.Node) -> list[Operator]:
        """As the end of a pattern of nodes if it is one, and otherwise by its own rule."""
        given = Node(node, self.model.opset_imports.get("", 1), self._tensor)
        rules = [] if node.domain else [*PATTERNS.get(node.op_type, ()), RULES.get(node.op_type)]
        for rule in filter(None, rules):
            with contextlib.suppress(UnsupportedError):
                return list(rule(given)) if given.is_well_formed() else []
        return []

    def _ort_fallback(self, node: ir.Node, results: Sequence[ir.Value]) -> Iterator[Operator]:
        read = {value: self._for_onnx_runtime(value) for value in reads(node)}
        embedded = {
            value: tensor.source
            for value, tensor in read.items()
            if tensor.source is not None and (tensor.size <= EMBEDDED_BYTES or not self._fits_arena(value))
        }
        inputs = {value: tensor for value, tensor in read.items() if value not in embedded}
        types = {value: Port(ir.TensorType(ir.DataType.from_numpy(x.dtype)), x.shape) for value, x in inputs.items()}
        infos, inner = self.resolved.info, list(with_subgraphs(node))[1:]
        unused = (value for each in (node, *inner) for value in each.outputs if value not in results)
        made = {value: self._declared(value) for value in results}
        yield OrtFallback(
            name_of(node),
            node.op_type,
            tuple(inputs.values()),
            tuple(made.values()),
            nodes=(node,),
            call=OrtNode(node, self.model, types, embedded, results),
            inner_bytes=sum(infos[value].size for value in unused if value in infos)
            + max((scratch_bytes(each, infos) for each in inner), default=0),
        )
        yield from (conversion(x, self._tensor(value)) for value, x in made.items() if x is not self._tensor(value))

    def _unplanned(self, fetched: Sequence[ir.Value]) -> Unplanned:
        wanted, nodes = set(fetched), []
        for node in reversed(self.deferred):
            if not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(reads(node))
        nodes.reverse()
        read = dict.fromkeys(value for node in nodes for value in reads(node))
        values = [value for value in read if value not in self.deferred_values and not value.is_initializer()]
        return Unplanned(
            name_of(nodes[0]) if nodes else "inputs",
            nodes[0].op_type if len(nodes) == 1 else f"{len(nodes)} nodes",
            tuple(self._laid_out(self._for_onnx_runtime(value), False) for value in values),
            (),
            nodes=nodes,
            model=self.model,
            shapes=self.shapes,
            values=values,
            fed=[value for value in self.fed if value in self.deferred_values],
            fetched=fetched,
            least_bytes=peak_bytes(nodes, fetched, self.resolved.info, {}),
        )


def _differs(tensor: Tensor, image: bool | None) -> bool:
    return image is not None and tensor.is_image != image and len(tensor.shape) == 4 and tensor.dtype == FLOAT


def _layout_copy(source: Tensor, target: Tensor) -> Reshape:
    return Reshape(source.name, "Layout", (source,), (target,), cuts=same_slices(source, 1))


def _resolved(shapes: Shapes, sizes: Mapping[str, Shape]) -> Resolved:
    """Nothing is known if an input is a sequence or an optional, or if a size that comes as data misleads the rules."""
    if sizes.keys() < shapes.inputs.declared.keys():
        return Resolved()
    try:
        return shapes.resolve(sizes)
    except SettingError:
        if not takes_sizes_from_data(shapes.graph):
            raise
        return Resolved()


def _trains(dropout: ir.Node) -> bool:
    mode = dropout.inputs[2] if len(dropout.inputs) > 2 else None
    return mode is not None and (mode.const_value is None or bool(mode.const_value.numpy().any()))


def _stops_when_told(node: ir.Node) -> bool:
    """Whether it is a Loop that stacks a result from each trip; its shape rule gives only the most trips."""
    return node.op_type == "Loop" and len(node.outputs) > len(node.inputs) - 2


def _needed(operators: Sequence[Operator]) -> list[Operator]:
    """Without the operators that no output depends on."""
    wanted: set[Tensor] = set()
    kept = []
    for op in reversed(operators):
        if not op.outputs or not wanted.isdisjoint(op.outputs):
            kept.append(op)
            wanted.update(op.inputs)
    return kept[::-1]
