"""The kernel that `scaled_dot_product_attention` picks. On meta it would always store the whole matrix of weights.

The GPU's conditions are those of ATen/native/transformers/cuda/sdp_utils.cpp at pytorch/pytorch 001f694aef6f, but that
the memory-efficient kernel is not given grouped queries, which older releases send to plain attention. cuDNN's kernel,
preferred on some cards, is taken to keep what flash attention keeps. Tests compare the CPU's choice with real runs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from netfit.devices.cudnn.sizes import AMPERE, VOLTA, generation
from netfit.runtimes.pytorch.kernels.roles import KernelRole
from netfit.runtimes.pytorch.tracing.recorder import Recorder

_FLASH_WIDTH = 256
_MASK_ALIGNMENT = 8
_HALVES = (torch.float16, torch.bfloat16)

aten = torch.ops.aten


def attention(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **_scale_and_groups: Any,
) -> Any:
    if {query.dim(), key.dim(), value.dim()} != {4} or {query.stride(-1), key.stride(-1), value.stride(-1)} != {1}:
        return NotImplemented
    if not len(query) == len(key) == len(value) or query.shape[-1] != key.shape[-1]:
        return NotImplemented
    choose = _on_gpu if recorder.device.is_gpu else _on_cpu
    return choose(recorder, query, key, value, mask, dropout, causal)


def _on_gpu(
    recorder: Recorder, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool
) -> Any:
    modern = generation(recorder.device) >= AMPERE
    width, is_half = query.shape[-1], query.dtype in _HALVES
    suits_flash = modern and is_half and mask is None and width == value.shape[-1] <= _FLASH_WIDTH
    if suits_flash and (not causal or query.shape[2] == key.shape[2]) and torch._C._get_flash_sdp_enabled():
        padded = [functional.pad(each, (0, -width % 8)) if width % 8 else each for each in (query, key, value)]
        return aten._scaled_dot_product_flash_attention(*padded, dropout, causal)[0][..., :width]
    alignment = 8 if is_half and generation(recorder.device) >= VOLTA else 4 if modern else 1  # minimum_gemm_alignment
    types = (torch.float32, *_HALVES) if modern else (torch.float32, torch.float16)
    if width % alignment or value.shape[-1] % alignment or query.shape[1] != key.shape[1] or query.dtype not in types:
        return NotImplemented
    if not torch._C._get_mem_efficient_sdp_enabled():
        return NotImplemented
    bias = None if mask is None else _aligned(_additive(mask, query)).expand(*query.shape[:3], key.shape[2])
    keeps_sums = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, keeps_sums, dropout, causal)[0]


def _on_cpu(
    recorder: Recorder, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool
) -> Any:
    if dropout or query.shape[-1] != value.shape[-1] or not torch._C._get_flash_sdp_enabled():
        return NotImplemented
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        return NotImplemented
    if _takes_fast_path(recorder) and query.shape == key.shape and not causal:
        recorder.scratch(query.nbytes // query.shape[-1] * key.shape[2], KernelRole.ATTENTION_MATRIX)
    bias = None if mask is None else _additive(mask, query)
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, causal, attn_mask=bias)[0]


def _takes_fast_path(recorder: Recorder) -> bool:
    """In inference `nn.MultiheadAttention` has a kernel of its own, which on the CPU makes the whole matrix."""
    layers = recorder.layers
    module = layers.modules[layers.running[-1]] if layers.running else None
    is_inference = not torch.is_grad_enabled() and not (module and module.training)
    return isinstance(module, nn.MultiheadAttention) and is_inference and module.batch_first


def _additive(mask: Tensor, query: Tensor) -> Tensor:
    """`convert_boolean_attn_mask`."""
    return mask.to(query.dtype) if mask.dtype == torch.bool else mask


def _aligned(bias: Tensor) -> Tensor:
    """`preprocess_mask`: rows must start on a boundary, so other masks are copied with padding."""
    if bias.stride(-1) == 1 and not any(stride % _MASK_ALIGNMENT for stride in bias.stride()[:-1]):
        return bias
    columns = bias.shape[-1]
    return functional.pad(bias, (0, _MASK_ALIGNMENT - columns % _MASK_ALIGNMENT))[..., :columns]
