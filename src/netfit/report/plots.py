"""Charts of a timeline and of a sweep."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from netfit.analysis.estimate import Estimate
from netfit.analysis.sweep import Sweep
from netfit.memory import Category, Phase, Timeline
from netfit.memory.trace import EmptyCache
from netfit.report import wording
from netfit.report.chart import Band, Chart, Series
from netfit.units import format_size, format_value

_POINTS = 600
_LEAST_PHASE = 0.17
"""The least share of the width that a phase gets, so that its name can be read on a phone."""
_TICK_GAP = 0.24


def timeline_chart(estimate: Estimate) -> Chart:
    """Memory over the order of events. Where events outnumber points, each point is the highest of its stretch."""
    timeline = estimate.timeline
    spans = {phase: timeline.trace.phase_span(phase) for phase in Phase}
    total = len(timeline.trace.events)
    bands: list[Band] = []
    places: list[tuple[float, int, Phase]] = []
    for phase, span in spans.items():
        start = bands[-1].end if bands else 0.0
        width = _LEAST_PHASE + (1 - len(Phase) * _LEAST_PHASE) * (len(span) / total if total else 1 / len(Phase))
        bands.append(Band(wording.PHASES[phase], start, start + width))
        moments = list(_highest_moments(timeline, span, round(width * _POINTS)))
        places += [(start + width * index / len(moments), moment, phase) for index, moment in enumerate(moments)]
    sizes = timeline.categories_over({moment for _, moment, _ in places})
    series = [Series(category, category, [sizes[moment][category] for _, moment, _ in places]) for category in Category]
    return Chart(
        title=f"Memory over time by category, peaking at {format_size(estimate.peak_bytes)}",
        xs=[x for x, _, _ in places],
        series=sorted((each for each in series if any(each.values)), key=lambda each: each.name != Category.OVERHEAD),
        notes=[_note(estimate, moment, phase) for _, moment, phase in places],
        stacked=True,
        bands=bands,
        budget=estimate.budget_bytes,
    )


def _highest_moments(timeline: Timeline, events: range, most: int) -> Iterator[int]:
    """The highest moment of each of `most` stretches, then the phase's end, so that what stays is drawn."""
    count = min(len(events), most)
    edges = [events.start + 1 + len(events) * index // count for index in range(count + 1)] if count else []
    for first, last in itertools.pairwise(edges):
        yield max(range(first, last), key=lambda moment: (timeline.process[moment], timeline.requested[moment]))
    yield events.stop


def _note(estimate: Estimate, moment: int, phase: Phase) -> str:
    trace, note = estimate.timeline.trace, f"{wording.PHASES[phase]}: {format_size(estimate.timeline.process[moment])}"
    if moment - 1 not in trace.phase_span(phase) or isinstance(event := trace.events[moment - 1], EmptyCache):
        return note
    buffer = event.buffer
    owner = "" if buffer.layer is None else estimate.replay.layers[buffer.layer].name
    return " · ".join(part for part in (note, buffer.site, owner, buffer.label) if part)


def sweep_chart(sweep: Sweep) -> Chart:
    points = sweep.points
    least, most = min(point.units for point in points), max(point.units for point in points)
    xs = [(point.units - least) / (most - least or 1) for point in points]
    values = [format_value(point.value) for point in points]
    ticks: list[tuple[float, str]] = []
    for x, value in zip(xs, values, strict=True):
        if not ticks or x - ticks[-1][0] >= _TICK_GAP:
            ticks.append((x, value))
    return Chart(
        title=f"Memory needed against {sweep.scale}",
        xs=xs,
        series=[
            Series("bottom of the range", "overhead", [point.need.low for point in points]),
            Series("likely", "weights", [point.need.likely for point in points]),
            Series("top of the range", "activations", [point.need.high for point in points]),
        ],
        notes=[f"{sweep.scale}={value} {point.verdict or ''}" for value, point in zip(values, points, strict=True)],
        ticks=ticks,
        budget=sweep.original.budget_bytes,
    )
