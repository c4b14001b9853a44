"""Replaying changed settings for a search, and keeping the latest replays for its answers."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from netfit.analysis.estimate import Estimate
from netfit.analysis.footprint import Footprint
from netfit.analysis.job import Job
from netfit.errors import NetfitError
from netfit.memory import Role
from netfit.runtimes import Changes

_FEW_REPLAYS = 40
"""A runtime that allows a search fewer has replays that are dear."""
_ESTIMATES_KEPT = 40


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
        self.budget = job.settings.budget or 0
        self.replays = 0
        self.is_second_search = False
        """Whether its answer only stands beside another, and so need not be the very most if replays are dear."""
        self._allowance = 0
        self._present = {**vars(job.settings), **job.settings.options.to_dict()}
        self._changes: dict[str, Changes] = {}
        self._recent: dict[str, Estimate | NetfitError] = {}

    @property
    def allowance(self) -> int:
        """How many replays one search may make. The runtime may judge that by a replay, so ask after making one."""
        return self._allowance or self.job.runtime.search_replays

    @property
    def is_dear(self) -> bool:
        """Whether replays are too slow to be spent on more than the answers themselves."""
        return self.allowance < _FEW_REPLAYS

    def sharing(self, in_use: int) -> Evaluator:
        """For the same job with part of its card taken. Dear replays are judged again, and not redone."""
        other = Evaluator(self.job.sharing(in_use), optimistic=self.optimistic)
        other.is_second_search = True
        other._allowance, other._changes = self._allowance, dict(self._changes)
        for key, made in self._recent.items() if self.is_dear else ():
            if isinstance(made, NetfitError):
                other._recent[key] = made
            elif not made.replay.reads_free_memory:
                other._recent[key] = made.judged_as(made.job.sharing(in_use))
        return other

    def estimate(self, changes: Changes) -> Estimate:
        """Raises what the runtime raises if it refuses these settings, or cannot replay them."""
        key = self._key(changes)
        made = self._recent.pop(key) if key in self._recent else self._replayed(changes if key else {})
        self._recent[key], self._changes[key] = made, changes
        if len(self._recent) > _ESTIMATES_KEPT:
            del self._recent[next(iter(self._recent))]
        if isinstance(made, NetfitError):
            raise made
        return made

    def evaluate(self, changes: Changes) -> Outcome | str:
        """The outcome; or, if these settings fail for another reason than memory, that reason."""
        try:
            estimate = self.estimate(changes)
        except NetfitError as error:
            return str(error)
        if estimate.lower_bound and estimate.need.low <= self.budget:
            return estimate.replay.failure or estimate.replay.unknown[0]
        over = self._floor(estimate) > self.budget
        size = estimate.timeline.floor_bytes if estimate.replay.least else estimate.need.likely
        return Outcome(not over and estimate.fits(optimistic=self.optimistic), over, size)

    def accepts(self, changes: Changes) -> bool:
        """Whether the runtime takes these settings together, which costs no replay."""
        try:
            self.job.changed(changes)
        except NetfitError:
            return False
        return True

    def footprint(self, changes: Changes, roles: Collection[Role] = ()) -> Footprint:
        """Of settings that have an outcome."""
        estimate = self.estimate(changes)
        need = estimate.need.likely if self.optimistic else estimate.need.high
        return Footprint(estimate.timeline, need, self._baseline(estimate), self.job.runtime.weight_roles, roles)

    @property
    def replayed(self) -> list[Changes]:
        """The changes whose replays are at hand."""
        return [changes for key, changes in self._changes.items() if key in self._recent]

    def _key(self, changes: Changes) -> str:
        """Empty for changes that leave the job as it is."""
        changed = sorted(name for name, value in changes.items() if value != self._present.get(name))
        return "".join(repr((name, changes[name])) for name in changed)

    def _replayed(self, changes: Changes) -> Estimate | NetfitError:
        self.replays += 1
        try:
            estimate = Estimate(self.job.changed(changes) if changes else self.job)
        except NetfitError as error:
            return error
        self._allowance = self._allowance or self.job.runtime.search_allowance(estimate.replay)
        return estimate

    def _floor(self, estimate: Estimate) -> int:
        """A bound under the figure that is judged: the top of a range has the tolerance and the context's range."""
        timeline, tolerance = estimate.timeline, 0 if self.optimistic else estimate.replay.tolerance[1]
        growth = timeline.floor_bytes - timeline.baseline_bytes
        return self._baseline(estimate) + growth + int(tolerance * max(growth, 0))

    def _baseline(self, estimate: Estimate) -> int:
        buffers = (buffer for buffer in estimate.timeline.trace.baseline if not buffer.pool.host)
        return sum(buffer.size if self.optimistic else buffer.high for buffer in buffers)
