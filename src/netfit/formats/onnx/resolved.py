"""What is known of a graph's tensors once its inputs have sizes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from netfit.formats.onnx.rules import Info
from netfit.shapes import Shape


class Unknown(NamedTuple):
    """A tensor whose size cannot be worked out from the inputs' shapes, and that was given no bound."""

    value: ir.Value
    node: ir.Node
    shape: Shape | None
    """With -1 for each open axis; None if not even the rank is known."""

    def __str__(self) -> str:
        where = f"{self.node.op_type}, node {self.node.name or self.value.name}"
        cause = "cannot be worked out" if self.shape is None else "depends on the data"
        return f"the size of `{self.value.name}` {cause} ({where})"


class Trips(NamedTuple):
    """Successive runs of a subgraph whose tensors have the same shapes."""

    body: ir.Graph
    resolved: Resolved
    """Of the body's tensors, and of those that it reads from outside."""
    repeats: int | None = 1
    """None if the data decides, as it does for a branch that may not be taken."""


@dataclass
class Resolved:
    """The answer of `Shapes.resolve`."""

    info: dict[ir.Value, Info] = field(default_factory=dict)
    """Of every tensor; in a subgraph that may run, on its largest trip. An open axis without a bound counts as 1."""
    unknown: list[Unknown] = field(default_factory=list)
    unsure: set[ir.Value] = field(default_factory=set)
    """Tensors whose shapes follow from an unknown one."""
    bounded: set[ir.Value] = field(default_factory=set)
    """Tensors whose shapes follow from a bound, from the larger of two branches, or from a loop's most trips."""
    trips: dict[ir.Node, list[Trips]] = field(default_factory=dict)
    """For each If, Loop and Scan of this graph, the runs of its subgraphs in order."""

    def shape(self, value: ir.Value) -> Shape | None:
        """None if it is not known."""
        return None if value in self.unsure else self.info[value].shape

    def add_trips(self, node: ir.Node, trips: list[Trips]) -> None:
        """Record how a node's subgraphs run."""
        self.trips[node] = trips
        for each in sorted(trips, key=lambda each: sum(info.size for info in each.resolved.info.values())):
            self.info |= each.resolved.info
            self.unsure |= each.resolved.unsure
            self.bounded |= each.resolved.bounded
        self.unknown += {entry.value: entry for each in trips for entry in each.resolved.unknown}.values()
