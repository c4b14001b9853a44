"""Why Caffe needs what it does, read from the timeline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netfit.memory import Buffer, Category, Phase, Timeline
from netfit.runtimes import Finding, Layer
from netfit.runtimes.caffe.blobs import BufferRole
from netfit.runtimes.caffe.layers import PREFETCHING_KINDS
from netfit.runtimes.caffe.options import CaffeSettings
from netfit.runtimes.caffe.sizing import CROPS
from netfit.units import format_names, format_size

_NOTABLE = 0.05
"""A finding about less than this share of the peak, baseline aside, is left out."""
_FAR_MORE = 4
"""Activations this many times the weights leave little to gain from the weights."""
_HANDLES_PER_GROUP = 3
_IN_PLACE_KINDS = ("ReLU", "Dropout", "Sigmoid", "TanH", "ELU")


class ReplaySummary(NamedTuple):
    settings: CaffeSettings
    rows: Sequence[Layer]
    main_rows: int
    """The rows after these belong to a solver's TEST nets."""
    logged_bytes: int
    handles: Counter[int | None]
    first_test: int | None
    """The iteration at which the TEST nets first run, if they do."""


def explain(summary: ReplaySummary, timeline: Timeline) -> list[Finding]:
    """Caffe frees next to nothing, so what it holds at the end explains its peak."""
    held = timeline.live_at(timeline.phases[Phase.STEADY].end_moment)
    with_roles = [buffer for buffer in held if buffer.role]
    found = [
        *_activations(summary, held),
        *_buffers(summary, with_roles),
        *_handles(summary, with_roles),
        *_solver(summary, held),
        *_lazy_allocation(summary, timeline),
        *_logged_figure(summary.logged_bytes, timeline),
    ]
    notable = _NOTABLE * (timeline.peak.likely - timeline.baseline_bytes)
    return [finding for finding in found if finding.bytes > notable]


def _total(buffers: Sequence[Buffer], *roles: BufferRole) -> int:
    return sum(buffer.size for buffer in buffers if buffer.role in roles)


def _largest(summary: ReplaySummary, buffers: Sequence[Buffer], *roles: BufferRole) -> str:
    sizes: Counter[int] = Counter()
    for buffer in buffers:
        if buffer.role in roles and buffer.layer is not None:
            sizes[buffer.layer] += buffer.size
    return format_names(f"{summary.rows[index].name} ({format_size(size)})" for index, size in sizes.most_common(3))


def _activations(summary: ReplaySummary, held: Sequence[Buffer]) -> Iterator[Finding]:
    sizes: Counter[Category] = Counter()
    for buffer in held:
        sizes[buffer.category] += buffer.size
    weights, size = sizes[Category.WEIGHTS], sizes[Category.ACTIVATIONS]
    if size > weights > 0:
        message = (
            f"Activations take {format_size(size)}, {size / weights:.1f} times the {format_size(weights)} of weights: "
            "Caffe keeps every layer's output for the whole batch and reuses no buffer. "
            f"The largest outputs are those of {_largest(summary, held, BufferRole.INPUT, BufferRole.OUTPUT)}."
        )
        advice = "Use a smaller batch or input" if (summary.settings.batch or 1) > 1 else "Use a smaller input"
        advice += "; fewer weights would hardly help." if size > _FAR_MORE * weights else "."
        largest = size >= max(sizes[each] for each in (Category.GRADIENTS, Category.OPTIMIZER, Category.WORKSPACE))
        yield Finding("activations-outweigh-weights", message, size, advice, replaces=["largest-category"] * largest)
    if summary.settings.options.oversample:
        extra = size - size // CROPS
        message = f"Ten crops of each image go through at once, which adds {format_size(extra)} of activations."
        yield Finding("oversample", message, extra, "Predict with oversample=False, and set the net's batch to match.")
    apart = [each for each in held if each.layer is not None and summary.rows[each.layer].kind in _IN_PLACE_KINDS]
    size = _total(apart, BufferRole.OUTPUT, BufferRole.OUTPUT_GRADIENT)
    names = _largest(summary, apart, BufferRole.OUTPUT)
    message = f"Activation layers that do not work in place hold {format_size(size)}: {names}."
    yield Finding("not-in-place", message, size, "Name the top after the bottom wherever no other layer reads that.")


