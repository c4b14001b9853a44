"""Memory over a range of one scale, split into a fixed part and a part that grows."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Unpack

from netfit.analysis.estimate import Estimate, plain
from netfit.analysis.fit import Fit
from netfit.analysis.job import JobSettings, prepare
from netfit.analysis.ranges import FORMS, ValueRange
from netfit.analysis.verdict import Verdict
from netfit.bounds import Bounded
from netfit.display import Displayable
from netfit.errors import NetfitError, SettingError, every_choice
from netfit.memory import Category
from netfit.runtimes import Scale
from netfit.runtimes.knobs import thinned

SCHEMA = 1
MOST_POINTS = 256
"""A longer range is thinned evenly to this many."""

_POINTS_AROUND_A_FIT = 12


class Point(NamedTuple):
    value: Any
    units: int
    """Samples, or input elements, in memory at once."""
    need: Bounded
    peak_bytes: int
    categories: dict[Category, int]
    verdict: Verdict | None


class Line(NamedTuple):
    """The least-squares line through the points."""

    fixed_bytes: int
    per_unit_bytes: int
    largest_error_bytes: int


@dataclass(frozen=True)
class Sweep(Displayable):
    """One job estimated at many values of one setting."""

    original: Estimate
    scale: str
    unit: str
    """What the growing part is counted for, such as 'sample', 'pixel' or 'thread'."""
    points: Sequence[Point]
    """From the least memory to the most."""

    @cached_property
    def line(self) -> Line | None:
        """None if the points all have as many units."""
        units = [point.units for point in self.points]
        needs = [point.need.low if self.original.lower_bound else point.need.likely for point in self.points]
        if len(set(units)) < 2:
            return None
        slope, fixed = statistics.linear_regression(units, needs)
        error = max(abs(fixed + slope * count - need) for count, need in zip(units, needs, strict=True))
        return Line(round(fixed), round(slope), round(error))

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            **self.original.job_dict(),
            "budget_bytes": self.original.budget_bytes,
            "lower_bound": self.original.lower_bound,
            "scale": self.scale,
            "unit": self.unit,
            **(self.line._asdict() if self.line else dict.fromkeys(Line._fields)),
            "points": [
                {
                    "value": plain(point.value),
                    "units": point.units,
                    "need_bytes": point.need.likely,
                    "need_range_bytes": [point.need.low, point.need.high],
                    "peak_bytes": point.peak_bytes,
                    "categories": plain(point.categories),
                    "verdict": plain(point.verdict),
                }
                for point in self.points
            ],
        }


def sweep(model: object, over: str, **settings: Unpack[JobSettings]) -> Sweep:
    """Estimate at each legal value of one scale. The other keywords are `estimate`'s.

    `over` is a range such as 'batch=1..64' or a list such as 'batch=1,2,4,8'. An input is given by its longest side.
    """
    name, equals, wanted = (part.strip() for part in str(over).partition("="))
    if not equals:
        raise SettingError(f"sweep: {over!r} gives no values; {FORMS}")
    job = prepare(model, **settings)
    scales = job.scales
    if name not in scales:
        raise SettingError(f"sweep: {name!r} cannot be swept for this model and mode. {every_choice(name, scales)}")
    scale = ValueRange.parse(wanted, "sweep").of_scale(scales[name])
    original = Estimate(job if scale.value is not None else job.changed(scale.changes(scale.values[0])))
    result = _sweep(original, scale, thinned(scale.values, MOST_POINTS))
    if not result.points:
        raise SettingError(f"sweep: {job.runtime.name} accepts none of {over} for this model; try other values")
    return result


def sweep_around(fit: Fit) -> Sweep | None:
    """A short sweep through a fit's answer, along the scale that it changed."""
    job = fit.best.job
    changed = [*fit.vary, *(change.knob for change in fit.choice.changes)]
    scales = job.runtime.scales(job.model, job.settings)
    scale = next((scale for name in changed for scale in scales if scale.name == name), next(iter(scales), None))
    if scale is None or not scale.has_value:
        return None
    here = scale.values.index(scale.value)
    points = max(min(_POINTS_AROUND_A_FIT, job.runtime.search_allowance(fit.best.replay)), 2)
    positions = sorted({*thinned(range(min(2 * here + 2, len(scale.values))), points), here})
    result = _sweep(fit.best, scale, [scale.values[position] for position in positions])
    return result if len(result.points) > 1 else None


def _sweep(original: Estimate, scale: Scale, values: Sequence[Any]) -> Sweep:
    points = []
    for value in values:
        try:
            job = original.job.changed(scale.changes(value))
            each = original if job.changes == original.job.changes else Estimate(job)
        except NetfitError:
            continue
        points.append(Point(value, scale.units(value), each.need, each.peak_bytes, each.categories, each.verdict))
    return Sweep(original, scale.name, _unit(scale), points)


def _unit(scale: Scale) -> str:
    if scale.samples:
        return "sample"
    if isinstance(scale.values[0], tuple):
        return "pixel" if len(scale.values[0]) == 2 else "input element"
    return scale.name.removesuffix("s")
