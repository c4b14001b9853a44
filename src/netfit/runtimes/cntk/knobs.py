"""What `fit` may turn for CNTK, and the Python that does it."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping

from netfit.errors import SettingError
from netfit.formats.cntk.network import Network
from netfit.runtimes import Harm, Knob, Scale, Step
from netfit.runtimes.cntk import cpu
from netfit.runtimes.cntk.compiled import compile_for, minibatch_of, sized
from netfit.runtimes.cntk.findings import threads_line
from netfit.runtimes.cntk.options import CAP, CntkSettings
from netfit.shapes import Shape

_MOST_SAMPLES = 1 << 20
_MOST_THREADS = 1024
_MOST_SIDE = 1 << 14
_SIDE_STEP = 32
"""Sizes this far apart halve in the same way five times, so that skip connections still match."""
_CAPS = (256, 64, 16, 4, 1)


def knobs(network: Network, settings: CntkSettings) -> Iterator[Knob]:
    batch, on_gpu = minibatch_of(settings).batch, settings.device.is_gpu
    if not on_gpu:
        threads = settings.options.threads or 1
        steps = [Step(n, {"threads": n}, Harm.TIME, f"slower: {n} of {threads} threads") for n in _below(threads)]
        yield Knob("threads", threads, steps)
    convolutions = [each for each in compile_for(network, settings).windowed if each.node.op == "Convolution"]
    if caps := [cpu.sample_cap(each, settings) for each in convolutions if on_gpu or not cpu.mkl_takes(each)]:
        present = max(caps) if all(caps) else 0
        below = present or (_MOST_SAMPLES if on_gpu else minibatch_of(settings).steps * batch)
        cost = "slower: " + ("cuDNN has fewer algorithms to choose from" if on_gpu else "convolutions run in pieces")
        yield Knob(CAP, present, [Step(n, {CAP: n}, Harm.TIME, cost) for n in _CAPS if n < below])
    harm, cost = (
        (Harm.RECIPE, "a smaller minibatch for each update") if settings.training else (Harm.TIME, "more calls")
    )
    yield Knob("batch", batch, [Step(n, {"batch": n}, harm, cost) for n in _below(batch)], ordered=True)


def _below(count: int) -> list[int]:
    """Every smaller count up to 32, and above that sixteen to each doubling."""
    smaller = []
    while count > 1:
        grain = 1 << max((count - 1).bit_length() - 5, 0)
        count = (count - 1) // grain * grain
        smaller.append(count)
    return smaller


def scales(network: Network, settings: CntkSettings) -> Iterator[Scale]:
    yield Scale("batch", range(1, _MOST_SAMPLES + 1), lambda n: {"batch": n}, settings.batch, samples=int)
    if not settings.device.is_gpu:
        yield Scale("threads", range(1, _MOST_THREADS + 1), lambda n: {"threads": n}, settings.options.threads)
    if steps := settings.options.sequence_length:
        yield Scale("sequence_length", range(1, _MOST_SAMPLES + 1), lambda n: {"sequence_length": n}, steps)
    shape = settings.input
    if shape and not isinstance(shape, Mapping) and len(shape) == 3 and (sizes := _image_sizes(network, shape)):
        yield Scale("input", sizes, lambda size: {"input": (shape[0], *size[-2:])}, shape[1:])


def _image_sizes(network: Network, shape: Shape) -> list[Shape]:
    """Heights and widths in about the present proportions; none if a dense layer fixes the size."""
    channels, height, width = shape

    def takes(size: Shape) -> bool:
        try:
            sized(network, (channels, *size))
        except SettingError:
            return False
        return True

    longer = max(height, width)
    sizes: list[Shape] = [
        tuple(side + round(change * side / longer) * _SIDE_STEP for side in (height, width))
        for change in range(-(longer // _SIDE_STEP), max(_MOST_SIDE - longer, 0) // _SIDE_STEP + 1)
    ]
    sizes = [size for size in sizes if min(size) > 0]
    return sizes[bisect.bisect_left(sizes, True, key=takes) :] if takes(sizes[-1]) else []


def instructions(before: CntkSettings, after: CntkSettings) -> Iterator[str]:
    old, new = before.options, after.options
    if new.threads != old.threads:
        yield f"{threads_line(new.threads or 1)}  # before the first run"
    if new.sample_cap != old.sample_cap:
        yield f"cntk.layers.Convolution(..., max_temp_mem_size_in_samples={new.sample_cap})  # each convolution"
    if after.input != before.input and not isinstance(after.input, Mapping):
        yield f"features = cntk.input_variable({after.input})  # build the network on this"
    if new.sequence_length != old.sequence_length:
        yield f"sequences = [sequence[:{new.sequence_length}] for sequence in sequences]"
    if after.batch != before.batch:
        yield f"minibatches = (data[at : at + {after.batch}] for at in range(0, len(data), {after.batch}))"
