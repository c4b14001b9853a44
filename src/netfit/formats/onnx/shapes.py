"""Every tensor's shape and type for given input sizes.

Rules are applied to numbers, not to symbols, since a symbolic rule must assume that slices are in range and that
shapes agree. Each answer is remembered, so repeated blocks and whatever a new size leaves unchanged cost nothing.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from netfit.errors import SettingError
from netfit.formats.onnx import control_flow
from netfit.formats.onnx.folding import attribute_values
from netfit.formats.onnx.inputs import Inputs, declared_dims
from netfit.formats.onnx.reader import root_cause
from netfit.formats.onnx.resolved import Resolved, Unknown
from netfit.formats.onnx.rules import OPEN, Info, Rules, constant_info
from netfit.shapes import InputSpec, Shape
from netfit.units import format_names, format_shape

__all__ = ["Info", "Resolved", "Shapes", "Unknown"]

ANY = "*"
"""In `bounds`, stands for every tensor that is not named."""

_REMEMBERED = 200_000
_MOST_FOLLOWED = 50_000
"""Nodes of subgraphs, over all trips. Past it a size that changes from trip to trip counts as open."""


class Shapes:
    """Answers for one model, which must not change meanwhile. The model itself is left untouched."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self.inputs = Inputs(model.graph)
        self._rules = Rules(model.opset_imports)
        self._constants = {
            value: constant_info(value.const_value)
            for graph in model.graphs()
            for value in graph.initializers.values()
            if value.const_value is not None
        }
        kinds: dict[Hashable, int] = {}
        self._kinds = {node: kinds.setdefault(_kind(node), len(kinds)) for node in model.graph.all_nodes()}
        self._answers: dict[Hashable, list[Info]] = {}
        self.outer_values = functools.cache(outer_values)

    def bind(self, batch: int | None = None, spec: InputSpec | None = None) -> dict[str, Shape]:
        """Each input's full shape, from the batch and the `input` setting."""
        return self.inputs.bind(batch, spec)

    def resolve(self, shapes: Mapping[str, Shape], bounds: Mapping[str, Shape] | None = None) -> Resolved:
        """`bounds` gives, by a tensor's name, its largest shape, or one number for each of its open axes."""
        if len(self._answers) > _REMEMBERED:
            self._answers.clear()
        result = Resolved(dict(self._constants))
        for value in self.graph.inputs:
            if value.name in shapes:
                result.info[value] = Info(value.dtype, tuple(shapes[str(value.name)]))
        _Walk(self, result, self.inputs.sizes(shapes), bounds or {}).graph(self.graph)
        return result

    def constants(self, graph: ir.Graph) -> dict[ir.Value, Info]:
        """The initializers of one graph or subgraph."""
        return {value: self._constants[value] for value in graph.initializers.values() if value in self._constants}

    def infer(self, node: ir.Node, inputs: tuple[Info | None, ...]) -> list[Info]:
        """One node's outputs, remembered for all nodes of its kind."""
        key = self._kinds[node], inputs
        answer = self._answers.get(key)
        if answer is None:
            answer = self._answers[key] = self._rules.infer(node, inputs)
        return answer


def outer_values(body: ir.Graph) -> list[ir.Value]:
    """What a subgraph, or one inside it, reads from the graphs around it."""
    graphs = [body, *body.subgraphs()]
    read = (
        value for graph in graphs for values in (*(node.inputs for node in graph), graph.outputs) for value in values
    )
    return [value for value in dict.fromkeys(read) if value is not None and value.graph not in graphs]


def _kind(node: ir.Node) -> Hashable:
    attributes = tuple(
        (name, str(value)) for name, value in attribute_values(node).items() if not isinstance(value, ir.Graph)
    )
    has_tensor = any(attribute.type == ir.AttributeType.TENSOR for attribute in node.attributes.values())
    return node if has_tensor else (node.domain, node.op_type, len(node.outputs), attributes)


