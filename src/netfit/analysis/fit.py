"""The settings that make a job fit."""

from __future__ import annotations

import bisect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

from netfit.analysis.cards import cards_large_enough, cards_that_hold
from netfit.analysis.caveats import DESKTOP_BYTES, leaves_no_room_for_a_desktop
from netfit.analysis.combinations import Point
from netfit.analysis.estimate import Estimate, plain
from netfit.analysis.evaluator import Evaluator
from netfit.analysis.full_size import full_size_notes
from netfit.analysis.job import Job, JobSettings, prepare
from netfit.analysis.least_harm import KnobSearch
from netfit.analysis.most import Failure, ScaleSearch
from netfit.analysis.predicted_harm import PredictedSearch
from netfit.analysis.ranges import ValueRange, parse_vary
from netfit.devices import Device
from netfit.display import Displayable
from netfit.errors import FileError, NetfitError, SettingError, every_choice
from netfit.runtimes import Harm, Knob, Scale
from netfit.runtimes.knobs import thinned
from netfit.runtimes.size_knobs import smaller_step

SCHEMA = 1
_ALTERNATIVES = 3
_STEPS_OF_A_SCALE = 32


@dataclass(frozen=True)
class Change:
    """One setting moved, and what that costs."""

    knob: str
    before: Any
    after: Any
    harm: Harm | None = None
    """None for the scale that the user asked to vary."""
    cost: str = ""

    def to_dict(self) -> dict[str, Any]:
        harm = None if self.harm is None else self.harm.name.lower()
        return {"knob": self.knob, "from": plain(self.before), "to": plain(self.after), "harm": harm, "cost": self.cost}


@dataclass(frozen=True)
class Choice:
    """Changes to the job as it was given, and their replay."""

    changes: Sequence[Change]
    estimate: Estimate
    original: Estimate
    given: Job | None = None
    """The job as it was given, if that may not be `original`'s because it does not run."""

    @property
    def saving_bytes(self) -> int:
        """Negative where the choice uses more."""
        return self.original.need.likely - self.estimate.need.likely

    @property
    def instructions(self) -> list[str]:
        """The lines of configuration, flags or code that make these changes in the real runtime."""
        job = self.given or self.original.job
        lines = job.runtime.instructions(job.model, job.settings, self.estimate.job.settings) if self.changes else ()
        return list(lines)

    def to_dict(self) -> dict[str, Any]:
        need = self.estimate.need
        return {
            "changes": [change.to_dict() for change in self.changes],
            "need_bytes": need.likely,
            "need_range_bytes": [need.low, need.high],
            "saving_bytes": self.saving_bytes,
            "instructions": self.instructions,
        }


