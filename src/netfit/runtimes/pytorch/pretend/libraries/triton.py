"""Triton's kernels write into tensors that their caller has made, and allocate nothing. So a launch does nothing."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from netfit.formats.pytorch.internals import device_interceptor, tree_leaves
from netfit.runtimes.pytorch.pretend.patches import Patches


def adapt(jit: Any, patches: Patches) -> None:
    """Given `triton.runtime.jit`. Autotuned kernels are launched through the same `kernel[grid](...)`."""
    patches.answer(jit.KernelInterface, {"__getitem__": lambda _kernel, _grid: _launch})


def _launch(*args: Any, **kwargs: Any) -> None:
    recorder = device_interceptor()
    recorder.assumptions.note("The Triton kernel at {} is not run, and its results are made up. Tuning is not counted.")
    for each in tree_leaves((args, kwargs)):
        if isinstance(each, Tensor) and each.is_floating_point():
            recorder.values.forget(each)
