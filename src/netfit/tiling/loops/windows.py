"""A region run on a window that slides along its axis.

A piece is the region's own nodes, unchanged, on inputs that are shorter by a whole number of grains. The window starts
at the tensors' first index and stops at their last, so the nodes' own padding is right at both ends. Near an inner end
the padding spoils some results: those are the halo, and are taken from a neighbouring piece.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from netfit.tiling.analysis import Cuts, Dependency, Region
from netfit.tiling.analysis.cuts import used_results
from netfit.units import round_up


class Along(NamedTuple):
    """A tensor's axis that is cut, and how many of its indices go to one of the region's."""

    axis: int
    rate: Fraction

    @classmethod
    def of(cls, dependency: Dependency) -> Along:
        return cls(dependency.axis, Fraction(dependency.stride, dependency.up))


class Wiring(NamedTuple):
    """What changes around a region's nodes. Each key is a node's place among them, and an input's or output's place."""

    slices: Mapping[tuple[int, int], Along]
    """The inputs from outside of which a piece takes a window."""
    sizes: Mapping[tuple[int, int], Along]
    """The inputs that hold the length of the axis, at the entry `Along.axis`."""
    results: Mapping[tuple[int, int], Along]
    """The outputs that are read outside."""


class Window:
    """A `Region` of nodes that need not know where a piece lies, with the halo that they need."""

    def __init__(self, cuts: Cuts, last: ir.Node, axis: int) -> None:
        self._cuts, result = cuts, used_results(last)[0]
        self.region = Region(cuts, result, axis)
        self.length = self.length_of(result, axis)
        self._before = self._after = 0

    @classmethod
    def of(cls, cuts: Cuts, nodes: Sequence[ir.Node], axis: int) -> Window | None:
        """Over `nodes`, which are in running order; None if any of them cannot be cut."""
        if axis not in cuts.of(nodes[-1]):
            return None
        window = cls(cuts, nodes[-1], axis)
        return window if all(map(window.prepend, reversed(nodes))) else None

    @property
    def halo(self) -> tuple[int, int]:
        """The indices that are spoilt at a window's start, in whole grains, and at its end."""
        return round_up(self._before, self.region.grain), self._after

    def length_of(self, value: ir.Value, axis: int) -> int:
        return (self._cuts.shape(value) or ())[axis]

    def kept(self, node: ir.Node) -> list[ir.Value]:
        """Those of a node's results that something outside the region reads."""
        inside = self.region.nodes
        return [
            value
            for value in node.outputs
            if value.is_graph_output() or any(use.node not in inside for use in value.uses())
        ]

    def prepend(self, node: ir.Node) -> bool:
        """As `Region.prepend`."""
        wanted = self.region.wanted(node)
        cut = wanted and self._cuts.of(node).get(wanted.axis)
        if not cut or cut.positional:
            return False
        sliced = [(source, read) for source, read in zip(node.inputs, cut.reads, strict=True) if source and read]
        results = used_results(node)
        if not all(self._is_addressable(value) for value in (*results, *(source for source, _ in sliced))):
            return False
        self.region.prepend(node, kept=self.kept(node))
        made = self.region.made[results[0]]
        for value, read in [(results[0], made), *((source, made.then(read)) for source, read in sliced)]:
            last_inside = (self.length_of(value, read.axis) * read.up - 1 - read.after) // read.stride
            self._before = max(self._before, -(-read.before // read.stride))
            self._after = max(self._after, self.length - 1 - last_inside)
        return True

    def wiring(self) -> Wiring:
        made, slices, sizes, results = self.region.made, {}, {}, dict[tuple[int, int], Along]()
        for place, (node, cut) in enumerate(reversed(self.region.nodes.items())):
            own = made[used_results(node)[0]]
            for position, (source, read) in enumerate(zip(node.inputs, cut.reads, strict=True)):
                if read and source not in made:
                    slices[place, position] = Along.of(own.then(read))
            if cut.size_operand:
                sizes[place, cut.size_operand.position] = Along.of(own)._replace(axis=cut.size_operand.entry)
            results |= {(place, node.outputs.index(value)): Along.of(own) for value in self.kept(node)}
        return Wiring(slices, sizes, results)

    def _is_addressable(self, value: ir.Value) -> bool:
        """Gather takes no type that is packed, nor the 8-bit floats."""
        dtype = self._cuts.resolved.info[value].dtype
        return dtype is not None and dtype <= ir.DataType.BFLOAT16
