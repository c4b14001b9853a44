"""Several nodes cut together, so that the tensors between them exist only a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from netfit.tiling.analysis.cuts import Cuts, used_results
from netfit.tiling.analysis.dependency import Cut, Dependency


class Region:
    """Grows backwards from one axis of a result. Every dependency is of an index along that axis."""

    def __init__(self, cuts: Cuts, result: ir.Value, axis: int) -> None:
        self._cuts = cuts
        self.nodes: dict[ir.Node, Cut] = {}
        """The last node first."""
        self.made: dict[ir.Value, Dependency] = {}
        """The part of each of its nodes' results that a piece needs."""
        self.reads: dict[ir.Value, Dependency | None] = {result: Dependency(axis)}
        """What a piece needs of each tensor from outside: None for the whole, or for slices that do not agree."""
        self.grain = 1
        """A piece that starts at a multiple of this starts at a whole index of every tensor."""

    @classmethod
    def of(cls, cuts: Cuts, nodes: Sequence[ir.Node], axis: int) -> Region | None:
        """`nodes`, in running order, cut along an axis of the last one's result; None if any of them cannot be."""
        region = cls(cuts, used_results(nodes[-1])[0], axis)
        return region if all(map(region.prepend, reversed(nodes))) else None

    def wanted(self, node: ir.Node) -> Dependency | None:
        """The one slice of its results that the region needs; None if it needs none, or the whole."""
        wanted = [self.reads[value] for value in node.outputs if value in self.reads]
        joined = wanted[0] if wanted else None
        for each in wanted[1:]:
            joined = joined and each and joined.union(each)
        return joined

    def prepend(self, node: ir.Node, *, kept: Collection[ir.Value] = ()) -> bool:
        """Take in a node whose readers in the region are all in it by now. False, and no change, if it cannot be cut.

        Of the results in `kept`, which are also read outside, the pieces must together make the whole.
        """
        wanted = self.wanted(node)
        cut = wanted and self._cuts.of(node).get(wanted.axis)
        if not wanted or not cut:
            return False
        if kept:
            wanted = wanted.union(Dependency.scaled(wanted.axis, wanted.stride, wanted.up)) or wanted
        self.nodes[node] = cut
        for value in used_results(node):
            self.reads.pop(value, None)
            self.made[value] = wanted
        for source, read in zip(node.inputs, cut.reads, strict=True):
            if source is not None:
                self._read(source, read and wanted.then(read))
        return True

    def _read(self, source: ir.Value, read: Dependency | None) -> None:
        known = self.reads.get(source, read)
        self.reads[source] = known and read and known.union(read)
        if read:
            self.grain = math.lcm(self.grain, read.up)
