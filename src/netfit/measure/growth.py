"""Telling a one-off jump from a leak."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from netfit.measure.result import Growth
from netfit.units import MIB

LEAST_REPEATS = 6
_LEAST_SECONDS = 1.0
_PARTS = 4
_SLOWING = 0.7
_NOISE_BYTES, _NOISE_SHARE = MIB, 0.005


class Level(NamedTuple):
    at: float
    """Seconds, or repeats."""
    bytes: int


def classify_growth(levels: Sequence[Level], phase: str | None) -> Growth:
    """Judge what was held over time, or before a `phase` first ran and after each of its repeats.

    The first third is left for warming up, and the rest is cut into four. Each part's lowest level is what it never
    gave back. In a leak that rises from every part to the next; a jump, however large, is a single rise.
    A rise that slows down, or has only just stopped, may be either.
    """
    if phase is None:
        levels = _before_exit(levels)
    if len(levels) <= LEAST_REPEATS or (phase is None and levels[-1].at < _LEAST_SECONDS):
        return Growth("unclear", max(levels[-1].bytes - levels[0].bytes, 0) if levels else 0, phase)
    late = levels[len(levels) // 3 :]
    parts = [late[len(late) * part // _PARTS : len(late) * (part + 1) // _PARTS] for part in range(_PARTS)]
    floors = [min(part, key=lambda level: level.bytes) for part in parts]
    noise = max(_NOISE_BYTES, _NOISE_SHARE * floors[-1].bytes)
    steps = [Level(after.at - before.at, after.bytes - before.bytes) for before, after in pairwise(floors)]
    least, middle, _ = sorted(steps, key=lambda step: step.bytes)
    start, end = levels[0].bytes, min(level.bytes for level in parts[-1][len(parts[-1]) // 2 :])
    grown = max(end - start, 0)
    if least.bytes > middle.bytes / 10 and len(steps) * middle.bytes > noise:
        early, rate, last = (step.bytes / max(step.at, 1e-3) for step in (steps[0], middle, steps[-1]))
        slowing = early > rate and last < _SLOWING * rate
        if slowing or (len(parts[-1]) > 1 and end - floors[-1].bytes < middle.bytes / 10):
            return Growth("unclear", grown, phase)
        return Growth("leak", max(levels[-1].bytes - start, 0), phase, bytes_each=round(rate, 1))
    if end - floors[-1].bytes > max(noise, grown / 10):
        return Growth("unclear", grown, phase)
    if grown <= noise:
        return Growth("flat", grown, phase)
    settled = next(level.at for level in levels if level.bytes >= end - max(noise, grown / 20))
    return Growth("jump", grown, phase, settled_at=settled)


def _before_exit(levels: Sequence[Level]) -> Sequence[Level]:
    """Without the last fall, in which a process frees everything."""
    tail = levels[len(levels) * 5 // 6 :]
    earlier = levels[len(levels) * 4 // 6 : len(levels) * 5 // 6]
    floor = min((level.bytes for level in earlier), default=0)
    while tail and tail[-1].bytes < max(floor, levels[-2].bytes if len(levels) > 1 else 0):
        levels, tail = levels[:-1], tail[:-1]
    return levels
