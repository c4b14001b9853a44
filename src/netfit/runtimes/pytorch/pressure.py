"""The least that a job needs on a GPU that is nearly full, where PyTorch gives back what it has cached."""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import accumulate
from typing import NamedTuple

from netfit.bounds import Bounded
from netfit.memory import Buffer, Timeline, Trace
from netfit.memory.cuda_cache import SEGMENT_STEP, CachedBlock, CacheFullError, CudaCache, CudaCacheConfig
from netfit.memory.trace import Alloc, EmptyCache, Event
from netfit.runtimes.pytorch.kernel_roles import KernelRole

_SEARCH_PARTS = 256
"""The search for the least capacity stops within this fraction of it, or one segment step."""

_OPTIONAL = frozenset({KernelRole.CUDNN_WORKSPACE, KernelRole.CUDNN_SEARCH})
"""When one cannot be allocated PyTorch goes on with plans that need less (`try_plans` in cudnn/Conv_v8.cpp)."""


class Capacities(NamedTuple):
    """What the caching allocator reserves."""

    unconstrained: int
    """On a card with room to spare."""
    with_workspaces: int
    """Giving back its cache when it must, with room for cuDNN's likely plans."""
    least: int
    """With cuDNN fallen back on plans that need no workspace."""


def find_capacities(trace: Trace, config: CudaCacheConfig | None = None) -> Capacities:
    """Of a trace whose own pool is a CUDA cache, with that pool's settings or as it would be with others."""
    config, events = config or _config_of(trace), _cached_events(trace)
    unconstrained = peak_within(config, events, None) or 0
    usual, essential = _without({KernelRole.CUDNN_SEARCH}, events), _without(_OPTIONAL, events)
    with_workspaces = least = _least_capacity(config, usual, unconstrained if len(usual) == len(events) else None)
    if len(essential) < len(usual):
        least = min(least, _least_capacity(config, essential))
    return Capacities(unconstrained, with_workspaces, least)


def first_refused(trace: Trace, capacity: int) -> Buffer | None:
    """The allocation that runs out of memory if the cache may reserve `capacity` bytes; None if none does."""
    return _play(_config_of(trace).create(capacity), _without(_OPTIONAL, _cached_events(trace)))


def least_needed(capacities: Capacities, timeline: Timeline) -> Bounded:
    """The process with the least cache. The top of the range leaves room for cuDNN's likely plans.

    The bottom is the tensors with no gaps between them, since the gaps hang on the exact order of allocations, and
    `expandable_segments` does away with them.
    """
    needed = [buffer for buffer in timeline.live_at(timeline.peak_moment) if buffer.role not in _OPTIONAL]
    outside = timeline.peak.likely - capacities.unconstrained
    least = outside + capacities.least
    under = sum(buffer.size - buffer.low for buffer in needed)
    over = sum(buffer.high - buffer.size for buffer in needed)
    return Bounded(least, max(min(least, timeline.floor_bytes) - under, 0), outside + capacities.with_workspaces + over)


def peak_within(config: CudaCacheConfig, events: Sequence[Event], capacity: int | None) -> int | None:
    """The most that the cache reserves over its events, or None if they do not complete in `capacity`."""
    cache = config.create(capacity)
    return None if _play(cache, events) else cache.peak_reserved


def _play(cache: CudaCache, events: Sequence[Event]) -> Buffer | None:
    """Return the buffer that the cache has no room for, if there is one."""
    blocks: dict[Buffer, CachedBlock] = {}
    for event in events:
        if isinstance(event, Alloc):
            try:
                blocks[event.buffer] = cache.allocate(event.buffer.size, event.buffer.stream)
            except CacheFullError:
                return event.buffer
        elif isinstance(event, EmptyCache):
            cache.empty_cache()
        else:
            cache.release(blocks.pop(event.buffer))
    return None


def _least_capacity(config: CudaCacheConfig, events: Sequence[Event], completes: int | None = None) -> int:
    """The least capacity in which the events complete, by bisection from one in which they do.

    Another capacity cuts the segments differently, so a rare smaller one may do as well, and a rare larger one may not.
    """
    completes = completes or peak_within(config, events, None) or 0
    changes = (event for event in events if not isinstance(event, EmptyCache))
    signed = (config.block_size(each.buffer.size) * (1 if isinstance(each, Alloc) else -1) for each in changes)
    fails = max(accumulate(signed, initial=0)) - 1
    while completes - fails > max(SEGMENT_STEP, completes // _SEARCH_PARTS):
        capacity = (fails + completes) // 2
        peak = peak_within(config, events, capacity)
        fails, completes = (capacity, completes) if peak is None else (fails, peak)
    return completes


def _config_of(trace: Trace) -> CudaCacheConfig:
    assert isinstance(trace.pool.allocator, CudaCacheConfig)
    return trace.pool.allocator


def _cached_events(trace: Trace) -> list[Event]:
    def reaches_the_cache(event: Event) -> bool:
        pool = event.pool if isinstance(event, EmptyCache) else event.buffer.size and event.buffer.pool
        return pool is trace.pool or pool == trace.pool

    return list(filter(reaches_the_cache, trace.events))


def _without(roles: Container[object], events: Sequence[Event]) -> list[Event]:
    return [event for event in events if isinstance(event, EmptyCache) or event.buffer.role not in roles]
