"""Combinations of knob steps, and their order by harm."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from netfit.runtimes import Harm, Knob, Step

Point: TypeAlias = tuple[int, ...]
"""Steps taken on each knob; 0 leaves it as it is."""


class Combinations:
    """They are compared class by class, from the most harmful class down, by the sum of their steps' sizes.

    A tie goes to the knob declared first.
    """

    def __init__(self, knobs: Sequence[Knob]) -> None:
        self.knobs = [knob for knob in knobs if knob.steps]
        self.start = (0,) * len(self.knobs)

    def steps(self, point: Point) -> list[tuple[Knob, Step]]:
        return [(knob, knob.steps[taken - 1]) for knob, taken in zip(self.knobs, point, strict=True) if taken]

    def changes(self, point: Point) -> dict[str, Any]:
        return {name: value for _, step in self.steps(point) for name, value in step.changes.items()}

    def harm(self, point: Point) -> tuple[float, ...]:
        """What orders points: lower is less harmful."""
        sizes = [0.0] * len(Harm)
        for knob, taken in zip(self.knobs, point, strict=True):
            if taken:
                step = knob.steps[taken - 1]
                sizes[step.harm] += taken if step.size is None else step.size
        return (*reversed(sizes), *reversed(point))

    def switches(self, point: Point) -> Point:
        """Its steps on the knobs that are not ordered. Only points alike in these say anything of each other."""
        return tuple(0 if knob.ordered else taken for knob, taken in zip(self.knobs, point, strict=True))


def turned(point: Point, index: int, taken: int) -> Point:
    return (*point[:index], taken, *point[index + 1 :])


def is_dominated(point: Point, others: Collection[Point]) -> bool:
    """Whether one of `others` turns no knob further, and some knob less far."""
    return any(other != point and within(other, point) for other in others)


def within(point: Point, further: Point) -> bool:
    return all(mine <= theirs for mine, theirs in zip(point, further, strict=True))
