"""Offsets in one arena for buffers whose sizes and lifespans are known in advance."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from netfit.units import round_up

ALIGNMENT = 64
"""A cache line, which also suits every vector unit."""


class ArenaBuffer(NamedTuple):
    """`size` bytes alive over `[start, end)`."""

    size: int
    start: int
    end: int


@dataclass(frozen=True)
class Packing:
    offsets: tuple[int, ...]
    """One for each buffer, in the order given."""
    size: int
    lower_bound: int
    """The most bytes alive at once; no packing is smaller."""


def lower_bound(buffers: Sequence[ArenaBuffer]) -> int:
    changes: Counter[int] = Counter()
    for buffer in buffers:
        changes[buffer.start] += round_up(buffer.size, ALIGNMENT)
        changes[buffer.end] -= round_up(buffer.size, ALIGNMENT)
    return max(accumulate(changes[moment] for moment in sorted(changes)), default=0)


def pack(buffers: Sequence[ArenaBuffer]) -> Packing:
    """The best of a few greedy orders, stopping at the first that meets the lower bound. There is no search."""
    bound = lower_bound(buffers)
    orders = (
        lambda buffer: -buffer.size,
        lambda buffer: -buffer.size * (buffer.end - buffer.start),
        lambda buffer: (buffer.start - buffer.end, -buffer.size),
        lambda buffer: (-buffer.end, -buffer.size),
    )
    packings = []
    for key in orders:
        offsets = _first_fit(buffers, sorted(range(len(buffers)), key=[key(buffer) for buffer in buffers].__getitem__))
        size = max(
            (offset + round_up(buffer.size, ALIGNMENT) for offset, buffer in zip(offsets, buffers, strict=True)),
            default=0,
        )
        packings.append(Packing(tuple(offsets), size, bound))
        if size == bound:
            break
    return min(packings, key=lambda packing: packing.size)


def _first_fit(buffers: Sequence[ArenaBuffer], order: Sequence[int]) -> list[int]:
    """Give each buffer in turn the lowest offset that is free for its whole life."""
    offsets = [0] * len(buffers)
    taken: dict[int, list[tuple[int, int]]] = {}
    rank = {moment: index for index, moment in enumerate(sorted({end for buffer in buffers for end in buffer[1:]}))}
    for index in order:
        buffer = buffers[index]
        size, offset = round_up(buffer.size, ALIGNMENT), 0
        moments = [taken.setdefault(moment, []) for moment in range(rank[buffer.start], rank[buffer.end])]
        for low, high in sorted({span for spans in moments for span in spans}):
            if low - offset >= size:
                break
            offset = max(offset, high)
        offsets[index] = offset
        span = offset, offset + size
        for spans in moments:
            spans.append(span)
    return offsets
