"""A check of a packing that shares no logic with the packer."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from netfit.memory.packing import ALIGNMENT, ArenaBuffer, Packing


class InvalidPackingError(ValueError):
    """Names the rule that was broken."""


def validate(buffers: Sequence[ArenaBuffer], packing: Packing) -> None:
    if len(packing.offsets) != len(buffers):
        raise InvalidPackingError(f"count: {len(packing.offsets)} offsets for {len(buffers)} buffers")
    events = []
    for index, (buffer, offset) in enumerate(zip(buffers, packing.offsets, strict=True)):
        if offset % ALIGNMENT:
            raise InvalidPackingError(f"alignment: buffer {index} lies at {offset}")
        if offset < 0 or offset + buffer.size > packing.size:
            raise InvalidPackingError(f"bounds: buffer {index} lies outside the arena")
        if buffer.size and buffer.start < buffer.end:
            span = offset, offset + buffer.size, index
            events += [(buffer.start, True, span), (buffer.end, False, span)]
    _check_overlaps(events)
    if packing.lower_bound > packing.size:
        raise InvalidPackingError("lower bound: it exceeds the size of a valid packing")


def _check_overlaps(events: list[tuple[int, bool, tuple[int, int, int]]]) -> None:
    live: list[tuple[int, int, int]] = []
    for moment, begins, span in sorted(events):
        place = bisect.bisect_left(live, span)
        if not begins:
            del live[place]
            continue
        for low, high, other in live[max(place - 1, 0) : place + 1]:
            if low < span[1] and span[0] < high:
                raise InvalidPackingError(f"overlap: buffers {other} and {span[2]} share bytes at moment {moment}")
        live.insert(place, span)
