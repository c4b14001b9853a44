"""A session's memory, traced as it is simulated.

The arena, the memory pattern and the weights all lie in one heap, and what each costs depends on which pages the others
left resident. So the simulation runs here, once, and the trace's allocator plays back the levels that it noted.
"""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from netfit.bounds import Bounded
from netfit.devices.driver import PAGE
from netfit.memory import HOST, MAIN, Allocator, Buffer, Category, Pool, Trace
from netfit.memory.heap import DEFAULT_MALLOC, Heap, MallocSettings, PinOdds
from netfit.runtimes.ort.loading import Call, Form, MallocEvent
from netfit.units import round_up

# With ONNX Runtime 1.32.0 on glibc 2.36, on the tuning models of benchmarks/onnxruntime_accuracy.py. The first two were
# counted by walking the heap at each free of an aligned block; the other two were fitted to the peaks.
_WEIGHT_PINS, _COPY_PINS = PinOdds(0.8, 0.8), PinOdds(1.0, 0.5)
TENSOR_PINS = PinOdds(0.4, 0.4)
_CACHED = 14
"""glibc caches the first few freed chunks of each size, so about this many weights of a sweep keep their pins."""
_OUTCOMES = 7
_REGION_MAP = 32  # An arena keeps, and fills, 8 bytes for each 256 of a region.


@dataclass(frozen=True, eq=False)
class RecordedLevels:
    """An allocator that plays back what a simulation held, reserved and resident, after each of its events."""

    levels: list[tuple[int, int]]

    def create(self) -> Allocator:
        return _Playback(iter(self.levels))


@dataclass
class _Playback(Allocator):
    levels: Iterator[tuple[int, int]]
    resident: int = 0

    def allocate(self, size: int, stream: int = 0) -> None:
        self.release(None)

    def release(self, handle: None) -> None:
        self.reserved, self.resident = next(self.levels)


class DeviceMemory:
    """cudaMalloc: what is reserved is charged, in pages of 2 MiB."""

    def __init__(self, capacity: int | None = None) -> None:
        self.reserved = self._next = 0
        self._capacity = capacity

    def has_room(self, size: int) -> bool:
        return self._capacity is None or self.reserved + _charged(size) <= self._capacity

    @property
    def resident(self) -> int:
        return round_up(self.reserved, PAGE)

    def allocate(self, size: int) -> int:
        self.reserved += _charged(size)
        self._next += size + 1
        return self._next - size

    def touch(self, start: int, size: int) -> None:
        """Device memory is charged whether or not it is written."""


def _charged(size: int) -> int:
    return size if size < PAGE else round_up(size, PAGE)


class TraceWriter:
    """Writes buffers into a trace, noting the memory's levels at each event."""

    def __init__(self, trace: Trace, memory: Heap | DeviceMemory, *, host: bool = False) -> None:
        self._trace, self._memory = trace, memory
        self._levels: list[tuple[int, int]] = []
        self.most_live = 0
        """The most bytes that the whole trace has had alive at one of these buffers' starts."""
        self._pool = Pool(RecordedLevels(self._levels), host=host)

    def write(self, address: int, size: int | Bounded, category: Category, layer: int | None, label: str) -> Buffer:
        buffer = self._trace.alloc(size, category, layer, label, self._pool)
        if buffer.size:
            self._memory.touch(address, buffer.size)
            self.most_live = max(self.most_live, self._trace.live_bytes)
            self._levels.append((self._memory.reserved, self._memory.resident))
        return buffer

    @property
    def most_resident(self) -> int:
        return max((resident for _, resident in self._levels), default=0)

    def erase(self, buffer: Buffer) -> None:
        """Call it once the buffer's memory has been released."""
        self._trace.free(buffer)
        if buffer.size and buffer.pool is self._pool:
            self._levels.append((self._memory.reserved, self._memory.resident))


