"""The items that a script's loop is given, which end early when it is cut."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor

from netfit.runtimes.pytorch.script.child.turns import Test, turning_items
from netfit.runtimes.pytorch.tracing.sites import is_users
from netfit.units import format_names, format_shape

if TYPE_CHECKING:
    from netfit.runtimes.pytorch.script.child.loops import LoopWatch

_MOST_SCANNED, _SCAN_SECONDS = 2_000, 5.0
_FETCHED_AHEAD = 4


class Items:
    """A loop's items until it is cut; then its largest batch, if they vary, or else those that may differ."""

    def __init__(self, items: Any, watch: LoopWatch, *, is_cut: bool = True, tests: Sequence[Test] = ()) -> None:
        self.items: Iterator[Any] = iter(items)
        self._all, self._watch, self._is_cut = items, watch, is_cut
        self._closing: list[Any] | None = None
        self._is_batches, self._count = True, 0
        self._tests = tests

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._all)

    def __next__(self) -> Any:
        # A script that calls `next` on a loader has a loop of its own, and expects the batches to last.
        is_cut = self._is_cut and not (self._watch.is_patient and is_users(sys._getframe(1).f_code.co_filename))
        if is_cut and self._closing is None and not self._watch.goes_on(lambda: len(self._last_items)):
            self._closing = self._close()
        if self._closing is None:
            item = self._fetch()
            self._count += 1
            if self._is_batches:
                self._is_batches = bool(shape := _largest_shape(item))
                self._watch.shapes.add(shape)
            return item
        if not self._closing:
            raise StopIteration
        return self._closing.pop(0)

    def _close(self) -> list[Any]:
        watch = self._watch
        if watch.shapes_vary:
            found, sentence = self._largest()
            watch.note_skipped(sentence)
            return found
        watch.note_skipped()
        return self._last_items

    def _fetch(self) -> Any:
        self._watch.loops.fetching += 1
        try:
            return next(self.items)
        finally:
            self._watch.loops.fetching -= 1

    @cached_property
    def _last_items(self) -> list[Any]:
        """Those of a range at which a test turns, and the last of all if memory has repeated."""
        items = getattr(self._all, "iterable", self._all)  # A progress bar's.
        if not isinstance(items, range | list | tuple) or self._watch.shapes_vary:
            return []
        turns = turning_items(items[self._count - 1 :], self._tests) if isinstance(items, range) else []
        return [*turns, items[-1]] if self._watch.history.repeats and not (turns and turns[-1] == items[-1]) else turns

    def put_largest_first(self) -> str:
        if not self._watch.shapes_vary:
            return ""
        found, sentence = self._largest()
        self.items = itertools.chain(found * _FETCHED_AHEAD, self.items)
        return sentence

    def _largest(self) -> tuple[list[Any], str]:
        """Go on through the batches without running them, in search of one larger than any so far."""
        shapes, found, scanned = self._watch.shapes, [], 0
        most, deadline = max(map(math.prod, shapes)), time.monotonic() + _SCAN_SECONDS
        for scanned, item in enumerate(self.items, 1):
            shapes.add(shape := _largest_shape(item))
            if math.prod(shape) > most:
                found, most = [item], math.prod(shape)
            del item
            if scanned == _MOST_SCANNED or time.monotonic() > deadline:
                break
        ends = format_names(map(format_shape, (min(shapes, key=math.prod), max(shapes, key=math.prod))))
        looked = self._count + scanned
        rest = "" if looked == self._watch.length else " A later one may be larger."
        return found, f" The first {looked:,} batches lie between {ends}; the largest was run.{rest}"


def _largest_shape(item: Any, depth: int = 3) -> tuple[int, ...]:
    if isinstance(item, Tensor | np.ndarray):
        return tuple(item.shape)
    if depth and isinstance(item, Mapping | list | tuple):
        parts = item.values() if isinstance(item, Mapping) else item[:8]
        return max((_largest_shape(part, depth - 1) for part in parts), key=lambda s: (math.prod(s), s), default=())
    return ()
