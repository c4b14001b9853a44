"""The settings that `fit` may turn, as a runtime declares them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias, TypeVar

from netfit.memory import Category, Role

_Item = TypeVar("_Item")

Changes: TypeAlias = Mapping[str, Any]
"""New values by keyword or option name, as `Settings.changed` takes them."""


class Harm(IntEnum):
    """What a change costs, least harmful first."""

    NOTHING = 0
    TIME = 1
    PRECISION = 2
    RECIPE = 3
    """A changed training recipe: effective batch, optimizer, augmentation."""
    RESOLUTION = 4
    HARDWARE = 5
    """More cards."""


@dataclass(frozen=True)
class Step:
    value: Any
    """The knob's new value as the user knows it: a number, text or a shape."""
    changes: Changes
    harm: Harm
    cost: str
    """What the user gives up, as a phrase: 'slower: 4 passes for each update'."""
    size: float | None = None
    """How large it is beside other knobs' steps of the same harm. By default its place among its own: 1, 2, 3."""
    leaves: Mapping[Category | Role, float] = field(default_factory=dict)
    """Roughly what share of each kind of memory is left after it; a role's entry overrides its category's.

    Where replays are dear, this tells a search which settings are worth one. No answer rests on it.
    """


@dataclass(frozen=True)
class Knob:
    """One setting and its legal steps away from the present value. No two knobs change the same name."""

    name: str
    value: Any
    steps: Sequence[Step]
    """Smallest step first; harm and size never fall along them."""
    ordered: bool = False
    """True if no step needs more than the one before, workspace and slack aside, whatever the other knobs are.

    The search then skips steps that cannot fit. Steps of other knobs are all tried.
    """


@dataclass(frozen=True)
class Scale:
    """A quantity of which the user wants the most that fits, or a sweep: batch, input size, subdivisions."""

    name: str
    values: Sequence[Any]
    """Every legal value, from the least memory to the most (workspace and slack aside). A `range` will do."""
    changes: Callable[[Any], Changes]
    value: Any
    """The present value; None if there is none, as for a placeholder in a command."""
    samples: Callable[[Any], int] | None = None
    """Samples in memory at once at a value, where that is what the scale sets."""

    @property
    def has_value(self) -> bool:
        """Whether there is a present value, and it is among the legal ones."""
        return self.value is not None and self.value in self.values

    def units(self, value: Any) -> int:
        """What memory goes by at a value: samples in memory at once, a shape's elements, or the number itself."""
        return self.samples(value) if self.samples else math.prod(value) if isinstance(value, tuple) else int(value)

    def size(self, value: Any) -> float:
        """`units`, or their reciprocal where more of them need less, as with cards that share the weights."""
        units = self.units(value) or 0.5
        return 1 / units if self.units(self.values[0]) > self.units(self.values[-1]) else units


def smaller_data(share: float) -> dict[Category | Role, float]:
    """`Step.leaves` for running on a share of the samples, pixels or tokens at a time."""
    return dict.fromkeys((Category.ACTIVATIONS, Category.KV_CACHE, Category.GRADIENTS, Category.WORKSPACE), share)


def divisors(number: int, below: int | None = None) -> list[int]:
    """Smallest first: the ways to split a batch so that an update still sees all of it. `below` bounds the work too."""
    below = number + 1 if below is None else below
    small = [each for each in range(1, min(math.isqrt(number), below) + 1) if number % each == 0]
    return sorted({each for one in small for each in (one, number // one) if each < below})


def thinned(items: Sequence[_Item], most: int) -> Sequence[_Item]:
    """At most `most`, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[step * (len(items) - 1) // (most - 1)] for step in range(most)]
