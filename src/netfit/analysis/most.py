"""The most of one scale that fits."""

from __future__ import annotations

import bisect
import contextlib
from typing import Any, NamedTuple

from netfit.analysis.evaluator import Evaluator, Outcome
from netfit.errors import SettingError
from netfit.runtimes import Scale
from netfit.units import format_value

_FAILURES_IN_A_ROW = 8
"""How many neighbours may fail before a search stops stepping through them."""


class Failure(NamedTuple):
    """A value at which the job fails for another reason than memory."""

    value: Any
    message: str


class Most(NamedTuple):
    position: int
    """Among the scale's values. If none fits, of the least that runs."""
    fits: bool
    exhaustive: bool
    """Whether every larger value is known not to fit."""


class ScaleSearch:
    """A search along one scale, some of whose values the runtime or the user's program may refuse."""

    def __init__(self, evaluator: Evaluator, scale: Scale) -> None:
        self._evaluator, self._scale, self._count = evaluator, scale, len(scale.values)
        self._allowance = evaluator.job.runtime.search_replays // 4
        self._outcomes: dict[int, Outcome | str] = {}

    def most(self) -> Most:
        """Double, then bisect; then go on upward, since a fallback or an allocator's step can let a larger one fit."""
        least = self._least_that_runs()
        low, high = least - 1, least
        while high < self._count and self._fits(high):
            low, high = high, 2 * high + 1
        between = range(low + 1, min(high, self._count))
        best = low + bisect.bisect(between, False, key=lambda index: not self._fits(index))

        beyond, failures = range(max(best + 1, least), self._count), 0
        exhaustive = len(beyond) <= self._allowance
        for index in beyond[: self._allowance]:
            outcome = self._outcome(index)
            failures = failures + 1 if isinstance(outcome, str) else 0
            if failures == _FAILURES_IN_A_ROW or (isinstance(outcome, Outcome) and outcome.floor_exceeded):
                exhaustive = not failures
                break
            best = index if self._fits(index) else best
        return Most(max(best, least), best >= least, exhaustive)

    def failure(self, index: int) -> Failure | None:
        """Why the value at this position does not run, if it does not."""
        outcome = self._outcome(index)
        return Failure(self._scale.values[index], outcome) if isinstance(outcome, str) else None

    def _outcome(self, index: int) -> Outcome | str:
        if index not in self._outcomes:
            self._outcomes[index] = self._evaluator.evaluate(self._scale.changes(self._scale.values[index]))
        return self._outcomes[index]

    def _fits(self, index: int) -> bool:
        outcome = self._outcome(index)
        return isinstance(outcome, Outcome) and outcome.fits

    def _least_that_runs(self) -> int:
        """Step through the first few, then double; the present value and the last are tried too."""
        scale = self._scale
        probes = {*range(_FAILURES_IN_A_ROW), *((1 << power) - 1 for power in range(self._count.bit_length()))}
        with contextlib.suppress(ValueError):
            probes.add(scale.values.index(scale.value))
        failed = -1
        for index in sorted(each for each in {*probes, self._count - 1} if 0 <= each < self._count):
            if not self.failure(index):
                between = range(failed + 1, index)
                return failed + 1 + bisect.bisect(between, False, key=lambda each: not self.failure(each))
            failed = index
        first = self._count and self.failure(0)
        reason = f" With {scale.name}={format_value(first.value)}: {first.message}" if first else ""
        raise SettingError(f"vary: no {scale.name} that was tried runs, whatever the memory.{reason}")
