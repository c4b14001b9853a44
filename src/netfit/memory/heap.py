"""glibc's malloc for large blocks, and which of its pages are resident.

The rules are those of malloc/malloc.c in glibc 2.36: `sysmalloc`, `_int_memalign`, `_int_free` and `systrim`.
"""

from __future__ import annotations

import random
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from netfit.memory.allocator import Allocator
from netfit.units import round_up

_PAGE = 4096
_HEADER = 16
_ALIGNMENT_ROOM = 96  # An aligned request asks for its alignment (64) and one least chunk (32) more.
_PIN = 32
_TOP_PAD = 128 << 10
FIRST_THRESHOLD, LAST_THRESHOLD = 128 << 10, 32 << 20
_MAPPINGS = 1 << 200  # Mappings go downwards from here, far above any heap.
_OUTCOMES = 3


class PinOdds(NamedTuple):
    """The odds that something small settles just before an aligned block, and just after it."""

    before: float
    after: float


@dataclass(frozen=True)
class MallocSettings:
    """MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_. Setting either stops both from rising (`no_dyn_threshold`)."""

    mmap_threshold: int | None = None
    trim_threshold: int | None = None


DEFAULT_MALLOC = MallocSettings()


class FreeList:
    """Free ranges of addresses. Neighbours merge, and a request takes the smallest that serves, then the lowest."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def take(self, size: int) -> tuple[int, int] | None:
        """Remove a whole range of at least `size`; return its start and its length."""
        index = bisect_left(self._by_size, (size, -1))
        if index == len(self._by_size):
            return None
        length, start = self._by_size[index]
        self._remove(start)
        return start, length

    def take_before(self, end: int) -> int:
        """Remove the range that ends at `end`, if there is one; return where the free space up to `end` starts."""
        start = self._starts.get(end, end)
        if start != end:
            self._remove(start)
        return start

    def give(self, start: int, end: int) -> None:
        if start < end:
            start = self.take_before(start)
            end = self._remove(end) if end in self._ends else end
            self._ends[start], self._starts[end] = end, start
            insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end


class Heap:
    """A block is mapped and returned to the system if it is past a threshold, which rises as such blocks are freed.

    An aligned block leaves a few spare bytes at each end. Small allocations that settle there keep the block from
    merging with its neighbours once it is freed, and the hole is then just too small for a block of the same size.
    Whether they do is chance: the caller gives the odds, and `seed` picks one outcome.
    """

    def __init__(self, seed: int = 0, malloc: MallocSettings = DEFAULT_MALLOC) -> None:
        self.reserved = self.resident = 0
        self._chance = random.Random(seed)
        self._free = FreeList()
        self._top = self._end = 0
        self._lowest_mapping = _MAPPINGS
        self._threshold = FIRST_THRESHOLD if malloc.mmap_threshold is None else malloc.mmap_threshold
        self._trim_threshold = FIRST_THRESHOLD if malloc.trim_threshold is None else malloc.trim_threshold
        self._rises = malloc == DEFAULT_MALLOC
        self._blocks: dict[int, int] = {}
        self._pins: defaultdict[int | None, list[int]] = defaultdict(list)
        self._touched: list[int] = []
        """The starts and ends of the resident ranges, in order."""

    def allocate(self, size: int, pins: PinOdds | None = None, owner: int | None = None) -> int:
        """The address of a block that nothing has written to yet. With `pins`, the block is an aligned one.

        `owner` names the records that settle beside it, for `unpin`.
        """
        size = round_up(size, _HEADER) + _HEADER + (_ALIGNMENT_ROOM if pins else 0)
        if gap := self._free.take(size):
            start = gap[0]
            self._free.give(start + size, start + gap[1])
        elif size >= self._threshold and self._top + size > self._end:
            return self._map(round_up(size, _PAGE))
        else:
            start, self._top = self._top, self._top + size
            if self._top > self._end:
                self._move_end(self._top + _TOP_PAD)
        end = start + size
        if pins and self._chance.random() < pins.before:
            self._pins[owner].append(start)
            start += _PIN
        if pins and self._chance.random() < pins.after:
            end -= _PIN
            self._pins[owner].append(end)
        self._blocks[start] = end
        return start

    def release(self, start: int) -> None:
        end = self._blocks.pop(start)
        if start >= self._lowest_mapping:
            self.reserved -= end - start
            self._mark(start, end, resident=False)
            if self._rises and self._threshold < end - start <= LAST_THRESHOLD:
                self._threshold, self._trim_threshold = end - start, 2 * (end - start)
        else:
            self._give_back(start, end)

    def enter_thread(self) -> None:
        """Another thread makes the calls from now on. It has an arena of its own, so no earlier hole serves it."""
        self._free, self._top = FreeList(), self._end

    def unpin(self, owner: int, odds: float) -> None:
        """Many small records are freed at once, more than malloc caches, so each may let its neighbours merge."""
        for start in self._pins.pop(owner, ()):
            if self._chance.random() < odds:
                self._give_back(start, start + _PIN)

    def _give_back(self, start: int, end: int) -> None:
        if end == self._top:
            self._top = self._free.take_before(start)
            if self._end - self._top >= max(self._trim_threshold, _TOP_PAD):
                self._move_end(self._top + _TOP_PAD)
        else:
            self._free.give(start, end)

    def touch(self, start: int, size: int) -> int:
        """Write to a range, which makes it resident; return its start."""
        self._mark(start, start + size, resident=True)
        return start

    def _map(self, size: int) -> int:
        start = self._lowest_mapping = self._lowest_mapping - size
        self._blocks[start] = start + size
        self.reserved += size
        return start

    def _move_end(self, end: int) -> None:
        if end < self._end:
            self._mark(end, self._end, resident=False)
        self.reserved += end - self._end
        self._end = end

    def _mark(self, start: int, end: int, *, resident: bool) -> None:
        edges = self._touched
        first, last = bisect_left(edges, start), bisect_right(edges, end)
        inner = [start] * (first % 2) + edges[first:last] + [end] * (last % 2)
        self.resident += (end - start) * resident - (sum(inner[1::2]) - sum(inner[::2]))
        edges[first:last] = [start] * (first % 2 != resident) + [end] * (last % 2 != resident)


@dataclass(frozen=True)
class MeanHeap:
    """The mean of several outcomes of a `Heap`, for a pool of aligned blocks that are written in full."""

    pins: PinOdds
    malloc: MallocSettings = DEFAULT_MALLOC

    def create(self) -> Allocator:
        return _MeanHeap(self.pins, [Heap(seed, self.malloc) for seed in range(_OUTCOMES)])


@dataclass
class _MeanHeap(Allocator):
    pins: PinOdds
    heaps: list[Heap]

    def allocate(self, size: int, stream: int = 0) -> list[int]:
        starts = [heap.touch(heap.allocate(size, self.pins), size) for heap in self.heaps]
        self.reserved = sum(heap.resident for heap in self.heaps) // _OUTCOMES
        return starts

    def release(self, handle: list[int]) -> None:
        for heap, start in zip(self.heaps, handle, strict=True):
            heap.release(start)
        self.reserved = sum(heap.resident for heap in self.heaps) // _OUTCOMES
