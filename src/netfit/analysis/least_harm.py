"""The least harmful combination of knob steps that fits.

Combinations are tried in order of harm. One that fails is pushed along the ordered knobs as far as it still fails,
which rules out everything behind that point.

A first pass takes "does not fit" as failing. That is quick, and right if memory falls steadily. A second takes only
an exceeded floor as failing, which no fallback or allocator step can upset, and so equals an exhaustive search.
"""

from __future__ import annotations

import bisect
import contextlib
import heapq
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from netfit.analysis.combinations import Combinations, Point, is_dominated, turned, within
from netfit.analysis.evaluator import Evaluator, Outcome
from netfit.runtimes import Harm, Knob


class _OutOfReplaysError(Exception):
    pass


@dataclass
class _Pass:
    fails: Callable[[Outcome], bool]
    failed: dict[Point, list[Point]] = field(default_factory=dict)
    """The furthest points known to fail, by the positions of the knobs that are not ordered."""
    passed: dict[Point, list[Point]] = field(default_factory=dict)
    """The points known not to fail, likewise."""

    def note(self, switches: Point, point: Point, outcome: Outcome) -> None:
        if self.fails(outcome):
            further = [other for other in self.failed.get(switches, ()) if not within(other, point)]
            self.failed[switches] = [*further, point]
        else:
            self.passed.setdefault(switches, []).append(point)


