"""Choosing the loops that keep a graph's tensors under a limit in the least time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netfit.tiling.analysis import Cuts
from netfit.tiling.loops.lifetimes import FLOPS_PER_BYTE, Lifetimes
from netfit.tiling.loops.spans import Figures, Span, find_spans

_TRIPS = np.array([2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 4096])
_MOST_RECOMPUTED = 2
"""No loop does more than this many times the work of its nodes."""
_FLOPS_PER_CALL = 200_000
"""What starting a node costs: a few microseconds."""
_NESTED_SHARE, _NESTED_COST = 1 / 16, 0.1
"""What loops inside a sample's body are taken to leave of its memory and add to its time, until they are planned."""
_FIXING_COST = 0.5
"""The share of a loop's time that is worth spending to keep a dimension free."""
_ABOVE_THE_FLOOR = 1.05
"""The last few bytes cost the most time."""


class Choice(NamedTuple):
    """A span that becomes a loop."""

    span: Span
    step: int
    """How far the window moves on each trip."""
    need: int
    inner_limit: int | None
    """If the body must have loops of its own, the bytes that they are left."""


class Partition(NamedTuple):
    loops: Sequence[Choice]
    slowdown: float
    """The time that the loops add, as a share of the graph's, by counting arithmetic, copies and calls."""


class Partitioner:
    """Holds a table of each span's memory and time: a column for each number of trips, and a last for nested loops."""

    def __init__(self, lives: Lifetimes, resized: Cuts | None, *, nesting: bool) -> None:
        self.lives, self._spans = lives, find_spans(lives, resized)
        self.peak = max(lives.during, default=0)
        table = np.array([span.figures for span in self._spans], float).reshape(-1, len(Figures._fields))
        length, grain, halo, held, inner, results, joining, outside, *rest = table.T[:, :, None]
        copied, reread, work, count, leading, brittle = rest
        step = np.maximum(np.ceil((length - halo) / np.append(_TRIPS, np.inf) / grain), 1) * grain
        dropped = np.maximum(length - step - halo, 0) // grain * grain
        trips, share = np.ceil(dropped / step) + 1, 1 - dropped / length
        done = trips * share
        nested = np.arange(len(_TRIPS) + 1) == len(_TRIPS)
        end_to_end = (leading > 0) & (halo == 0)
        looping = held + results * (done - 1) + inner * share * np.where(nested, _NESTED_SHARE, 1)
        joining = joining + np.where(end_to_end & (step == 1), 0, results * done)
        possible = (dropped > 0) & (done <= _MOST_RECOMPUTED) & (~nested | (end_to_end & nesting))
        self._steps, self._penalties = step, brittle * work * _FIXING_COST
        self._needs = np.where(possible, np.maximum(np.maximum(looping, joining), outside), np.inf)
        self._costs = work * (done - 1 + nested * _NESTED_COST) + FLOPS_PER_BYTE * copied * done
        self._costs += (trips - 1) * FLOPS_PER_BYTE * reread / 4 + trips * (count + 4) * _FLOPS_PER_CALL

    @functools.cached_property
    def floor(self) -> int:
        """The lowest limit that is worth planning for."""
        least = self._cheapest(self.lives.during, self._needs.min(axis=1).tolist(), max)[0]
        return min(math.ceil(least * _ABOVE_THE_FLOOR), self.peak)

    def partition(self, limit: int) -> Partition:
        """A limit below the floor is taken for the floor."""
        limit = max(limit, self.floor)
        costs = np.where(self._needs <= limit, self._costs + self._penalties, np.inf)
        uncut = [0 if size <= limit else math.inf for size in self.lives.during]
        cost, rows = self._cheapest(uncut, costs.min(axis=1).tolist(), lambda one, other: one + other)
        loops, cost = [], cost - float(self._penalties[rows].sum())
        for row in rows:
            span, column = self._spans[row], costs[row].argmin()
            inner = limit - span.figures.held if column == len(_TRIPS) else None
            loops.append(Choice(span, int(self._steps[row, column]), int(self._needs[row, column]), inner))
        return Partition(loops, cost / (sum(self.lives.work) + _FLOPS_PER_CALL * len(self.lives.nodes) or 1))

    def obstacle(self) -> ir.Value | None:
        """The largest tensor that is whole where most is held, at the floor."""
        lives, partition = self.lives, self.partition(self.floor)
        inside = {place for loop in partition.loops for place in range(loop.span.first, loop.span.last + 1)}
        steps = [(size, place, place) for place, size in enumerate(lives.during) if place not in inside]
        steps += [(loop.need, loop.span.first, loop.span.last) for loop in partition.loops]
        return max(lives.alive(*max(steps)[1:]), key=lives.size, default=None) if steps else None

    def _cheapest(
        self, uncut: Sequence[float], cut: Sequence[float], combine: Callable[[float, float], float]
    ) -> tuple[float, list[int]]:
        """The best way through the graph by single nodes and spans, with these costs. Returns the spans' rows."""
        best, through, row = [0.0], [-1], 0
        for place, cost in enumerate(uncut):
            best.append(combine(best[place], cost))
            through.append(-1)
            while row < len(self._spans) and self._spans[row].last == place:
                if (total := combine(best[self._spans[row].first], cut[row])) < best[-1]:
                    best[-1], through[-1] = total, row
                row += 1
        rows, place = [], len(uncut)
        while place:
            rows += [through[place]] if through[place] >= 0 else []
            place = self._spans[through[place]].first if through[place] >= 0 else place - 1
        return best[-1], rows[::-1]
