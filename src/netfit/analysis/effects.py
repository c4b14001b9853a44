"""Which of the user's options change nothing."""

from __future__ import annotations

from netfit.analysis.job import Job
from netfit.errors import NetfitError
from netfit.runtimes import Replay

_QUICK = 100
"""A runtime that allows a search this many replays can afford one more for each option."""


def options_without_effect(job: Job, replay: Replay) -> dict[str, str]:
    """Each with its reason, if known: those that the runtime names, and those without which the trace is the same.

    An option stays out while the later ones are tried, so of two that say the same thing only one is named.
    """
    found = dict(replay.without_effect)
    if not job.given or job.runtime.search_replays < _QUICK:
        return found
    shown = job.settings.options.to_dict()
    for name in [name for name in job.given if name in shown and name not in found]:
        try:
            other = job.without([*(each for each in found if each in job.given), name])
            is_default = other.settings.options.to_dict().get(name) == shown[name]
            if not is_default and _allocations(job.runtime.replay(job.model, other.settings)) == _allocations(replay):
                found[name] = ""
        except NetfitError:
            continue  # The job needs it.
    return found


def _allocations(replay: Replay) -> list[object]:
    buffers = [
        (each.size, each.low, each.high, each.category, each.pool, each.start, each.end)
        for each in replay.trace.buffers
    ]
    return [buffers, list(replay.unknown), replay.tolerance]
