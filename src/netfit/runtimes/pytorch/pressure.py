"""The least that a job needs on a GPU that is nearly full, where PyTorch gives back what it has cached."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from netfit.bounds import Bounded
from netfit.memory import Buffer, Timeline, Trace
from netfit.memory.cuda_cache import SEGMENT_STEP, CachedBlock, CacheFullError, CudaCache, CudaCacheConfig
from netfit.memory.trace import Alloc, EmptyCache, Event
from netfit.runtimes.pytorch.kernels.roles import KernelRole

_SEARCH_PARTS = 256
"""The search for the least capacity stops within this fraction of it, or one segment step."""


class Capacities(NamedTuple):
    """What the caching allocator reserves."""

    unconstrained: int
    """On a card with room to spare."""
    with_workspaces: int
    """Giving back its cache when it must, with room for cuDNN's likely plans."""
    least: int
    """With cuDNN fallen back on plans that need no workspace."""


def find_capacities(trace: Trace) -> Capacities:
    """Of a trace whose own pool is a CUDA cache, with that pool's settings."""
    config = trace.pool.allocator
    assert isinstance(config, CudaCacheConfig)
    events = [e for e in trace.events if (e.pool if isinstance(e, EmptyCache) else e.buffer.pool) == trace.pool]
    events = [event for event in events if isinstance(event, EmptyCache) or event.buffer.size]
    unconstrained = peak_within(config, events, None) or 0
    with_workspaces = least = _least_capacity(config, events, unconstrained)
    essential = [event for event in events if isinstance(event, EmptyCache) or not _is_optional(event.buffer)]
    if len(essential) < len(events):
        least = min(least, _least_capacity(config, essential, peak_within(config, essential, None) or 0))
    return Capacities(unconstrained, with_workspaces, least)


def least_needed(capacities: Capacities, timeline: Timeline) -> Bounded:
    """The process with the least cache. The top of the range leaves room for cuDNN's likely plans.

    The bottom is the tensors with no gaps between them, since the gaps hang on the exact order of allocations, and
    `expandable_segments` does away with them.
    """
    needed = [buffer for buffer in timeline.live_at(timeline.peak_moment) if not _is_optional(buffer)]
    outside = timeline.peak.likely - capacities.unconstrained
    least = outside + capacities.least
    under = sum(buffer.size - buffer.low for buffer in needed)
    over = sum(buffer.high - buffer.size for buffer in needed)
    return Bounded(least, max(min(least, timeline.floor_bytes) - under, 0), outside + capacities.with_workspaces + over)


def peak_within(config: CudaCacheConfig, events: Sequence[Event], capacity: int | None) -> int | None:
    """The most that the cache reserves over its events, or None if they do not complete in `capacity`."""
    cache = CudaCache(config, capacity)
    blocks: dict[Buffer, CachedBlock] = {}
    try:
        for event in events:
            if isinstance(event, Alloc):
                blocks[event.buffer] = cache.allocate(event.buffer.size, event.buffer.stream)
            elif isinstance(event, EmptyCache):
                cache.empty_cache()
            else:
                cache.release(blocks.pop(event.buffer))
    except CacheFullError:
        return None
    return cache.peak_reserved


def _least_capacity(config: CudaCacheConfig, events: Sequence[Event], completes: int) -> int:
    """The least capacity in which the events complete, by bisection from one in which they do.

    Another capacity cuts the segments differently, so a rare smaller one may do as well, and a rare larger one may not.
    """
    changes = (event for event in events if not isinstance(event, EmptyCache))
    signed = (config.block_size(each.buffer.size) * (1 if isinstance(each, Alloc) else -1) for each in changes)
    fails = max(accumulate(signed, initial=0)) - 1
    while completes - fails > max(SEGMENT_STEP, completes // _SEARCH_PARTS):
        capacity = (fails + completes) // 2
        peak = peak_within(config, events, capacity)
        fails, completes = (capacity, completes) if peak is None else (fails, peak)
    return completes


def _is_optional(buffer: Buffer) -> bool:
    """When a workspace cannot be allocated PyTorch tries cuDNN's next plan (`try_plans` in cudnn/Conv_v8.cpp)."""
    return buffer.role is KernelRole.CUDNN_WORKSPACE
