"""How much memory one job needs."""

from __future__ import annotations

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from netfit.analysis.caveats import verdict_caveats
from netfit.analysis.effects import options_without_effect
from netfit.analysis.findings import collect_findings
from netfit.analysis.job import Job, Size, prepare
from netfit.analysis.verdict import Verdict, judge
from netfit.bounds import Bounded
from netfit.collector import collector_paused
from netfit.devices import Device
from netfit.display import Displayable
from netfit.memory import Category, Timeline
from netfit.runtimes import Finding
from netfit.units import format_value

SCHEMA = 1


class Estimate(Displayable):
    """One replay and all that is read from it. Sizes are in bytes; `to_dict` gives the JSON."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.replay = job.runtime.replay(job.model, job.settings)
        self.timeline = Timeline(self.replay.trace)

    def judged_as(self, job: Job) -> Estimate:
        """The same replay, for a job that differs only in the memory that it may use."""
        other = Estimate.__new__(Estimate)
        other.job, other.replay, other.timeline = job, self.replay, self.timeline
        return other

    @cached_property
    def peak(self) -> Bounded:
        """The highest process figure of any phase, with its range."""
        return self._widened(self.timeline.peak)

    @cached_property
    def need(self) -> Bounded:
        """The least it can run in: the peak, unless the runtime gives memory back under pressure."""
        return self._widened(self.replay.least(self.timeline)) if self.replay.least else self.peak

    @property
    def peak_bytes(self) -> int:
        return self.peak.likely

    @property
    def range_bytes(self) -> tuple[int, int]:
        return self.peak.low, self.peak.high

    @property
    def budget_bytes(self) -> int | None:
        """The budget, or the card's memory, less what is in use."""
        return self.job.settings.budget

    @property
    def lower_bound(self) -> bool:
        """True if something could not be counted, so that every total is only a lower bound."""
        return bool(self.replay.unknown)

    @property
    def verdict(self) -> Verdict | None:
        """None without a card or a budget."""
        return None if self.budget_bytes is None else judge(self.need, self.budget_bytes, lower_bound=self.lower_bound)

    def fits(self, *, optimistic: bool = False) -> bool:
        """Whether the top of the range, or if `optimistic` the likely figure, is inside the budget."""
        if self.budget_bytes is None or self.lower_bound:
            return False
        return (self.need.likely if optimistic else self.need.high) <= self.budget_bytes

    @cached_property
    def categories(self) -> dict[Category, int]:
        """The peak, split so that the parts add up to it."""
        return self.timeline.peak_categories()

    @cached_property
    def lines(self) -> dict[str, dict[Category, int]]:
        """For a script: what is alive at the peak, by the `file:line` that allocated it, largest first."""
        sizes: dict[str, Counter[Category]] = defaultdict(Counter)
        for buffer in self.timeline.live_at(self.timeline.peak_moment):
            if buffer.site:
                sizes[buffer.site][buffer.category] += buffer.size
        ranked = sorted(sizes.items(), key=lambda each: -each[1].total())
        return {site: dict(parts.most_common()) for site, parts in ranked}

    @cached_property
    def host(self) -> Timeline | None:
        """The host's memory beside a GPU, where the runtime model has any."""
        trace = self.replay.trace
        return Timeline(trace, host=True) if any(buffer.pool.host for buffer in trace.buffers) else None

    @cached_property
    def findings(self) -> list[Finding]:
        """Why it needs what it does, largest first."""
        return collect_findings(self.replay, self.timeline)

    @cached_property
    def caveats(self) -> list[str]:
        """What must be read with the verdict: what it takes for granted, and where a figure can stray far."""
        own = self.replay.caveats(self.timeline) if self.replay.caveats else ()
        return [*verdict_caveats(self.job, self.timeline, self.need, self.verdict), *own]

    @cached_property
    def without_effect(self) -> dict[str, str]:
        """The options that change nothing here, each with the reason if one is known."""
        return options_without_effect(self.job, self.replay)

    @property
    def warnings(self) -> list[str]:
        """Sentences about the file and the settings."""
        options = self.settings_dict()["options"]
        idle = [
            f"{name}={format_value(options[name])} has no effect on this estimate{f': {why}' if why else ''}."
            for name, why in self.without_effect.items()
            if name in self.job.given and name in options
        ]
        device = self.job.settings.device
        note = [f"{device.name}: {device.note}"] if device.note else []
        return list(dict.fromkeys([*self.job.model.warnings, *self.replay.warnings, *idle, *note]))

    def _widened(self, size: Bounded) -> Bounded:
        below, above = self.replay.tolerance
        growth = max(size.likely - self.timeline.baseline_bytes, 0)
        low = min(size.low, _certain_bytes(self.timeline)) if self.lower_bound else size.low
        return replace(size, low=max(low - round(below * growth), 0), high=size.high + round(above * growth))

    @collector_paused()
    def to_dict(self) -> dict[str, Any]:
        replay, layer_bytes = self.replay, self.timeline.layer_bytes
        return {
            "schema": SCHEMA,
            **self.job_dict(),
            "baseline_bytes": self.timeline.baseline_bytes,
            "phases": _phases_dict(self.timeline),
            "peak_bytes": self.peak_bytes,
            "range_bytes": list(self.range_bytes),
            "need_bytes": self.need.likely,
            "need_range_bytes": [self.need.low, self.need.high],
            "lower_bound": self.lower_bound,
            "budget_bytes": self.budget_bytes,
            "in_use_bytes": self.job.settings.device.in_use,
            "verdict": self.verdict and self.verdict.value,
            "host": self.host and {"peak_bytes": self.host.peak.likely, "phases": _phases_dict(self.host)},
            "layers": [
                {
                    "name": layer.name,
                    "kind": layer.kind,
                    "shape": None if layer.shape is None else list(layer.shape),
                    "parameters": layer.parameters,
                    "flops": layer.flops,
                    "bytes": {str(category): size for category, size in layer_bytes.get(index, {}).items()},
                }
                for index, layer in enumerate(replay.layers)
            ],
            "lines": [
                {"line": site, "bytes": sum(parts.values()), "categories": plain(parts)}
                for site, parts in self.lines.items()
            ],
            "runtime_figures": plain(replay.figures),
            "findings": [finding_dict(finding) for finding in self.findings],
            "basis": {"exact": [*replay.exact], "modelled": [*replay.modelled], "unknown": [*replay.unknown]},
            "warnings": self.warnings,
            "caveats": self.caveats,
            "without_effect": list(self.without_effect),
        }

    def job_dict(self) -> dict[str, Any]:
        """What was estimated: the model, the runtime, the device and the settings."""
        model = self.job.model
        return {
            "model": {"name": model.name, "format": model.format, "parameters": self.replay.parameters},
            "runtime": self.job.runtime.name,
            "device": self.job.settings.device.name,
            "settings": self.settings_dict(),
        }

    def settings_dict(self) -> dict[str, Any]:
        """What was assumed, as keywords that `estimate` takes back."""
        settings = self.job.settings
        context = {} if settings.device.context is None else {"context": settings.device.context}
        return {
            "mode": settings.mode,
            "batch": settings.batch,
            "input": plain(settings.input),
            "precision": settings.precision,
            "optimizer": settings.optimizer,
            "options": plain({**settings.options.to_dict(), **context}),
        }