def _buffers(summary: ReplaySummary, held: Sequence[Buffer]) -> Iterator[Finding]:
    size = _total(held, BufferRole.COLUMNS)
    message = (
        f"Each convolution that runs without cuDNN keeps its own column buffer, {format_size(size)} in all: "
        f"{_largest(summary, held, BufferRole.COLUMNS)}."
    )
    advice = "They shrink with the input size, not with the batch."
    if summary.settings.options.cudnn:
        advice += " Deconvolutions, dilated convolutions and engine: CAFFE do not use cuDNN."
    elif summary.settings.device.is_gpu:
        advice += " A build with cuDNN keeps them only for deconvolutions and dilated convolutions."
    yield Finding("column-buffers", message, size, advice)

    size = _total(held, BufferRole.INPUT_COPY, BufferRole.INPUT_COPY_GRADIENT)
    message = f"Normalising and scaling layers keep {format_size(size)} of copies of their inputs, even in place."
    advice = "" if summary.settings.training else "Fold BatchNorm and Scale into the convolutions before deploying."
    yield Finding("normalization-copies", message, size, advice)

    if not summary.settings.training:
        size = _total(held, BufferRole.POOLING_MASK, BufferRole.DROPOUT_MASK)
        yield Finding("masks", f"{format_size(size)} is masks that only a backward pass would read.", size)

    size = _total(held, BufferRole.PREFETCHED)
    message = f"Data layers hold {format_size(size)} of batches that are waiting their turn."
    adjustable = any(row.kind in PREFETCHING_KINDS for row in summary.rows)  # A fork's count is compiled in.
    advice = "Lower prefetch in data_param; at 1, each pass waits for its data." if adjustable else ""
    yield Finding("prefetch", message, size, advice)


def _handles(summary: ReplaySummary, held: Sequence[Buffer]) -> Iterator[Finding]:
    roles = BufferRole.HANDLES, BufferRole.CUDNN_WORKSPACE
    size = _total(held, *roles)
    message = (
        f"{summary.handles.total():,} cuDNN handles and their workspaces take about {format_size(size)}; every "
        f"convolution has three of each for each group. The most belong to {_largest(summary, held, *roles)}."
    )
    grouped = max(summary.handles.values(), default=0) > _HANDLES_PER_GROUP
    advice = "On the convolutions with groups, engine: CAFFE trades them for a column buffer."
    yield Finding("cudnn-handles", message, size, advice if grouped else "")


def _solver(summary: ReplaySummary, held: Sequence[Buffer]) -> Iterator[Finding]:
    size = sum(buffer.size for buffer in held if buffer.layer is not None and buffer.layer >= summary.main_rows)
    message = f"The solver's TEST net keeps {format_size(size)} of its own beside the net being trained."
    if summary.first_test:
        message += f" It first runs at iteration {summary.first_test:,}, so training may start and fail there."
    advice = (
        "Lower its batch_size and raise test_iter to match; results stay the same."
        if (summary.settings.options.test_batch or 1) > 1
        else "Train without tests, and run `caffe test` on the snapshots."
    )
    yield Finding("test-net", message, size, advice)


def _lazy_allocation(summary: ReplaySummary, timeline: Timeline) -> Iterator[Finding]:
    load, first = timeline.phases[Phase.LOAD], timeline.phases[Phase.FIRST_RUN]
    before, after = timeline.categories_at(load.end_moment), timeline.categories_at(first.peak_moment)
    steps = [(str(each), after[each] - before[each]) for each in Category if after[each] != before[each]]
    growth = first.peak.process - load.held.process
    weights = " Even the weights wait on the host until then." if summary.settings.device.is_gpu else ""
    message = (
        f"Caffe allocates each buffer when it is first used, so the first run takes {format_size(growth)} more than "
        f"loading leaves.{weights}"
    )
    advice = "A net that loads may still fail on its first run."
    yield Finding("first-run-growth", message, growth, advice, steps, ["first-run-growth"])


def _logged_figure(logged: int, timeline: Timeline) -> Iterator[Finding]:
    requested = max(use.peak.requested for use in timeline.phases.values())
    if requested > 2 * logged:
        message = (
            f'Caffe\'s log says "Memory required for data: {logged}" ({format_size(logged)}), '
            f"but that counts layer outputs alone; it asks for {format_size(requested)} in all."
        )
        yield Finding("logged-figure", message, logged)
