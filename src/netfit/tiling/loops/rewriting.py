"""From a model and a limit to the model with its loops."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from netfit.formats.onnx.inputs import Inputs, declared_dims
from netfit.shapes import Shape
from netfit.tiling.analysis import AxisRole, Layouts
from netfit.tiling.analysis.cuts import used_results
from netfit.tiling.loops.emitter import fresh_names
from netfit.tiling.loops.lifetimes import Lifetimes
from netfit.tiling.loops.partition import Choice, Partitioner
from netfit.tiling.loops.probes import Probes
from netfit.tiling.loops.recipes import Recipe, make_recipe
from netfit.tiling.loops.scans import ScanWriter
from netfit.tiling.loops.shape_folding import fold_shapes, remove_unused
from netfit.tiling.loops.weights import place_weights


class Loop(NamedTuple):
    """One Scan of a tiled model, at the job's size."""

    along: AxisRole
    trips: int
    nodes: int


class Obstacle(NamedTuple):
    """The largest tensor that stays whole where a tiled model holds most."""

    name: str
    shape: Shape
    size: int
    reason: str


class Tiled(NamedTuple):
    model: ir.Model
    """It shares its weights with the original, and is the original if there are no loops."""
    loops: Sequence[Loop]
    fixed: Mapping[str, int]
    """The free dimensions that it takes at one size only."""


class _MustFixError(Exception):
    """A loop is right only at the job's size of some free dimensions."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names


class Tiler:
    """Tiles one model of opset 11 or later for one set of input shapes. The model is left untouched."""

    def __init__(
        self, model: ir.Model, inputs: Mapping[str, Shape], bounds: Mapping[str, Shape], fixed: Collection[str] = ()
    ) -> None:
        self._original, self._inputs, self._bounds, self._model = model, inputs, bounds, model.clone()
        sizes = Inputs(model.graph).sizes(inputs)
        self._fix(fixed)
        probes = Probes(self._model, inputs, bounds)
        self._fixed = {name: size for name, size in sizes.items() if name not in probes.varied}
        self._fix(self._fixed)
        _declare_outputs(self._model.graph, probes)
        fold_shapes(self._model, probes)
        self._probes = Probes(self._model, inputs, bounds)
        self.partitioner = _partitioner(self._model.graph, self._probes, nesting=True)
        self._fixing = functools.cache(lambda names: Tiler(model, inputs, bounds, {*self._fixed, *names}))

    def tile(self, limit: int) -> Tiled:
        """The quickest loops that keep the tensors within `limit` bytes, or as near to that as can be."""
        try:
            return self._tile(limit)
        except _MustFixError as error:
            return self._fixing(frozenset(error.names)).tile(limit)

    def obstacle(self) -> Obstacle | None:
        """What keeps the tensors from taking less than they do at the lowest limit."""
        return _obstacle(self.partitioner.obstacle(), self.partitioner.lives)

    def _fix(self, names: Collection[str]) -> None:
        """A runtime then refuses another size, where it might have given a wrong result."""
        for value in self._model.graph.inputs:
            if (shape := self._inputs.get(str(value.name))) is not None:
                dims, own = declared_dims(value), value.shape or shape
                fixed = [dims is None or dims[axis] in names for axis in range(len(shape))]
                value.shape = ir.Shape([shape[axis] if each else own[axis] for axis, each in enumerate(fixed)])

    def _tile(self, limit: int) -> Tiled:
        partition = self.partitioner.partition(limit)
        if not partition.loops:
            return Tiled(self._original, (), {})
        recipes, loops = _recipes(partition.loops, self._model.graph, self._probes)
        model = self._model.clone()
        bodies = _write(model, model.graph, recipes)
        pairs = zip(bodies, partition.loops, strict=True)
        if nested := {body: loop.inner_limit for body, loop in pairs if loop.inner_limit is not None}:
            probes, plans = Probes(model, self._inputs, self._bounds), {}
            if unchecked := self._probes.varied - probes.varied:
                raise _MustFixError(unchecked)
            for body, inner_limit in nested.items():
                inner = _partitioner(body, probes, nesting=False).partition(inner_limit)
                plans[body], inner_loops = _recipes(inner.loops, body, probes)
                loops += inner_loops
            for body, plan in plans.items():
                _write(model, body, plan)
        for graph in (*bodies, model.graph):
            remove_unused(graph)
        place_weights(model)
        return Tiled(model, loops, self._fixed)


def _declare_outputs(graph: ir.Graph, probes: Probes) -> None:
    """ONNX's checker wants a type and a rank for each, which a runtime does not."""
    for value in graph.outputs:
        info = probes.given.cuts.resolved.info[value]
        if value.shape is None and info.shape is not None and info.dtype and info.items is None:
            value.dtype, value.shape = info.dtype, ir.Shape([None] * len(info.shape))


def _partitioner(graph: ir.Graph, probes: Probes, *, nesting: bool) -> Partitioner:
    return Partitioner(Lifetimes(probes.given.cuts, graph), probes.typical, nesting=nesting)


def _recipes(choices: Sequence[Choice], graph: ir.Graph, probes: Probes) -> tuple[list[Recipe], list[Loop]]:
    nodes, layouts, recipes, loops = list(graph), Layouts(probes.given.cuts, graph), [], []
    for choice in choices:
        recipe, wrong_for = make_recipe(choice, nodes, probes)
        if wrong_for:
            raise _MustFixError(wrong_for)
        role = layouts.of(used_results(nodes[choice.span.last])[0])[choice.span.axis]
        recipes.append(recipe)
        loops.append(Loop(role, recipe.trips, len(recipe.places)))
    return recipes, loops


def _write(model: ir.Model, graph: ir.Graph, recipes: Sequence[Recipe]) -> list[ir.Graph]:
    """Returns the loops' bodies."""
    nodes, names, bodies = list(graph), fresh_names(model), []
    for recipe in recipes:
        writer = ScanWriter(graph, [nodes[place] for place in recipe.places], recipe, names)
        writer.write()
        bodies.append(writer.body)
    model.graph.sort()
    return bodies


def _obstacle(value: ir.Value | None, lives: Lifetimes) -> Obstacle | None:
    if value is None:
        return None
    nodes = [*value.consumers(), value.producer()]
    uncut = next((node for node in nodes if node is not None and not lives.cuts.of(node)), None)
    if value.is_graph_input() or value.is_graph_output():
        reason = f"it is an {'input' if value.is_graph_input() else 'output'} of the model"
    elif uncut is not None:
        reason = f"{uncut.op_type} (node {uncut.name or uncut.outputs[0].name}) has no cut"
    else:
        reason = "no one cut serves both what makes it and what reads it"
    return Obstacle(str(value.name), lives.cuts.resolved.info[value].shape or (), lives.size(value), reason)
