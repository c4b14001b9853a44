"""The engine's options, and the planner's request that settings amount to."""

from __future__ import annotations

from dataclasses import replace

from netfit.errors import SettingError
from netfit.inference_engine.kernels.compiled import load_loops
from netfit.inference_engine.machine import usable_threads
from netfit.inference_engine.planning.request import Algorithm, Kernels, Request
from netfit.runtimes import Option, Settings
from netfit.runtimes.options import choice, count, number, size

_MOST_THREADS = 1024

OPTIONS = (
    Option("threads", count(), "The most threads that compute. Default: the physical cores."),
    Option("kernels", choice(*Kernels), "compiled, numpy or torch. Default: compiled if built, and torch on a GPU."),
    Option("algorithm", choice(*Algorithm), "The one convolution algorithm to use wherever it applies and fits."),
    Option("storage", choice("resident", "streamed"), "Keep all weights, or read all from the file in every run."),
    Option("workspace", size, "The most workspace for convolutions; 0 leaves only the direct form."),
    Option("band", count(0), "Run the longest possible chains, this many rows at a time; 0 forbids bands."),
    Option("slice", count(), "Samples to run at a time."),
    Option("tolerance", number(0, 1), "The most error with which precision auto may choose fp16.", 0.005),
)


def with_defaults(settings: Settings) -> Settings:
    """With the threads, kernels and precision filled in and checked."""
    options, gpu = settings.options, settings.device.is_gpu
    usual = Kernels.TORCH if gpu else Kernels.COMPILED if load_loops() else Kernels.NUMPY
    kernels, threads = Kernels(options.get("kernels", usual)), options.get("threads") or usable_threads()
    if gpu and kernels is not Kernels.TORCH:
        raise SettingError("kernels: only torch's run on a GPU; leave the option out")
    if kernels is Kernels.COMPILED and not load_loops():
        raise SettingError(
            "kernels: the compiled loops were not built, or do not suit this processor; "
            "leave the option out, or install netfit again with GCC or Clang present"
        )
    if threads > _MOST_THREADS:
        raise SettingError(f"threads: {threads} is past the limit of {_MOST_THREADS}")
    precision, algorithm = settings.precision or "fp32", options.get("algorithm")
    if algorithm == Algorithm.CUDNN and kernels is not Kernels.TORCH:
        raise SettingError("algorithm: cudnn runs through torch; add --device cuda")
    if algorithm == Algorithm.WINOGRAD_STORED and (precision != "fp32" or options.get("storage") == "streamed"):
        raise SettingError("algorithm: transformed filters are stored resident and in fp32 only; use winograd")
    return replace(settings, precision=precision, options={**options, "threads": threads, "kernels": kernels.value})


def make_request(settings: Settings, budget: int | None) -> Request:
    """`budget` is what the engine itself may add."""
    options = settings.options
    return Request(
        budget,
        Kernels(options["kernels"]),
        options["threads"],
        settings.device,
        algorithm=Algorithm(options["algorithm"]) if "algorithm" in options else None,
        storage=options.get("storage"),
        workspace=options.get("workspace"),
        band=options.get("band"),
        slice=options.get("slice"),
    )
