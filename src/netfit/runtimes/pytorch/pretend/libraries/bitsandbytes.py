"""Lets the real bitsandbytes run on the pretend device: its Python as it is, and rules in place of its CUDA kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from netfit.formats.pytorch.internals import device_interceptor
from netfit.memory import Category
from netfit.runtimes.pytorch.pretend.libraries import bitsandbytes_kernels as kernels
from netfit.runtimes.pytorch.pretend.patches import Patches, always
from netfit.runtimes.pytorch.tracing.state import allocating

_MAKING_TENSORS = (
    "quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise", "gemv_4bit", "gemm_4bit",
    "int8_vectorwise_quant", "int8_double_quant", "int8_vectorwise_dequant", "int8_linear_matmul", "int8_mm_dequant",
    "int8_scaled_mm", "int8_mixed_scaled_mm",
)  # fmt: skip
_IN_PLACE = ("optimizer_update_32bit", "optimizer_update_8bit_blockwise")

_PAGED = (
    "The paged optimizer's state, made at {}, is counted on the card. "
    "On a full card the driver moves it to the host, so the job may still run, slowly."
)


def adapt(library: Any, patches: Patches) -> None:
    rules = {name: getattr(kernels, name) for name in _MAKING_TENSORS} | dict.fromkeys(_IN_PLACE, always(None))
    for name, rule in rules.items():
        if hasattr(torch.ops.bitsandbytes, name):
            patches.replace(torch.ops.bitsandbytes, name, _Operator(getattr(torch.ops.bitsandbytes, name), rule))
    for kind in (library.nn.Params4bit, library.nn.Int8Params):
        patches.wrap(kind, "_quantize", _as_weights)
    patches.answer(library.functional, {"get_paged": _paged, "fill": always(None), "prefetch_tensor": always(None)})


class _Operator:
    """Stands for an operator and its overloads. Those that write to `out` allocate nothing."""

    def __init__(self, original: Any, rule: Callable[..., Any]) -> None:
        self.original, self.rule, self.default = original, rule, self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not device_interceptor():
            return self.original(*args, **kwargs)
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            return self.rule(*args, **kwargs)

    def out(self, *args: Any, **kwargs: Any) -> None:
        if not device_interceptor():
            self.original.out(*args, **kwargs)


def _as_weights(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with allocating(device_interceptor(), Category.WEIGHTS):
        return original(*args, **kwargs)


def _paged(*shape: int, dtype: torch.dtype = torch.float32, device: Any = "cuda") -> torch.Tensor:
    device_interceptor().assumptions.note(_PAGED)
    return torch.empty(shape, dtype=dtype, device=device)
