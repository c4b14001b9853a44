"""The usual mistakes in a script, each read from its trace."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence

from netfit.memory import Buffer, Category, Timeline
from netfit.runtimes import Finding
from netfit.runtimes.pytorch.script.messages import Growth, Observations, Outcome
from netfit.runtimes.pytorch.trace_findings import at_the_peak, fullest_moment, is_notable, saved_activations
from netfit.units import MIB, format_size

_SEGMENT_ENDS = 64 * MIB
"""Up to about this much is only the unused ends of the last few segments."""


def findings(outcome: Outcome, budget: int | None, timeline: Timeline) -> list[Finding]:
    seen, moment = outcome.seen, fullest_moment(timeline)
    fullest = timeline.live_at(moment)
    found = [
        *_without_no_grad(seen, fullest),
        *(_leak(growth, budget, timeline) for growth in seen.growths.values()),
        *_kept_outputs(seen, timeline, moment),
        *_evaluation(seen, timeline, moment),
        *_fragmentation(outcome, timeline),
        *saved_activations(outcome.recording, timeline),
        *at_the_peak([buffer for buffer in fullest if buffer.layer is not None]),
    ]
    return [finding for finding in found if is_notable(finding, timeline)]


def _without_no_grad(seen: Observations, fullest: Sequence[Buffer]) -> Iterator[Finding]:
    kept: dict[str | None, int] = {}
    for call in seen.calls:
        if call.site not in seen.differentiated:
            kept[call.site] = max(kept.get(call.site, 0), call.graph_bytes)
    for site, size in kept.items():
        message = f"The model's call at {site} keeps {format_size(size)} for a backward pass that never comes."
        alive = sum(each.size for each in fullest if each.site == site and each.category is Category.ACTIVATIONS)
        yield Finding("missing-no-grad", message, size and max(size, alive), "Put it inside `with torch.no_grad():`.")


def _leak(growth: Growth, budget: int | None, timeline: Timeline) -> Finding:
    message = f"The loop at {growth.loop} holds {format_size(growth.step_bytes)} more after each step"
    message += f", most of it made at {growth.site}." if growth.site else "."
    steps = growth.steps
    if budget is not None:
        room = budget - timeline.baseline_bytes - growth.peak_bytes
        full = max(growth.seen + room // growth.peak_step_bytes + 1, 1)
        if steps is None or full <= steps:
            message += f" Memory runs out at about step {full:,}{f' of {steps:,}' if steps else ''}."
            steps = steps or full
    size = growth.step_bytes * (steps or growth.seen)
    if growth.is_graph:
        advice = "A loss or an output is kept with its graph. Keep `loss.item()` or `output.detach()` in its place."
        return Finding("kept-graph", message, size, advice, replaces=["later-growth", "largest-category"])
    return Finding("leak", message, size, "Keep less, or move it to the host with `.cpu()`.", replaces=["later-growth"])


def _kept_outputs(seen: Observations, timeline: Timeline, moment: int) -> Iterator[Finding]:
    updates = seen.updates[: bisect_left(seen.updates, moment)]
    if not updates:
        return
    since = updates[-2] if len(updates) > 1 else 0
    sizes: Counter[str | None] = Counter()
    for buffer in timeline.live_at(moment):
        if buffer.category is Category.ACTIVATIONS and buffer.layer is not None and since <= buffer.start < updates[-1]:
            sizes[buffer.site] += buffer.size
    for site, size in sizes.most_common(1):
        message = f"At the peak, {format_size(size)} that the last step made at {site} is still alive."
        yield Finding("kept-output", message, size, "Delete the variable (`del output`) once it has been used.")


def _evaluation(seen: Observations, timeline: Timeline, moment: int) -> Iterator[Finding]:
    ends = [*(call.start for call in seen.calls[1:]), len(timeline.requested)]
    spans = list(zip(seen.calls, ends, strict=False))
    trained = [max(timeline.requested[call.start : end], default=0) for call, end in spans if call.training]
    peak = next((call for call, end in spans if call.start < moment <= end), None)
    explained = {*seen.differentiated, *(each.site for each in seen.growths.values() if each.is_graph)}
    if seen.updates and trained and peak and not peak.training and peak.site not in explained:
        more = timeline.requested[moment] - max(trained)
        message = f"The peak comes in evaluation, at {peak.site}: {format_size(more)} above training's own."
        yield Finding("evaluation-peak", message, more, "Its batch can be made smaller without changing the training.")


def _fragmentation(outcome: Outcome, timeline: Timeline) -> Iterator[Finding]:
    if outcome.recording.is_cached:
        gaps = outcome.recording.capacities.with_workspaces - timeline.requested[fullest_moment(timeline)]
        message = f"Even on a full card, {format_size(gaps)} is lost in gaps between the allocator's blocks."
        advice = "PYTORCH_ALLOC_CONF=expandable_segments:True closes most of them."
        if gaps > _SEGMENT_ENDS:
            yield Finding("fragmentation", message, gaps, advice, replaces=["slack"])
