"""What `fit` may turn in a Darknet job."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator

from netfit import limits
from netfit.errors import FileError
from netfit.formats.darknet.shapes import Dims, image, infer_shapes, stride_of
from netfit.runtimes.darknet.options import DarknetSettings
from netfit.runtimes.darknet.run import RunConfig
from netfit.runtimes.knobs import Harm, Knob, Scale, Step, divisors

_LONGEST_SIDE = 1 << 14
_LARGEST_BATCH = 1 << 16
# The sizes of the levels that work from host memory put them after any number of subdivisions.
_LEVELS = tuple(
    Step(level, {"optimized_memory": level}, Harm.TIME, f"{cost}; needs random=0", size)
    for level, size, cost in (
        (1, 1, "slightly slower: layers share gradient buffers"),
        (2, 100, "much slower: outputs move to 8 GiB or more of pinned host memory"),
        (3, 200, "slowest: outputs and gradients move to 8 GiB or more of pinned host memory"),
    )
)


def knobs(run: RunConfig, settings: DarknetSettings) -> Iterator[Knob]:
    yield from _training_knobs(run) if run.training else _inference_knobs(run, settings.batch or 1)
    if run.half:
        step = Step(0, {"precision": "fp32"}, Harm.TIME, "slower on cards with tensor cores; Darknet must be rebuilt")
        yield Knob("cudnn_half", 1, [step], ordered=True)
    first = run.shapes.input
    steps = [
        Step((h, w), {"input": (first.c, h, w)}, Harm.RESOLUTION, f"{h * w / (first.h * first.w):.0%} of the pixels")
        for h, w in reversed(_sizes(run, max(first.h, first.w) - 1))
        if h <= first.h and w <= first.w
    ]
    if steps:
        yield Knob("input", (first.h, first.w), steps, ordered=True)


def _training_knobs(run: RunConfig) -> Iterator[Knob]:
    net = run.net
    steps = [
        Step(
            count, {"subdivisions": count}, Harm.TIME, f"slower: {count} passes of {net.batch // count} for each update"
        )
        for count in more_subdivisions(run)
    ]
    if steps:
        yield Knob("subdivisions", net.subdivisions, steps, ordered=True)
    if run.gpu and (levels := _LEVELS[net.optimized_memory :]):
        yield Knob("optimized_memory", net.optimized_memory, levels)
    if run.random:
        step = Step(0, {"random": 0}, Harm.RECIPE, "trains at one size, so it copes less well with other scales")
        yield Knob("random", run.random, [step])
    if net.adam:
        step = Step("sgd", {"optimizer": "sgd"}, Harm.RECIPE, "SGD with momentum, which needs its own learning rate")
        yield Knob("optimizer", "adam", [step], ordered=True)


def _inference_knobs(run: RunConfig, batch: int) -> Iterator[Knob]:
    if run.net.adam:
        yield Knob("adam", 1, [Step(0, {"adam": 0}, Harm.NOTHING, "nothing: inference never uses it")], ordered=True)
    halves = (batch >> times for times in range(1, batch.bit_length()))
    steps = [Step(count, {"batch": count}, Harm.TIME, f"slower: {count} at a time") for count in halves]
    if steps:
        yield Knob("batch", batch, steps, ordered=True)


def scales(run: RunConfig, settings: DarknetSettings) -> Iterator[Scale]:
    """Each stops where a buffer would outgrow Darknet's 32-bit sizes."""
    first, batch = run.shapes.input, settings.batch or 1
    largest = max(each.output.size for each in (run.resized() or run.shapes).layers)
    room = limits.DIMENSION / (run.batch * largest)
    passes = run.net.subdivisions if run.training else 1
    most = min(max(int(room * run.batch) // run.steps, 1), _LARGEST_BATCH)
    values = range(_least_samples(run) * passes, max(most * passes, batch) + 1, passes)
    yield Scale("batch", values, lambda value: {"batch": value}, batch, lambda value: max(value // passes, 1))
    side = max(first.h, first.w)
    if sizes := _sizes(run, max(min(int(side * math.sqrt(room)), _LONGEST_SIDE), side)):
        yield Scale("input", sizes, lambda value: {"input": (first.c, *value)}, (first.h, first.w))
    if run.training and (counts := _subdivisions(run)[::-1]):
        yield Scale("subdivisions", counts, lambda value: {"subdivisions": value}, passes, lambda n: max(batch // n, 1))


def _least_samples(run: RunConfig) -> int:
    return 2 if run.training and run.net.contrastive else 1


def _subdivisions(run: RunConfig) -> list[int]:
    """The divisors of the batch, so that an update sees all of it."""
    batch = run.net.batch
    return [count for count in divisors(batch) if batch // count >= _least_samples(run)]


def more_subdivisions(run: RunConfig) -> list[int]:
    """Those that make the mini-batch smaller than it is, fewest first."""
    return [count for count in _subdivisions(run) if run.net.batch // count < run.net.batch // run.net.subdivisions]


def _sizes(run: RunConfig, longest: int) -> list[tuple[int, int]]:
    """Heights and widths on the network's stride, nearest to the present aspect ratio, smallest first."""
    first, stride = run.shapes.input, stride_of(run.network)
    if not first.c or _has_fixed_size(run):
        return []
    side = max(first.h, first.w)
    sizes = [
        (max(round(cells * first.h / side), 1) * stride, max(round(cells * first.w / side), 1) * stride)
        for cells in range(1, min(longest, _LONGEST_SIDE) // stride + 1)
    ]
    if not sizes or _works(run, image(first.c, *sizes[0])):
        return sizes
    # Unpadded layers set a least size; a network that still fails above it has no legal steps.
    return sizes[bisect.bisect(sizes, False, key=lambda size: _works(run, image(first.c, *size))) :]


def _has_fixed_size(run: RunConfig) -> bool:
    """Whether a crop, or weights for each position, tie the network to its input size."""
    pooled = False
    for layer in run.network.layers:
        pooled |= layer.kind == "avgpool"
        if layer.kind in ("crop", "local") or (not pooled and layer.kind in ("connected", "rnn", "gru", "lstm")):
            return True
    return False


def _works(run: RunConfig, first: Dims) -> bool:
    try:
        infer_shapes(run.network, first)
    except FileError:
        return False
    return True
