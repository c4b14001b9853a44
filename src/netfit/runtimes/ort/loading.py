"""What creating a session asks of malloc, in order.

The sequences are those of ONNX Runtime 1.32.0 given a path, as recorded by a library that logs each call of malloc.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from netfit.memory import Role

_READ_BUFFER = 4 << 20
_FIRST_CAPACITY = 50_000_000  # Protobuf's kSafeStringSize: a longer string starts at this, then doubles.
_SMALL = 4096  # Smaller tensors are counted among the graph's records.


class Form(Role):
    """The forms that a weight takes while a session is made."""

    STORED = "weights"
    COPY = "copy of a weight"
    MAPPED = "weights mapped from their file"
    FOLDED = "folded weights"
    WIDENED = "weights widened to float32"
    REORDERED = "re-laid-out weights"
    PACKED = "packed weights"


class Call(IntEnum):
    MALLOC = 0
    ALIGNED = 1
    MAP = 2
    """External data, mapped from its file, is read."""
    FILL = 3
    """More of a block is written."""
    FREE = 4
    UNPIN = 5
    """The small records that came with a block are freed too, together with those of `size` blocks in all."""


class MallocEvent(NamedTuple):
    call: Call
    block: int
    size: int = 0
    written: int = 0
    layer: int | None = None
    form: Form = Form.STORED
    owner: int | None = None
    """The block of the weight that is being made."""


class Loading:
    """Records the calls as weights, each known by a key, are read, rewritten and freed."""

    def __init__(self) -> None:
        self.events: list[MallocEvent] = []
        self.unread: dict[Hashable, tuple[int, int | None]] = {}
        """The size and layer of each weight that is mapped from a file and not yet read, and so not resident."""
        self._blocks: dict[Hashable, int] = {}

    def read_file(self, embedded: Iterable[tuple[Hashable, int, int | None]]) -> None:
        """Protobuf parses each weight (a key, size and layer) into a string; each then moves to an aligned block."""
        weights = [weight for weight in embedded if weight[1] > _SMALL]
        buffer = self._take(Call.MALLOC, min(sum(size for _, size, _ in weights), _READ_BUFFER), None, Form.COPY)
        strings = [self._parse(size, layer) for _, size, layer in weights]
        self._free(buffer)
        for (key, size, layer), string in zip(weights, strings, strict=True):
            self._blocks[key] = self._take(Call.ALIGNED, size, layer, Form.STORED)
            self._free(string)

    def page_in(self, key: Hashable) -> None:
        """A mapped weight is read in place, and is resident from now on."""
        if key in self.unread:
            self._blocks[key] = self._take(Call.MAP, *self.unread.pop(key), Form.MAPPED)

    def derive(self, key: Hashable, size: int, layer: int, form: Form, copies: Sequence[tuple[int, bool]]) -> None:
        if size > _SMALL:
            owner = len(self.events) + len(copies)
            held = [
                self._take(Call.ALIGNED if aligned else Call.MALLOC, each, layer, Form.COPY, owner)
                for each, aligned in copies
            ]
            self._blocks[key] = self._take(Call.ALIGNED, size, layer, form)
            for block in reversed(held):
                self._free(block)

    def free(self, keys: Sequence[Hashable]) -> None:
        for key in keys:
            self.unread.pop(key, None)
        blocks = [self._blocks.pop(key) for key in keys if key in self._blocks]
        for block in blocks:
            self._free(block)
        self.events += [MallocEvent(Call.UNPIN, block, len(blocks)) for block in blocks]

    def _parse(self, size: int, layer: int | None) -> int:
        capacity = written = min(size, _FIRST_CAPACITY)
        block = self._take(Call.MALLOC, capacity, layer, Form.STORED)
        while capacity < size:
            capacity, old, block = 2 * capacity, block, len(self.events)
            self.events.append(MallocEvent(Call.MALLOC, block, capacity, written, layer))
            self._free(old)
            self.events.append(MallocEvent(Call.FILL, block, capacity, min(size, capacity) - written, layer))
            written = capacity
        return block

    def _take(self, call: Call, size: int, layer: int | None, form: Form, owner: int | None = None) -> int:
        block = len(self.events)
        self.events.append(MallocEvent(call, block, size, size, layer, form, block if owner is None else owner))
        return block

    def _free(self, block: int) -> None:
        self.events.append(MallocEvent(Call.FREE, block))
