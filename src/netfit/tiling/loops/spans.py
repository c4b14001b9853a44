"""The stretches of a graph that could become a loop, each with what it would hold and cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from netfit.tiling.analysis import Cuts, Region
from netfit.tiling.loops.lifetimes import Lifetimes
from netfit.tiling.loops.windows import Window

_REACH = 96
"""How many nodes back most loops may start. This keeps the search linear in the size of the graph."""
_FAR_REACHING = 8


class Figures(NamedTuple):
    """Lengths are along the axis that is cut, and sizes are in bytes."""

    length: int
    grain: int
    halo: int
    held: int
    """The whole tensors that are alive during the loop, its results among them."""
    inner: int
    """The most that the loop's body would hold if its one piece were the whole."""
    results: int
    joining: int
    """What is alive beside the pieces while they are joined."""
    outside: int
    """The most that is held at a node of the stretch that stays outside the loop."""
    copied: int
    reread: int
    """What every piece reads in full."""
    work: int
    members: int
    """Of the nodes in the loop."""
    leading: bool
    """Whether every result is cut along its first axis, so that pieces lie end to end."""
    brittle: bool
    """Whether it is known to be right at the job's sizes only, so that a free dimension would have to be fixed."""


class Span(NamedTuple):
    """The nodes from `first` to `last`. Those that are not in the loop run before or after it."""

    first: int
    last: int
    axis: int
    figures: Figures
    grown: Sequence[int]
    """The places of the loop's nodes from the last backwards; it may go on past `first`."""

    @property
    def places(self) -> Sequence[int]:
        return self.grown[: self.figures.members][::-1]


def find_spans(lives: Lifetimes, resized: Cuts | None) -> list[Span]:
    """In the order of their last nodes. `resized` are the cuts at other input sizes, if the model takes any."""
    ends = [
        place
        for place, node in enumerate(lives.nodes)
        if lives.is_seam(place) and lives.cuts.of(node) and not lives.minor.issuperset(lives.results[place])
    ]
    # The longest loops end where least is alive, in each part of the graph, or at its very end.
    part = -(-len(ends) // _FAR_REACHING) or 1
    parts = (ends[start : start + part] for start in range(0, len(ends), part))
    far = {*ends[-1:], *(min(reversed(each), key=lives.after.__getitem__) for each in parts)}
    return [
        span
        for last in ends
        for axis in lives.cuts.of(lives.nodes[last])
        for span in _Growth(lives, last, axis, resized).spans(0 if last in far else max(last - _REACH, 0))
    ]


class _Growth:
    """One loop, grown backwards a node at a time."""

    def __init__(self, lives: Lifetimes, last: int, axis: int, resized: Cuts | None) -> None:
        self._lives, self._last, self._axis = lives, last, axis
        self._window = Window(lives.cuts, lives.nodes[last], axis)
        self._grown: list[int] = []
        self._open = set(lives.results[last])
        """Read in slices, and made by a node that may yet join."""
        self._early: set[ir.Value] = set()
        """Read by a node that must run before the loop."""
        self._pieces: dict[ir.Value, int] = {}
        self._whole: set[ir.Value] = set()
        self._aside: dict[ir.Value, int] = {}
        self._held = self._joining = lives.after[last]
        self._inner = self._results = self._outside = self._indices = self._reread = self._work = 0
        self._leading, self._brittle = True, False
        self._resized = resized and Region(resized, lives.results[last][0], axis)
        self._drifting: set[ir.Value] = set()
        """Tensors that are read at another rate when the sizes change."""

    def spans(self, earliest: int) -> Iterator[Span]:
        lives, window = self._lives, self._window
        for place in range(self._last, earliest - 1, -1):
            node, results = lives.nodes[place], lives.results[place]
            if not self._open or window.length < 2 * (sum(window.halo) + window.region.grain):
                return
            joins = not self._open.isdisjoint(results) and self._early.isdisjoint(results) and window.prepend(node)
            self._open.difference_update(results)
            if not joins:
                self._leave(place)
                continue
            self._take(place)
            if lives.is_seam(place - 1) and self._pieces:
                yield Span(place, self._last, self._axis, self._figures(), self._grown)

    def _take(self, place: int) -> None:
        lives, region = self._lives, self._window.region
        node, results = lives.nodes[place], lives.results[place]
        self._grown.append(place)
        self._work += lives.work[place]
        for value in results:
            self._held -= self._own(value) if value in self._pieces else 0
            self._pieces[value] = lives.bytes(value)
            self._aside.pop(value, None)
        for value in self._window.kept(node):
            self._keep(value, region.made[value].axis)
        for source, read in zip(node.inputs, region.nodes[node].reads, strict=True):
            if source is not None:
                self._read(source, sliced=read is not None)
        self._inner = max(self._inner, sum(self._pieces.values()) + lives.scratch(place))
        for value in results:
            del self._pieces[value]
        if self._resized and not self._brittle:
            self._compare(node, self._resized)

    def _compare(self, node: ir.Node, resized: Region) -> None:
        """Rates may change with the sizes inside a loop, but not at its edges."""
        region, kept = self._window.region, self._window.kept(node)
        on_edge = kept or region.nodes[node].size_operand
        if not resized.prepend(node, kept=kept) or (on_edge and not self._drifting.isdisjoint(node.outputs)):
            self._brittle = True
            return
        self._brittle = resized.grain != region.grain
        self._drifting.difference_update(node.outputs)
        for value in filter(None, node.inputs):
            if (region.reads[value] or ())[:3] != (resized.reads[value] or ())[:3]:
                self._drifting.add(value)

    def _keep(self, value: ir.Value, axis: int) -> None:
        self._results += self._lives.bytes(value)
        self._held += self._own(value)
        self._joining += self._own(value)
        self._indices += 8 * math.prod((self._lives.cuts.shape(value) or ())[: axis + 1])
        self._leading = self._leading and axis == 0

    def _read(self, value: ir.Value, *, sliced: bool) -> None:
        lives = self._lives
        if value not in self._pieces and value not in self._whole:
            self._held += self._own(value)
        if sliced:
            self._pieces[value] = lives.bytes(value)
        elif value not in self._whole:
            self._whole.add(value)
            self._reread += lives.bytes(value)
        if self._window.region.reads[value] and value in lives.born and value not in lives.minor:
            self._open.add(value)
        else:
            self._open.discard(value)

    def _leave(self, place: int) -> None:
        lives, reads = self._lives, self._window.region.reads
        results = lives.results[place]
        if any(value in reads or value in self._early for value in results):
            self._early.update(lives.sources[place])
            self._open.difference_update(lives.sources[place])
        self._aside |= {value: self._own(value) for value in (*lives.sources[place], *results)}
        self._outside = max(self._outside, lives.after[self._last] + sum(self._aside.values()) + lives.scratch(place))
        for value in results:
            del self._aside[value]

    def _own(self, value: ir.Value) -> int:
        """A tensor's bytes, unless they are counted among those that outlive the loop."""
        return self._lives.size(value) if self._lives.dies[value] <= self._last else 0

    def _figures(self) -> Figures:
        window = self._window
        return Figures(
            window.length,
            window.region.grain,
            sum(window.halo),
            self._held,
            self._inner,
            self._results,
            self._joining + self._indices,
            self._outside,
            sum(self._pieces.values()) + 2 * self._results + 8 * self._indices,
            self._reread,
            self._work,
            len(self._grown),
            self._leading,
            self._brittle or bool(self._drifting),
        )
