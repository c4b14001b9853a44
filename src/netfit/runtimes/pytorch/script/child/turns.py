"""The items of a range at which a loop takes another turn, as with `if epoch == 10: unfreeze()`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

Test: TypeAlias = Callable[[int], object]
"""A comparison in the loop's body, as a function of its item."""

_MOST_TRIED, _MOST_TURNS = 1_000_000, 6


def turning_items(items: range, tests: Sequence[Test]) -> list[int]:
    """After the first of `items`, each at which a test changes its answer, and the one after it."""
    changes: set[int] = set()
    for test in tests:
        with contextlib.suppress(Exception):  # It may name a variable that only some rounds have.
            if type(test(items[0])) is bool:
                runs = itertools.groupby(items[:_MOST_TRIED], test)
                changes.update(next(run) for _, run in itertools.islice(runs, 1, _MOST_TURNS + 1))
    turns = sorted(changes)[:_MOST_TURNS]
    return sorted({each for turn in turns for each in (turn, turn + items.step) if each in items}, key=items.index)
