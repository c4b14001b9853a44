"""Makes the trace of a long generation from a few traced steps.

Every decoding step allocates what the one before did, a token larger. So steps are traced at the start, at the end and
where a sliding window fills, and the sizes between them lie on straight lines. Enough steps are written out for the
allocator to see the cache grow, which is what fragments it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from netfit.bounds import Bounded
from netfit.memory import Buffer, Category, Trace
from netfit.memory.trace import Alloc, EmptyCache, Event, Free
from netfit.units import KIB, MIB

_GROWTH = 512 * KIB
"""A tensor of the cache grows by about this much from one written step to the next: a quarter of a segment's step."""
_FEWEST_STEPS = 8
_MOST_EVENTS = 60_000
_SMALL = MIB
"""A step in between leaves out its temporary tensors up to this size. They have a pool of their own."""


class Step(NamedTuple):
    """One traced decoding step, with the step before it in the same run."""

    number: int
    """How many tokens have been chosen before it."""
    before: Sequence[Event]
    events: Sequence[Event]


class _Pattern:
    """A step's buffers, each known by a key that means the same in any step."""

    def __init__(self, step: Step) -> None:
        self.number, self.events = step.number, step.events
        self.keys = _keys([event.buffer for event in step.events if isinstance(event, Alloc)])
        self.buffers = {key: buffer for buffer, key in self.keys.items()}
        self.left = _keys(_left_by(step.events))
        """What it leaves to the next step."""
        self.inherited = _keys(_left_by(step.before))


def _keys(buffers: Sequence[Buffer]) -> dict[Buffer, Hashable]:
    seen: Counter[Hashable] = Counter()
    keys: dict[Buffer, Hashable] = {}
    for buffer in buffers:
        kind = buffer.layer, buffer.label, buffer.category
        seen[kind] += 1
        keys[buffer] = kind, seen[kind]
    return keys


def _left_by(events: Sequence[Event]) -> list[Buffer]:
    freed = {event.buffer for event in events if isinstance(event, Free)}
    return [event.buffer for event in events if isinstance(event, Alloc) and event.buffer not in freed]


class Stretcher:
    """Writes a new trace from the pieces of another."""

    def __init__(self, source: Trace) -> None:
        self.trace = Trace(source.pool)
        self._baseline = source.baseline
        self._live: dict[Buffer, Buffer] = {}
        """The copy of each of the source's buffers."""
        self._carried: dict[Hashable, Buffer] = {}

    def copy(self, events: Sequence[Event], *, again: bool = False) -> None:
        """`again` leaves out what the first time made for good, such as cuBLAS's workspace."""
        for event in events:
            if isinstance(event, EmptyCache):
                self.trace.empty_cache()
            elif isinstance(event, Free):
                if event.buffer in self._live:
                    self.trace.free(self._live.pop(event.buffer))
            elif not (again and event.buffer in self._live):
                self._live[event.buffer] = allocate_like(self.trace, event.buffer, event.buffer.size)
                if event.buffer in self._baseline:
                    self.trace.baseline.append(self._live[event.buffer])

    def decode(self, steps: Sequence[Step], *, fully: bool) -> None:
        """Go on from the first of `steps`, which has been copied, to the last. Only `fully` shows the growth."""
        patterns = [_Pattern(step) for step in steps]
        self._carried = {key: self._live.pop(buffer) for buffer, key in patterns[0].left.items()}
        whole = patterns[-1].number - patterns[0].number
        for start, end in pairwise(patterns):
            lasting = [event for event in end.events if _matters(event, end)]
            most = _MOST_EVENTS * (end.number - start.number) // whole // max(len(lasting), 1)
            between = _numbers_between(start, end, most) if fully else ()
            for number in sorted({*between, end.number - 1} - {start.number}):
                self._write(start, end, number, lasting)
            self._write(start, end, end.number, end.events)

    def finish(self, events: Sequence[Event]) -> None:
        """Generation returns, and the cache goes."""
        self._drop_carried()
        self.copy([event for event in events if isinstance(event, Free)])

    def _write(self, start: _Pattern, end: _Pattern, number: int, events: Sequence[Event]) -> None:
        made: dict[Buffer, Buffer] = {}
        for event in events:
            if isinstance(event, Alloc):
                last = event.buffer
                first = start.buffers.get(end.keys[last], last)
                lacking = (last.size - first.size) * (end.number - number) // (end.number - start.number)
                made[last] = allocate_like(self.trace, last, last.size - lacking)
            elif isinstance(event, Free):
                going = made.get(event.buffer) or self._carried.pop(end.inherited.get(event.buffer), None)
                if going:
                    self.trace.free(going)
        self._drop_carried()
        self._carried = {key: made[buffer] for buffer, key in end.left.items()}

    def _drop_carried(self) -> None:
        while self._carried:
            self.trace.free(self._carried.popitem()[1])


def allocate_like(trace: Trace, like: Buffer, size: int) -> Buffer:
    """Record a buffer that differs from another in its size alone."""
    sizes = (
        size if like.low == like.high else Bounded(size, like.low * size // like.size, like.high * size // like.size)
    )
    buffer = trace.alloc(sizes, like.category, like.layer, like.role or like.label, like.pool, like.stream)
    buffer.site = like.site
    return buffer


def _matters(event: Event, pattern: _Pattern) -> bool:
    if isinstance(event, EmptyCache):
        return False
    return event.buffer.size > _SMALL or event.buffer in pattern.left or event.buffer in pattern.inherited


def _numbers_between(start: _Pattern, end: _Pattern, most: int) -> Iterator[int]:
    cache = (key for key, buffer in end.buffers.items() if buffer.category is Category.KV_CACHE)
    growth = max((end.buffers[key].size - start.buffers[key].size for key in cache if key in start.buffers), default=0)
    span = end.number - start.number
    count = min(max(min(growth // _GROWTH, most), _FEWEST_STEPS if growth > 0 else 1), span)
    return (start.number + span * index // count for index in range(1, count))
