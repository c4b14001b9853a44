"""Models, runtimes or cards side by side."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from netfit.analysis.estimate import Estimate, finding_dict
from netfit.analysis.job import load_for, prepare, split_names
from netfit.display import Displayable
from netfit.errors import SettingError
from netfit.formats import Model
from netfit.memory import Category
from netfit.runtimes import Finding, Runtime, find_runtime
from netfit.units import format_names, format_size

SCHEMA = 1
_SAME = 0.01
"""Peaks closer than this share are about the same."""


@dataclass(frozen=True)
class Comparison(Displayable):
    """Several estimates, and why they differ."""

    estimates: Sequence[Estimate]
    """In the order given."""

    @cached_property
    def labels(self) -> list[str]:
        """A distinct name for each estimate: those of its model, its runtime and its device that set it apart."""
        jobs = [each.job for each in self.estimates]
        models = [job.model.name for job in jobs]
        columns = [models, [job.runtime.name for job in jobs], [job.settings.device.name for job in jobs]]
        differing = [column for column in columns if len(set(column)) > 1] or [models]
        labels = [" on ".join(names) for names in zip(*differing, strict=True)]
        repeats = Counter(labels)
        return [f"{label} ({place})" if repeats[label] > 1 else label for place, label in enumerate(labels, 1)]

    @cached_property
    def findings(self) -> list[Finding]:
        """Why the first differs from each of the others, largest difference first."""
        first, *others = zip(self.labels, self.estimates, strict=True)
        return sorted((_difference(first, other) for other in others), key=lambda finding: -finding.bytes)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "labels": self.labels,
            "findings": [finding_dict(finding) for finding in self.findings],
            "estimates": [estimate.to_dict() for estimate in self.estimates],
        }


def compare(models: Iterable[object], **settings: Any) -> Comparison:
    """Estimate each model under the same settings, which are `estimate`'s.

    `runtime` may be a list, or names joined by commas, to set each model's runtimes side by side. An option then goes
    to the runtimes that have it. So may `device`, to compare cards; with none, all use the first that they share.
    """
    several = isinstance(models, Iterable) and not isinstance(models, str | os.PathLike) and not callable(models)
    runtimes = _runtimes(settings.pop("runtime", None))
    formats = [runtime.formats[0] for runtime in runtimes if runtime]
    mode = settings.get("mode", "infer")
    pairs = [
        load_for(source, runtime, mode, formats) for source in (models if several else [models]) for runtime in runtimes
    ]
    devices = _devices(settings.pop("device", None))
    if not devices:
        common = (kind for _, first in pairs[:1] for kind in first.devices)
        devices = [next((kind for kind in common if all(kind in runtime.devices for _, runtime in pairs)), None)]
    if len(pairs) * len(devices) < 2:
        raise SettingError("compare needs two or more models, or one model and several runtimes or devices")
    given = settings.pop("options", None)
    jobs = [
        prepare(model, runtime=runtime.name, device=device, options=_options_for(runtime, given, pairs), **settings)
        for model, runtime in pairs
        for device in devices
    ]
    return Comparison([Estimate(job) for job in jobs])


def _runtimes(named: object) -> Sequence[Runtime[Any, Any] | None]:
    """None stands for each model's own."""
    names = split_names(named)
    return [find_runtime(name) for name in names] if names else [None]


def _devices(named: object) -> list[Any]:
    """Text is split at commas, unless it names a file."""
    items = [] if named is None else named if isinstance(named, list | tuple) else [named]
    lists = (split_names(item) if isinstance(item, str) and not os.path.exists(item) else [item] for item in items)
    return [device for devices in lists for device in devices]


def _options_for(runtime: Runtime[Any, Any], given: Any, pairs: Sequence[tuple[Model[Any], Runtime[Any, Any]]]) -> Any:
    """All but the options that only other runtimes have; one that none has stays, to be refused."""
    if not isinstance(given, Mapping):
        return given
    foreign = {name for _, other in pairs for name in other.options.help()} - set(runtime.options.help())
    return {name: value for name, value in given.items() if name not in foreign}


def _difference(one: tuple[str, Estimate], other: tuple[str, Estimate]) -> Finding:
    (less_name, less), (more_name, more) = sorted((one, other), key=lambda each: each[1].peak_bytes)
    gap = more.peak_bytes - less.peak_bytes
    if less.lower_bound or more.lower_bound:
        return Finding("not-comparable", f"{more_name} and {less_name} cannot be ranked: part is unknown.", 0)
    if gap <= _SAME * more.peak_bytes:
        return Finding("about-the-same", f"{more_name} and {less_name} need about the same.", gap)
    changes = {category: more.categories[category] - less.categories[category] for category in Category}
    largest = max(changes.values())
    ranked = sorted(changes, key=lambda category: -changes[category])
    causes, offsets = (
        format_names(
            f"{category} ({format_size(more.categories[category])} against {format_size(less.categories[category])})"
            for category in ranked
            if sign * changes[category] >= largest / 5
        )
        for sign in (1, -1)
    )
    fewer = less.replay.parameters / max(more.replay.parameters, 1)
    surprise = more.replay.parameters > 0 and fewer >= 1.5
    if surprise:
        times = f"{fewer:.0f}" if fewer >= 10 else f"{fewer:.1f}"
        claim = f"has {times}x fewer weights than {less_name} and still needs {format_size(gap)} more"
    else:
        claim = f"needs {format_size(gap)} more than {less_name}"
    message = f"{more_name} {claim}, because of {causes}." + (f" It saves on {offsets}." if offsets else "")
    return Finding("fewer-weights-more-memory" if surprise else "needs-more", message, gap)
