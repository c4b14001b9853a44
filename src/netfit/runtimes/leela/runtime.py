"""Leela Zero's settings, and what `fit` may do with them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from netfit.devices.host import usable_cores
from netfit.errors import SettingError
from netfit.formats import Model
from netfit.formats.leela import FORMAT, Network
from netfit.runtimes.base import Runtime
from netfit.runtimes.knobs import Changes, Harm, Knob, Scale, Step
from netfit.runtimes.leela.findings import explain
from netfit.runtimes.leela.host import replay_cpu
from netfit.runtimes.leela.layout import MOST_THREADS, Layout, LeelaOptions, LeelaSettings
from netfit.runtimes.leela.opencl import is_timed, replay_opencl, storage
from netfit.runtimes.replay import Layer, Replay

_DEFAULT_BATCH = 5
_PRECISION_FLAGS = {"fp32": "single", "fp16": "half", "auto": "auto"}
_HEAP_TOLERANCE = (0.01, 0.02)
"""What the C library's heap adds to the host's buffers (`python -m benchmarks.leela_host`)."""


class LeelaZero(Runtime[Network, LeelaOptions]):
    name = "leela-zero"
    formats = (FORMAT,)
    devices = ("opencl", "cpu")
    modes = ("infer",)
    precisions = ("auto", "fp32", "fp16")
    options = LeelaOptions

    def resolve(self, model: Model[Network], settings: LeelaSettings) -> LeelaSettings:
        batch = model.network.given_batch(settings.input) or settings.batch
        settings = replace(settings, batch=batch, input=model.network.input_shape)
        return _resolve_gpu(settings) if settings.device.is_gpu else _resolve_cpu(settings)

    def replay(self, model: Model[Network], settings: LeelaSettings) -> Replay:
        network = model.network
        layout = Layout(network, settings)
        figures = {"blocks": network.blocks, "channels": network.filters, "threads": layout.threads}
        replay = partial(
            Replay,
            layers=list(_layers(layout)),
            parameters=network.parameters,
            warnings=[f"Leela Zero clamps threads to {MOST_THREADS}"] * (settings.options.threads != layout.threads),
            explain=partial(explain, layout),
        )
        if not settings.device.is_gpu:
            modelled = ["the file's text while loading", "the program and its heap", "the search"]
            exact = ["weights", "evaluation buffers"]
            return replay(
                replay_cpu(layout), figures=figures, exact=exact, modelled=modelled, tolerance=_HEAP_TOLERANCE
            )
        tuned = all(settings.options.tuning)
        return replay(
            replay_opencl(layout),
            figures={**figures, "workers": layout.workers, "precision": _PRECISION_FLAGS[storage(layout)]},
            exact=["every OpenCL buffer" if tuned else "every OpenCL buffer before padding"],
            modelled=["the driver's context", *([] if tuned else ["the tuner's padding"]), "host memory"],
        )

    def knobs(self, model: Model[Network], settings: LeelaSettings) -> Sequence[Knob]:
        layout = Layout(model.network, settings)
        fewer = [Step(n, {"threads": n}, Harm.TIME, "a slower search") for n in _lower(layout.threads)]
        threads = Knob("threads", layout.threads, fewer)
        if not settings.device.is_gpu:
            return [threads]
        smaller = [Step(n, {"batch": n}, Harm.TIME, "fewer evaluations a second") for n in _lower(layout.batch)]
        knobs = [
            Knob("batch", layout.batch, smaller),
            threads,
            Knob("precision", settings.precision, _narrower(layout)),
        ]
        if is_timed(layout) and settings.options.autodetect == "together":
            step = Step("in-turn", {"autodetect": "in-turn"}, Harm.TIME, "a rebuild at start-up; needs version 0.16")
            knobs.insert(0, Knob("autodetect", "together", [step]))
        return [knob for knob in knobs if knob.steps]

    def scales(self, model: Model[Network], settings: LeelaSettings) -> Sequence[Scale]:
        layout = Layout(model.network, settings)
        threads = Scale("threads", range(layout.batch, MOST_THREADS + 1), lambda n: {"threads": n}, layout.threads)
        if not settings.device.is_gpu:
            return [threads]
        each = layout.threads // layout.batch

        def with_threads(batch: int) -> Changes:
            """Threads keep their ratio to the batch, and so the workers their number."""
            return {"batch": batch, "threads": layout.threads if batch == layout.batch else batch * each}

        return [Scale("batch", range(1, MOST_THREADS // each + 1), with_threads, layout.batch, int), threads]

    def instructions(self, model: Model[Network], before: LeelaSettings, after: LeelaSettings) -> Sequence[str]:
        flags = ["--cpu-only"]
        if after.device.is_gpu:
            flags = [f"--precision {_PRECISION_FLAGS[str(after.precision)]}", f"--batchsize {after.batch}"]
        lines = [" ".join(["leelaz", *flags, f"--threads {after.options.threads}", "--weights FILE"])]
        if before.options.autodetect != after.options.autodetect:
            lines.insert(0, "# with Leela Zero 0.16 or later, which times the precisions in turn")
        return lines


def _resolve_gpu(settings: LeelaSettings) -> LeelaSettings:
    """Leela.cpp calculate_thread_count_gpu."""
    threads, per_batch = settings.options.threads, 2 * settings.options.gpus
    batch = settings.batch or (math.ceil(min(threads, MOST_THREADS) / per_batch) if threads else _DEFAULT_BATCH)
    threads = threads or min(batch * per_batch, MOST_THREADS)
    if batch > MOST_THREADS:
        raise SettingError(f"batch: Leela Zero needs a thread for each position and has {MOST_THREADS}; give less")
    if threads < batch:
        raise SettingError(f"threads: Leela Zero refuses {threads} for a batch of {batch}; give at least {batch}")
    return settings.changed({"batch": batch, "threads": threads, "precision": settings.precision or "auto"})


def _resolve_cpu(settings: LeelaSettings) -> LeelaSettings:
    if settings.precision == "fp16":
        raise SettingError("precision: Leela Zero has half storage on OpenCL only; leave it out, or name a GPU")
    if settings.batch not in (None, 1):
        raise SettingError("batch: on the CPU each of Leela Zero's threads takes one position; use --set threads=N")
    threads = settings.options.threads or min(usable_cores(logical=True), MOST_THREADS)
    return settings.changed({"batch": 1, "threads": threads, "precision": "fp32"})


def _layers(layout: Layout) -> Iterator[Layer]:
    """FLOPs are those of the plain convolution."""
    board = layout.network.board
    for layer in layout.network.layers:
        kind, plane = ("dense", ()) if layer.is_dense else ("convolution", (board, board))
        flops = 2 * math.prod((*layer.kernel, *plane))
        yield Layer(layer.name, kind, (layout.batch, layer.kernel[0], *plane), layer.parameters, flops)


def _lower(value: int) -> list[int]:
    """Steps down: by a quarter at a time, which is by one from 7 down."""
    values = []
    while value > 1:
        value -= max(value // 4, 1)
        values.append(value)
    return values


def _narrower(layout: Layout) -> list[Step]:
    steps = []
    if is_timed(layout) and layout.settings.options.autodetect == "together":
        steps.append(Step("fp32", {"precision": "fp32"}, Harm.TIME, "slower where half precision would have won"))
    if is_timed(layout) or storage(layout) == "fp32":
        steps.append(Step("fp16", {"precision": "fp16"}, Harm.PRECISION, "weights and activations stored in 16 bits"))
    return steps
