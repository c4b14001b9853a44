"""Cuts a loop short once its memory repeats, and accounts for the steps that are left out."""

from __future__ import annotations

import itertools
import math
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor

from netfit.memory import Buffer, Category
from netfit.memory.trace import Alloc, Free
from netfit.runtimes.pytorch.script.child.observer import Observer
from netfit.runtimes.pytorch.script.child.skipped import Step, keep_as_before, keep_growing, keep_with
from netfit.runtimes.pytorch.script.messages import Growth
from netfit.units import format_names, format_shape

_LEAST_STEPS = 3
"""The first makes the optimizer's state, and two more show whether memory repeats."""
_STEPS_OF_A_LEAK = 12
"""Growth that levels off, such as a short queue's, has mostly done so by then."""
_FEW_EVENTS = 10_000
"""A loop with no more allocations and frees left than this is run to its end."""
_MANY_EVENTS = 50_000
"""A loop whose memory does not repeat is followed for this many, or for `_MOST_STEPS`."""
_MOST_STEPS = 100
_STEPS_TO_FIND_AN_END = 500
"""Growth cannot be carried on to an end that is not known, so such a loop gets these, within `_MANY_EVENTS`."""
_PATIENCE = 3
"""Steps that a loop waits for another around or inside it, which knows more about it, to decide first."""
_MOST_SCANNED, _SCAN_SECONDS = 2_000, 5.0
_FETCHED_AHEAD = 4


class Loops:
    """What all of a script's loops share."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.recorder = observer, observer.recorder
        self.whole = False
        self.tested: dict[str, int] = {}
        """For each test such as `step % 100 == 0`: the count of steps when it was last made."""
        self.passed: dict[str, int] = {}
        self.forced: set[str] = set()
        self.in_charge: set[str] = set()
        """The lines at which a library's trainer is running, whose callbacks cut its loops."""
        self._training: weakref.ref[_Items] | None = None

    def every(self, site: str, is_due: bool) -> bool:
        """Such a test passes once before its loop is cut, so that what it guards is seen."""
        if self.recorder.layers.running:
            return is_due
        self.tested[site] = self.observer.steps
        if is_due or site in self.forced:
            self.forced.discard(site)
            self.passed[site] = self.observer.steps
            return True
        return False

    def over(self, items: Any, site: str) -> Any:
        """The items of a `for` loop. One inside a model's forward pass is part of the model, and is left alone."""
        if self.recorder.layers.running:
            return items
        length = None if isinstance(items, Iterator) else _length(items)
        watched = _Items(items, LoopWatch(self, site, length))
        if isinstance(watched.items, _Items):  # A data loader's own watch gives way to the loop's.
            watched.items = watched.items.items
        return watched

    def batches(self, batches: Iterator[Any], length: int | None) -> Iterator[Any]:
        """A data loader's, for the loops that are in libraries. Each is named after the line that led to it."""
        if self.recorder.layers.running:
            return batches
        site = self.observer.site() or "a library"
        is_training = site in self.in_charge and not _is_evaluating()
        watch = LoopWatch(self, site if is_training else f"{site} (a data loader's)", length, patient=True)
        items = _Items(batches, watch, is_cut=not is_training)
        self._training = weakref.ref(items) if is_training else self._training
        return items

    def run_largest_next(self) -> str:
        """Make a trainer's next batch the largest to be found, if they vary; and say so."""
        items = self._training() if self._training else None
        return items.put_largest_first() if items else ""

    def watch(self, site: str) -> LoopWatch:
        """For a `while` loop."""
        return LoopWatch(self, site, None)