def estimate(
    model: object,
    *,
    runtime: str | None = None,
    device: str | os.PathLike[str] | Device | None = None,
    mode: str | None = "infer",
    batch: int | None = None,
    input: object = None,
    precision: str | None = None,
    optimizer: object = None,
    options: Mapping[str, Any] | None = None,
    budget: Size | None = None,
    in_use: Size | None = None,
) -> Estimate:
    """Replay what `runtime` allocates for `model`, without running it.

    `model` is a path, `zoo:NAME`, `torchvision:NAME`, `timm:NAME`, `hf:REPO`, `file.py:factory`, a
    `torch.nn.Module` or a `Script`. A setting left out takes the model's or the runtime's default. `mode=None` takes
    what the file is for: training for a solver file, otherwise inference. A card or a `budget`, less `in_use`, gives a
    verdict.
    """
    job = prepare(
        model,
        runtime=runtime,
        device=device,
        mode=mode,
        batch=batch,
        input=input,
        precision=precision,
        optimizer=optimizer,
        options=options,
        budget=budget,
        in_use=in_use,
    )
    return Estimate(job)


def finding_dict(finding: Finding) -> dict[str, Any]:
    return {
        "id": finding.id,
        "message": finding.message,
        "bytes": finding.bytes,
        "advice": finding.advice,
        "steps": [{"label": label, "bytes": size} for label, size in finding.steps],
    }


def plain(value: Any) -> Any:
    """A value as JSON holds it. An object such as a user's loss function is given by its name."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _certain_bytes(timeline: Timeline) -> int:
    """The peak of the buffers at their least. Slack is left out, since what could not be counted might fill it."""
    changes = (
        buffer.low if change > 0 else -buffer.low
        for _, buffer, change in timeline.changes()
        if buffer.category is not Category.SLACK
    )
    return max(itertools.accumulate(changes, initial=0))


def _phases_dict(timeline: Timeline) -> dict[str, Any]:
    return {
        phase.value: {
            "peak": use.peak._asdict(),
            "held": use.held._asdict(),
            "categories": plain(timeline.peak_categories(phase)),
        }
        for phase, use in timeline.phases.items()
    }
