"""The settings that make a job fit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

from netfit.analysis.cards import cards_that_hold
from netfit.analysis.estimate import Estimate, plain
from netfit.analysis.evaluator import Evaluator
from netfit.analysis.job import JobSettings, prepare, split_names
from netfit.analysis.least_harm import KnobSearch, Point
from netfit.analysis.most import most_that_fits
from netfit.devices import Device
from netfit.display import Displayable
from netfit.errors import FileError, NetfitError, SettingError, suggestion
from netfit.files import write_files
from netfit.runtimes import Harm, Knob, Scale

SCHEMA = 1
_ALTERNATIVES = 3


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

    @property
    def saving_bytes(self) -> int:
        """Negative where the choice uses more."""
        return self.original.need.likely - self.estimate.need.likely

    @property
    def instructions(self) -> list[str]:
        """The lines of configuration, flags or code that make these changes in the real runtime."""
        job = self.original.job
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
    """The value after `most`, replayed."""
    exhaustive: bool = True
    """False if the limit on replays left better settings untried."""

    @property
    def best(self) -> Estimate:
        return self.choice.estimate

    @property
    def original(self) -> Estimate:
        return self.choice.original

    @property
    def fits(self) -> bool:
        return self.best.fits(optimistic=self.optimistic)

    @cached_property
    def cards(self) -> list[Device]:
        """The catalogue's cards that would hold the job unchanged, smallest first."""
        return cards_that_hold(self.original, optimistic=self.optimistic)

    def write(self, path: str | os.PathLike[str], *, force: bool = False) -> list[Path]:
        """Save the model's own files with only the changed values touched, and return their paths.

        Only Darknet and Caffe keep settings in a file. For the others nothing is saved; use `choice.instructions`.
        """
        if not self.fits:
            raise FileError(path, "was not written, because nothing fits")
        job = self.best.job
        files = job.runtime.rewrite(job.model, job.settings, Path(path))
        write_files(files, force=force)
        return list(files)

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
            "cards": [card.name for card in self.cards],
            "best": self.best.to_dict(),
            "original": self.original.to_dict(),
        }


def fit(
    model: object,
    *,
    vary: str | Sequence[str] | None = None,
    optimistic: bool = False,
    **settings: Unpack[JobSettings],
) -> Fit:
    """Find settings that fit `budget`, or the card named as `device`. The other keywords are `estimate`'s.

    With no `vary`, the least harmful change that fits. `vary` naming one scale, such as 'batch', 'input' or
    'subdivisions', gives the most of it that fits; naming other knobs, or several, turns only those.
    "Fits" means that the top of the range is inside the budget, or if `optimistic` the likely figure.
    """
    job = prepare(model, **settings)
    if job.settings.budget is None:
        raise SettingError("fit needs a size to fit in; add --budget SIZE, or --device CARD (see `netfit devices`)")
    original = Estimate(job)
    evaluator = Evaluator(job, optimistic=optimistic)
    names = split_names(vary)
    if original.lower_bound or (not names and original.fits(optimistic=optimistic)):
        return Fit(Choice((), original, original), optimistic, names)
    scales = {scale.name: scale for scale in job.runtime.scales(job.model, job.settings)} if names else {}
    if len(names) == 1 and names[0] in scales:
        return _most(original, evaluator, scales[names[0]])
    knobs = job.runtime.knobs(job.model, job.settings)
    known = [*scales, *(knob.name for knob in knobs)]
    for name in names:
        if name not in known:
            raise SettingError(f"vary: {name!r} cannot be varied for this model and mode. {suggestion(name, known)}")
    return _least_harm(original, evaluator, [knob for knob in knobs if not names or knob.name in names], names)


def _most(original: Estimate, evaluator: Evaluator, scale: Scale) -> Fit:
    def choice(position: int) -> Choice:
        value = scale.values[position]
        changes = [Change(scale.name, scale.value, value)] if value != scale.value else []
        return Choice(changes, Estimate(original.job.changed(scale.changes(value))), original)

    position, fits, exhaustive = most_that_fits(evaluator, scale)
    if position is None:
        raise SettingError(f"vary: {original.job.runtime.name} accepts no other {scale.name} for this model")
    next_step = None
    if fits and position + 1 < len(scale.values):
        with contextlib.suppress(NetfitError):
            next_step = choice(position + 1)
    most = scale.values[position]
    return Fit(choice(position), evaluator.optimistic, (scale.name,), (), most, next_step, exhaustive)


def _least_harm(original: Estimate, evaluator: Evaluator, knobs: Sequence[Knob], names: Sequence[str]) -> Fit:
    search = KnobSearch(evaluator, knobs)

    def choice(point: Point) -> Choice:
        changes = [
            Change(knob.name, knob.value, step.value, step.harm, step.cost) for knob, step in search.steps(point)
        ]
        return Choice(changes, Estimate(original.job.changed(search.changes(point))), original)

    best = search.best()
    others = [] if best is None else search.alternatives(best, _ALTERNATIVES)
    answer = choice(search.least_memory() if best is None else best)
    return Fit(answer, evaluator.optimistic, names, [choice(point) for point in others], exhaustive=search.exhaustive)
