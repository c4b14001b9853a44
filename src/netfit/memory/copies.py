"""A trace as it is when parts of it happen several times at once: in threads, or in whole processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from netfit.memory.allocator import Allocator, AllocatorConfig
from netfit.memory.trace import LIVE, Alloc, Buffer, Event, Free, Pool, Trace


@dataclass(frozen=True)
class InStep:
    """`count` allocators that are asked the same things at the same time. A buffer is the sum of its copies."""

    each: AllocatorConfig
    count: int

    def create(self) -> Allocator:
        return _InStep(self.each.create(), self.count)


@dataclass
class _InStep(Allocator):
    each: Allocator
    count: int

    @property
    def resident(self) -> int:
        return self.each.resident * self.count

    def allocate(self, size: int, stream: int = 0) -> Any:
        handle = self.each.allocate(size // self.count, stream)
        self.reserved = self.each.reserved * self.count
        return handle

    def release(self, handle: Any) -> None:
        self.each.release(handle)
        self.reserved = self.each.reserved * self.count

    def empty_cache(self) -> None:
        self.each.empty_cache()
        self.reserved = self.each.reserved * self.count


def in_step(pool: Pool, count: int) -> Pool:
    """`count` pools like this one, as one."""
    return replace(pool, allocator=InStep(pool.allocator, count)) if pool.allocator and count > 1 else pool


def times(buffer: Buffer, count: int, shared: int = 0) -> Buffer:
    """`count` copies as one buffer, of which `shared` bytes are held only once."""
    size, low, high = (each + max(each - shared, 0) * (count - 1) for each in (buffer.size, buffer.low, buffer.high))
    return replace(buffer, size=size, low=low, high=high)


def rewritten(trace: Trace, copies: Callable[[Buffer], Sequence[Buffer]], pools: Callable[[Pool], Pool]) -> Trace:
    """A new trace with each buffer's `copies` in its place, and each pool replaced."""
    new, baseline = Trace(pools(trace.pool)), set(trace.baseline)
    made: dict[Buffer, list[Buffer]] = {}
    moments = [0]
    for event in trace.events:
        events: list[Event]
        if isinstance(event, Alloc):
            made[event.buffer] = buffers = [
                replace(each, pool=pools(each.pool), start=start, end=LIVE)
                for start, each in enumerate(copies(event.buffer), len(new.events))
            ]
            new.buffers += buffers
            new.baseline += buffers if event.buffer in baseline else ()
            events = [Alloc(each) for each in buffers]
        elif isinstance(event, Free):
            events = [Free(each) for each in made[event.buffer]]
            for end, each in enumerate(made.pop(event.buffer), len(new.events)):
                each.end = end
        else:
            events = [event._replace(pool=pools(event.pool))]
        new.events += events
        moments.append(len(new.events))
    new.phase_starts = {phase: moments[start] for phase, start in trace.phase_starts.items()}
    new.live_bytes = sum(each.size for each in new.buffers if each.end == LIVE and not each.pool.host)
    return new
