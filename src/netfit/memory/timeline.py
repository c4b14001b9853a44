"""A trace replayed through its allocators: what is held at every moment."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from netfit.bounds import Bounded
from netfit.memory.allocator import Allocator
from netfit.memory.trace import Alloc, Buffer, Category, EmptyCache, Event, Free, Phase, Pool, Trace

_NEAR_PEAK = 0.02


class Levels(NamedTuple):
    """Three ways to count the same moment."""

    requested: int
    """Live bytes asked of the allocator."""
    reserved: int
    """What the allocator holds."""
    process: int
    """What `top` or `nvidia-smi` shows."""


@dataclass(frozen=True, slots=True)
class PhaseUse:
    """The memory of one phase."""

    peak: Levels
    """Each level's own highest."""
    held: Levels
    """What stays at the end."""
    peak_moment: int
    """The moment that explains the process peak: see `Timeline._fullest`."""
    end_moment: int


class Timeline:
    """Memory on the device, or with `host` on the host beside it. Moment `m` is the state after `m` events."""

    def __init__(self, trace: Trace, *, host: bool = False) -> None:
        self.trace, self.host = trace, host
        self.baseline_bytes = sum(buffer.size for buffer in trace.baseline if buffer.pool.host == host)
        self.requested, self.reserved, self.process = [0], [0], [0]
        self._categories: dict[int, dict[Category, int]] = {}
        low, high = self._replay()
        self.phases = {phase: self._phase_use(trace.phase_span(phase)) for phase in Phase}
        self.peak_phase = max(Phase, key=self._height)
        self.peak_moment = self.phases[self.peak_phase].peak_moment
        self.peak = Bounded(self.phases[self.peak_phase].peak.process, low, high)
        """The process peak; its range has every modelled buffer at its least, or at its most."""

    def _replay(self) -> tuple[int, int]:
        """Fill the three series, and return the ends of the peak's range."""
        allocators = _Allocators()
        requested = reserved = process = under = over = low = high = 0
        for event in self.trace.events:
            pool = event.pool if isinstance(event, EmptyCache) else event.buffer.pool
            if pool.host == self.host:
                asked = 0
                if not isinstance(event, EmptyCache):
                    buffer, sign = event.buffer, 1 if isinstance(event, Alloc) else -1
                    asked = sign * buffer.size
                    if buffer.low != buffer.high:
                        under += sign * (buffer.size - buffer.low)
                        over += sign * (buffer.high - buffer.size)
                held, resident = allocators.apply(pool, event) if pool.allocator else (asked, asked)
                if pool.requested:
                    requested += asked
                    reserved += held
                process += resident
                if process - under > low:
                    low = process - under
                if process + over > high:
                    high = process + over
            self.requested.append(requested)
            self.reserved.append(reserved)
            self.process.append(process)
        return low, high

    def _phase_use(self, events: range) -> PhaseUse:
        first, last = events.start, events.stop
        series = (self.requested, self.reserved, self.process)
        peak = Levels(*(max(level[first : last + 1]) for level in series))
        held = Levels(*(level[last] for level in series))
        return PhaseUse(peak, held, self._fullest(self.process.index(peak.process, first), first, last), last)

    def _fullest(self, top: int, first: int, last: int) -> int:
        """Of the moments that are under `top` only by a little of the allocator's cache, the one with most in use.

        A caching allocator often takes its last small segment when little is alive, which explains nothing.
        """
        least, outside = (1 - _NEAR_PEAK) * self.process[top], self.process[top] - self.reserved[top]
        near = [moment for moment in range(first, last + 1) if self.process[moment] >= least]
        alike = [moment for moment in near if self.process[moment] - self.reserved[moment] == outside]
        return max([top, *alike], key=self.requested.__getitem__)

    def _height(self, phase: Phase) -> tuple[int, int]:
        use = self.phases[phase]
        return use.peak.process, self.requested[use.peak_moment]

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Every allocation, in order."""
        return [buffer for buffer in self.trace.buffers if buffer.pool.host == self.host]

    def live_at(self, moment: int) -> list[Buffer]:
        """The buffers that are allocated and not yet freed at a moment."""
        return [buffer for buffer in self.buffers if buffer.start < moment <= buffer.end]

    def categories_at(self, moment: int) -> dict[Category, int]:
        """The process figure at a moment, split so that the parts add up to it."""
        if moment not in self._categories:
            sizes = self._categories[moment] = dict.fromkeys(Category, 0)
            for buffer in self.live_at(moment):
                sizes[buffer.category] += buffer.size
            sizes[Category.SLACK] += self.process[moment] - sum(sizes.values())
        return dict(self._categories[moment])

    def peak_categories(self, phase: Phase | None = None) -> dict[Category, int]:
        """A phase's process peak, or the highest of all, split so that the parts add up to it."""
        use = self.phases[phase or self.peak_phase]
        sizes = self.categories_at(use.peak_moment)
        sizes[Category.SLACK] += use.peak.process - self.process[use.peak_moment]
        return sizes

    def categories_over(self, moments: Collection[int]) -> dict[int, dict[Category, int]]:
        """`categories_at` for many moments, in one pass."""
        live, found = dict.fromkeys(Category, 0), {}
        for moment, event in enumerate([None, *self.trace.events]):
            if isinstance(event, Alloc | Free) and event.buffer.pool.host == self.host:
                live[event.buffer.category] += event.buffer.size if isinstance(event, Alloc) else -event.buffer.size
            if moment in moments:
                found[moment] = live | {
                    Category.SLACK: live[Category.SLACK] + self.process[moment] - sum(live.values())
                }
        return found

    def changes(self) -> Iterator[tuple[int, Buffer, int]]:
        """The trace's changes on this side of the bus."""
        return (change for change in self.trace.changes() if change[1].pool.host == self.host)

    @cached_property
    def layer_bytes(self) -> dict[int, dict[Category, int]]:
        """For each layer and category, the most that the layer owns at any one time."""
        live: dict[tuple[int, Category], int] = {}
        most: dict[int, dict[Category, int]] = defaultdict(dict)
        for _, buffer, change in self.changes():
            if buffer.layer is not None:
                key = buffer.layer, buffer.category
                live[key] = size = live.get(key, 0) + change
                if change > 0 and size > most[buffer.layer].get(buffer.category, 0):
                    most[buffer.layer][buffer.category] = size
        return dict(most)

    @property
    def layer_categories(self) -> list[Category]:
        """The categories in which any layer owns memory."""
        return [category for category in Category if any(category in sizes for sizes in self.layer_bytes.values())]

    @cached_property
    def floor_bytes(self) -> int:
        """A bound under the peak that leaves out whatever depends on an algorithm's or an allocator's choices."""
        live = most = 0
        chosen = {Category.WORKSPACE, Category.SLACK}
        for _, buffer, change in self.changes():
            if buffer.category not in chosen:
                live += change
                if live > most:
                    most = live
        return most


class _Allocators:
    """The allocator of each pool, during one replay."""

    def __init__(self) -> None:
        self._by_pool: dict[Pool, Allocator] = {}
        self._by_id: dict[int, Allocator] = {}
        """Spares each event the hashing of its pool's configuration."""
        self._handles: dict[Buffer, Any] = {}

    def apply(self, pool: Pool, event: Event) -> tuple[int, int]:
        """Return the change in the allocator's reserved and resident bytes."""
        assert pool.allocator
        if id(pool) not in self._by_id:
            self._by_id[id(pool)] = self._by_pool.setdefault(pool, pool.allocator.create())
        allocator = self._by_id[id(pool)]
        reserved, resident = allocator.reserved, allocator.resident
        if isinstance(event, EmptyCache):
            allocator.empty_cache()
        elif isinstance(event, Alloc) and event.buffer.size:
            self._handles[event.buffer] = allocator.allocate(event.buffer.size, event.buffer.stream)
        elif event.buffer.size:
            allocator.release(self._handles.pop(event.buffer))
        return allocator.reserved - reserved, allocator.resident - resident