class KnobSearch(Combinations):
    """A search over the combinations of several knobs' steps."""

    def __init__(self, evaluator: Evaluator, knobs: Sequence[Knob]) -> None:
        super().__init__(knobs)
        self.exhaustive = True
        """False once the limit on replays has cut the search for the best short."""
        self._evaluator = evaluator
        self._allowance = self._limit = evaluator.allowance
        self._outcomes: dict[Point, Outcome | None] = {}
        self._quick = _Pass(lambda outcome: not outcome.fits)
        self._thorough = _Pass(lambda outcome: outcome.floor_exceeded)
        ordered = (index for index, knob in enumerate(self.knobs) if knob.ordered)
        self._ordered = sorted(ordered, key=lambda index: self.knobs[index].steps[0].harm)

    def best(self) -> Point | None:
        everything = range(len(self.knobs))
        try:
            for each in (self._quick, self._thorough):
                self._first_fit(everything, each)
        except _OutOfReplaysError:
            self.exhaustive = False
            if not self._fitting():
                self.least_memory()
        return min(self._fitting(), key=self.harm, default=None)

    def alternatives(self, best: Point, most: int) -> list[Point]:
        """Other ways to fit, least harmful first: `most` that turn one knob alone or do without a costly knob that the
        best turns, and as many mixes of two knobs.

        A cut in resolution comes only alone, unless the best has one too.
        """
        everything = range(len(self.knobs))
        choices = [[index] for index in everything]
        harms = [knob.steps[max(taken - 1, 0)].harm for knob, taken in zip(self.knobs, best, strict=True)]
        others = [index for index in everything if best[index] or harms[index] is not Harm.RESOLUTION]
        costly = [index for index in everything if best[index] and harms[index] is not Harm.NOTHING]
        choices += [[index for index in others if index != left] for left in costly]
        self._limit = self._evaluator.replays + self._allowance // 2
        found = {best}
        for allowed in choices:
            try:
                found.add(self._first_fit(allowed, self._quick) or best)
            except _OutOfReplaysError:
                break
        kept = sorted((point for point in found - {best} if not is_dominated(point, found)), key=self.harm)[:most]
        self._limit = self._evaluator.replays + self._allowance // 4
        mixes: list[Point] = []
        with contextlib.suppress(_OutOfReplaysError):
            for mix in itertools.islice(self._mixes(best, found), most):
                mixes.append(mix)  # those found before the limit are kept
        return sorted([*kept, *mixes], key=self.harm)

    def _mixes(self, best: Point, found: set[Point]) -> Iterator[Point]:
        """One step of one knob, which lets another turn less far than in the ways `found`: amp with half the batch.

        Those that trade one class of harm for another come first, since within a class the best is already the least.
        """
        harms = [knob.steps[0].harm for knob in self.knobs]
        costly = [index for index, harm in enumerate(harms) if Harm.NOTHING < harm < Harm.RESOLUTION]
        pairs = [(one, other) for one in costly for other in self._ordered if other in costly and other != one]
        base = tuple(0 if index in costly else taken for index, taken in enumerate(best))
        for one, other in sorted(pairs, key=lambda pair: (harms[pair[0]] == harms[pair[1]], not best[pair[1]])):
            points = [turned(turned(base, one, 1), other, taken) for taken in range(len(self.knobs[other].steps) + 1)]
            new = [point for point in points if point not in found and not is_dominated(point, found)]
            if new and self._fits(new[-1]):
                mix = new[bisect.bisect(new[:-1], False, key=self._fits)]
                found.add(mix)
                yield mix

    def _fits(self, point: Point) -> bool:
        outcome = None if self._is_ruled_out(point, self._quick) else self._outcome(point)
        return outcome is not None and outcome.fits

    def least_memory(self) -> Point:
        """The point that needs least: the ordered knobs at their ends, and the others at their best."""
        ends = [[len(knob.steps)] if knob.ordered else range(len(knob.steps) + 1) for knob in self.knobs]
        self._limit = self._evaluator.replays + self._allowance
        corners = list(itertools.islice(itertools.product(*ends), self._allowance))
        for corner in corners:
            self._outcome(corner)
        legal = {point: outcome for point, outcome in self._outcomes.items() if outcome}
        ranked = sorted(legal, key=lambda point: (legal[point].size, self.harm(point)))
        # A size may leave out slack, which is usually least at a corner.
        finalists = {*ranked[:1], *[point for point in ranked if point in corners][:1]}
        needs = {point: self._evaluator.estimate(self.changes(point)).need.likely for point in finalists}
        return min(needs, key=lambda point: (needs[point], self.harm(point)), default=self.start)

    def _fitting(self) -> list[Point]:
        return [point for point, outcome in self._outcomes.items() if outcome and outcome.fits]

    def _outcome(self, point: Point) -> Outcome | None:
        if point not in self._outcomes:
            if self._evaluator.replays >= self._limit:
                raise _OutOfReplaysError
            result = self._evaluator.evaluate(self.changes(point))
            outcome = self._outcomes[point] = result if isinstance(result, Outcome) else None
            if outcome:
                self._quick.note(self.switches(point), point, outcome)
                self._thorough.note(self.switches(point), point, outcome)
        return self._outcomes[point]

    def _first_fit(self, allowed: Collection[int], this: _Pass) -> Point | None:
        for point in self._in_order(allowed):
            eased = self._with_free_savings(point, allowed)
            known_start = point == self.start and eased in self._outcomes  # It costs no replay to push on from.
            if not known_start and self._is_ruled_out(point, this):
                continue
            if (outcome := self._outcome(eased)) and this.fails(outcome):
                self._rule_out_from(eased, allowed, this)
            elif (outcome := self._outcome(point)) and outcome.fits:
                return point
        return None

    def _with_free_savings(self, point: Point, allowed: Collection[int]) -> Point:
        """With all the help that costs nothing. If that fails, one replay has ruled out every way of taking less."""
        for index in self._ordered:
            if index in allowed and self.knobs[index].steps[-1].harm is Harm.NOTHING:
                point = turned(point, index, len(self.knobs[index].steps))
        return point

    def _is_ruled_out(self, point: Point, this: _Pass) -> bool:
        return any(within(point, further) for further in this.failed.get(self.switches(point), ()))

    def _in_order(self, allowed: Collection[int]) -> Iterator[Point]:
        """Every point that turns only the allowed knobs, least harmful first."""
        waiting = [(self.harm(self.start), self.start, 0)]
        while waiting:
            _, point, last_turned = heapq.heappop(waiting)
            yield point
            for index in allowed:
                if index >= last_turned and point[index] < len(self.knobs[index].steps):
                    following = turned(point, index, point[index] + 1)
                    heapq.heappush(waiting, (self.harm(following), following, index))

    def _rule_out_from(self, point: Point, allowed: Collection[int], this: _Pass) -> None:
        for index in self._ordered:
            if index in allowed:
                point = self._pushed(point, index, self._last_useful(index, allowed), this)

    def _last_useful(self, index: int, allowed: Collection[int]) -> int:
        """A knob's last step that, taken alone, does less harm than what is known to fit."""
        turns = (point for point in self._fitting() if all(i in allowed for i, taken in enumerate(point) if taken))
        steps, least = range(1, len(self.knobs[index].steps) + 1), min(map(self.harm, turns), default=None)
        if least is None:
            return len(steps)
        return bisect.bisect_left(steps, least, key=lambda taken: self.harm(turned(self.start, index, taken)))

    def _pushed(self, point: Point, index: int, last: int, this: _Pass) -> Point:
        """`point`, which fails, with one knob turned as far as it still does, up to its step `last`.

        Stopping short only rules out less, so a point beyond one that is known not to fail is not replayed.
        """

        def stops_failing(taken: int) -> bool:
            further = turned(point, index, taken)
            if any(within(other, further) for other in this.passed.get(self.switches(further), ())):
                return True
            if self._is_ruled_out(further, this):
                return False
            outcome = self._outcome(further)
            return outcome is None or not this.fails(outcome)

        if last <= point[index]:
            return point
        if not stops_failing(last):
            return turned(point, index, last)
        between = range(point[index] + 1, last)
        return turned(point, index, point[index] + bisect.bisect(between, False, key=stops_failing))