class LoopWatch:
    """One run of one loop. Only rounds that call a model count as steps."""

    def __init__(self, loops: Loops, site: str, length: int | None, *, patient: bool = False) -> None:
        self.loops, self.site, self.length = loops, site, length
        self.rounds = 0
        self.is_regular = False
        self.shapes: set[tuple[int, ...]] = set()
        """Of the largest tensor in each batch."""
        self._observer, self._trace = loops.observer, loops.recorder.trace
        self._patience = _PATIENCE if patient or length is None else 0
        self._steps: list[Step] = []
        self._layers: list[frozenset[int | None]] = []
        self._start = self._event = len(self._trace.events)
        self._counted, self._live = self._observer.steps, self._trace.live_bytes
        self._after_first: int | None = None
        self._is_inside_model = bool(loops.recorder.layers.running)

    def goes_on(self) -> bool:
        """Call it between rounds. Before it says no, what the skipped steps would keep is put in the trace."""
        self.rounds += 1
        if self._observer.steps == self._counted or self._is_inside_model or not self._note_step():
            return True
        self._note_growth()
        if self.loops.whole or not self._is_settled() or self._force_tests():
            return True
        if self._patience:
            self._patience -= 1
            return True
        self._account_for_the_rest()
        return False

    def expect(self, length: int) -> None:
        """The loop takes so many steps, each like the last and a little larger."""
        self.length, self.is_regular, self._patience = length, True, 0

    def goes_on_or_says_so(self) -> bool:
        if not (goes_on := self.goes_on()):
            self.note_skipped()
        return goes_on

    @property
    def left(self) -> int | None:
        return None if self.length is None else max(self.length - self.rounds + 1, 0)

    @property
    def repeats(self) -> bool:
        return self._steps[-1].sizes == self._steps[-2].sizes

    def note_skipped(self, detail: str = "") -> None:
        whole = f" of {self.length:,}" if self.length else ""
        why = ", once its memory repeated" if self.repeats else "; its memory had not repeated"
        if self._growth():
            why = ", and its growth was carried on to the end" if self.length else ", while it was still growing"
        sentence = f"The loop at {self.site} was cut short after {self.rounds - 1} steps{whole}{why}.{detail}"
        self._observer.seen.skipped.setdefault(self.site, sentence)

    def _note_step(self) -> bool:
        self.loops.recorder.ledger.settle()
        events, live = self._trace.events[self._event :], self._live
        buffers, peak = [event.buffer for event in events if isinstance(event, Alloc)], live
        for event in events:
            if isinstance(event, Alloc | Free) and not event.buffer.pool.host:
                live += event.buffer.size if isinstance(event, Alloc) else -event.buffer.size
                peak = max(peak, live)
        self._event, self._counted, self._live = len(self._trace.events), self._observer.steps, live
        if self._after_first is None:
            self._after_first = self._counted
        if buffers:
            self._steps.append(Step(events, buffers, live, peak))
            self._layers.append(frozenset(each.layer for each in buffers))
        return bool(buffers)

    def _is_settled(self) -> bool:
        steps, left = self._steps, self.left
        if len(steps) < _LEAST_STEPS or self._layers[-1] not in self._layers[:-1]:
            return False
        if left is not None and (left < 2 or left * 2 * len(steps[-1].buffers) <= _FEW_EVENTS):
            return False
        has_many_events = self._event - self._start > _MANY_EVENTS
        if left is None and self._growth() and not has_many_events and len(steps) < _STEPS_TO_FIND_AN_END:
            return False
        is_long = self.is_regular or has_many_events or len(steps) >= _MOST_STEPS
        return (self.repeats and (not self._growth() or len(steps) >= _STEPS_OF_A_LEAK)) or (
            is_long and len(steps) > _LEAST_STEPS
        )

    def _force_tests(self) -> bool:
        """Whether a test has yet to pass, as it may only in the first round, where `step > 0` often cancels it."""
        loops, first = self.loops, self._after_first or 0
        waiting = {site for site, at in loops.tested.items() if at > first and loops.passed.get(site, 0) <= first}
        fresh = waiting - loops.forced
        loops.forced |= fresh
        if fresh:
            self._patience = max(self._patience, _LEAST_STEPS)
        return bool(fresh)

    def _growth(self) -> int:
        """Bytes that each step keeps, if each of the last few has kept some."""
        gains = [after.live - before.live for before, after in itertools.pairwise(self._steps[-4:])]
        return min(gains) if len(gains) >= _LEAST_STEPS - 1 and min(gains) > 0 else 0

    def _kept(self) -> list[Buffer]:
        """What the step before the last has left behind, or else the last, for a tensor that is made anew larger."""
        return self._steps[-2].alive or self._steps[-1].alive

    def _peak_growth(self) -> int:
        gain = min(after.peak - before.peak for before, after in itertools.pairwise(self._steps[-3:]))
        return max(0 if self.shapes_vary else gain, self._growth())

    @property
    def shapes_vary(self) -> bool:
        return len(self.shapes) > 1

    def _note_growth(self) -> None:
        growths = self._observer.seen.growths
        if not (growth := self._growth()) or len(self._steps) <= _LEAST_STEPS or self.is_regular:
            return
        kept, sites = self._kept(), Counter[str | None]()
        for buffer in kept:
            sites[buffer.site] += buffer.size
        site = max(sites, key=sites.__getitem__, default=None)
        is_graph = len({each.layer for each in kept if each.category is Category.ACTIVATIONS}) > 2
        found = Growth(
            self.site, site, growth, self.length, self.rounds - 2, self._steps[-2].peak, self._peak_growth(), is_graph
        )
        for name, other in list(growths.items()):  # A loop and the generator that feeds it see the same growth.
            if name != self.site and (other.site, other.step_bytes) == (site, growth):
                found = found._replace(loop=other.loop if self.length else found.loop, steps=found.steps or other.steps)
                del growths[name]
        growths[self.site] = found

    def _account_for_the_rest(self) -> None:
        growth, kept, left = self._growth(), self._kept(), self.left
        if not growth or not kept:
            return
        if left is None:
            self._observer.seen.unknown.append(
                f"The loop at {self.site} holds more after each step, and how many it takes is not known. "
                "To follow it to its end, add --set whole_loops=1."
            )
            return
        recorder, (before, last) = self.loops.recorder, self._steps[-2:]
        is_stretched = not self.repeats and not self.shapes_vary and before.makers == last.makers
        if before.alive:
            keep_as_before(recorder.ledger, before.alive, left - self.repeats, on_card=recorder.device.is_gpu)
        elif not is_stretched:  # Tensors are made anew, larger by uneven amounts, while the old ones are still there.
            keep_with(recorder.ledger, kept, growth * left)
            recorder.scratch(last.peak - last.live + growth * left, "copy of what the skipped steps kept")
        if is_stretched:
            keep_growing(recorder.ledger, before, last, left)


