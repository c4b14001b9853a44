"""PyTorch's CUDA caching allocator, with its default settings.

The rules are those of c10/cuda/CUDACachingAllocator.cpp at pytorch/pytorch 001074d25084; each is named after the
function that it comes from. Expandable segments, `max_split_size_mb` and frees deferred across streams are left out.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from netfit.memory.allocator import Allocator
from netfit.memory.trace import Pool
from netfit.units import MIB, round_up

_BLOCK_STEP = 512  # kMinBlockSize
_SMALL_BLOCK = MIB  # kSmallSize
_SMALL_SEGMENT = 2 * MIB  # kSmallBuffer
_OWN_SEGMENT_FROM = 10 * MIB  # kMinLargeAlloc
SEGMENT_STEP = 2 * MIB  # kRoundLarge (c10/core/AllocatorConfig.h has these five)

_FreeList: TypeAlias = list[tuple[int, int, "CachedBlock"]]
"""Free blocks by size and then address (BlockComparatorSize)."""


@dataclass(frozen=True)
class CudaCacheConfig:
    """The cache's settings."""

    large_segment_size: int = 20 * MIB
    """Of the segments that blocks between 1 and 10 MiB share."""

    def create(self) -> CudaCache:
        return CudaCache(self)

    def block_size(self, size: int) -> int:
        """round_size: what a request takes at least."""
        return round_up(size, _BLOCK_STEP)

    def segment_size(self, size: int) -> int:
        """get_allocation_size: what is asked of the driver for a block that the cache cannot supply."""
        if size <= _SMALL_BLOCK:
            return _SMALL_SEGMENT
        return self.large_segment_size if size < _OWN_SEGMENT_FROM else round_up(size, SEGMENT_STEP)


class CacheFullError(Exception):
    """The model's 'CUDA out of memory'."""


@dataclass(slots=True, eq=False, repr=False)
class CachedBlock:
    """A run of bytes in a segment, linked to its neighbours there."""

    address: int
    size: int
    free_list: _FreeList
    before: CachedBlock | None = None
    after: CachedBlock | None = None
    free: bool = False


class CudaCache(Allocator):
    """Segments taken from the driver and kept, cut into blocks by best fit.

    With a `capacity`, a segment that would pass it first makes the cache give back every segment not in use.
    """

    def __init__(self, config: CudaCacheConfig, capacity: int | None = None) -> None:
        self.config, self.capacity = config, capacity
        self.reserved = self.peak_reserved = self._lowest_address = 0
        self._free_lists: dict[tuple[int, bool], _FreeList] = defaultdict(list)

    def allocate(self, size: int, stream: int = 0) -> CachedBlock:
        """malloc: the smallest free block that will do, or else a new segment; split if enough is left."""
        size = self.config.block_size(size)
        small = size <= _SMALL_BLOCK
        free_list = self._free_lists[stream, small]
        position = bisect_left(free_list, (size,))
        if position < len(free_list):
            block = free_list.pop(position)[2]
            block.free = False
        else:
            block = self._new_segment(self.config.segment_size(size), free_list)
        left = block.size - size
        if left > (0 if small else _SMALL_BLOCK):  # should_split
            rest = CachedBlock(block.address + size, left, free_list, block, block.after, True)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(free_list, (left, rest.address, rest))
        return block

    def release(self, handle: CachedBlock) -> None:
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

    def empty_cache(self) -> None:
        """release_cached_blocks: give back each segment that is wholly free."""
        for free_list in self._free_lists.values():
            self.reserved -= sum(size for size, _, block in free_list if not (block.before or block.after))
            free_list[:] = [entry for entry in free_list if entry[2].before or entry[2].after]

    def _new_segment(self, size: int, free_list: _FreeList) -> CachedBlock:
        if self.capacity is not None and self.reserved + size > self.capacity:
            self.empty_cache()
            if self.reserved + size > self.capacity:
                raise CacheFullError
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return CachedBlock(self._place(size), size, free_list)

    def _place(self, size: int) -> int:
        """A new segment's address, which only breaks ties between equal blocks. The driver's mostly fall."""
        self._lowest_address -= size
        return self._lowest_address


CUDA_CACHE = Pool(CudaCacheConfig())
"""The pool of a trace's CUDA tensors, with the default settings."""


def _merge(first: CachedBlock, second: CachedBlock) -> CachedBlock:
    first.size += second.size
    first.after = second.after
    if second.after:
        second.after.before = first
    return first
