"""Replaying changed settings for a search, and keeping only what the search needs of each."""

from __future__ import annotations

from typing import NamedTuple

from netfit.analysis.estimate import Estimate
from netfit.analysis.job import Job
from netfit.errors import NetfitError
from netfit.runtimes import Changes


class Outcome(NamedTuple):
    """What a search keeps of a replay."""

    fits: bool
    floor_exceeded: bool
    """Over the budget even without workspace and slack, so that no more demanding setting can fit."""
    size: int
    """What ranks settings that do not fit: the need, or the floor where finding the need takes a search."""


class Evaluator:
    """Replays one job under changed settings, and counts the replays."""

    def __init__(self, job: Job, *, optimistic: bool) -> None:
        self.job, self.optimistic = job, optimistic
        self.replays = 0

    def evaluate(self, changes: Changes) -> Outcome | str:
        """The outcome; or, if these settings fail for another reason than memory, that reason."""
        self.replays += 1
        try:
            estimate = Estimate(self.job.changed(changes))
        except NetfitError as error:
            return str(error)
        budget = estimate.budget_bytes or 0
        if estimate.lower_bound and estimate.need.low <= budget:
            return estimate.replay.failure or estimate.replay.unknown[0]
        over = self._floor(estimate) > budget
        size = estimate.timeline.floor_bytes if estimate.replay.least else estimate.need.likely
        return Outcome(not over and estimate.fits(optimistic=self.optimistic), over, size)

    def need(self, changes: Changes) -> int:
        """Of settings that `evaluate` has accepted."""
        return Estimate(self.job.changed(changes)).need.likely

    def _floor(self, estimate: Estimate) -> int:
        """A bound under the figure that is judged: the top of a range has the tolerance and the context's range."""
        timeline = estimate.timeline
        if self.optimistic:
            return timeline.floor_bytes
        uncertainty = sum(buffer.high - buffer.size for buffer in timeline.trace.baseline if not buffer.pool.host)
        growth = max(timeline.floor_bytes - timeline.baseline_bytes, 0)
        return timeline.floor_bytes + uncertainty + int(estimate.replay.tolerance[1] * growth)