@dataclass
class _Walk:
    shapes: Shapes
    result: Resolved
    sizes: Mapping[str, int]
    bounds: Mapping[str, Shape]
    visits: Counter[ir.Graph] = field(default_factory=Counter)
    """How many nodes of each graph have been resolved, on all trips together."""

    def graph(self, graph: ir.Graph) -> None:
        self.visits[graph] += len(graph) + 1
        for node in graph:
            self._node(node)

    def _may_follow(self) -> bool:
        return self.visits.total() - self.visits[self.shapes.graph] < _MOST_FOLLOWED

    def _node(self, node: ir.Node) -> None:
        result = self.result
        inputs = tuple([None if value is None else result.info.get(value, Info()) for value in node.inputs])
        unsure = not result.unsure.isdisjoint(node.inputs)
        bounded = not result.bounded.isdisjoint(node.inputs)
        try:
            if not node.domain and node.op_type in control_flow.KINDS:
                walk = functools.partial(self._subgraph, node)
                outputs = control_flow.ControlFlow(node, result, walk, self._may_follow).outputs(inputs)
            else:
                outputs = self.shapes.infer(node, inputs)
        except SettingError:
            raise
        except Exception as error:  # The library's rules fail in many ways on what does not suit them.
            if not (unsure or bounded):
                raise _mismatch(node, inputs, error) from error
            outputs = [Info()] * len(node.outputs)
        blind = any(info is not None and info.shape is None for info in inputs) and unsure
        for value, info in zip(node.outputs, outputs, strict=True):
            if unsure:
                result.unsure.add(value)
            if bounded:
                result.bounded.add(value)
            result.info[value] = info if info.complete else self._settle(node, value, info, blind=blind)

    def _settle(self, node: ir.Node, value: ir.Value, info: Info, *, blind: bool) -> Info:
        """Size a tensor that its rule left open: by the file's own note, by the user's bound, or not at all."""
        shape, dtype = info.shape, info.dtype or value.dtype
        declared = declared_dims(value)
        if shape is None and declared is not None:
            shape = tuple(dim if isinstance(dim, int) else self.sizes.get(dim, OPEN) for dim in declared)
            if OPEN not in shape:
                return Info(dtype, shape)
        bound = self.bounds.get(str(value.name), self.bounds.get(ANY) if shape is not None else None)
        if bound is not None:
            self.result.bounded.add(value)
            return Info(dtype, _bounded(value, shape, bound))
        if value.uses() or value.is_graph_output():
            self.result.unsure.add(value)
            if not blind:
                self.result.unknown.append(Unknown(value, node, shape))
        return Info(dtype, shape and tuple(1 if size == OPEN else size for size in shape))

    def _subgraph(self, node: ir.Node, body: ir.Graph, inputs: Sequence[Info]) -> Resolved:
        """One trip through a subgraph of `node`, with an answer of its own."""
        outer, given = self.result, self.shapes.outer_values(body)
        inner = Resolved({value: outer.info.get(value, Info()) for value in given} | self.shapes.constants(body))
        inner.info.update(zip(body.inputs, inputs, strict=False))
        for marked, heirs in ((outer.unsure, inner.unsure), (outer.bounded, inner.bounded)):
            heirs.update(marked.intersection(given), () if marked.isdisjoint(node.inputs) else body.inputs)
        replace(self, result=inner).graph(body)
        return inner


def _bounded(value: ir.Value, shape: Shape | None, bound: Shape) -> Shape:
    if shape is None or len(bound) == len(shape):
        return bound
    if len(bound) != 1:
        raise SettingError(f"bound: {value.name} has {len(shape)} axes; give one number, or a shape with that many")
    return tuple(bound[0] if size == OPEN else size for size in shape)


def _mismatch(node: ir.Node, inputs: Sequence[Info | None], error: Exception) -> SettingError:
    shapes = format_names(format_shape(info.shape) for info in inputs if info and info.shape is not None)
    cause = getattr(error, "message", None) or root_cause(error)
    return SettingError(
        f"node {node.name or node.op_type} ({node.op_type}) cannot take {shapes or 'its inputs'}: {cause}; "
        "try the batch and input size that the model was made for, or export it again"
    )
