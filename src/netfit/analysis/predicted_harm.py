"""The least harmful combination of knob steps that fits, where replays are dear.

The need of any combination is predicted from the nearest one that has been replayed, by what each step says it leaves.
Only the least harmful that should fit is replayed, and that replay corrects the predictions around it. So every answer
is confirmed, but a less harmful one that was predicted not to fit can be missed.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from netfit.analysis.combinations import Combinations, Point, is_dominated, turned, within
from netfit.analysis.evaluator import Evaluator, Outcome
from netfit.analysis.footprint import Footprint, Part
from netfit.memory import Category, Role
from netfit.runtimes import Harm, Knob

_MARGIN = 0.01
"""The share of the budget that a prediction must leave. It doubles after each that proves too low."""
_DOUBT = 0.15
"""Before a greater class of harm is accepted, the best of the lesser is replayed if predicted this near the budget."""
_UNSTATED = 0.5
"""What a knob that does not say is taken to leave of everything, at its last step, until a replay shows."""
_LEAST_SHARE = 1e-6
_MOST_MISSES = 8


class PredictedSearch(Combinations):
    """It answers as `KnobSearch` does. Unless it `refines`, it stops at the first new combination that fits."""

    exhaustive = False

    def __init__(self, evaluator: Evaluator, knobs: Sequence[Knob], *, refines: bool = True) -> None:
        super().__init__(knobs)
        self._evaluator, self._refines = evaluator, refines
        self._roles = {
            key for knob in self.knobs for step in knob.steps for key in step.leaves if isinstance(key, Role)
        }
        self._outcomes: dict[Point, Outcome | None] = {}
        self._footprints: dict[Point, Footprint] = {}
        self._shares: dict[tuple[int, int, Part], float] = {}
        self._needs: dict[Point, float] = {}
        self._everything = range(len(self.knobs))
        for point in [self.start, *filter(None, map(self._point_of, evaluator.replayed))]:
            self._replay(point)

    def best(self) -> Point | None:
        margin, misses = 0.0 if self._refines else _MARGIN, 0
        while misses < _MOST_MISSES:
            best = self._best_known()
            if best is not None and misses and self._evaluator.replays >= self._evaluator.allowance // 2:
                break
            point = self._least_harm(self.start, self._everything, margin, best) or self._last_resort(best)
            if point is None:
                break
            if not self._replay(point):
                margin, misses = max(2 * margin, _MARGIN) if self._best_known() is None else margin, misses + 1
            elif not self._refines or self._evaluator.replays >= self._evaluator.allowance // 2:
                break
            else:
                margin = -_MARGIN
        if point := self._last_resort(self._best_known()):
            self._replay(point)
        return self._best_known()

    def alternatives(self, best: Point, most: int) -> list[Point]:
        """Up to `most` that turn one costly knob and as many that mix two, as far as the allowance goes."""
        found, left = [best], {False: most, True: most}
        limit = max(self._evaluator.allowance, self._evaluator.replays + 2)
        for base, index in self._other_ways(best):
            is_mix = any(base[each] for each in self._costly)
            for margin in (_MARGIN, 3 * _MARGIN) if left[is_mix] else ():
                point = self._least_harm(base, [index], margin, None)
                if point is None or point in found or is_dominated(point, found):
                    break
                if point not in self._outcomes and self._evaluator.replays >= limit:
                    break
                if self._replay(point):
                    found.append(point)
                    left[is_mix] -= 1
                    break
        return sorted((point for point in found[1:] if not is_dominated(point, found)), key=self.harm)

    def least_memory(self) -> Point:
        """Of the points replayed, the one that needs least."""
        return min(self._footprints, key=lambda point: (self._footprints[point].need, self.harm(point)))

    @property
    def _costly(self) -> list[int]:
        return [index for index in self._everything if self.knobs[index].steps[0].harm > Harm.NOTHING]

    def _other_ways(self, best: Point) -> Iterator[tuple[Point, int]]:
        """A point to start from and the knob to turn, the most useful first. Resolution is cut only alone."""
        harms = {index: self.knobs[index].steps[0].harm for index in self._costly}
        free = tuple(0 if index in harms else taken for index, taken in enumerate(best))
        mild = sorted((index for index in harms if harms[index] < Harm.RESOLUTION), key=harms.__getitem__)
        pairs = [(one, other) for one in mild for other in mild if one != other and self.knobs[other].ordered]
        across = [(one, other) for one, other in pairs if harms[one] > harms[other]]
        across.sort(key=lambda pair: (harms[pair[0]], len(self.knobs[pair[1]].steps)))
        mixes = [(turned(free, one, 1), other) for one, other in dict.fromkeys([*across, *pairs])]
        yield from mixes[:1]
        yield from ((free, index) for index in sorted(harms, key=harms.__getitem__))
        yield from mixes[1:]

    def _best_known(self) -> Point | None:
        return min((point for point, each in self._outcomes.items() if each and each.fits), key=self.harm, default=None)

    def _last_resort(self, best: Point | None) -> Point | None:
        """All that can be done; or with an answer, all that does a lesser class of harm, if that comes close."""
        worst = len(Harm) if best is None else max((step.harm for _, step in self.steps(best)), default=0)
        # Twice, since a step that is refused alone may be accepted beside a later knob's.
        point = self._furthest(self._furthest(self.start, worst), worst)
        if point in self._outcomes or self._is_ruled_out(point):
            return None
        return point if best is None or self._need(point) <= (1 + _DOUBT) * self._evaluator.budget else None

    def _furthest(self, point: Point, worst: int) -> Point:
        """With each knob at its last step under a class of harm that the runtime takes and that has not failed."""
        for index, knob in enumerate(self.knobs):
            steps = (turned(point, index, taken) for taken in range(len(knob.steps), point[index], -1))
            point = next(
                (each for each in steps if knob.steps[each[index] - 1].harm < worst and self._may_run(each)), point
            )
        return point

    def _least_harm(self, base: Point, allowed: Collection[int], margin: float, rival: Point | None) -> Point | None:
        """The least harmful point that should fit and beats `rival`, by branch and bound from the costliest knob."""
        order = sorted(allowed, key=lambda index: (-self.knobs[index].steps[0].harm, len(self.knobs[index].steps)))
        room, found = (1 - margin) * self._evaluator.budget, rival

        def could_fit(point: Point, rest: Sequence[int]) -> bool:
            for index in rest:
                point = turned(point, index, len(self.knobs[index].steps))
            outcome = self._outcomes.get(point)
            return outcome.fits if outcome else self._need(point) <= room

        def branch(point: Point, rest: Sequence[int]) -> None:
            nonlocal found
            if not rest:
                found = point if self._may_run(point) and not self._is_ruled_out(point) else found
                return
            knob = self.knobs[rest[0]]
            points = [turned(point, rest[0], taken) for taken in range(len(knob.steps) + 1)]
            first = bisect.bisect(points, False, key=lambda each: could_fit(each, rest[1:])) if knob.ordered else 0
            for each in points[first:]:
                if found is not None and self.harm(each) >= self.harm(found):
                    break
                if could_fit(each, rest[1:]):
                    branch(each, rest[1:])

        branch(base, order)
        return None if found == rival else found

    def _may_run(self, point: Point) -> bool:
        return bool(self._outcomes[point]) if point in self._outcomes else self._evaluator.accepts(self.changes(point))

    def _is_ruled_out(self, point: Point) -> bool:
        over = (other for other, outcome in self._outcomes.items() if outcome and not outcome.fits)
        return any(within(point, other) and self.switches(point) == self.switches(other) for other in over)

    def _replay(self, point: Point) -> bool:
        """Whether it fits."""
        if point not in self._outcomes:
            result = self._evaluator.evaluate(self.changes(point))
            self._outcomes[point] = result if isinstance(result, Outcome) else None
            if isinstance(result, Outcome):
                self._footprints[point] = self._evaluator.footprint(self.changes(point), self._roles)
                self._needs.clear()
        outcome = self._outcomes[point]
        return outcome is not None and outcome.fits

    def _need(self, point: Point) -> float:
        if point not in self._needs:
            near = min(self._footprints, key=lambda other: self._distance(other, point))
            self._needs[point] = self._footprints[near].scaled(lambda part: self._ratio(near, point, part))
        return self._needs[point]

    def _distance(self, replayed: Point, point: Point) -> float:
        """How much of the memory the steps between them change. What a step has removed cannot be scaled back."""
        sizes, total = self._footprints[self.start].most, 0.0
        for index, (before, after) in enumerate(zip(replayed, point, strict=True)):
            for part, size in sizes.items() if before != after else ():
                old, new = self._share(index, before, part), self._share(index, after, part)
                total += math.inf if old <= _LEAST_SHARE < new else size * abs(new - old) / max(new, old)
        return total

    def _ratio(self, replayed: Point, point: Point, part: Part) -> float:
        pairs = enumerate(zip(replayed, point, strict=True))
        return math.prod(self._share(i, new, part) / self._share(i, old, part) for i, (old, new) in pairs if old != new)

    def _share(self, index: int, taken: int, part: Part) -> float:
        if (index, taken, part) not in self._shares:
            steps = self.knobs[index].steps
            leaves = steps[taken - 1].leaves if taken else {}
            if taken and not leaves:
                leaves = {each: _UNSTATED ** (taken / len(steps)) for each in Category if each is not Category.SLACK}
            self._shares[index, taken, part] = max(part.share(leaves), _LEAST_SHARE)
        return self._shares[index, taken, part]

    def _point_of(self, changes: Mapping[str, object]) -> Point | None:
        """The point that makes just these changes, if there is one."""

        def taken(knob: Knob) -> int:
            places = enumerate(knob.steps, 1)
            return next((place for place, step in places if step.changes.items() <= changes.items()), 0)

        point = tuple(map(taken, self.knobs))
        return point if self.changes(point) == changes else None
