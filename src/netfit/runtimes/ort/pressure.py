"""The least that a session needs on a card that is nearly full, where its arena settles for smaller regions."""

from __future__ import annotations

from bisect import bisect_left

from netfit.bounds import Bounded
from netfit.devices.driver import PAGE
from netfit.memory import Timeline
from netfit.runtimes.ort.session import SessionReplay

_SEARCH_PARTS = 32
_NEARBY = (0.9, 0.95, 1.05)
"""The top of the range counts on the saving only if the runs also complete with these shares of the room."""


def is_pressed(session: SessionReplay) -> bool:
    """Whether the card itself is the limit. Under a mere budget, or beside other workers, the arena takes its fill."""
    device, alone = session.settings.device, (session.options.workers or 1) == 1
    return alone and device.is_gpu and device.available is not None and session.settings.budget == device.available


def least_needed(session: SessionReplay, timeline: Timeline) -> Bounded:
    """The process with the least memory for the arena in which every run completes.

    A region that was cut down takes most of what is left, so more room can fail where less did not. The card's own
    room is therefore tried first, and the search stays on the side of it that it settles.
    """
    peak, arena = timeline.peak, timeline.process[-1] - timeline.baseline_bytes
    outside = timeline.baseline_bytes
    room = (session.settings.budget or 0) - outside

    if session.exhausted:
        return peak

    def completes(capacity: int) -> bool:
        return capacity >= arena or session.completes_within(capacity)

    least, most = (timeline.floor_bytes - outside, min(room, arena)) if completes(room) else (room + PAGE, arena)
    capacities = range(most, least - 1, -max(arena // _SEARCH_PARTS, PAGE))[::-1]
    enough = bisect_left(capacities, True, hi=max(len(capacities) - 1, 0), key=completes)
    saved = arena - capacities[enough] if capacities else 0
    sure = all(completes(int(room * share)) for share in _NEARBY)
    return Bounded(peak.likely - saved, max(peak.low - saved, 0), peak.high - saved * sure)
