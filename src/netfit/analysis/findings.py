"""Findings that any timeline can give, joined with the runtime's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from netfit.memory import Buffer, Category, Phase, Timeline
from netfit.runtimes import Finding, Replay
from netfit.units import format_names, format_size

GENERAL = ("largest-category", "load-peak", "first-run-growth", "later-growth", "slack", "overhead")
"""The ids of the findings made here."""

_NOTABLE = 0.1
"""A finding about less than this share of the peak is left out."""

_ADVICE = {
    Category.WEIGHTS: "A smaller batch or input will not shrink them; it takes a smaller model or a narrower type.",
    Category.ACTIVATIONS: "They grow with the batch and the input size.",
    Category.KV_CACHE: "It grows with the batch, the beams and the number of tokens.",
    Category.GRADIENTS: "Those of layer outputs grow with the batch and the input size; those of weights do not.",
    Category.OPTIMIZER: "An optimizer that keeps less state would shrink it.",
}


def collect_findings(replay: Replay, timeline: Timeline) -> list[Finding]:
    own = list(replay.explain(timeline)) if replay.explain else []
    replaced = {name for finding in own for name in finding.replaces}
    general = [*_largest_category(replay, timeline), *_phase_changes(timeline), *_waste(timeline)]
    notable = max(_NOTABLE * timeline.peak.likely, 1)
    kept = [finding for finding in general if finding.id not in replaced and finding.bytes >= notable]
    return sorted([*own, *kept], key=lambda finding: -finding.bytes)


def _largest_category(replay: Replay, timeline: Timeline) -> Iterator[Finding]:
    sizes = timeline.peak_categories()
    category = max(
        (each for each in Category if each not in (Category.SLACK, Category.OVERHEAD)), key=sizes.__getitem__
    )
    if not sizes[category]:
        return
    owners: Counter[int] = Counter()
    for buffer in timeline.live_at(timeline.peak_moment):
        if buffer.category is category and buffer.layer is not None:
            owners[buffer.layer] += buffer.size
    message = f"{sizes[category] / timeline.peak.likely:.0%} of the peak is {category}: {format_size(sizes[category])}."
    if len(owners) > 1:
        largest = (f"{replay.layers[index].name} ({format_size(size)})" for index, size in owners.most_common(3))
        message += f" The largest shares belong to {format_names(largest)}."
    yield Finding("largest-category", message, sizes[category], _ADVICE.get(category, ""))


def _phase_changes(timeline: Timeline) -> Iterator[Finding]:
    load, first, steady = (timeline.phases[phase] for phase in Phase)
    spike = load.peak.process - load.held.process
    if timeline.peak_phase is Phase.LOAD:
        parts = _difference(timeline, load.end_moment, load.peak_moment)
        message = f"The peak comes while loading, {format_size(spike)} above what loading leaves: {parts}."
        yield Finding("load-peak", message, spike)
    growth = first.peak.process - load.held.process
    parts = _difference(timeline, load.end_moment, first.peak_moment)
    message = f"The first run takes {format_size(growth)} more than loading leaves: {parts}."
    yield Finding("first-run-growth", message, growth, "A model that loads may still fail on its first run.")
    growth = steady.peak.process - first.peak.process
    parts = _difference(timeline, first.peak_moment, steady.peak_moment)
    message = f"Later runs peak {format_size(growth)} above the first: {parts}."
    yield Finding("later-growth", message, growth, "One run that succeeds does not show that it fits.")


def _waste(timeline: Timeline) -> Iterator[Finding]:
    sizes = timeline.peak_categories()
    slack, overhead = sizes[Category.SLACK], sizes[Category.OVERHEAD]
    message = f"At the peak {format_size(slack)} is held by the allocator and not in use: rounding, gaps and cache."
    yield Finding("slack", message, slack)
    live = (buffer for buffer in timeline.live_at(timeline.peak_moment) if buffer.category is Category.OVERHEAD)
    message = f"{format_size(overhead)} is overhead that no tensor accounts for: {_parts(_by_label(live))}."
    yield Finding("overhead", message, overhead)


def _by_label(buffers: Iterable[Buffer]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for buffer in buffers:
        sizes[buffer.label or buffer.category] += buffer.size
    return sizes


def _difference(timeline: Timeline, before: int, after: int) -> str:
    """The categories that grew between two moments, as a phrase."""
    old, new = timeline.categories_at(before), timeline.categories_at(after)
    return _parts(Counter({category.value: new[category] - old[category] for category in Category}))


def _parts(sizes: Counter[str]) -> str:
    worth_naming = max(sum((+sizes).values()) // 50, 1)
    return format_names(f"{name} {format_size(size)}" for name, size in sizes.most_common(4) if size >= worth_naming)
