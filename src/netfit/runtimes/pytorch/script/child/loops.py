"""Cuts a loop short once its memory repeats, and accounts for the steps that are left out."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from netfit.memory import Category
from netfit.runtimes.pytorch.script.child import lists
from netfit.runtimes.pytorch.script.child.history import LEAST_STEPS, STEPS_OF_A_TREND, History
from netfit.runtimes.pytorch.script.child.items import Items
from netfit.runtimes.pytorch.script.child.observer import Observer
from netfit.runtimes.pytorch.script.child.skipped import keep_as_before, keep_growing, keep_with
from netfit.runtimes.pytorch.script.child.turns import Test
from netfit.runtimes.pytorch.script.messages import Growth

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
_LEFT_SHORT = " The lists that it fills were left short, so what is made from them is too small."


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
        self.queued: set[str | None] = set()
        """The lines whose tensors go to a queue that has been filled out, and so grow no more."""
        self.fetching = 0
        """How many loops are asking for their next item."""
        self.skipped_items: dict[str, int] = {}
        """By line, for the loops that have been cut."""
        self.lengths = lists.Lengths()
        self.adding_to = self.lengths.note
        self._training: weakref.ref[Items] | None = None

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

    def over(self, items: Any, site: str, yields: bool, *tests: Test) -> Any:
        """The items of a `for` loop. One inside a model's forward pass is part of the model, and is left alone."""
        if self.recorder.layers.running:
            return items
        length = None if isinstance(items, Iterator) else _length(items)
        watched = Items(items, LoopWatch(self, site, length, yields=yields), tests=tests)
        if isinstance(watched.items, Items):  # A data loader's own watch gives way to the loop's.
            watched.items = watched.items.items
        return watched

    def filled_out(self, made: list[Any], site: str) -> list[Any]:
        """Given what a list comprehension has made."""
        skipped = self.skipped_items.pop(site, 0)
        if made and skipped and not lists.fill_out([lists.Filling(made, made[-1:])], skipped):
            self.observer.seen.skipped[site] += _LEFT_SHORT
        return made

    def batches(self, batches: Iterator[Any], length: int | None) -> Iterator[Any]:
        """A data loader's, for the loops that are in libraries. Each is named after the line that led to it."""
        if self.recorder.layers.running:
            return batches
        site = self.observer.site() or "a library"
        is_training = site in self.in_charge and not _is_evaluating()
        watch = LoopWatch(self, site if is_training else f"{site} (a data loader's)", length, patient=True)
        items = Items(batches, watch, is_cut=not is_training)
        self._training = weakref.ref(items) if is_training else self._training
        return items

    def run_largest_next(self) -> str:
        """Make a trainer's next batch the largest to be found, if they vary; and say so."""
        items = self._training() if self._training else None
        return items.put_largest_first() if items else ""

    def watch(self, site: str, yields: bool) -> LoopWatch:
        """For a `while` loop."""
        return LoopWatch(self, site, None, yields=yields)


