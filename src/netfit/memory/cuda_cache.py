"""PyTorch's CUDA caching allocator, with its default settings.

The rules are those of c10/cuda/CUDACachingAllocator.cpp at pytorch/pytorch 001074d25084; each is named after the
function that it comes from. Expandable segments, `max_split_size_mb` and frees deferred across streams are left out.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from netfit.memory.trace import Buffer, Pool, Trace
from netfit.units import MIB

_BLOCK_STEP = 512  # kMinBlockSize
_SMALL_BLOCK = MIB  # kSmallSize
_SMALL_SEGMENT = 2 * MIB  # kSmallBuffer
_SHARED_SEGMENT = 20 * MIB  # large_segment_size_ (c10/core/AllocatorConfig.h has these six)
_OWN_SEGMENT_FROM = 10 * MIB  # kMinLargeAlloc
_SEGMENT_STEP = 2 * MIB  # kRoundLarge

_SEARCH_PARTS = 256
"""The search for the least capacity stops within this fraction of it, or one segment step."""

_FreeList: TypeAlias = list[tuple[int, int, "Block"]]
"""Free blocks by size and then address (BlockComparatorSize)."""


class CacheFullError(Exception):
    """The model's 'CUDA out of memory'."""


@dataclass(slots=True, eq=False, repr=False)
class Block:
    """A run of bytes in a segment, linked to its neighbours there."""

    address: int
    size: int
    free_list: _FreeList
    before: Block | None = None
    after: Block | None = None
    free: bool = False


class CudaCache:
    """Segments taken from the driver and kept, cut into blocks by best fit.

    With a `capacity`, a segment that would pass it first makes the cache give back every segment not in use.
    `place` gives the address of a new segment of a given size. Addresses only break ties between equal blocks; by
    default they fall, as the driver's mostly do.
    """

    def __init__(self, capacity: int | None = None, place: Callable[[int], int] | None = None) -> None:
        self.capacity = capacity
        self.reserved = self.peak_reserved = 0
        self._place = place or self._below_the_rest
        self._lowest_address = 0
        self._free_lists: dict[tuple[int, bool], _FreeList] = defaultdict(list)

    @property
    def resident(self) -> int:
        return self.reserved

    def allocate(self, size: int, stream: int = 0) -> Block:
        """malloc: the smallest free block that will do, or else a new segment; split if enough is left."""
        size = block_size(size)
        small = size <= _SMALL_BLOCK
        free_list = self._free_lists[stream, small]
        position = bisect_left(free_list, (size,))
        if position < len(free_list):
            block = free_list.pop(position)[2]
            block.free = False
        else:
            block = self._new_segment(_segment_size(size), free_list)
        left = block.size - size
        if left > (0 if small else _SMALL_BLOCK):  # should_split
            rest = Block(block.address + size, left, free_list, block, block.after, True)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(free_list, (left, rest.address, rest))
        return block

    def release(self, handle: Block) -> None:
        """free_block: back to the cache, merged with free neighbours."""
        block, before, after, free_list = handle, handle.before, handle.after, handle.free_list
        if before and before.free:
            del free_list[bisect_left(free_list, (before.size, before.address))]
            block = _merge(before, block)
        if after and after.free:
            del free_list[bisect_left(free_list, (after.size, after.address))]
            block = _merge(block, after)
        block.free = True
        insort(free_list, (block.size, block.address, block))

    def empty(self, only: int | None = None) -> None:
        """release_cached_blocks: give back each segment that is wholly free, or `only` the one at that address."""
        for free_list in self._free_lists.values():
            kept = []
            for size, address, block in free_list:
                if block.before or block.after or only not in (None, address):
                    kept.append((size, address, block))
                else:
                    self.reserved -= size
            free_list[:] = kept

    def _new_segment(self, size: int, free_list: _FreeList) -> Block:
        if self.capacity is not None and self.reserved + size > self.capacity:
            self.empty()
            if self.reserved + size > self.capacity:
                raise CacheFullError
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return Block(self._place(size), size, free_list)

    def _below_the_rest(self, size: int) -> int:
        self._lowest_address -= size
        return self._lowest_address


CUDA_CACHE = Pool(CudaCache)
"""The pool of a trace's CUDA tensors, on a card with room to spare."""


def block_size(size: int) -> int:
    """round_size: what a request takes at least."""
    return -(-size // _BLOCK_STEP) * _BLOCK_STEP


def peak_within(events: Sequence[Buffer], capacity: int | None) -> int | None:
    """The most that the cache reserves over a trace's events, or None if they do not complete in `capacity`."""
    cache = CudaCache(capacity)
    blocks: dict[Buffer, Block] = {}
    try:
        for buffer in events:
            if buffer in blocks:
                cache.release(blocks.pop(buffer))
            else:
                blocks[buffer] = cache.allocate(buffer.size)
    except CacheFullError:
        return None
    return cache.peak_reserved


def cached_events(trace: Trace) -> list[Buffer]:
    """The events that reach the cache."""
    return [buffer for _, buffer, _ in trace.changes() if buffer.pool is CUDA_CACHE and buffer.size]


def least_capacity(events: Sequence[Buffer], roomy: int) -> int:
    """The least capacity in which the events complete, given a `roomy` one in which they do.

    Found by bisection, so they complete in the answer and fail just under it. Another capacity cuts the segments
    differently, so a rare smaller one may do as well, and a rare larger one may not.
    """
    fails, completes = _most_alive(events) - 1, roomy
    while completes - fails > max(_SEGMENT_STEP, completes // _SEARCH_PARTS):
        capacity = (fails + completes) // 2
        peak = peak_within(events, capacity)
        if peak is None:
            fails = capacity
        else:
            completes = peak
    return completes


def _most_alive(events: Sequence[Buffer]) -> int:
    alive: set[Buffer] = set()
    now = most = 0
    for buffer in events:
        if buffer in alive:
            now -= block_size(buffer.size)
        else:
            alive.add(buffer)
            now += block_size(buffer.size)
            most = max(most, now)
    return most


def _segment_size(size: int) -> int:
    """get_allocation_size."""
    if size <= _SMALL_BLOCK:
        return _SMALL_SEGMENT
    if size < _OWN_SEGMENT_FROM:
        return _SHARED_SEGMENT
    return -(-size // _SEGMENT_STEP) * _SEGMENT_STEP


def _merge(first: Block, second: Block) -> Block:
    first.size += second.size
    first.after = second.after
    if second.after:
        second.after.before = first
    return first
