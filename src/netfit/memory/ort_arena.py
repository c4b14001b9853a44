"""ONNX Runtime's arena and its memory pattern.

The rules are those of core/framework/bfc_arena.cc (`Extend`, `FindChunkPtr`; commit 0077338) and
core/framework/mem_pattern_planner.h (`TraceAllocation`; commit 00ca168), checked against the allocations of version
1.32.0. The sizes are the defaults that it logs, `max_power_of_two_extend_bytes` among them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from netfit.memory.heap import FreeList
from netfit.units import round_up

GRANULE = 256
_FIRST_REGION = 1 << 20
_MOST_DOUBLED = 1 << 30
_MOST_DEAD_BYTES = 128 << 20
_BACKPEDAL, _LEAST_RETRIED = 0.9, 8 << 10


class Arena:
    """Takes regions through `extend(size) -> address` and never gives them back.

    `limit` is the arena's own setting. `has_room(size)` says whether the device would grant a region.
    """

    def __init__(
        self,
        extend: Callable[[int], int],
        *,
        doubling: bool = True,
        limit: int | None = None,
        has_room: Callable[[int], bool] = lambda _: True,
    ) -> None:
        self._extend, self._doubling, self._limit, self._has_room = extend, doubling, limit, has_room
        self._next_region = _FIRST_REGION
        self._free = FreeList()
        self._chunks: dict[int, int] = {}
        self.regions: list[int] = []
        self.reserved = 0
        self.exhausted = False
        """Whether the real arena would have failed. This one goes on, to show how much is missing."""

    def allocate(self, size: int) -> int:
        start = self.try_allocate(size)
        if start is None:
            self.exhausted, size = True, round_up(size, GRANULE)
            start = self._cut(size, *self._add_region(size))
        return start

    def try_allocate(self, size: int) -> int | None:
        """None if there is no room, for a caller that can do without."""
        size = round_up(size, GRANULE)
        chunk = self._free.take(size) or self._grow(size)
        return None if chunk is None else self._cut(size, *chunk)

    def release(self, start: int) -> None:
        self._free.give(start, self._chunks.pop(start))

    def _cut(self, size: int, start: int, length: int) -> int:
        if length >= 2 * size or length - size >= _MOST_DEAD_BYTES:
            self._free.give(start + size, start + length)
            length = size
        self._chunks[start] = start + length
        return start

    def _grow(self, size: int) -> tuple[int, int] | None:
        """A region that the device refuses is asked for again a tenth smaller, for as long as it would serve."""
        allowed = None if self._limit is None else (self._limit - self.reserved) // GRANULE * GRANULE
        if allowed is not None and size > allowed:
            return None
        region = self._doubled(size) if self._doubling else size
        region = min(region, allowed or region)
        while not self._has_room(region):
            region = round_up(int(region * _BACKPEDAL), GRANULE)
            if region < max(size, _LEAST_RETRIED):
                return None
        return self._add_region(region)

    def _add_region(self, size: int) -> tuple[int, int]:
        self.regions.append(size)
        self.reserved += size
        return self._extend(size), size

    def _doubled(self, size: int) -> int:
        """A request that had to raise the size of a region does not raise that of the next."""
        region = self._next_region
        if size <= region:
            self._next_region = min(2 * region, _MOST_DOUBLED)
            return region
        while region < size:
            region *= 2
        self._next_region = region
        return region


class Pattern:
    """Offsets in one block for the tensors of a run, chosen in the order in which the first run made them."""

    def __init__(self) -> None:
        self.size = 0
        self.offsets: dict[Hashable, int] = {}
        self._sizes: dict[Hashable, int] = {}
        self._free = FreeList()

    def place(self, key: Hashable, size: int) -> None:
        size = self._sizes[key] = round_up(size, GRANULE)
        start, length = self._free.take(size) or (self._free.take_before(self.size), size)
        self._free.give(start + size, start + length)
        self.offsets[key], self.size = start, max(self.size, start + size)

    def vacate(self, key: Hashable) -> None:
        self._free.give(self.offsets[key], self.offsets[key] + self._sizes[key])
