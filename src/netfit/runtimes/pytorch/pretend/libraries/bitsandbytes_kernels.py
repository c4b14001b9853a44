"""What bitsandbytes' operators allocate on a CUDA card, as in backends/{cuda,default}/ops.py of its release 0.51.

Each function has the name and the arguments of an operator in `torch.ops.bitsandbytes`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from netfit.formats.pytorch.internals import device_interceptor
from netfit.memory import Category
from netfit.runtimes.pytorch.roles import TensorRole

_ALWAYS_FUSED, _SOMETIMES_FUSED = 4, 1536
"""Up to so many rows, `gemm_4bit` multiplies without unpacking the weights: always, or on some cards and shapes."""


def unpacked(like: Tensor, shape: Sequence[int], dtype: torch.dtype, *, optional: bool = False) -> Tensor:
    """Room for weights at full size while they are used. An `optional` one is absent at the bottom of the range."""
    weights = like.new_empty(shape, dtype=dtype)
    if buffer := device_interceptor().ledger.buffer(weights):
        buffer.category, buffer.role, buffer.label = Category.WORKSPACE, TensorRole.UNPACKED, TensorRole.UNPACKED.value
        buffer.low = 0 if optional else buffer.low
    return weights


def quantize_4bit(weights: Tensor, blocksize: int, _kind: str, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    weights = weights.contiguous()
    absmax = weights.new_empty(math.ceil(weights.numel() / blocksize), dtype=torch.float32)
    return weights.new_empty(math.ceil(weights.numel() / 2 / storage.itemsize), 1, dtype=storage), absmax


def dequantize_4bit(packed: Tensor, _absmax: Tensor, _block: int, _kind: str, shape: Any, dtype: torch.dtype) -> Tensor:
    return unpacked(packed, shape, dtype)


def quantize_blockwise(values: Tensor, _code: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    absmax = values.new_empty(math.ceil(values.numel() / blocksize), dtype=torch.float32)
    return torch.empty_like(values, dtype=torch.uint8), absmax


def dequantize_blockwise(packed: Tensor, _absmax: Tensor, _code: Tensor, _block: int, dtype: torch.dtype) -> Tensor:
    return unpacked(packed, packed.shape, dtype)


def gemv_4bit(source: Tensor, _packed: Tensor, shape: Sequence[int], *_scales: Any) -> Tensor:
    return source.contiguous().new_empty(*source.shape[:-1], shape[0])


def gemm_4bit(
    source: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    *_scales: Any,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    **_nested: Any,
) -> Tensor:
    rows = source.shape[:-1].numel()
    if rows <= _ALWAYS_FUSED:
        return gemv_4bit(source, packed, shape)
    optional = rows <= _SOMETIMES_FUSED
    _scales = () if absmax_8bit is None else tuple(
        unpacked(packed, absmax_8bit.shape, torch.float32, optional=optional) for _ in range(2)
    )  # fmt: skip
    return functional.linear(source, unpacked(packed, shape, source.dtype, optional=optional), bias)


def int8_vectorwise_quant(values: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """Columns with outliers are kept in 16 bits. There are a handful, which are left out but for one."""
    values = values.contiguous()
    scales = values.new_empty(values.shape[:-1].numel(), dtype=torch.float32)
    rounded = torch.empty_like(values, dtype=torch.int8)
    if not threshold:
        return rounded, scales, None
    _outliers = values.abs() >= threshold
    return rounded, scales, values.new_zeros(1, dtype=torch.long)


def int8_double_quant(values: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    by_rows, row_scales, outliers = int8_vectorwise_quant(values, threshold)
    column_scales = values.abs().flatten(0, -2).amax(0).float()
    return by_rows, torch.round(values.mul(127) / column_scales).to(torch.int8), row_scales, column_scales, outliers


def int8_vectorwise_dequant(rounded: Tensor, scales: Tensor) -> Tensor:
    return rounded * scales.view(-1, 1) * (1 / 127)


def int8_linear_matmul(source: Tensor, weights: Tensor) -> Tensor:
    return source.new_empty(*source.shape[:-1], len(weights), dtype=torch.int32)


def int8_mm_dequant(sums: Tensor, *_scales: Any, dtype: torch.dtype | None = None, **_bias: Any) -> Tensor:
    return torch.empty_like(sums, dtype=torch.float16).to(dtype or torch.float16)


def int8_scaled_mm(
    source: Tensor, weights: Tensor, *_scales: Any, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    return int8_mm_dequant(int8_linear_matmul(source, weights), dtype=dtype)


def int8_mixed_scaled_mm(source: Tensor, rounded: Tensor, weights: Tensor, *_rest: Any) -> tuple[Tensor, Tensor]:
    outliers = source.new_empty(len(source), 1)
    return torch.empty_like(int8_scaled_mm(rounded, weights, dtype=source.dtype)), outliers
