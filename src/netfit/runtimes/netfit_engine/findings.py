"""What the plan gives up for its budget, and how little it could run in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from netfit.formats import Model
from netfit.runtimes import Finding, Settings
from netfit.runtimes.netfit_engine.options import EngineOptions
from netfit.runtimes.netfit_engine.planned import Planned, plan_for
from netfit.units import format_size

_MORE = "A larger budget would be faster."


def findings(model: Model[Any], settings: Settings[EngineOptions], planned: Planned) -> Iterator[Finding]:
    plan = planned.plan
    if note := plan.slicing_note():
        yield Finding("slices", note, plan.parts.arena * (plan.batch - plan.samples) // plan.samples)
    if note := plan.banding_note():
        saved = max(max(plan.storages.live) - plan.parts.arena, 0)
        yield Finding("bands", f"{note} That saves {format_size(saved)}, and no row is computed twice.", saved)
    if note := plan.streaming_note():
        yield Finding("streamed-weights", note, plan.streamed_bytes, _MORE)
    if note := plan.fallback_note():
        wanted = max(each.wanted.workspace(plan.request.workers) for each in plan.fallbacks)
        yield Finding("workspace-fallback", note, wanted, _MORE)
    size, bound = format_size(plan.packing.size), format_size(plan.packing.lower_bound)
    message = f"Tensors share one arena of {size}, taken at load; no packing of them is under {bound}."
    yield Finding("arena", message, plan.parts.arena, replaces=("first-run-growth", "load-peak", "slack"))
    least = plan_for(model, replace(settings, budget=1))
    need = least.outside_bytes + max(each.peak_bytes for each in least.plans)
    if (saving := planned.outside_bytes + plan.peak_bytes - need) > 0:
        message = f"A slower plan runs the whole process in {format_size(need)}."
        yield Finding("least-budget", message, saving, "The planner picks the fastest that fits --budget.")
