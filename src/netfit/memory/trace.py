"""What a runtime allocates and frees, in order. A trace is plain data, which one process can send to another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from netfit.bounds import Bounded
from netfit.memory.allocator import AllocatorConfig


class Category(StrEnum):
    """What a buffer is for, in the words that every runtime and report shares."""

    WEIGHTS = "weights"
    ACTIVATIONS = "activations"
    KV_CACHE = "kv_cache"
    """The keys and values that a language model keeps of the tokens so far."""
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    WORKSPACE = "workspace"
    SLACK = "slack"
    """Held by an allocator and not in use: rounding, gaps and cached blocks."""
    OVERHEAD = "overhead"
    """The context, libraries, handles and the runtime's own records."""


class Role(StrEnum):
    """Base of each runtime's own kinds of buffer. Rules test the member; its value is only the label that is shown."""


class Phase(StrEnum):
    """The parts of a program's life, in order."""

    LOAD = "load"
    FIRST_RUN = "first_run"
    STEADY = "steady"
    """Every run after the first."""


@dataclass(frozen=True, slots=True)
class Pool:
    """Where buffers come from. Equal pools are one pool, and each timeline makes its own allocator for it."""

    allocator: AllocatorConfig | None = None
    """None for the plain allocator."""
    host: bool = False
    """The host's memory beside a GPU, reported apart. On a CPU the host is the device, so this stays False."""
    requested: bool = True
    """False for memory that no allocator sees, which counts at the process level alone."""


MAIN = Pool()
OUTSIDE = Pool(requested=False)
HOST = Pool(host=True)
HOST_OUTSIDE = Pool(host=True, requested=False)

LIVE = 1 << 62
"""The `end` of a buffer that was never freed."""


@dataclass(slots=True, eq=False)
class Buffer:
    """One allocation, alive over the events `[start, end)`. `low` and `high` differ from `size` if it is modelled."""

    size: int
    low: int
    high: int
    category: Category
    layer: int | None
    """Index of the owning layer; None if it belongs to the whole network."""
    label: str
    """What it holds, in a few words shared by its like: 'output', 'column buffer'."""
    pool: Pool
    start: int
    end: int = LIVE
    role: Role | None = None
    """What rules and findings know it by; None if none of them asks."""
    stream: int = 0
    """The CUDA stream that it was allocated on."""
    site: str | None = None
    """The line of the user's own program that allocated it, as `file:line`."""


class Alloc(NamedTuple):
    """The event at a buffer's `start`."""

    buffer: Buffer


class Free(NamedTuple):
    """The event at a buffer's `end`."""

    buffer: Buffer


class EmptyCache(NamedTuple):
    """The program asks a pool's allocator to give back what it holds and does not use."""

    pool: Pool


Event: TypeAlias = Alloc | Free | EmptyCache


class Trace:
    """Records allocations and frees. It starts in the load phase; a phase never begun holds what the last left."""

    def __init__(self, pool: Pool = MAIN) -> None:
        self.pool = pool
        self.events: list[Event] = []
        self.buffers: list[Buffer] = []
        """Every allocation, in order."""
        self.phase_starts: dict[Phase, int] = {Phase.LOAD: 0}
        self.baseline: list[Buffer] = []
        self.live_bytes = 0
        """Likely bytes alive on the device now, baseline included: what a runtime subtracts to find free memory."""

    def alloc(
        self,
        size: int | Bounded,
        category: Category,
        layer: int | None = None,
        what: Role | str = "",
        pool: Pool | None = None,
        stream: int = 0,
    ) -> Buffer:
        """Record an allocation. `what` is a role, which gives the label too, or a label alone."""
        pool, role = pool or self.pool, what if isinstance(what, Role) else None
        sizes = (size.likely, size.low, size.high) if isinstance(size, Bounded) else (size, size, size)
        buffer = Buffer(*sizes, category, layer, str(what), pool, len(self.events), LIVE, role, stream)
        if not 0 <= buffer.low <= buffer.size <= buffer.high:
            raise ValueError(f"impossible size: {buffer}")
        self.events.append(Alloc(buffer))
        self.buffers.append(buffer)
        if not pool.host:
            self.live_bytes += buffer.size
        return buffer

    def free(self, buffer: Buffer) -> None:
        """Record the end of a buffer."""
        if buffer.end != LIVE:
            raise ValueError(f"freed twice: {buffer}")
        buffer.end = len(self.events)
        self.events.append(Free(buffer))
        if not buffer.pool.host:
            self.live_bytes -= buffer.size

    def briefly(
        self,
        size: int | Bounded,
        category: Category,
        layer: int | None = None,
        what: Role | str = "",
        pool: Pool | None = None,
    ) -> None:
        """Allocate and free at once."""
        self.free(self.alloc(size, category, layer, what, pool))

    def empty_cache(self) -> None:
        """Record that the program empties the cache of the trace's own pool."""
        self.events.append(EmptyCache(self.pool))

    def changes(self) -> Iterator[tuple[int, Buffer, int]]:
        """For each allocation and free: the moment after it, its buffer, and the bytes it adds (negative if freed)."""
        for moment, event in enumerate(self.events, 1):
            if not isinstance(event, EmptyCache):
                yield moment, event.buffer, event.buffer.size if isinstance(event, Alloc) else -event.buffer.size

    def add_baseline(self, size: int | Bounded, label: str, pool: Pool = OUTSIDE) -> None:
        """Memory held before any model: imported libraries, the CUDA context. Call it first."""
        self.baseline.append(self.alloc(size, Category.OVERHEAD, None, label, pool))

    def begin(self, phase: Phase) -> None:
        """Move on to `phase`. Beginning the current phase again does nothing."""
        order = list(Phase)
        if order.index(phase) < len(self.phase_starts) - 1:
            raise ValueError(f"{phase} is already over")
        for reached in order[: order.index(phase) + 1]:
            self.phase_starts.setdefault(reached, len(self.events))

    def phase_span(self, phase: Phase) -> range:
        """The events of one phase."""
        starts = [self.phase_starts.get(each, len(self.events)) for each in Phase] + [len(self.events)]
        position = list(Phase).index(phase)
        return range(starts[position], starts[position + 1])
