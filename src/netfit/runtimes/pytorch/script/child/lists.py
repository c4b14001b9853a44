"""The lists that a loop fills. When it is cut short they are filled out, so that what is made of them has its size."""

from __future__ import annotations

import gc
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from netfit.formats.pytorch.internals import is_traced, tree_leaves
from netfit.units import MIB

_MOST_WATCHED = 256
_MOST_ITEMS, _MOST_TENSORS = 1_000_000, 20_000
_MOST_REAL_BYTES = 256 * MIB
"""Arrays on the host are real, and the script may go on to join them."""

Owner = TypeVar("Owner")


class Lengths:
    """How long each of the latest lists was when the script last added to it.

    They are known by `id`, since a reference would keep their tensors alive.
    """

    def __init__(self) -> None:
        self.by_id: dict[int, int] = {}

    def note(self, owner: Owner) -> Owner:
        """Given whatever `append` or `extend` is about to be called on."""
        if isinstance(owner, list | deque):
            self.by_id.pop(id(owner), None)
            self.by_id[id(owner)] = len(owner)
            if len(self.by_id) > _MOST_WATCHED:
                del self.by_id[next(iter(self.by_id))]
        return owner


class Filling(NamedTuple):
    """A list that each step adds to."""

    items: list[Any] | deque[Any]
    latest: list[Any]
    """What the last step added."""

    @property
    def arrays(self) -> list[Any]:
        return [each for each in tree_leaves(self.latest) if isinstance(each, Tensor | np.ndarray)]

    @property
    def room(self) -> int | None:
        """In steps, if it is a queue with a greatest length."""
        most = getattr(self.items, "maxlen", None)
        return None if most is None else (most - len(self.items)) // len(self.latest)


def steady_gains(history: Sequence[Mapping[int, int]]) -> dict[int, int]:
    """By `id`, what the last step added to each list that every step of the history has made longer."""
    *_, before, last = history
    return {
        key: last[key] - before[key]
        for key in last
        if all(one.get(key, last[key]) < other.get(key, 0) for one, other in itertools.pairwise(history))
    }


def fillings(gains: Mapping[int, int]) -> list[Filling]:
    """Do not keep them, nor their items."""
    owners = (each for each in (gc.get_objects() if gains else ()) if id(each) in gains)
    return [
        Filling(each, list(itertools.islice(each, len(each) - gains[id(each)], None)))
        for each in owners
        if isinstance(each, list | deque) and len(each) > gains[id(each)]
    ]


def steps_until_full(found: Sequence[Filling], is_kept: Callable[[Tensor], bool]) -> int | None:
    """None unless the tensors that make memory grow are added to queues with a greatest length, and to no list."""
    rooms = [each.room for each in found if any(isinstance(one, Tensor) and is_kept(one) for one in each.arrays)]
    return None if not rooms or None in rooms else max(room or 0 for room in rooms)


def fill_out(found: Sequence[Filling], steps: int) -> bool:
    """Repeat the last step's items. False if a list of arrays is too long for that, and is left short."""
    real = (array for each in found for array in each.arrays if isinstance(array, np.ndarray) or not is_traced(array))
    if steps * sum(array.nbytes for array in real) > _MOST_REAL_BYTES:
        return False
    is_whole = True
    for each in found:
        times, arrays = steps if each.room is None else min(steps, each.room), each.arrays
        if times * len(each.latest) <= (_MOST_TENSORS if arrays and each.room is None else _MOST_ITEMS):
            each.items.extend(each.latest * times)
        elif any(array.shape for array in arrays):
            is_whole = False
    return is_whole
