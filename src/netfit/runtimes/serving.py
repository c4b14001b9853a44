"""A model behind a server: requests that run at once, worker processes side by side, and malloc's settings.

These are the same for every runtime, so each is a step from the replay of one request in one process.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from netfit.bounds import Bounded
from netfit.errors import SettingError
from netfit.memory import Buffer, Category, Phase, Pool, Timeline, Trace
from netfit.memory.copies import in_step, rewritten, times
from netfit.memory.heap import FIRST_THRESHOLD, LAST_THRESHOLD, MallocSettings, MeanHeap
from netfit.runtimes.knobs import Harm, Knob, Scale, Step, smaller_data, thinned
from netfit.runtimes.options import Options, count, option, size
from netfit.runtimes.replay import Finding, Replay
from netfit.runtimes.settings import Settings
from netfit.units import format_size

MMAP_THRESHOLD, TRIM_THRESHOLD = "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"
MOST_AT_ONCE = 1024
LANES = 16
"""Requests that are replayed one by one. Beyond this, one stands for several."""

_COUNTS = {"concurrency": "requests at once", "workers": "worker processes"}
_KNOB_STEPS = 8
_OUT_OF_STEP = 0.5
"""Of what further requests add, the share that may not be needed, since their peaks need not coincide."""
_MAPPED_SHARE = 0.45
"""Of the resident size of imported libraries, the pages of their files: RssFile over VmRSS is 0.47 after importing
PyTorch 2.14, and 0.53 after ONNX Runtime 1.32."""


def _at_once(value: Any, name: str) -> int:
    number: int = count()(value, name)
    if number > MOST_AT_ONCE:
        raise SettingError(f"{name}: {number:,} is over the limit; give at most {MOST_AT_ONCE:,}")
    return number


def _threshold(value: Any, name: str) -> int:
    if (threshold := size(value, name)) > LAST_THRESHOLD:
        raise SettingError(f"{name}: glibc ignores one over {format_size(LAST_THRESHOLD)}; give less")
    return threshold


@dataclass(frozen=True)
class ServingOptions(Options):
    """Base of the options of a runtime that can serve requests."""

    concurrency: int | None = option(_at_once, "Requests that one process runs at once, each in a thread. Default: 1.")
    workers: int | None = option(_at_once, "Processes that each load the model; the total is given. Default: 1.")
    mmap_threshold: int | None = option(
        _threshold, "glibc's variable: blocks of this size go back to the system when freed.", name=MMAP_THRESHOLD
    )
    trim_threshold: int | None = option(
        size, "glibc's variable: how much free memory may stay at the top of the heap.", name=TRIM_THRESHOLD
    )

    @property
    def malloc(self) -> MallocSettings:
        return MallocSettings(self.mmap_threshold, self.trim_threshold)

    @property
    def environment(self) -> dict[str, str]:
        """The variables that a real process must start with."""
        given = {MMAP_THRESHOLD: self.mmap_threshold, TRIM_THRESHOLD: self.trim_threshold}
        return {name: str(value) for name, value in given.items() if value is not None}


_Options = TypeVar("_Options", bound=ServingOptions)


def shares(count: int, most: int) -> list[int]:
    """`count` split as evenly as can be into at most `most` parts, none of them empty."""
    parts = min(count, most)
    return [(count + part) // parts for part in range(parts)]


def alone(settings: Settings[_Options]) -> Settings[_Options]:
    """The settings of one request in one process, with malloc as it comes."""
    for name in _COUNTS:
        if settings.training and (getattr(settings.options, name) or 1) > 1:
            raise SettingError(f"{name}: only inference has it; use --mode infer, or leave it out")
    return settings.changed(dict.fromkeys(ServingOptions.help()))


def served(one: Replay, settings: Settings[_Options], least: Callable[[Timeline], Bounded]) -> Replay:
    """From the replay of `alone(settings)`, that of `settings`. `least` is `one.least` for any trace of its kind."""
    options, requests = settings.options, settings.options.concurrency or 1
    if requests == 1 and not options.environment:
        return with_workers(one, options.workers or 1)
    single = Timeline(_overlapped(one.trace, 1, options.malloc))
    process = replace(one, trace=single.trace)

    def explain(timeline: Timeline) -> Iterator[Finding]:
        yield from one.explain(single) if one.explain else ()
        yield requests_finding(requests, timeline.peak.likely - single.peak.likely)

    if requests > 1:
        trace, (below, above) = _overlapped(one.trace, requests, options.malloc), one.tolerance
        growths = [each.peak.likely - single.baseline_bytes for each in (single, Timeline(trace))]
        below += (1 - below) * _OUT_OF_STEP * max(1 - growths[0] / max(growths[1], 1), 0)
        modelled = [*one.modelled, "requests that reach their peaks together"]
        process = replace(one, trace=trace, modelled=modelled, tolerance=(below, above), explain=explain)
        process.least = least if one.least else None
    return with_workers(process, options.workers or 1)


def _overlapped(trace: Trace, requests: int, malloc: MallocSettings) -> Trace:
    """Threads share the weights, and have their own inputs, tensors and scratch. glibc gives each its own heap.

    They are taken to run in step, which is the worst case.
    """
    loaded = trace.phase_span(Phase.LOAD).stop

    @functools.cache
    def pools(pool: Pool) -> Pool:
        if not isinstance(pool.allocator, MeanHeap):
            return pool
        return in_step(replace(pool, allocator=replace(pool.allocator, malloc=malloc)), requests)

    def copies(buffer: Buffer) -> list[Buffer]:
        made_for_a_request = buffer.start >= loaded or buffer.category is Category.ACTIVATIONS
        if buffer.category is Category.WEIGHTS or not (buffer.pool.requested and made_for_a_request):
            return [buffer]
        if isinstance(buffer.pool.allocator, MeanHeap):
            return [times(buffer, requests)]
        return [times(buffer, share) for share in shares(requests, LANES)]

    return rewritten(trace, copies, pools)


def requests_finding(requests: int, added: int) -> Finding:
    """What the requests beyond the first add."""
    message = (
        f"{requests} requests at once take {format_size(max(added, 0))} more than one: they share the weights, "
        "and each has its own tensors."
    )
    return Finding("concurrency", message, max(added, 0), "Limit the threads that call the model; the rest can queue.")


def with_workers(one: Replay, workers: int, mapped: Container[object] = ()) -> Replay:
    """The total of processes that start together. Pages of files count once: libraries, and the `mapped` roles."""
    if workers == 1:
        return one
    on_gpu = any(buffer.pool.host for buffer in one.trace.baseline)

    def copies(buffer: Buffer) -> list[Buffer]:
        library = buffer.category is Category.OVERHEAD and not buffer.pool.requested and buffer.pool.host == on_gpu
        shared = buffer.size if buffer.role in mapped else int(_MAPPED_SHARE * buffer.size) * library
        return [times(buffer, workers, shared)]

    single = functools.cache(lambda: Timeline(one.trace))

    def explain(timeline: Timeline) -> Iterator[Finding]:
        for finding in one.explain(single()) if one.explain else ():
            yield replace(finding, message=f"Per worker: {finding.message}")
        added = timeline.peak.likely - single().peak.likely
        message = f"{workers} workers take {format_size(added)} more than one, since each loads the model for itself."
        yield Finding("workers", message, added, "Threads of one process share the weights: see `concurrency`.")

    least, caveats = one.least, one.caveats
    return replace(
        one,
        trace=rewritten(one.trace, copies, functools.cache(lambda pool: in_step(pool, workers))),
        modelled=[*one.modelled, "workers that reach their peaks together"],
        least=(lambda _: least(single()) * workers) if least else None,
        explain=explain,
        caveats=(lambda _: caveats(single())) if caveats else None,
    )


def knobs(settings: Settings[_Options]) -> list[Knob]:
    """Fewer requests or workers; and on the CPU, a malloc that gives large blocks back."""
    found = []
    if not settings.device.is_gpu and settings.options.mmap_threshold != FIRST_THRESHOLD:
        cost = "slower: each large block is mapped afresh"
        step = Step(FIRST_THRESHOLD, {MMAP_THRESHOLD: FIRST_THRESHOLD}, Harm.TIME, cost, leaves={Category.SLACK: 0})
        found.append(Knob(MMAP_THRESHOLD, settings.options.mmap_threshold, [step]))
    for name, what in _COUNTS.items():
        present = getattr(settings.options, name) or 1
        fewer = thinned(range(present - 1, 0, -1), _KNOB_STEPS)
        steps = []
        for each in fewer:
            leaves = smaller_data(each / present) | ({Category.WEIGHTS: each / present} if name == "workers" else {})
            steps.append(Step(each, {name: each}, Harm.TIME, f"fewer {what}, so some wait", present / each, leaves))
        found += [Knob(name, present, steps, ordered=True)] * bool(steps)
    return found


def scales(settings: Settings[_Options]) -> list[Scale]:
    """How many requests, or workers, a limit holds."""

    def scale(name: str) -> Scale:
        return Scale(
            name, range(1, MOST_AT_ONCE + 1), lambda value: {name: value}, getattr(settings.options, name) or 1
        )

    return [] if settings.training else list(map(scale, _COUNTS))


def instructions(before: Settings[_Options], after: Settings[_Options]) -> list[str]:
    """Comments for a snippet of Python, since these are set outside it."""
    variables = after.options.environment.items()
    lines = [f"# Start the process with {name}={value} in its environment." for name, value in variables]
    for name, what in _COUNTS.items():
        if (most := getattr(after.options, name) or 1) != (getattr(before.options, name) or 1):
            lines.append(f"# Limit the {what} to {most}.")
    return lines
