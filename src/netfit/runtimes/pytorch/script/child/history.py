"""The steps that one loop has run: whether its memory repeats, grows, or only varies."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from netfit.memory import Buffer, Trace
from netfit.memory.trace import LIVE, Alloc, Event, Free

LEAST_STEPS = 3
"""The first makes the optimizer's state, and two more show whether memory repeats."""
STEPS_OF_A_TREND = 8
"""Where sizes vary at random, memory rises through all but the first of so many in one loop of 5,000."""


class Step(NamedTuple):
    """One round of a loop."""

    events: Sequence[Event]
    buffers: Sequence[Buffer]
    live: int
    """Bytes at its end."""
    peak: int
    gained: int
    """How many more buffers are alive at its end than at its start."""
    lengths: Mapping[int, int]
    """Of the script's lists."""

    @property
    def sizes(self) -> list[int]:
        return [each.size for each in self.buffers]

    @property
    def makers(self) -> list[tuple[int | None, str]]:
        return [(each.layer, each.label) for each in self.buffers]

    @property
    def alive(self) -> list[Buffer]:
        return [each for each in self.buffers if each.end == LIVE]


class History:
    def __init__(self, trace: Trace) -> None:
        self.steps: list[Step] = []
        self.has_new_layers = True
        """Whether the last step ran other layers than any before it, as in a loop over models."""
        self._trace, self._layers = trace, set[frozenset[int | None]]()
        self._start = self._end = len(trace.events)
        self._live = trace.live_bytes

    def add(self, lengths: Mapping[int, int]) -> bool:
        """Take what has happened since the last step for a step, if it allocated anything."""
        events, live, gained = self._trace.events[self._end :], self._live, 0
        buffers, peak = [event.buffer for event in events if isinstance(event, Alloc)], live
        for event in events:
            if isinstance(event, Alloc | Free) and not event.buffer.pool.host:
                sign = 1 if isinstance(event, Alloc) else -1
                live, gained = live + sign * event.buffer.size, gained + sign
                peak = max(peak, live)
        self._end, self._live = len(self._trace.events), live
        if buffers:
            self.steps.append(Step(events, buffers, live, peak, gained, lengths))
            layers = frozenset(each.layer for each in buffers)
            self.has_new_layers = layers not in self._layers
            self._layers.add(layers)
        return bool(buffers)

    @property
    def event_count(self) -> int:
        return self._end - self._start

    @property
    def repeats(self) -> bool:
        return self.steps[-1].sizes == self.steps[-2].sizes

    @property
    def growth(self) -> int:
        """Bytes that each step keeps, if each of the last few has kept some."""
        steps = self.steps[-4:]
        if len(steps) < LEAST_STEPS:
            return 0
        if (gain := min(after.live - before.live for before, after in itertools.pairwise(steps))) > 0:
            return gain
        keeps_more = all(step.gained > 0 for step in steps[1:])  # Batches that vary can hide it in the bytes.
        return min(sum(each.size for each in step.alive) for step in steps[-3:-1]) if keeps_more else 0

    @property
    def _trend(self) -> list[Step]:
        return self.steps[1:][1 - STEPS_OF_A_TREND :]

    @property
    def growth_is_steady(self) -> bool:
        """Whether it is more than the chance of varying sizes."""
        steps = self._trend
        return self.repeats or _rise(step.live for step in steps) or all(step.gained > 0 for step in steps)

    @property
    def tensors_grow(self) -> bool:
        """Whether each step makes the same tensors as the one before, a little larger."""
        return self.steps[-2].makers == self.steps[-1].makers and _rise(sum(step.sizes) for step in self._trend)

    @property
    def peak_growth(self) -> int:
        return min(after.peak - before.peak for before, after in itertools.pairwise(self.steps[-3:]))

    @property
    def kept(self) -> list[Buffer]:
        """What the step before the last has left behind, or else the last, for a tensor that is made anew larger."""
        return self.steps[-2].alive or self.steps[-1].alive

    @property
    def kept_site(self) -> str | None:
        """Where most of that was made."""
        sizes = Counter[str | None]()
        for buffer in self.kept:
            sizes[buffer.site] += buffer.size
        return max(sizes, key=sizes.__getitem__, default=None)


def _rise(sizes: Iterable[int]) -> bool:
    return all(before < after for before, after in itertools.pairwise(sizes))
