"""Storages, from their allocation to the moment when the last tensor that views them goes."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, UntypedStorage

from netfit.bounds import Bounded
from netfit.formats.pytorch.internals import id_of_storage, storage_id, unwrapped
from netfit.memory import Buffer, Category, Pool, Role, Trace

if TYPE_CHECKING:
    from netfit.runtimes.pytorch.tracing.values import Contents


class Place(Enum):
    """Where the traced program believes a storage to be."""

    CARD = auto()
    HOST = auto()
    META = auto()
    """It asked for the meta device itself, so there is no memory to count."""


class Origin(NamedTuple):
    """Who allocates, and for what."""

    category: Category
    layer: int | None
    stream: int = 0
    site: str | None = None


@dataclass(slots=True, eq=False)
class Entry:
    """One storage."""

    place: Place
    watch: weakref.ref[Any]
    seed: int = 0
    """For made-up values, if it has no `contents` when they are asked for."""
    contents: Contents | None = None
    buffer: Buffer | None = None
    """None if it is empty, or not on the device whose memory is estimated."""
    is_stray: bool = False
    """Made on the meta device from no tensor. PyTorch's own C++ does so to match a traced tensor, so it moves to the
    place of the first one that it meets."""
    address: int = 0
    """What `data_ptr` has answered."""


class Ledger:
    """Keeps an entry for each storage, and writes those at `home` into the trace."""

    def __init__(self, trace: Trace, home: Place, weights_pool: Pool | None) -> None:
        self.trace, self.home, self.weights_pool = trace, home, weights_pool
        self.entries: dict[int, Entry] = {}
        self._followers: dict[Buffer, list[Buffer]] = {}
        self._sum: tuple[Entry, int, int, Origin] | None = None

    def entry(self, tensor: Tensor) -> Entry | None:
        try:
            return self.entries.get(storage_id(tensor if type(tensor) is Tensor else unwrapped(tensor)))
        except NotImplementedError:  # A sparse tensor has no storage of its own.
            return None

    def buffer(self, tensor: Tensor) -> Buffer | None:
        entry = self.entry(tensor)
        return entry.buffer if entry else None

    def watch(self, storage: UntypedStorage, place: Place) -> Entry:
        """Enter a storage, without charging for it."""
        key = id_of_storage(storage)
        entry = self.entries[key] = Entry(place, weakref.ref(storage, partial(self._gone, key)))
        return entry

    def add(self, tensor: Tensor, place: Place, origin: Origin, label: Role | str, size: int | Bounded = 0) -> Entry:
        """Enter a new tensor. `size` is for a storage that is larger than its elements."""
        storage = tensor.untyped_storage()
        entry = self.watch(storage, place)
        self.charge(entry, size or storage.nbytes(), origin, label)
        return entry

    def charge(self, entry: Entry, size: int | Bounded, origin: Origin, label: Role | str) -> None:
        """Give a storage a new buffer, and then free the one that it had."""
        old, entry.buffer = entry.buffer, None
        if size and entry.place is self.home:
            entry.buffer = self.allocate(size, origin, label)
        if old:
            self._free(old)

    def free_with(self, leader: Buffer, follower: Buffer) -> None:
        """Tie the life of a buffer that stands for no tensor to that of another."""
        self._followers.setdefault(leader, []).append(follower)

    def allocate(self, size: int | Bounded, origin: Origin, label: Role | str) -> Buffer:
        pool = self.weights_pool if origin.category is Category.WEIGHTS else None
        buffer = self.trace.alloc(size, origin.category, origin.layer, label, pool, origin.stream)
        buffer.site = origin.site
        return buffer

    def assign(self, tensor: Tensor, role: Role, category: Category | None = None, layer: int | None = None) -> None:
        """Say what a tensor has turned out to be."""
        if buffer := self.buffer(tensor):
            buffer.layer, buffer.label, buffer.role = layer, role.value, role
            buffer.category = category or buffer.category
            if category is Category.WEIGHTS:
                buffer.pool = self.weights_pool or buffer.pool

    def add_sum(self, total: Tensor, addend: Tensor, origin: Origin) -> None:
        """A gradient added or scattered into another, which autograd does in place if nothing else holds that one.

        It never does so for meta tensors (`isTensorSubclassLike`, in input_buffer.cpp and in the formulas). So the sum
        takes over the addend's buffer if the next thing to happen is that the addend goes.
        """
        storage = total.untyped_storage()
        self._sum = self.watch(storage, self.home), storage.nbytes(), storage_id(addend), origin

    def settle(self) -> None:
        """Call before any other event."""
        if self._sum:
            entry, size, _, origin = self._sum
            self._sum = None
            self.charge(entry, size, origin, "sum of gradients")

    def close(self) -> None:
        """Stop watching, so that what is alive now stays so in the trace."""
        self.settle()
        self.entries.clear()

    def _gone(self, key: int, watch: object) -> None:
        entry = self.entries.get(key)
        if entry is None or entry.watch is not watch:
            return
        del self.entries[key]
        if self._sum and self._sum[2] == key and entry.buffer and entry.buffer.size == self._sum[1]:
            self._sum[0].buffer, self._sum = entry.buffer, None
            return
        self.settle()
        if entry.buffer:
            self._free(entry.buffer)

    def _free(self, buffer: Buffer) -> None:
        self.trace.free(buffer)
        for follower in self._followers.pop(buffer, ()):
            self._free(follower)