class HostProcess:
    """The heap of the process that holds the session. `odds` of 0 and 1 give the fewest pinned holes and the most."""

    def __init__(
        self,
        trace: Trace,
        seed: int,
        malloc: MallocSettings = DEFAULT_MALLOC,
        *,
        beside_gpu: bool = False,
        odds: float | None = None,
    ) -> None:
        self.heap = Heap(seed, malloc)
        self.writer = TraceWriter(trace, self.heap, host=beside_gpu)
        self._trace, self._plain, self._odds = trace, HOST if beside_gpu else MAIN, odds
        self._addresses: dict[int, int] = {}
        self._buffers: dict[int, list[Buffer]] = {}

    def load(self, events: Iterable[MallocEvent], *, packing_pins: bool = True) -> int:
        """Make the session, and return what the heap is left with resident."""
        for call, block, size, written, layer, form, owner in events:
            category = Category.WORKSPACE if form is Form.COPY else Category.WEIGHTS
            if call is Call.FREE:
                self._free(block)
            elif call is Call.UNPIN and size == 1 and not packing_pins:  # Packing frees its matrices one at a time.
                self.heap.unpin(block, 1)
            elif call is Call.UNPIN:
                self.heap.unpin(block, 1 - (_CACHED / size if self._odds is None else self._odds))
            elif call is Call.MAP:
                self._buffers[block] = [self._trace.alloc(size, category, layer, form, self._plain)]
            else:
                if call is not Call.FILL:
                    pins = self._pins(form) if call is Call.ALIGNED else None
                    self._addresses[block] = self.heap.allocate(size, pins, owner)
                buffers = self._buffers.setdefault(block, [])
                start = self._addresses[block] + sum(buffer.size for buffer in buffers)
                buffers.append(self.writer.write(start, written, category, layer, form))
        return self.heap.resident

    def unload(self) -> None:
        for block in list(self._buffers):
            self._free(block)

    def extend_arena(self, size: int) -> int:
        address = self.heap.allocate(size, TENSOR_PINS)
        self.heap.touch(self.heap.allocate(size // _REGION_MAP), size // _REGION_MAP)
        return address

    def _pins(self, form: Form) -> PinOdds:
        if self._odds is not None:
            return PinOdds(self._odds, self._odds)
        return _COPY_PINS if form is Form.COPY else _WEIGHT_PINS

    def _free(self, block: int) -> None:
        if block in self._addresses:
            self.heap.release(self._addresses.pop(block))
        for buffer in self._buffers.pop(block):
            self.writer.erase(buffer)


@functools.lru_cache(maxsize=32)
def typical_load(events: tuple[MallocEvent, ...], malloc: MallocSettings) -> tuple[int, int]:
    """Of several outcomes of the load, the median: what it leaves resident, and its seed."""
    held = [HostProcess(Trace(), seed, malloc).load(events) for seed in range(_OUTCOMES)]
    return statistics.median_low(held), held.index(statistics.median_low(held))


@functools.lru_cache(maxsize=32)
def best_case_hole_reuse(events: tuple[MallocEvent, ...], malloc: MallocSettings) -> int:
    """How much less a load leaves if the holes that equal weights leave can be used again.

    Equal weights repeat one sequence of calls, so small records settle beside all their holes or beside none: walking
    the heap shows both kinds of process. The first is replayed. Loading takes 144 or 217 MiB for convnext_tiny, whose
    matrices are packed in turn, and 202 or 377 MiB for a Leela Zero tower, whose kernels are all of one size.
    """
    sizes = Counter(event.size for event in events if event.call is Call.ALIGNED and event.form is Form.STORED)
    total = sum(size * count for size, count in sizes.items())
    alike = any(count > _CACHED and 2 * size * count > total for size, count in sizes.items())
    typical, seed = typical_load(events, malloc)
    return max(
        typical - HostProcess(Trace(), seed, malloc, odds=0 if alike else None).load(events, packing_pins=False), 0
    )
