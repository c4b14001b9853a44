"""A replay boiled down to a few numbers, from which a search guesses what other settings would need."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from netfit.memory import Buffer, Category, Role, Timeline

_STEEPEST = 3
"""Nothing grows faster than a volume with its side. More than this is a jump, as to another kernel."""


class Part(NamedTuple):
    """Buffers that grow or shrink together."""

    category: Category
    role: Role | None = None

    def share(self, leaves: Mapping[Category | Role, float]) -> float:
        """What a step with these `Step.leaves` leaves of it."""
        return leaves.get(self.role or self.category, leaves.get(self.category, 1))


class Footprint:
    """What is alive at each moment that could become the peak, if some parts grew or shrank.

    `need` is the figure that was judged, and `baseline` its part that is there before any model. Buffers with one of
    `roles` are kept apart from the rest of their category, and those with one of `weight_roles` go with the weights.
    """

    def __init__(
        self, timeline: Timeline, need: int, baseline: int, weight_roles: Collection[Role], roles: Collection[Role]
    ) -> None:
        def part(buffer: Buffer) -> Part:
            category = Category.WEIGHTS if buffer.role in weight_roles else buffer.category
            return Part(category, buffer.role if buffer.role in roles else None)

        self.need, self._baseline = need, baseline
        self._parts, crests = _crests(timeline, part)
        self.most = {part: max(crest[index] for crest in crests) for index, part in enumerate(self._parts)}
        """The most that each part holds at any time."""
        self._moments = {
            max(crests, key=lambda crest: sum(crest) + weight * crest[index])
            for index in range(len(self._parts))
            for weight in (-1, 0, 3)
        }
        self._buffers = max(map(sum, self._moments), default=0)

    def scaled(self, factor: Callable[[Part], float]) -> float:
        """The need if each part were multiplied by its factor. What lies above the buffers keeps its proportion."""
        factors = [factor(part) for part in self._parts]
        sums = (sum(size * by for size, by in zip(moment, factors, strict=True)) for moment in self._moments)
        slack = (self.need - self._baseline) / max(self._buffers, 1) - 1
        return self._baseline + max(sums, default=0) * (1 + slack * factor(Part(Category.SLACK)))

    def powers(self, other: Footprint, ratio: float) -> dict[Part, float]:
        """The power of a scale that each part goes by, given the footprint at `ratio` times this one's value."""
        shared = (part for part, size in self.most.items() if size and other.most.get(part))
        return {part: min(max(math.log(other.most[part] / self.most[part], ratio), 0), _STEEPEST) for part in shared}


def _crests(timeline: Timeline, part: Callable[[Buffer], Part]) -> tuple[list[Part], list[tuple[int, ...]]]:
    """The parts, and the bytes of each whenever the total is about to fall."""
    baseline = set(timeline.trace.baseline)
    part_of = {buffer: part(buffer) for buffer in timeline.buffers if buffer not in baseline}
    live = dict.fromkeys(part_of.values(), 0)
    crests, rising = [], False
    for _, buffer, change in timeline.changes():
        if buffer in baseline:
            continue
        if rising and change < 0:
            crests.append(tuple(live.values()))
        live[part_of[buffer]] += change
        rising = change >= 0
    return list(live), [*crests, tuple(live.values())]