@dataclass(frozen=True)
class Fit(Displayable):
    """The settings that `fit` found, beside the job as it was given."""

    choice: Choice
    """The answer. If nothing fits, the least that is possible."""
    optimistic: bool
    vary: Sequence[str] = ()
    alternatives: Sequence[Choice] = ()
    most: Any = None
    """When the most of a scale was asked for: its value in the answer."""
    next_step: Choice | None = None
    """The value after `most`, replayed; or where replays are dear, one within 1% of it that does not fit."""
    exhaustive: bool = True
    """False if the limit on replays, or a failure, left better settings untried."""
    next_failure: Failure | None = None
    """Why the value after `most` does not run. Memory alone might then allow more than `most`."""
    given_failure: Failure | None = None
    """Why the value that was given does not run. `original` is then the answer's estimate."""
    ranges: Mapping[str, ValueRange | None] = field(default_factory=dict)
    """The values that the user allowed for each name in `vary`."""
    evaluator: Evaluator | None = field(default=None, repr=False, compare=False)
    """The search's replays, which `safer` goes on from."""

    @property
    def best(self) -> Estimate:
        return self.choice.estimate

    @property
    def original(self) -> Estimate:
        return self.choice.original

    @property
    def has_original(self) -> bool:
        """False if the job as given fails, or has only a placeholder for the value. `original` is then `best`."""
        return not self.given_failure and not (self.choice.changes and self.original is self.best)

    @property
    def replays_are_dear(self) -> bool:
        """Whether the search predicted, and replayed only to confirm. `cards` then come without replays."""
        return self.evaluator is not None and self.evaluator.is_dear

    @property
    def fits(self) -> bool:
        return self.best.fits(optimistic=self.optimistic)

    @cached_property
    def safer(self) -> Fit | None:
        """The same search with room left for a desktop, if this answer holds only on an idle card."""
        job = self.choice.given or self.original.job
        size = self.best.need.likely if self.optimistic else self.best.need.high
        if not (self.fits and leaves_no_room_for_a_desktop(job, size)):
            return None
        if (job.settings.device.memory or 0) <= DESKTOP_BYTES:
            return None
        evaluator = self.evaluator or Evaluator(job, optimistic=self.optimistic)
        return _search(evaluator.sharing(DESKTOP_BYTES), self.ranges or dict.fromkeys(self.vary), 0)

    @cached_property
    def cards(self) -> list[Device]:
        """The catalogue's cards that would hold the job unchanged, smallest first."""
        find = cards_large_enough if self.replays_are_dear else cards_that_hold
        return find(self.original, optimistic=self.optimistic) if self.has_original else []

    @cached_property
    def notes(self) -> list[str]:
        """What the runtime has to say of the answer; and if that cuts the resolution, what would run the full size."""
        if self.original.lower_bound:
            return []
        job, changes = self.choice.given or self.original.job, self.choice.changes
        notes = list(job.runtime.remarks(job.model, self.best.job.settings, fits=self.fits))
        shrunk = self.vary == ("input",) and self.has_original and not self.original.fits(optimistic=self.optimistic)
        if shrunk or any(change.harm is Harm.RESOLUTION for change in changes):

            def turning(knob: str) -> Fit:
                return _search(self.evaluator or Evaluator(job, optimistic=self.optimistic), {knob: None}, 0)

            notes += full_size_notes(job, turning, optimistic=self.optimistic)
        return notes

    def write(self, path: str | os.PathLike[str], *, force: bool = False) -> list[Path]:
        """Save the model's own files with only the changed values touched, and return their paths.

        Darknet and Caffe keep settings in a file, and an ONNX model is saved with its `tiling`. For the rest, and for
        what no file holds, use `choice.instructions`.
        """
        if not self.fits:
            raise FileError(path, "was not written, because nothing fits")
        job = self.best.job
        return job.runtime.write(job.model, job.settings, Path(path), force=force)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "fits": self.fits,
            "budget_bytes": self.best.budget_bytes,
            "optimistic": self.optimistic,
            "vary": list(self.vary),
            "exhaustive": self.exhaustive,
            **self.choice.to_dict(),
            "alternatives": [choice.to_dict() for choice in self.alternatives],
            "most": plain(self.most),
            "next_step": self.next_step and self.next_step.to_dict(),
            "next_failure": self.next_failure and plain(self.next_failure._asdict()),
            "given_failure": self.given_failure and plain(self.given_failure._asdict()),
            "safer": self.safer and self.safer._safer_dict(),
            "notes": self.notes,
            "cards": [card.name for card in self.cards],
            "best": self.best.to_dict(),
            "original": self.original.to_dict(),
        }

    def _safer_dict(self) -> dict[str, Any]:
        return {"fits": self.fits, "in_use_bytes": DESKTOP_BYTES, "most": plain(self.most), **self.choice.to_dict()}


def fit(
    model: object,
    *,
    vary: str | Sequence[str] | None = None,
    optimistic: bool = False,
    **settings: Unpack[JobSettings],
) -> Fit:
    """Find settings that fit `budget`, or the card named as `device`. The other keywords are `estimate`'s.

    With no `vary`, the least harmful change that fits. `vary` naming one of the runtime's scales, such as 'batch'
    or 'input', gives the most of it that fits; naming other knobs, or several, turns only those. A name may have a
    range, as in 'batch=8..256'.
    "Fits" means that the top of the range is inside the budget, or if `optimistic` the likely figure.
    """
    job = prepare(model, **settings)
    if job.settings.budget is None:
        raise SettingError("fit needs a size to fit in; add --budget SIZE, or --device CARD (see `netfit devices`)")
    return fit_job(job, vary, optimistic=optimistic)


def fit_job(job: Job, vary: str | Sequence[str] | None, *, optimistic: bool = False) -> Fit:
    """`fit` for a job that has a budget."""
    return _search(Evaluator(job, optimistic=optimistic), parse_vary(vary), _ALTERNATIVES)


