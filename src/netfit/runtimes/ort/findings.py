"""Why a session needs what it does. Advice names only options that a replay shows to help."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from netfit.formats import Model
from netfit.memory import Category, Phase, Timeline, Trace
from netfit.memory.heap import FIRST_THRESHOLD
from netfit.runtimes import Finding
from netfit.runtimes.ort.options import AS_REQUESTED, LEVELS, NO_PACKING, OrtSettings
from netfit.runtimes.ort.process import HostProcess
from netfit.runtimes.ort.session import SessionReplay
from netfit.runtimes.serving import MMAP_THRESHOLD, requests_finding
from netfit.units import MIB, format_names, format_size, format_value

_NOTABLE = 0.03
"""The share of the peak below which a finding is left out."""


class Findings:
    """Iterating over it gives the findings of one replay."""

    def __init__(self, model: Model[Any], session: SessionReplay, timeline: Timeline) -> None:
        self._model, self._session, self._timeline = model, session, timeline
        self._load, self._first = timeline.phases[Phase.LOAD], timeline.phases[Phase.FIRST_RUN]

    def __iter__(self) -> Iterator[Finding]:
        least = max(_NOTABLE * self._timeline.peak.likely, MIB)
        load_slack = self._timeline.categories_at(self._load.end_moment)[Category.SLACK]
        ends = [self._timeline.process[moment] for moment in self._session.run_ends]
        on_cpu = not self._session.settings.device.is_gpu
        if on_cpu and self._load.peak.process - self._load.held.process >= least:
            yield self._load_peak()
        if load_slack >= least:
            yield self._heap_holes(load_slack) if on_cpu else self._arena_rounding(load_slack)
        if (jump := self._jump()) >= least:
            yield self._second_run(jump)
        if ends[-1] - ends[0] >= least:
            yield self._shape_growth(ends)
        if (requests := self._session.options.concurrency or 1) > 1:
            one = self._replayed(self._session.settings.changed({"concurrency": None}))
            yield requests_finding(requests, self._timeline.peak.likely - one.peak.likely)
        replaceable = sum(
            weight.size for weight in self._session.programs[0].graph.loaded_weights() if not weight.constant
        )
        if replaceable >= least:
            message = (
                f"{format_size(replaceable)} of weights are also listed as inputs of the graph, "
                "so ONNX Runtime neither folds, packs nor re-lays them out: it loads in less memory and runs slower."
            )
            yield Finding("weights-as-inputs", message, replaceable)

    def _replayed(self, settings: OrtSettings) -> Timeline:
        return Timeline(SessionReplay(self._model, settings, self._session.observed).trace)

    def _load_peak(self) -> Finding:
        timeline, load = self._timeline, self._load
        held: Counter[str] = Counter()
        for buffer in timeline.live_at(load.peak_moment):
            if buffer.category in (Category.WEIGHTS, Category.WORKSPACE):
                held[buffer.label] += buffer.size
        stored = sum(tensor.nbytes for tensor in self._session.source.weights.values())
        growth, spike = load.peak.process - timeline.baseline_bytes, load.peak.process - load.held.process
        parts = format_names(f"{label} {format_size(size)}" for label, size in held.most_common(3))
        message = (
            f"Creating the session takes {format_size(growth)} for {format_size(stored)} of weights, and then gives "
            f"{format_size(spike)} back. New forms of a weight are made while the old are still held: {parts}."
        )
        cures = [("graph_optimization_level", LEVELS[2]), (NO_PACKING, True)]
        advice = self._advice(cures, Phase.LOAD)
        return Finding("load-peak", message, spike, advice, replaces=["load-peak"])

    def _heap_holes(self, slack: int) -> Finding:
        events = self._session.programs[0].loading
        graph = self._session.programs[0].graph
        live = sum(weight.size for weight in graph.loaded_weights() if weight not in graph.loading.unread)
        ends = [
            slack,
            *(
                max(HostProcess(Trace(), 0, self._session.options.malloc, odds=odds).load(events) - live, 0)
                for odds in (0, 1)
            ),
        ]
        message = (
            f"Loading leaves {format_size(slack)} of freed copies of the weights in the heap, "
            "which malloc does not return to the system."
        )
        if max(ends) - min(ends) > _NOTABLE * self._timeline.peak.likely:
            message += f" By chance it can be anything from {format_size(min(ends))} to {format_size(max(ends))}."
        advice = self._advice([(MMAP_THRESHOLD, FIRST_THRESHOLD)])
        advice += " It is an environment variable of glibc." * bool(advice)
        return Finding("load-leftovers", message, slack, advice)

    def _arena_rounding(self, slack: int) -> Finding:
        message = (
            f"The arena doubles as it grows, so it holds {format_size(slack)} more than the weights after loading."
        )
        advice = self._advice([("arena_extend_strategy", AS_REQUESTED)])
        return Finding("arena-doubling", message, slack, advice)

    def _jump(self) -> int:
        """How far later runs of the first input peak above its first run."""
        later = self._timeline.process[self._first.end_moment : self._session.run_ends[0] + 1]
        return max(later) - self._first.peak.process

    def _second_run(self, jump: int) -> Finding:
        session = self._session
        pattern = max(session.runner.patterns.values(), key=lambda pattern: pattern.size, default=None)
        if session.arena is None:
            cause = "Without an arena, freed tensors leave holes in the heap that later ones just fail to fit"
        elif pattern:
            cause = (
                f"From the second run, the memory pattern asks the arena for one block of {format_size(pattern.size)}"
                f"{' for each request' * (len(session.lanes) > 1)}, beside the regions that the first run left"
            )
        else:
            cause = "Later runs place their tensors in parts of the arena that the first did not touch"
        message = f"Later runs take {format_size(jump)} more than the first. {cause}."
        cures = [("enable_mem_pattern", False), ("enable_cpu_mem_arena", True)]
        advice = self._advice(cures) or "Test with several runs, not one."
        return Finding("second-run-jump", message, jump, advice, replaces=["later-growth"])

    def _shape_growth(self, ends: Sequence[int]) -> Finding:
        programs = self._session.programs
        steps = [
            (format_value(dict(program.inputs)), after - before)
            for program, before, after in zip(programs[1:], ends, ends[1:], strict=False)
            if after != before
        ]
        message = (
            f"The {len(programs) - 1} further input shapes add {format_size(ends[-1] - ends[0])}. "
            "A shape that no free block can hold makes the arena grow, and it gives nothing back."
        )
        cures = [("enable_mem_pattern", False), ("arena_extend_strategy", AS_REQUESTED)]
        advice = f"Run the largest input first, or pad inputs to a few sizes. {self._advice(cures)}".strip()
        return Finding("shape-growth", message, ends[-1] - ends[0], advice, steps, ["later-growth"])

    def _advice(self, cures: Sequence[tuple[str, Any]], phase: Phase | None = None) -> str:
        """The cures that lower the peak of `phase`, or of the whole process, by enough to mention."""

        def peak(timeline: Timeline) -> int:
            return timeline.phases[phase or timeline.peak_phase].peak.process

        settings, now, savings = self._session.settings, peak(self._timeline), []
        for name, value in cures:
            changed = settings.changed({name: value})
            saved = changed != settings and now - peak(self._replayed(changed))
            if saved >= _NOTABLE * now:
                savings.append(f"{name}={int(value) if isinstance(value, bool) else value} saves {format_size(saved)}")
        return f"Setting {'; '.join(savings)}." if savings else ""
