"""Why Leela Zero needs what it does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from netfit.memory import Category, Phase, Timeline
from netfit.runtimes.leela.host import FLOAT_BYTES, MEMORY_LIMIT, tower_filter_values, visit_bytes
from netfit.runtimes.leela.layout import ELEMENT_BYTES, FILTER, TILE, Layout, LeelaRole
from netfit.runtimes.leela.opencl import is_timed, replay_opencl, storage
from netfit.runtimes.replay import Finding
from netfit.units import format_size


def explain(layout: Layout, timeline: Timeline) -> Iterator[Finding]:
    yield from _winograd(layout, timeline)
    if layout.settings.device.is_gpu:
        yield from _half_storage(layout)
        yield from _autodetection(layout, timeline)
        yield from _workers(layout, timeline)
        yield _host_copy(layout, Timeline(timeline.trace, host=True))
    else:
        yield _search(layout)


def _winograd(layout: Layout, timeline: Timeline) -> Iterator[Finding]:
    on_gpu = layout.settings.device.is_gpu
    live = [buffer for buffer in timeline.live_at(timeline.phases[Phase.STEADY].end_moment) if buffer.pool.requested]
    held = sum(buffer.size for buffer in live)
    weights = sum(buffer.size for buffer in live if buffer.category is Category.WEIGHTS)
    filters = [buffer.size for buffer in live if buffer.role is LeelaRole.FILTERS]
    stored = sum(filters)
    plain = tower_filter_values(layout.network) * FLOAT_BYTES
    transformed = plain // FILTER * TILE
    narrowing = FLOAT_BYTES // ELEMENT_BYTES[storage(layout)]
    values = _values_bytes(layout)
    steps = [
        ("the file's values as float32", values),
        ("3x3 filters stored as 6x6", transformed - plain),
        ("dense layers and biases stay on the host", (weights - stored) * narrowing - (values - plain)),
        ("padding to the tuner's sizes", stored * narrowing - transformed),
        ("half storage", weights - weights * narrowing),
        ("the workers' scratch" if on_gpu else "the search", held - weights),
    ]
    yield Finding(
        "winograd-filters",
        f"{_both_units(values)} of weights become {_both_units(held)} {'on the device' if on_gpu else 'in memory'}. "
        "Each 3x3 filter is transformed for Winograd F(4x4,3x3) at start-up and stored as 6x6, four times its size.",
        held,
        "It takes a smaller network to shrink them; batch and threads leave them as they are.",
        [step for step in steps if step[1]],
        replaces=["largest-category"] if 2 * weights > held else [],
    )
    # The filters would stay 3x3, and one layer at a time be transformed into a buffer that each worker reuses.
    saving = stored - plain // narrowing - max(filters) * (layout.workers if on_gpu else layout.threads)
    if saving > 0:
        yield Finding(
            "run-time-transforms",
            f"Transforming each layer's filters as it runs would quarter them, from {format_size(stored)} to "
            f"{format_size(plain // narrowing)}, at the price of the transforms in every evaluation. "
            f"With a buffer to transform into, {format_size(held - saving)} would be held in all.",
            saving,
            "Leela Zero has no such switch; netfit's own engine works this way (--runtime netfit).",
        )


def _half_storage(layout: Layout) -> Iterator[Finding]:
    if storage(layout) == "fp16" and not is_timed(layout):
        return
    single, half = (max(_with(layout, precision=precision).requested) for precision in ("fp32", "fp16"))
    yield Finding(
        "half-storage",
        f"Half storage halves the buffers, from {format_size(single)} to {format_size(half)}.",
        single - half,
        "Pass --precision half to Leela Zero; it works on cards without half arithmetic too.",
    )


def _autodetection(layout: Layout, timeline: Timeline) -> Iterator[Finding]:
    if not is_timed(layout):
        return
    peak = max(timeline.requested)
    if layout.settings.options.autodetect == "together":
        in_turn = _with(layout, autodetect="in-turn", selected=storage(layout))
        yield Finding(
            "autodetect-together",
            f"Autodetection holds the single and the half network together, each with its own context, so start-up "
            f"peaks at {format_size(peak)} of buffers: {peak / _values_bytes(layout):.1f} times the file's weights.",
            timeline.peak.likely - in_turn.peak.likely,
            "Name a precision, or use Leela Zero 0.16 or later: it detects in turn, and rebuilds at start-up instead.",
            replaces=["load-peak"],
        )
        return
    kept = timeline.categories_at(timeline.phases[Phase.STEADY].end_moment)[Category.WEIGHTS]
    discarded = sum(buffer.size for buffer in timeline.buffers if buffer.category is Category.WEIGHTS) - kept
    yield Finding(
        "autodetect-in-turn",
        f"Autodetection times single and then half precision, so start-up needs the {format_size(peak)} of single "
        f"even if half wins. Detecting in turn costs a rebuild at start-up: {format_size(discarded)} of weights are "
        "sent to the device and thrown away.",
        peak - max(_with(layout, precision="fp16").requested),
        "Name a precision to skip the timing.",
        replaces=["load-peak"],
    )


def _workers(layout: Layout, timeline: Timeline) -> Iterator[Finding]:
    sizes = timeline.categories_at(timeline.phases[Phase.STEADY].end_moment)
    scratch = sizes[Category.ACTIVATIONS] + sizes[Category.WORKSPACE]
    if 10 * scratch > sizes[Category.WEIGHTS]:
        yield Finding(
            "worker-scratch",
            f"A worker takes {format_size(scratch // layout.workers)} of scratch, for a batch of {layout.batch}, at "
            f"its first evaluation. With --threads {layout.threads} the workers number {layout.workers}.",
            scratch,
            "Lower --batchsize and --threads together.",
            replaces=["first-run-growth", "later-growth"],
        )


def _host_copy(layout: Layout, host: Timeline) -> Finding:
    weights = host.categories_at(host.phases[Phase.STEADY].end_moment)[Category.WEIGHTS]
    search = _search(layout)
    message = f"The host keeps {format_size(weights)} of float32 weights too, for the self-check. {search.message}"
    # None of it is on the device, so it ranks last.
    return Finding("host-memory", message, 0, search.advice)


def _search(layout: Layout) -> Finding:
    each, visits = sum(visit_bytes(layout.network)), layout.settings.options.visits
    return Finding(
        "search-growth",
        f"The search adds {format_size(each)} of host memory with each visit, until the process holds about "
        f"{format_size(MEMORY_LIMIT)}; this estimate counts {visits:,}.",
        min(each * visits, MEMORY_LIMIT),
        "Add --set visits=N to count a longer search.",
    )


def _with(layout: Layout, **changes: Any) -> Timeline:
    return Timeline(replay_opencl(replace(layout, settings=layout.settings.changed(changes))))


def _values_bytes(layout: Layout) -> int:
    return layout.network.parameters * FLOAT_BYTES


def _both_units(size: int) -> str:
    """Leela Zero's users quote decimal megabytes."""
    return f"{format_size(size)} ({size / 1e6:,.0f} MB)" if size >= 1e7 else format_size(size)
