"""The most of one scale that fits."""

from __future__ import annotations

import bisect
import math
from typing import Any, NamedTuple

from netfit.analysis.evaluator import Evaluator, Outcome
from netfit.analysis.footprint import Footprint
from netfit.errors import SettingError
from netfit.runtimes import Scale
from netfit.runtimes.knobs import smaller_data
from netfit.units import format_value

_FAILURES_IN_A_ROW = 8
"""How many neighbours may fail before a search stops stepping through them."""
_FIRST_GUESS = 7
"""The position tried first where there is no present value: small, yet enough for the data's share to show."""
_TRUSTED_GUESSES = 2
"""After this many in a row have erred on one side, the steps towards the other side double."""
_NEAR_ENOUGH = 0.06
"""A second search stops at a value that leaves no more than this share of the budget."""
_FINE = 0.01
"""Values nearer than this share differ by the allocator's luck alone. They are told apart only if that comes cheap."""
_CHEAP = 6
_CLOSE = 0.1
"""Between values nearer than this share, jumps in workspace hide how fast memory grows."""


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
        self._outcomes: dict[int, Outcome | str] = {}
        self._footprints: dict[int, Footprint] = {}
        self._present = [scale.values.index(scale.value)] if scale.has_value else []

    def most(self) -> Most:
        return self._predicted() if self._evaluator.is_dear else self._thorough()

    def _thorough(self) -> Most:
        """Double, then bisect; then go on upward, since a fallback or an allocator's step can let a larger one fit."""
        least = self._least_that_runs()
        low, high = least - 1, least
        while high < self._count and self._fits(high):
            low, high = high, 2 * high + 1
        between = range(low + 1, min(high, self._count))
        best = low + bisect.bisect(between, False, key=lambda index: not self._fits(index))

        beyond, failures = range(max(best + 1, least), self._count), 0
        allowance = self._evaluator.allowance // 4
        exhaustive = len(beyond) <= allowance
        for index in beyond[:allowance]:
            outcome = self._outcome(index)
            failures = failures + 1 if isinstance(outcome, str) else 0
            if failures == _FAILURES_IN_A_ROW or (isinstance(outcome, Outcome) and outcome.floor_exceeded):
                exhaustive = not failures
                break
            best = index if self._fits(index) else best
        return Most(max(best, least), best >= least, exhaustive)

    def _predicted(self) -> Most:
        """Replay the value that the replays so far point to, until one that fits is next to one that does not."""
        probes = [
            *self._at_hand(),
            *self._present,
            min(_FIRST_GUESS, self._count // 2),
            0,
            self._count // 2,
            self._count - 1,
        ]
        if all(self.failure(index) for index in probes if 0 <= index < self._count):
            raise self._nothing_runs()
        streak, rose, is_noisy = 0, None, False
        while (gap := self._gap())[0] + 1 < gap[1] and not self._is_near_enough(gap[0]):
            low, high = gap
            width = self._width(low, high)
            if width <= _FINE and len(self._outcomes) >= _CHEAP:
                break
            errs = streak > _TRUSTED_GUESSES
            is_noisy |= errs and width <= 2 * _CLOSE
            stride = max(int(_FINE * low / 2), 1) << (streak - _TRUSTED_GUESSES) if errs else 1
            stride = min(stride, (high - low) // 2)
            guess = min(max(self._guess(low, high), low + (stride if rose else 1)), high - (1 if rose else stride))
            guess = (low + high) // 2 if is_noisy else guess
            self._outcome(guess)
            rises = self._gap()[0] >= guess
            streak, rose = streak + 1 if rises == rose else 1, rises
        low, high = gap
        above = self._outcomes.get(high)
        exhaustive = low + 1 == high and (above is None or (isinstance(above, Outcome) and above.floor_exceeded))
        fits = low >= 0 and self._fits(low)
        return Most(low if fits else high, fits, exhaustive)

    def _width(self, low: int, high: int) -> float:
        """By what share a value that does not fit is larger than one that does; infinite unless they are such."""
        is_bracket = low >= 0 and self._fits(low) and high < self._count and not self.failure(high)
        return self._size(high) / self._size(low) - 1 if is_bracket else math.inf

    def above(self, position: int) -> int:
        """The nearest position over it that has been replayed: the next, unless the scale is fine and replays dear."""
        return min((index for index in self._outcomes if index > position), default=position + 1)

    def _at_hand(self) -> list[int]:
        """Judge the values that an earlier search has replayed, and give their positions."""
        scale = self._scale
        values = (changes.get(scale.name) for changes in self._evaluator.replayed)
        positions = [scale.values.index(value) for value in values if value is not None and value in scale.values]
        for position in positions:
            self._outcome(position)
        return positions

    def _is_near_enough(self, index: int) -> bool:
        if not (self._evaluator.is_second_search and index >= 0 and self._fits(index)):
            return False
        need = self._evaluator.footprint(self._scale.changes(self._scale.values[index])).need
        return need >= (1 - _NEAR_ENOUGH) * self._evaluator.budget

    def _gap(self) -> tuple[int, int]:
        """The two positions, replayed or off the ends, that the answer lies between."""
        least = min(index for index in self._outcomes if not self.failure(index))
        low = max((index for index in self._outcomes if index < least or self._fits(index)), default=-1)
        return low, min((index for index in self._outcomes if index > low), default=self._count)

    def _guess(self, low: int, high: int) -> int:
        """The last position that should fit, from the replay nearest to the budget.

        Memory is first taken to go with the data. A second replay shows how each part really grows.
        """
        known = self._footprints
        budget = self._evaluator.budget * (1 - _NEAR_ENOUGH / 2 * self._evaluator.is_second_search)
        for index in self._outcomes.keys() - known.keys():
            if not self.failure(index):
                known[index] = self._evaluator.footprint(self._scale.changes(self._scale.values[index]))
        near = min(known.keys() & {low, high}, key=lambda index: abs(math.log((known[index].need or 1) / budget)))
        ratios = {index: self._size(index) / self._size(near) for index in known}
        apart = {index: abs(math.log(ratio)) for index, ratio in ratios.items() if ratio != 1}
        far = min(apart, key=lambda index: (-min(apart[index], _CLOSE), apart[index]), default=None)
        powers = None if far is None else known[near].powers(known[far], ratios[far])

        def need(index: int) -> float:
            ratio = self._size(index) / self._size(near)
            data = smaller_data(ratio)
            return known[near].scaled(lambda part: ratio ** powers.get(part, 0) if powers else part.share(data))

        guess = bisect.bisect(range(self._count), float(budget), key=need) - 1
        into_a_failure = (guess >= high and high < self._count) or 0 <= low >= guess
        return (low + high) // 2 if into_a_failure and self.failure(high if guess >= high else low) else guess

    def _size(self, index: int) -> float:
        return self._scale.size(self._scale.values[index])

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
        probes = {*range(_FAILURES_IN_A_ROW), *((1 << power) - 1 for power in range(self._count.bit_length()))}
        failed = -1
        for index in sorted(each for each in {*probes, *self._present, self._count - 1} if 0 <= each < self._count):
            if not self.failure(index):
                between = range(failed + 1, index)
                return failed + 1 + bisect.bisect(between, False, key=lambda each: not self.failure(each))
            failed = index
        raise self._nothing_runs()

    def _nothing_runs(self) -> SettingError:
        scale, first = self._scale, self._count and self.failure(0)
        reason = f" With {scale.name}={format_value(first.value)}: {first.message}" if first else ""
        return SettingError(f"vary: no {scale.name} that was tried runs, whatever the memory.{reason}")
