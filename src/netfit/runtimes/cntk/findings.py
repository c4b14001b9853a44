"""Why CNTK's first run, or on a GPU its second, takes so much more than loading."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from netfit.memory import Category, Phase, Role, Timeline
from netfit.runtimes import Changes, Finding
from netfit.runtimes.cntk.compiled import minibatch_of
from netfit.runtimes.cntk.cpu import CntkRole
from netfit.runtimes.cntk.options import CAP, CntkSettings
from netfit.units import format_names, format_size

_NOTABLE = 0.05
"""A finding about less than this share of the peak is left out."""

PeakWith = Callable[[Changes], int]
"""The peak under other settings."""


def threads_line(threads: int) -> str:
    return f"cntk.cntk_py.set_max_num_cputhreads({threads})"


def explain(timeline: Timeline, settings: CntkSettings, peak_with: PeakWith) -> list[Finding]:
    held: Counter[Role | None] = Counter()
    for buffer in timeline.live_at(timeline.phases[Phase.STEADY].end_moment):
        held[buffer.role] += buffer.size
    found = [*_load(timeline), *_autotuning(timeline, held, peak_with)]
    if not settings.device.is_gpu:
        found += [*_jump(timeline, peak_with), *_buffers(timeline, held, settings, peak_with)]
    return [finding for finding in found if finding.bytes >= _NOTABLE * timeline.peak.likely]


def _load(timeline: Timeline) -> Iterator[Finding]:
    load = timeline.phases[Phase.LOAD]
    if timeline.peak_phase is Phase.LOAD:
        spike = load.peak.process - load.held.process
        yield Finding(
            "load-peak",
            f"The peak comes while loading: CNTK parses the whole file and then copies each weight, which takes "
            f"{format_size(spike)} more for a moment. Running stays under that peak, so it seems to take nothing.",
            spike,
            "No setting avoids it; it takes a model with fewer weights.",
        )


def _jump(timeline: Timeline, peak_with: PeakWith) -> Iterator[Finding]:
    load, first = timeline.phases[Phase.LOAD], timeline.phases[Phase.FIRST_RUN]
    parts: Counter[str] = Counter()
    for buffer in timeline.live_at(first.end_moment):
        if buffer.start >= load.end_moment:
            parts[buffer.label if buffer.category is Category.WORKSPACE else buffer.category.value] += buffer.size
    steps = (+parts).most_common()
    named = format_names(f"{label} {format_size(size)}" for label, size in steps[:3])
    saved = timeline.peak.likely - peak_with({"threads": 1})
    advice = "A model that loads may still fail on its first run."
    if saved >= _NOTABLE * timeline.peak.likely:
        share = "most" if 2 * saved > parts.total() else "part"
        advice = f"Fewer threads cure {share} of it: {threads_line(1)} saves {format_size(saved)}."
    yield Finding(
        "first-run-jump",
        f"The first run takes {format_size(parts.total())} more than loading leaves, and keeps it: {named}. "
        "CNTK allocates all but the weights only when it first sees data; later runs add next to nothing.",
        parts.total(),
        advice,
        steps,
        replaces=("first-run-growth",),
    )


def _buffers(
    timeline: Timeline, held: Counter[Role | None], settings: CntkSettings, peak_with: PeakWith
) -> Iterator[Finding]:
    unrolled, copies, tables = held[CntkRole.UNROLLED], held[CntkRole.COPIES], held[CntkRole.TABLES]
    threads, generic = settings.options.threads or 1, settings.options.mkl_kernels == "generic"
    other = format_size(peak_with({"mkl_kernels": "avx2" if generic else "generic"}))
    fewer = (
        f"Call {threads_line(1)} before the first run for a peak of {format_size(peak_with({'threads': 1}))}. "
    ) * (threads > 1)
    kernels = f"MKL's AVX2 kernels (Intel processors; MKL_DEBUG_CPU_TYPE=5 on AMD) would peak at {other}. " * generic
    yield Finding(
        "mkl-thread-buffers",
        f"MKL's generic kernels keep {format_size(unrolled)}: each convolution has its own unrolled input "
        f"for each thread, never shared or freed. That is {format_size(unrolled / threads)} a thread, with "
        f"threads={threads}, whatever the batch.",
        unrolled,
        f"{fewer}{kernels}{CAP} does not limit these buffers.",
    )
    yield Finding(
        "mkl-layout-copies",
        f"MKL's AVX2 kernels keep {format_size(copies)}: each convolution has its own copy of its weights, "
        "input and output in MKL's layout, never shared or freed.",
        copies,
        "They grow with the batch and the input size, and hardly with the threads.",
    )
    yield Finding(
        "index-tables",
        f"Index tables take {format_size(tables)}: every convolution and pooling keeps 16 bytes for each "
        "value that it gives for one sample, even where MKL does the work.",
        tables,
        "They shrink only with the input size, not with the batch or the threads.",
    )
    if minibatch_of(settings).batch > 1:
        saved = timeline.peak.likely - peak_with({CAP: 1})
        yield Finding(
            "unrolled-minibatch",
            f"Convolutions that MKL declines unroll the whole minibatch into a workspace of "
            f"{format_size(held[CntkRole.SHARED])}.",
            saved,
            f"Build them with cntk.convolution(..., max_temp_mem_size_in_samples=1) to save {format_size(saved)}.",
        )


def _autotuning(timeline: Timeline, held: Counter[Role | None], peak_with: PeakWith) -> Iterator[Finding]:
    search = max((buffer.size for buffer in timeline.buffers if buffer.role is CntkRole.SEARCH), default=0)
    if search:
        yield Finding(
            "autotuning",
            f"The second minibatch takes up to {format_size(search)} more than the first: CNTK then times cuDNN's "
            f"algorithms, with as much workspace as the hungriest wants and the card has free. About "
            f"{format_size(held[CntkRole.CHOSEN])} stays. A larger minibatch starts the search again.",
            search,
            "CNTK takes less on a fuller card. To leave room for others, build the convolutions with "
            f"max_temp_mem_size_in_samples=1, for a peak of {format_size(peak_with({CAP: 1}))}.",
            replaces=("later-growth",),
        )
