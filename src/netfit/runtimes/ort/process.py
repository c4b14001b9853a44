"""A session's memory, traced as it is simulated.

The arena, the memory pattern and the weights all lie in one heap, and what each costs depends on which pages the others
left resident. So the simulation runs here, once, and the trace's allocator plays back the levels that it noted.
"""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from netfit.bounds import Bounded
from netfit.devices.driver import PAGE
from netfit.memory import HOST, MAIN, Buffer, Category, Pool, Trace
from netfit.memory.heap import Heap, Pins
from netfit.runtimes.ort.loading import COPY, STORED, Call, Event
from netfit.units import round_up

# With ONNX Runtime 1.32.0 on glibc 2.36, on the tuning models of benchmarks/onnxruntime_accuracy.py. The first two were
# counted by walking the heap at each free of an aligned block; the other two were fitted to the peaks.
_WEIGHT_PINS, _COPY_PINS = Pins(0.8, 0.8), Pins(1.0, 0.5)
TENSOR_PINS = Pins(0.4, 0.4)
_CACHED = 14
"""glibc caches the first few freed chunks of each size, so about this many weights of a sweep keep their pins."""
_OUTCOMES = 7
_REGION_MAP = 32  # An arena keeps, and fills, 8 bytes for each 256 of a region.


class _Playback:
    def __init__(self, levels: Iterable[tuple[int, int]]) -> None:
        self._levels = iter(levels)
        self.reserved = self.resident = 0

    def allocate(self, size: int, stream: int = 0) -> None:
        self.reserved, self.resident = next(self._levels)

    def release(self, handle: None) -> None:
        self.reserved, self.resident = next(self._levels)


class DeviceMemory:
    """cudaMalloc: what is reserved is charged, in pages of 2 MiB."""

    def __init__(self) -> None:
        self.reserved = self._next = 0

    @property
    def resident(self) -> int:
        return round_up(self.reserved, PAGE)

    def allocate(self, size: int) -> int:
        self.reserved += size if size < PAGE else round_up(size, PAGE)
        self._next += size + 1
        return self._next - size

    def touch(self, start: int, size: int) -> None:
        """Device memory is charged whether or not it is written."""


class Ledger:
    """Writes buffers into a trace, noting the memory's levels at each event."""

    def __init__(self, trace: Trace, memory: Heap | DeviceMemory, *, host: bool = False) -> None:
        self._trace, self._memory = trace, memory
        self._levels: list[tuple[int, int]] = []
        self._pool = Pool(functools.partial(_Playback, self._levels), host=host)

    def write(self, address: int, size: int | Bounded, category: Category, layer: int | None, label: str) -> Buffer:
        buffer = self._trace.alloc(size, category, layer, label, self._pool)
        if buffer.size:
            self._memory.touch(address, buffer.size)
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


@dataclass(slots=True)
class _Block:
    address: int | None
    buffers: list[Buffer]


class HostProcess:
    def __init__(self, trace: Trace, events: tuple[Event, ...], *, beside_gpu: bool = False) -> None:
        self.heap = Heap(_typical_seed(events))
        self.ledger = Ledger(trace, self.heap, host=beside_gpu)
        self._trace, self._events, self._plain = trace, events, HOST if beside_gpu else MAIN
        self._blocks: dict[int, _Block] = {}

    def load(self) -> None:
        for call, key, size, written, layer, label, owner in self._events:
            category = Category.WORKSPACE if label == COPY else Category.WEIGHTS
            if call is Call.FREE:
                self._free(key)
            elif call is Call.UNPIN:
                self.heap.unpin(key, 1 - _CACHED / size)
            elif call is Call.MAP:
                self._blocks[key] = _Block(None, [self._trace.alloc(size, category, layer, label, self._plain)])
            else:
                if call is not Call.FILL:
                    self._blocks[key] = _Block(self.heap.allocate(size, _pins(call, label), owner), [])
                block = self._blocks[key]
                start = (block.address or 0) + sum(buffer.size for buffer in block.buffers)
                block.buffers.append(self.ledger.write(start, written, category, layer, label))

    def unload(self) -> None:
        for key in list(self._blocks):
            self._free(key)

    def extend_arena(self, size: int) -> int:
        address = self.heap.allocate(size, TENSOR_PINS)
        self.heap.touch(self.heap.allocate(size // _REGION_MAP), size // _REGION_MAP)
        return address

    def _free(self, key: int) -> None:
        block = self._blocks.pop(key)
        if block.address is not None:
            self.heap.release(block.address)
        for buffer in block.buffers:
            self.ledger.erase(buffer)


def _pins(call: Call, label: str) -> Pins | None:
    if call is not Call.ALIGNED:
        return None
    return _COPY_PINS if label == COPY else _WEIGHT_PINS


@functools.lru_cache(maxsize=32)
def _typical_seed(events: tuple[Event, ...]) -> int:
    """Of several outcomes of the load, the one that leaves the median resident."""
    held = [resident_after(events, seed=seed) for seed in range(_OUTCOMES)]
    return held.index(statistics.median_low(held))


@functools.lru_cache(maxsize=32)
def lucky_saving(events: tuple[Event, ...]) -> int:
    """How much less a load leaves if the holes that equal weights leave can be used again.

    Where the same calls repeat, so does their luck. Walking the heap shows two kinds of process: nearly every such hole
    is pinned, as is replayed, or nearly none. One file can give either: loading takes 144 or 217 MiB for convnext_tiny,
    whose matrices are packed in turn, and 202 or 377 MiB for a Leela Zero tower, whose kernels are all of one size.
    """
    sizes = Counter(event.size for event in events if event.call is Call.ALIGNED and event.label == STORED)
    total = sum(size * count for size, count in sizes.items())
    alike = any(count > _CACHED and 2 * size * count > total for size, count in sizes.items())
    seed = _typical_seed(events)
    lucky = resident_after(events, seed=seed, odds=0 if alike else None, packing_pins=False)
    return max(resident_after(events, seed=seed) - lucky, 0)


def resident_after(
    events: Iterable[Event], *, seed: int = 0, odds: float | None = None, packing_pins: bool = True
) -> int:
    """What a load leaves resident. `odds` of 0 and 1 give its best and worst luck."""
    heap, addresses = Heap(seed), {}
    for call, block, size, _, _, label, owner in events:
        if call in (Call.MALLOC, Call.ALIGNED):
            pins = _pins(call, label)
            addresses[block] = heap.allocate(size, Pins(odds, odds) if pins and odds is not None else pins, owner)
            heap.touch(addresses[block], size)
        elif call is Call.FREE and block in addresses:
            heap.release(addresses[block])
        elif call is Call.UNPIN and size == 1 and not packing_pins:  # Packing frees its matrices one at a time.
            heap.unpin(block, 1)
        elif call is Call.UNPIN:
            heap.unpin(block, 1 - _CACHED / size if odds is None else 1 - odds)
    return heap.resident
