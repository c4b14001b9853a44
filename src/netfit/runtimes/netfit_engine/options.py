"""The engine's options, and the planner's request that settings amount to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from netfit.devices.host import usable_cores
from netfit.errors import SettingError
from netfit.inference_engine.kernels.compiled import load_loops
from netfit.inference_engine.planning.request import Algorithm, Kernels, PlanRequest
from netfit.runtimes import Settings
from netfit.runtimes.options import Options, choice, count, number, option, size

_MOST_THREADS = 1024


@dataclass(frozen=True)
class EngineOptions(Options):
    """Those from `algorithm` to `slice` each take a choice away from the planner."""

    threads: int | None = option(count(), "The most threads that compute. Default: the usable physical cores.")
    kernels: str | None = option(
        choice(*map(str, Kernels)), "compiled, numpy or torch. Default: compiled if built, and torch on a GPU."
    )
    algorithm: str | None = option(
        choice(*map(str, Algorithm)), "The one convolution algorithm to use wherever it applies and fits."
    )
    storage: Literal["resident", "streamed"] | None = option(
        choice("resident", "streamed"), "Keep all weights, or read all from the file in every run."
    )
    workspace: int | None = option(size, "The most workspace for convolutions; 0 leaves the forms that need none.")
    band: int | None = option(count(0), "Run the longest possible chains, this many rows at a time; 0 forbids bands.")
    slice: int | None = option(count(), "Samples to run at a time.")
    tolerance: float = option(number(0, 1), "The most error with which precision auto may choose fp16.", 0.005)


def with_defaults(settings: Settings[EngineOptions]) -> Settings[EngineOptions]:
    """With the threads, kernels and precision filled in and checked."""
    options, gpu, precision = settings.options, settings.device.is_gpu, settings.precision or "fp32"
    usual = Kernels.TORCH if gpu else Kernels.COMPILED if load_loops() else Kernels.NUMPY
    kernels, threads = Kernels(options.kernels or usual), options.threads or usable_cores()
    if gpu and kernels is not Kernels.TORCH:
        raise SettingError("kernels: only torch's run on a GPU; leave the option out")
    if kernels is Kernels.COMPILED and not load_loops():
        raise SettingError(
            "kernels: the compiled loops were not built, or do not suit this processor; "
            "leave the option out, or install netfit again with GCC or Clang present"
        )
    if threads > _MOST_THREADS:
        raise SettingError(f"threads: {threads} is past the limit of {_MOST_THREADS}")
    if options.algorithm == Algorithm.CUDNN and kernels is not Kernels.TORCH:
        raise SettingError("algorithm: cudnn runs through torch; add --device cuda")
    if options.algorithm == Algorithm.PACKED and kernels is not Kernels.COMPILED:
        raise SettingError("algorithm: packed runs only in the compiled loops; use im2col")
    if options.algorithm == Algorithm.WINOGRAD_STORED and (precision != "fp32" or options.storage == "streamed"):
        raise SettingError("algorithm: transformed filters are stored resident and in fp32 only; use winograd")
    return replace(settings, precision=precision, options=replace(options, threads=threads, kernels=kernels.value))


def make_request(settings: Settings[EngineOptions], budget: int | None) -> PlanRequest:
    """`settings` have their defaults filled in. `budget` is what the engine itself may add."""
    options = settings.options
    return PlanRequest(
        budget,
        Kernels(str(options.kernels)),
        options.threads or 1,
        settings.device,
        algorithm=Algorithm(options.algorithm) if options.algorithm else None,
        storage=options.storage,
        workspace=options.workspace,
        band=options.band,
        slice=options.slice,
    )
