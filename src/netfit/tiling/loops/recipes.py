"""A chosen loop as plain data, and the check that it is right at the model's other sizes too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from netfit.tiling.loops.partition import Choice
from netfit.tiling.loops.probes import Probe, Probes, Product
from netfit.tiling.loops.windows import Along, Window, Wiring


class Tensor(NamedTuple):
    """What holds of a tensor at every size."""

    dtype: ir.DataType
    lengths: Sequence[Product | None]

    def fixed(self, axis: int) -> int | None:
        """An axis's length, if it never changes."""
        length = self.lengths[axis]
        return length.factor if length and not length.dimensions else None


class Recipe(NamedTuple):
    """All that writing one loop takes. It names no node, so it serves for any copy of the graph."""

    places: Sequence[int]
    wiring: Wiring
    sources: Mapping[tuple[int, int], Tensor]
    """With the keys of `wiring.slices`."""
    sizes: Mapping[tuple[int, int], int]
    """How many entries each of `wiring.sizes` has."""
    results: Mapping[tuple[int, int], Tensor]
    step: int
    grain: int
    halo: tuple[int, int]
    window: int
    """The least length of a piece of the first of `sources`. How much longer that tensor is decides the trips."""
    trips: int
    """At the job's size."""


def make_recipe(choice: Choice, nodes: Sequence[ir.Node], probes: Probes) -> tuple[Recipe, set[str]]:
    """`nodes` are the whole graph's. Also returns the free dimensions at whose other sizes the loop would be wrong."""
    cuts, axis = probes.given.cuts, choice.span.axis
    members = [nodes[place] for place in choice.span.places]
    window = Window.of(cuts, members, axis)
    assert window is not None, "a span is found by growing this same window"
    wiring, grain = window.wiring(), window.region.grain
    dropped = (window.length - choice.step - sum(window.halo)) // grain * grain

    def described(value: ir.Value) -> Tensor:
        info = cuts.resolved.info[value]
        lengths = [probes.product(value, each) for each in range(len(info.shape or ()))]
        return Tensor(info.dtype or ir.DataType.FLOAT, lengths)

    source, along = _gauge(members, wiring)
    recipe = Recipe(
        choice.span.places,
        wiring,
        {key: described(input_at(members, key)) for key in wiring.slices},
        {key: window.length_of(input_at(members, key), 0) for key in wiring.sizes},
        {key: described(members[key[0]].outputs[key[1]]) for key in wiring.results},
        choice.step,
        grain,
        window.halo,
        window.length_of(source, along.axis) - int(dropped * along.rate),
        -(-dropped // choice.step) + 1,
    )
    wrong = [probe.changed for probe in probes.others if not _holds(recipe, members, axis, probes.given, probe)]
    return recipe, set(min(wrong, key=len, default=()))


def input_at(members: Sequence[ir.Node], key: tuple[int, int]) -> ir.Value:
    """The input that a key of `Wiring` stands for."""
    value = members[key[0]].inputs[key[1]]
    assert value is not None, "a cut reads only inputs that are given"
    return value


def _gauge(members: Sequence[ir.Node], wiring: Wiring) -> tuple[ir.Value, Along]:
    key, along = next(iter(wiring.slices.items()))
    return input_at(members, key), along


def _holds(recipe: Recipe, members: Sequence[ir.Node], axis: int, given: Probe, probe: Probe) -> bool:
    ends = [input_at(members, key) for key in (*recipe.sources, *recipe.sizes)]
    ends += [members[place].outputs[position] for place, position in recipe.results]
    if any(len(probe.cuts.shape(value) or ()) != len(given.cuts.shape(value) or ()) for value in ends):
        return False
    source, along = _gauge(members, recipe.wiring)
    spare = (probe.cuts.shape(source) or ())[along.axis] - recipe.window
    dropped = spare // int(recipe.grain * along.rate) * recipe.grain
    if dropped <= 0:
        return True  # The one piece is the whole.
    window = Window.of(probe.cuts, members, axis)
    if window is None or window.wiring() != recipe.wiring or recipe.grain % window.region.grain:
        return False
    before, after = window.halo
    return before <= recipe.halo[0] and recipe.halo[0] + recipe.step + after <= window.length - dropped