class LoopWatch:
    """One run of one loop. Only rounds that call a model count as steps."""

    def __init__(
        self, loops: Loops, site: str, length: int | None, *, patient: bool = False, yields: bool = False
    ) -> None:
        """One that `yields` is cut only while another loop draws on it, since a call of `next` expects more."""
        self.loops, self.site, self.length, self._yields = loops, site, length, yields
        self.rounds, self.is_patient = 0, patient
        self.is_regular = False
        self.shapes: set[tuple[int, ...]] = set()
        """Of the largest tensor in each batch."""
        self.history = History(loops.recorder.trace)
        self._observer, self._counted = loops.observer, loops.observer.steps
        self._patience = _PATIENCE if patient or length is None else 0
        self._after_first: int | None = None
        self._remark = ""
        self._is_inside_model = bool(loops.recorder.layers.running)

    def goes_on(self, still_to_run: Callable[[], int] = int) -> bool:
        """Call it between rounds. Before it says no, what the skipped steps would keep is put in the trace."""
        self.rounds += 1
        if self._yields and not self.loops.fetching:
            return True
        if self._observer.steps == self._counted or self._is_inside_model or not self._note_step():
            return True
        self._note_growth()
        if self.loops.whole or not self._is_settled() or self._force_tests():
            return True
        if self._patience:
            self._patience -= 1
            return True
        self._account_for_the_rest(still_to_run())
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
    def shapes_vary(self) -> bool:
        return len(self.shapes) > 1

    def note_skipped(self, detail: str = "") -> None:
        whole = f" of {self.length:,}" if self.length else ""
        why = ", once its memory repeated" if self.history.repeats else "; its memory had not repeated"
        if self._growth():
            why = ", and its growth was carried on to the end" if self.length else ", while it was still growing"
        sentence = f"The loop at {self.site} was cut short after {self.rounds - 1} steps{whole}{why}."
        self._observer.seen.skipped.setdefault(self.site, sentence + detail + self._remark)

    def _note_step(self) -> bool:
        self.loops.recorder.ledger.settle()
        self._counted = self._observer.steps
        if self._after_first is None:
            self._after_first = self._counted
        return self.history.add(dict(self.loops.lengths.by_id))

    def _is_settled(self) -> bool:
        history, count, left = self.history, len(self.history.steps), self.left
        if count < LEAST_STEPS or history.has_new_layers:
            return False
        if left is not None and (left < 2 or left * 2 * len(history.steps[-1].buffers) <= _FEW_EVENTS):
            return False
        has_many_events = history.event_count > _MANY_EVENTS
        is_long = has_many_events or count >= _MOST_STEPS or self.site in self._observer.seen.skipped
        if not self._growth():
            return history.repeats or ((is_long or self.is_regular) and count > LEAST_STEPS)
        if self.is_regular:
            return count > LEAST_STEPS
        least = STEPS_OF_A_TREND if is_long else _STEPS_OF_A_LEAK if history.repeats else _MOST_STEPS
        if count + (0 if left is None else self._patience) < least or not history.growth_is_steady:
            return False
        if left is not None or has_many_events or count >= _STEPS_TO_FIND_AN_END:
            return True
        return count <= _STEPS_OF_A_LEAK + _PATIENCE and self._horizon(self._fillings()) is not None

    def _force_tests(self) -> bool:
        """Whether a test has yet to pass, as it may only in the first round, where `step > 0` often cancels it."""
        loops, first = self.loops, self._after_first or 0
        waiting = {site for site, at in loops.tested.items() if at > first and loops.passed.get(site, 0) <= first}
        fresh = waiting - loops.forced
        loops.forced |= fresh
        if fresh:
            self._patience = max(self._patience, LEAST_STEPS)
        return bool(fresh)

    def _growth(self) -> int:
        growth = self.history.growth
        return 0 if growth and self.history.kept_site in self.loops.queued else growth

    def _tensors_grow(self) -> bool:
        return not self.shapes_vary and self.history.tensors_grow

    def _fillings(self) -> list[lists.Filling]:
        return lists.fillings(lists.steady_gains([step.lengths for step in self.history.steps[-LEAST_STEPS:]]))

    def _horizon(self, fillings: list[lists.Filling]) -> int | None:
        """For how many more steps memory grows: to the loop's end, or until its queues are full."""
        site = self.history.kept_site

        def is_kept(tensor: Tensor) -> bool:
            buffer = self.loops.recorder.ledger.buffer(tensor)
            return buffer is not None and buffer.site == site and not buffer.pool.host

        ends = self.left, lists.steps_until_full(fillings, is_kept)
        return min((each for each in ends if each is not None), default=None)

    def _note_growth(self) -> None:
        growths, history = self._observer.seen.growths, self.history
        if len(history.steps) <= LEAST_STEPS or self.is_regular:
            return
        if not (growth := self._growth()) or not history.growth_is_steady:
            return
        site, peak_growth = history.kept_site, max(history.peak_growth * self._tensors_grow(), growth)
        is_graph = len({each.layer for each in history.kept if each.category is Category.ACTIVATIONS}) > 2
        peak = history.steps[-2].peak
        found = Growth(self.site, site, growth, self.length, self.rounds - 2, peak, peak_growth, is_graph)
        for name, other in list(growths.items()):  # A loop and the generator that feeds it see the same growth.
            if name != self.site and (other.site, other.step_bytes) == (site, growth):
                found = found._replace(loop=other.loop if self.length else found.loop, steps=found.steps or other.steps)
                del growths[name]
        growths[self.site] = found

    def _account_for_the_rest(self, still_run: int) -> None:
        seen, fillings = self._observer.seen, self._fillings()
        left, growth = self._horizon(fillings), self._growth()
        skipped = left if self.left is None else self.left - still_run
        self.loops.skipped_items[self.site] = skipped or 0
        if skipped and not lists.fill_out(fillings, skipped):
            self._remark = _LEFT_SHORT
        if not growth or not self.history.kept:
            seen.growths.pop(self.site, None)
        elif left is None:
            seen.unknown.append(
                f"The loop at {self.site} holds more after each step, and how many it takes is not known. "
                "To follow it to its end, add --set whole_loops=1."
            )
        else:
            if left != self.left:
                self._remark += " Its queues were taken to fill, and then to grow no more."
                self.loops.queued.add(self.history.kept_site)
                seen.growths.pop(self.site, None)
            self._carry_on(growth, left, still_run)

    def _carry_on(self, growth: int, steps: int, still_run: int) -> None:
        recorder, (before, last) = self.loops.recorder, self.history.steps[-2:]
        is_stretched = self._tensors_grow() or (self.is_regular and before.makers == last.makers)
        if before.alive:
            keep_as_before(recorder.ledger, before.alive, max(steps - still_run, 0), on_card=recorder.device.is_gpu)
        elif not is_stretched:  # Tensors are made anew, larger by uneven amounts, while the old ones are still there.
            keep_with(recorder.ledger, last.alive, growth * steps)
            recorder.scratch(last.peak - last.live + growth * steps, "copy of what the skipped steps kept")
        if is_stretched and not self.history.repeats:
            keep_growing(recorder.ledger, before, last, steps)


def _is_evaluating() -> bool:
    """transformers has a method `evaluation_loop`, and Lightning a module."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any("evaluation_loop" in code.co_name or code.co_filename.endswith("evaluation_loop.py") for code in codes)


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except (TypeError, OverflowError, NotImplementedError):
        return None
