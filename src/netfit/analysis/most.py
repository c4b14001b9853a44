"""The most of one scale that fits."""

from __future__ import annotations

import bisect
import functools
from typing import NamedTuple

from netfit.analysis.evaluator import Evaluator, Outcome
from netfit.runtimes import Scale


class Most(NamedTuple):
    position: int | None
    """Among the scale's values. If none fits, of the least that the runtime accepts; None if it accepts none."""
    fits: bool
    exhaustive: bool
    """Whether every larger value is known not to fit."""


def most_that_fits(evaluator: Evaluator, scale: Scale) -> Most:
    """Double, then bisect; then go on upward, since a fallback or an allocator's step can let a larger value fit."""

    @functools.cache
    def outcome(index: int) -> Outcome | None:
        return evaluator.evaluate(scale.changes(scale.values[index]))

    def fails(index: int) -> bool:
        result = outcome(index)
        return not (result and result.fits)

    count, allowance = len(scale.values), evaluator.job.runtime.search_replays // 4
    least = next((index for index in range(min(count, allowance)) if outcome(index)), None)
    if least is None:
        return Most(None, False, count <= allowance)
    low, high = least - 1, least
    while high < count and not fails(high):
        low, high = high, 2 * high + 1
    best = low + bisect.bisect(range(low + 1, min(high, count)), False, key=fails)

    beyond = range(best + 1, count)
    exhaustive = len(beyond) <= allowance
    for index in beyond[:allowance]:
        result = outcome(index)
        if result and result.floor_exceeded:
            exhaustive = True
            break
        if result and result.fits:
            best = index
    return Most(max(best, least), best >= least, exhaustive)
