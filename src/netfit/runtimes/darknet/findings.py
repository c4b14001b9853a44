"""Why Darknet needs what it does, read from the trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from netfit import memory
from netfit.bounds import Bounded
from netfit.memory import HOST, Buffer, Category, Phase, Timeline
from netfit.runtimes.darknet.knobs import more_subdivisions
from netfit.runtimes.darknet.process import Process, step_requests
from netfit.runtimes.darknet.roles import Role
from netfit.runtimes.darknet.run import RunConfig
from netfit.runtimes.darknet.typos import mistyped_numbers
from netfit.runtimes.replay import Finding
from netfit.units import format_names, format_size

_NOTABLE = 0.05
"""A side issue under this share of the peak is left out."""

_CONVOLUTIONS = "convolution outputs"
_OUTPUT_GRADIENTS = (Role.DELTA, Role.INNER_DELTA, Role.FIXED_DELTA, Role.SHARED_DELTA)
_STEP_OF_ROLE: dict[memory.Role | None, str] = {
    Role.OUTPUT: "other layers' outputs",
    **dict.fromkeys((Role.NORM_INPUT, Role.NORMALIZED), "copies kept for batch norm"),
    Role.ACTIVATION_INPUT: "copies kept for mish and swish",
    **dict.fromkeys(_OUTPUT_GRADIENTS, "gradients of outputs"),
    **dict.fromkeys((Role.INPUT, Role.LABELS), "input images and labels"),
}
_STEP_OF_CATEGORY = {
    Category.ACTIVATIONS: "other buffers of layers",
    Category.WEIGHTS: "weights",
    Category.GRADIENTS: "gradients of weights",
    Category.OPTIMIZER: "optimizer state",
    Category.WORKSPACE: "workspace",
    Category.OVERHEAD: "Darknet's own records",
}
_ORDER = tuple(dict.fromkeys([_CONVOLUTIONS, *_STEP_OF_ROLE.values(), *_STEP_OF_CATEGORY.values()]))


def explain(process: Process, timeline: Timeline) -> Iterator[Finding]:
    live = [buffer for buffer in timeline.live_at(timeline.peak_moment) if buffer.pool.requested]
    walk, growth = _walk(process, timeline, live)
    yield walk
    typos = list(mistyped_numbers(process.network.run, timeline))
    yield from typos
    if growth > 0:
        yield _resize(process, growth)
    notable = _NOTABLE * timeline.peak.likely
    yield from _mini_batch(process.network.run, live, notable)
    yield from _fallback(process)
    if not typos:  # Beside one, these would blame what only follows from it.
        yield from (finding for finding in _side_issues(process, live) if finding.bytes >= notable)


def _total(live: Sequence[Buffer], *wanted: Role | Category) -> int:
    """Bytes of the buffers with any of these roles or categories."""
    return sum(buffer.size for buffer in live for each in wanted if each is buffer.role or each is buffer.category)


def _both_units(size: int) -> str:
    """Darknet's log and most reports count in powers of ten."""
    return f"{format_size(size)} ({size / 1e9:.2f} GB)" if size >= 10**9 else format_size(size)


def _sides(process: Process) -> tuple[str, str]:
    before, after = process.network.run.shapes.input, process.network.shapes.input
    return f"{before.h}x{before.w}", f"{after.h}x{after.w}"


def _walk(process: Process, timeline: Timeline, live: Sequence[Buffer]) -> tuple[Finding, int]:
    """From the sum that a person would make to what is requested at the peak; also what the resize adds to it."""
    run = process.network.run
    total = sum(buffer.size for buffer in live)
    resized = process.network.shapes is not run.shapes and timeline.peak_phase is not Phase.LOAD
    sizes: Counter[str] = Counter()
    if resized:
        live = [each for each in timeline.live_at(timeline.phases[Phase.LOAD].end_moment) if each.pool.requested]
        sizes[_STEP_OF_ROLE[Role.INPUT]] += sum(size for _, size in step_requests(run, run.shapes))
    convs = {layer.position for layer in run.network.layers if layer.kind == "convolutional"}
    for buffer in live:
        if buffer.layer in convs and buffer.role is Role.OUTPUT:
            sizes[_CONVOLUTIONS] += buffer.size
        else:
            sizes[_STEP_OF_ROLE.get(buffer.role) or _STEP_OF_CATEGORY[buffer.category]] += buffer.size
    steps = [(label, sizes[label]) for label in _ORDER if sizes[label]]
    growth = total - sizes.total()
    message = "Every layer keeps its buffers for the whole run. "
    if sizes[_CONVOLUTIONS]:
        message += f"Convolution outputs come to {_both_units(sizes[_CONVOLUTIONS])}; with all else, "
    message += f"Darknet requests {_both_units(sizes.total())}"
    if growth:
        before, after = _sides(process)
        steps.append((f"random={run.random:g} resizes {before} to {after}", growth))
        message += f" at {before}, and {_both_units(total)} once resized to {after}"
    return Finding("buffer-walk", f"{message}.", total, steps=steps), growth