class _Items:
    """A loop's items until it is cut; then its largest batch, if they vary, and its last item, if that is at hand."""

    def __init__(self, items: Any, watch: LoopWatch, *, is_cut: bool = True) -> None:
        self.items: Iterator[Any] = iter(items)
        self._all, self._watch, self._is_cut = items, watch, is_cut
        self._closing: list[Any] | None = None
        self._is_batches, self._count = True, 0

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._all)

    def __next__(self) -> Any:
        if self._is_cut and self._closing is None and not self._watch.goes_on():
            self._closing = self._close()
        if self._closing is None:
            item = next(self.items)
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
        return [self._all[-1]] if isinstance(self._all, range | list | tuple) and watch.repeats else []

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


def _is_evaluating() -> bool:
    """transformers has a method `evaluation_loop`, and Lightning a module."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any("evaluation_loop" in code.co_name or code.co_filename.endswith("evaluation_loop.py") for code in codes)


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except (TypeError, OverflowError, NotImplementedError):
        return None


def _largest_shape(item: Any, depth: int = 3) -> tuple[int, ...]:
    if isinstance(item, Tensor | np.ndarray):
        return tuple(item.shape)
    if depth and isinstance(item, Mapping | list | tuple):
        parts = item.values() if isinstance(item, Mapping) else item[:8]
        return max((_largest_shape(part, depth - 1) for part in parts), key=lambda s: (math.prod(s), s), default=())
    return ()