def _search(evaluator: Evaluator, ranges: Mapping[str, ValueRange | None], alternatives: int) -> Fit:
    """`alternatives` is how many of each kind to seek."""
    scales = evaluator.job.scales if ranges else {}
    scales |= {name: each.of_scale(scales[name]) for name, each in ranges.items() if each and name in scales}
    if len(ranges) == 1 and ranges.keys() <= scales.keys():
        answer = _most(evaluator, scales[next(iter(ranges))])
    else:
        answer = _among_knobs(evaluator, ranges, scales, alternatives)
    return replace(answer, ranges=ranges, evaluator=evaluator)


def _among_knobs(
    evaluator: Evaluator, ranges: Mapping[str, ValueRange | None], scales: Mapping[str, Scale], alternatives: int
) -> Fit:
    job, optimistic, names = evaluator.job, evaluator.optimistic, tuple(ranges)
    original = evaluator.estimate({})
    if original.lower_bound or (not names and original.fits(optimistic=optimistic)):
        return Fit(Choice((), original, original), optimistic, names)
    knobs = {knob.name: knob for knob in job.runtime.knobs(job.model, job.settings)}
    for name in names:
        if name not in knobs and name not in scales:
            offer = every_choice(name, [*scales, *knobs])
            raise SettingError(f"vary: {name!r} cannot be varied for this model and mode. {offer}")
    knobs |= {name: each.of_knob(knobs[name]) for name, each in ranges.items() if each and name in knobs}
    chosen = [knob for knob in knobs.values() if not names or knob.name in names]
    chosen += [_as_knob(scales[name]) for name in names if name not in knobs]
    return _least_harm(original, evaluator, chosen, names, alternatives)


def _as_knob(scale: Scale) -> Knob:
    """A scale's smaller values, for a search among several names. The runtime has not said what they cost."""
    if scale.value is None:
        raise SettingError(f"vary: {scale.name} has no present value to start from; vary it alone")
    smaller = scale.values[: bisect.bisect_left(scale.values, scale.size(scale.value), key=scale.size)]
    values = thinned(smaller, _STEPS_OF_A_SCALE)[::-1]
    steps = [smaller_step(scale, value, Harm.RECIPE, f"less {scale.name}") for value in values]
    return Knob(scale.name, scale.value, steps, ordered=True)


def _most(evaluator: Evaluator, scale: Scale) -> Fit:
    job, search = evaluator.job, ScaleSearch(evaluator, scale)
    given, refusal = (None, None) if scale.value is None else _as_given(evaluator)
    if given and given.lower_bound:
        return Fit(Choice((), given, given), evaluator.optimistic, (scale.name,))
    position, fits, exhaustive = search.most()
    most, best = scale.values[position], evaluator.estimate(scale.changes(scale.values[position]))

    def choice(value: Any, estimate: Estimate) -> Choice:
        changes = [Change(scale.name, scale.value, value)] if value != scale.value else []
        return Choice(changes, estimate, given or best, job)

    next_step = next_failure = None
    has_next = position + 1 < len(scale.values) and not (evaluator.is_second_search and evaluator.is_dear)
    above = search.above(position) if evaluator.is_dear else position + 1
    if fits and has_next and not (next_failure := search.failure(above)):
        value = scale.values[above]
        next_step = choice(value, evaluator.estimate(scale.changes(value)))
    return Fit(
        choice(most, best),
        evaluator.optimistic,
        (scale.name,),
        most=most,
        next_step=next_step,
        exhaustive=exhaustive and not next_failure,
        next_failure=next_failure,
        given_failure=Failure(scale.value, refusal) if refusal else None,
    )


def _as_given(evaluator: Evaluator) -> tuple[Estimate | None, str]:
    """The job's estimate, or why it does not run."""
    try:
        estimate = evaluator.estimate({})
    except NetfitError as error:
        return None, str(error)
    return None if estimate.replay.failure else estimate, estimate.replay.failure


def _least_harm(original: Estimate, evaluator: Evaluator, knobs: list[Knob], names: Sequence[str], most: int) -> Fit:
    search = (
        PredictedSearch(evaluator, knobs, refines=bool(most)) if evaluator.is_dear else KnobSearch(evaluator, knobs)
    )

    def choice(point: Point) -> Choice:
        changes = [
            Change(knob.name, knob.value, step.value, step.harm, step.cost) for knob, step in search.steps(point)
        ]
        return Choice(changes, evaluator.estimate(search.changes(point)), original)

    best = search.best()
    others = search.alternatives(best, most) if best is not None and most else []
    answer = choice(search.least_memory() if best is None else best)
    return Fit(answer, evaluator.optimistic, names, [choice(point) for point in others], exhaustive=search.exhaustive)