def _resize(process: Process, growth: int) -> Finding:
    run = process.network.run
    before, after = _sides(process)
    area = process.network.shapes.input.size / run.shapes.input.size
    message = (
        f"random={run.random:g} resizes the network from {before} to {after} before the first step: {area:.1f} times "
        f"the pixels, and {format_size(growth)} more. So the input that fits is smaller than with random=0."
    )
    advice = "Set random=0 in the last [yolo] or [region] section to train at the cfg's size alone."
    return Finding("random-resize", message, growth, advice, replaces=("first-run-growth",))


def _mini_batch(run: RunConfig, live: Sequence[Buffer], notable: float) -> Iterator[Finding]:
    if not run.training:
        return
    batch, subdivisions, samples = run.net.batch, run.net.subdivisions, run.batch // run.steps
    size = _total(live, Category.ACTIVATIONS, *_OUTPUT_GRADIENTS)
    message = f"The mini-batch is {samples}" + (f", not {batch}" if samples != batch else "")
    message += f": memory follows batch / subdivisions = {batch} / {subdivisions}"
    message += f", for each of {run.steps} time steps." if run.steps > 1 else "."
    message += f" Each sample in it takes {format_size(size / samples)}."
    yield Finding("mini-batch", message, size, _mini_batch_advice(run, size >= notable))


def _mini_batch_advice(run: RunConfig, matters: bool) -> str:
    counts = more_subdivisions(run)
    if not counts:
        fewer_steps = " Fewer time_steps can." if run.steps > 1 and matters else ""
        return f"Neither a smaller batch nor more subdivisions can save any more.{fewer_steps}"
    if not matters:
        return "That is too little of the peak for more subdivisions to help."
    return (
        f"Raise subdivisions: {counts[0]} makes the mini-batch {run.net.batch // counts[0]}, "
        "and the batch stays the same."
    )


def _fallback(process: Process) -> Iterator[Finding]:
    workspace = process.network.workspace
    if not workspace.fallbacks or workspace.given is not None:
        return
    likely = workspace.likely_fallbacks
    layers, verb = (likely, "would") if likely else (list(workspace.fallbacks), "may")
    needs = Bounded.largest(workspace.fallbacks[index] for index in layers)
    largest = needs.likely if likely else needs.high
    message = (
        f"At the resize, {'layers' if len(layers) > 1 else 'layer'} {format_names(layers, 12)} {verb} fall back to "
        f"cuDNN's no-workspace algorithms: the fastest {verb} need up to {format_size(largest)} of workspace, which "
        "is more than is free, or half the card or more."
    )
    advice = "A layer that falls back runs slower. A smaller mini-batch or input avoids it."
    yield Finding("workspace-fallback", message, largest, advice)


def _side_issues(process: Process, live: Sequence[Buffer]) -> Iterator[Finding]:
    network, run = process.network, process.network.run
    workspace = _total(live, Role.WORKSPACE)
    if network.workspace.given is None:
        user = network.workspace.largest_user()
        message = f"All layers share one workspace of {format_size(workspace)}, which layer {user} asks for."
        advice = "cuDNN's pick is modelled; pass the size in Darknet's log as --set cudnn_workspace=SIZE."
        yield Finding("workspace", message, workspace, advice if run.cudnn else "")
    half = _total(live, Role.HALF_WEIGHTS, Role.HALF_GRADIENT, Role.STAGING)
    message = f"CUDNN_HALF saves no memory: it adds {format_size(half)} of half-precision copies."
    yield Finding("half-copies", message, half, "Build with CUDNN_HALF=0 if memory matters more than speed.")
    if not run.training:
        adam = _total(live, Category.OPTIMIZER)
        message = f"adam=1 makes {format_size(adam)} of optimizer state, even though inference never uses it."
        yield Finding("unused-optimizer", message, adam, "Remove adam=1 from the cfg used for inference.")
        unused = _total(live, Category.GRADIENTS)
        message = f"Connected, route and other layers make {format_size(unused)} of gradients even in inference."
        yield Finding("unused-gradients", message, unused)
    message = f"-map loads a second copy of the network first, and keeps {format_size(process.validation_bytes)} of it."
    yield Finding("map-copy", message, process.validation_bytes, "Leave out -map, and run `detector map` afterwards.")
    if network.level >= 2:
        pinned = sum(buffer.size for buffer in process.trace.buffers if buffer.pool is HOST and buffer.layer is None)
        message = (
            f"optimized_memory={network.level} pins {format_size(pinned)} of host memory, which cannot be swapped."
        )
        yield Finding("pinned-host", message, pinned, "Check that the host has that much to spare.")
