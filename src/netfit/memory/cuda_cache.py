"""PyTorch's CUDA caching allocator.

The rules are those of c10/cuda/CUDACachingAllocator.cpp at pytorch/pytorch 001074d25084, with the settings of
c10/core/AllocatorConfig.h in 2.14.1; each is named after the function that it comes from. Real recordings check the
default settings alone. Frees deferred across streams, and the private pools of CUDA graphs, are left out.
"""

from __future__ import annotations

import sys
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
OWN_SEGMENT_FROM = 10 * MIB  # kMinLargeAlloc
SEGMENT_STEP = 2 * MIB  # kRoundLarge

ROUNDING_INTERVALS = 16
"""One for each power of two from 1 MiB to 32 GiB. The first and last take in the sizes beyond them."""

_ADDRESS_SPACE = 1 << 60

_FreeList: TypeAlias = list[tuple[int, int, "CachedBlock"]]
"""Free blocks by size and then address (BlockComparatorSize)."""


@dataclass(frozen=True)
class CudaCacheConfig:
    """The cache's settings, in bytes. `cuda_settings` reads them from the text of PYTORCH_ALLOC_CONF."""

    large_segment_size: int = 20 * MIB
    """Of the segments that blocks between 1 and 10 MiB share, and of an expandable segment's pages."""
    expandable_segments: bool = False
    max_split_size: int = sys.maxsize
    """Blocks of this size and more are kept whole, for requests of about their size."""
    max_non_split_rounding: int = 20 * MIB
    """By how much such a block may pass the request."""
    roundup_divisions: tuple[int, ...] = (0,) * ROUNDING_INTERVALS
    """Into how many steps each interval between powers of two is cut; requests are rounded up to one."""
    caveats: tuple[str, ...] = ()
    """A sentence for each setting that was given, bears on memory, and is not modelled."""

    def create(self, capacity: int | None = None) -> CudaCache:
        return (_ExpandableCache if self.expandable_segments else CudaCache)(self, capacity)

    def block_size(self, size: int) -> int:
        """round_size: what a request takes at least."""
        interval = min(max(size.bit_length() - MIB.bit_length(), 0), ROUNDING_INTERVALS - 1)
        divisions = self.roundup_divisions[interval]
        if divisions > 1 and size > _BLOCK_STEP * divisions:
            return round_up(size, (1 << size.bit_length() - 1) // divisions)
        return round_up(size, _BLOCK_STEP)

    def segment_size(self, size: int) -> int:
        """get_allocation_size: what is asked of the driver for a block that the cache cannot supply."""
        if size <= _SMALL_BLOCK:
            return _SMALL_SEGMENT
        return self.large_segment_size if size < OWN_SEGMENT_FROM else round_up(size, SEGMENT_STEP)


CUDA_CACHE = Pool(CudaCacheConfig())
"""The pool of a trace's CUDA tensors, with the default settings."""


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
    """Whether it is in the free list."""
    mapped: bool = True
    """False for the addresses of an expandable segment that have no memory behind them."""

    def split(self, size: int) -> CachedBlock:
        """Keep the first `size` bytes, and return the rest as a block that is in no list."""
        rest = CachedBlock(self.address + size, self.size - size, self.free_list, self, self.after, False, self.mapped)
        if self.after:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest

    def absorb(self, after: CachedBlock) -> CachedBlock:
        """Take in the next block."""
        self.size += after.size
        self.after = after.after
        if after.after:
            after.after.before = self
        return self

    def enlist(self) -> None:
        self.free = True
        insort(self.free_list, (self.size, self.address, self))

    def delist(self) -> CachedBlock:
        self.free = False
        del self.free_list[bisect_left(self.free_list, (self.size, self.address))]
        return self


class CudaCache(Allocator):
    """Segments taken from the driver and kept, cut into blocks by best fit.

    With a `capacity`, a segment that would pass it first makes the cache give back the segments not in use.
    """

    def __init__(self, config: CudaCacheConfig, capacity: int | None = None) -> None:
        self.config, self.capacity = config, capacity
        self.reserved = self.peak_reserved = self._lowest_address = 0
        self.allocated = 0
        """Bytes in the blocks in use: what `torch.cuda.memory_allocated` reports."""
        self._free_lists: dict[tuple[int, bool], _FreeList] = defaultdict(list)

    def allocate(self, size: int, stream: int = 0) -> CachedBlock:
        """malloc: the smallest free block that will do, or else new memory; split if enough is left."""
        size = self.config.block_size(size)
        free_list = self._free_lists[stream, size <= _SMALL_BLOCK]
        found = self._best_fit(size, free_list)
        block = found.delist() if found and self._may_take(found, size) else self._grow(size, free_list)
        if self._should_split(block.size - size, size):
            block.split(size).enlist()
        self.allocated += block.size
        return block

    def release(self, handle: CachedBlock) -> None:
        """free_block: back to the cache."""
        self.allocated -= handle.size
        _with_free_neighbours(handle).enlist()

    def empty_cache(self) -> None:
        """release_cached_blocks: give back each segment that is wholly free."""
        for free_list in self._free_lists.values():
            self.reserved -= sum(size for size, _, block in free_list if not (block.before or block.after))
            free_list[:] = [entry for entry in free_list if entry[2].before or entry[2].after]

    def _best_fit(self, size: int, free_list: _FreeList) -> CachedBlock | None:
        position = bisect_left(free_list, (size,))
        return free_list[position][2] if position < len(free_list) else None

    def _may_take(self, block: CachedBlock, size: int) -> bool:
        """get_free_block: an oversize block serves only a request of about its own size."""
        if size < self.config.max_split_size:
            return block.size < self.config.max_split_size
        return block.size < size + self.config.max_non_split_rounding

    def _should_split(self, left: int, size: int) -> bool:
        if size <= _SMALL_BLOCK or self.config.expandable_segments:
            return left >= _BLOCK_STEP
        return left > _SMALL_BLOCK and size < self.config.max_split_size

    def _grow(self, size: int, free_list: _FreeList) -> CachedBlock:
        """alloc_block, with malloc's two ways to make room."""
        segment = self.config.segment_size(size)
        if not self._has_room(segment) and not (self._release_oversize(size, free_list) and self._has_room(segment)):
            self.empty_cache()
        self._reserve(segment)
        return CachedBlock(self._place(segment), segment, free_list)

    def _release_oversize(self, size: int, free_list: _FreeList) -> bool:
        """release_available_cached_blocks: one oversize block that is large enough, or else the largest few."""
        wanted = max(size, self.config.max_split_size)
        oversize = [block for each, _, block in free_list if each >= self.config.max_split_size]
        for block in [each for each in oversize if each.size >= wanted][:1] or reversed(oversize):
            if wanted > 0 and not (block.before or block.after):
                self.reserved -= block.delist().size
                wanted -= block.size
        return wanted <= 0

    def _has_room(self, size: int) -> bool:
        return self.capacity is None or self.reserved + size <= self.capacity

    def _reserve(self, size: int) -> None:
        if not self._has_room(size):
            raise CacheFullError
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _place(self, size: int) -> int:
        """A new segment's address, which only breaks ties between equal blocks. The driver's mostly fall."""
        self._lowest_address -= size
        return self._lowest_address


class _ExpandableCache(CudaCache):
    """One range of addresses for each free list, with pages of memory mapped into it and out of it as needed."""

    def __init__(self, config: CudaCacheConfig, capacity: int | None = None) -> None:
        super().__init__(config, capacity)
        self._unmapped: dict[int, list[CachedBlock]] = {}
        """In order of address, by the identity of the free list."""

    def empty_cache(self) -> None:
        """unmap_block: give back every page that no block in use touches."""
        for (_, small), free_list in self._free_lists.items():
            page = _SMALL_SEGMENT if small else self.config.large_segment_size
            for size, address, block in list(free_list):
                start, end = round_up(address, page), (address + size) // page * page
                if start < end:
                    self._unmap(block.delist(), start, end)

    def _best_fit(self, size: int, free_list: _FreeList) -> CachedBlock | None:
        """get_free_block counts a block as large as it could grow, so those with room to grow are spared."""
        position = bisect_left(free_list, (size,))
        while position + 1 < len(free_list) and _reach(free_list[position + 1][2]) < _reach(free_list[position][2]):
            position += 1
        return free_list[position][2] if position < len(free_list) else None

    def _grow(self, size: int, free_list: _FreeList) -> CachedBlock:
        if id(free_list) not in self._unmapped:
            self._unmapped[id(free_list)] = [CachedBlock(0, _ADDRESS_SPACE, free_list, mapped=False)]
        try:
            return self._map_for(size, free_list)
        except CacheFullError:
            self.empty_cache()
            return self._map_for(size, free_list)

    def _map_for(self, size: int, free_list: _FreeList) -> CachedBlock:
        """try_allocate_expandable_block: at the lowest gap that, with the free blocks around it, is long enough."""
        page = _SMALL_SEGMENT if size <= _SMALL_BLOCK else self.config.large_segment_size
        starts = (gap.before if gap.before and gap.before.free else gap for gap in self._unmapped[id(free_list)])
        block = next(start for start in starts if _has_addresses(start, size))
        if not block.mapped:
            block = self._map(block, round_up(size, page))
        while block.size < size and block.after:
            block = self._map(block.after, round_up(size - block.size, page))
        return block.delist()

    def _map(self, gap: CachedBlock, most: int) -> CachedBlock:
        """map_block: put memory behind the start of a gap, and return the free block that it becomes part of."""
        self._reserve(min(most, gap.size))
        gaps = self._unmapped[id(gap.free_list)]
        position = gaps.index(gap)
        gaps[position : position + 1] = [gap.split(most)] if most < gap.size else []
        gap.mapped = True
        block = _with_free_neighbours(gap)
        block.enlist()
        return block

    def _unmap(self, block: CachedBlock, start: int, end: int) -> None:
        if start > block.address:
            head, block = block, block.split(start - block.address)
            head.enlist()
        if end < block.address + block.size:
            block.split(end - start).enlist()
        self.reserved -= block.size
        block.mapped, gaps = False, self._unmapped[id(block.free_list)]
        if block.after and not block.after.mapped:
            gaps.remove(block.after)
            block.absorb(block.after)
        if block.before and not block.before.mapped:
            block.before.absorb(block)
        else:
            insort(gaps, block, key=lambda gap: gap.address)


def _with_free_neighbours(block: CachedBlock) -> CachedBlock:
    """try_merge_blocks."""
    if block.before and block.before.free:
        block = block.before.delist().absorb(block)
    if block.after and block.after.free:
        block.absorb(block.after.delist())
    return block


def _reach(block: CachedBlock) -> int:
    return block.size + (block.after.size if block.after and not block.after.mapped else 0)


def _has_addresses(block: CachedBlock | None, size: int) -> bool:
    while size > 0 and block and (block.free or not block.mapped):
        size, block = size - block.size, block.after
    return size <= 0
