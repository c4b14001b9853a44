"""`scaled_dot_product_attention` through the kernel that the device would pick.

On meta it would always store the whole matrix of weights. This follows the function of that name in
ATen/native/transformers/attention.cpp (pytorch/pytorch 001077cbc0f3).
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from netfit.runtimes.pytorch.kernels.sdpa import CUDNN, EFFICIENT, MATH, SHARED_HEADS_SINCE, Attention, choose_backend
from netfit.runtimes.pytorch.tracing.recorder import Recorder

_ALIGNMENT = 8

aten = torch.ops.aten


def attention(recorder: Recorder, *args: Any, scale: float | None = None, enable_gqa: bool = False) -> Any:
    """The output of a fused kernel, or NotImplemented where PyTorch would use plain attention."""
    call, target = Attention(*args)._replace(grouped=enable_gqa), recorder.target
    has_no_batch = call.query.dim() == call.key.dim() == call.value.dim() == 3 and target.release >= SHARED_HEADS_SINCE
    if has_no_batch:
        mask = None if call.mask is None else call.mask[(None,) * (4 - call.mask.dim())]
        call = call._replace(query=call.query[None], key=call.key[None], value=call.value[None], mask=mask)
    backend = choose_backend(call, target)
    if backend == MATH:
        return NotImplemented
    run = _cudnn if backend == CUDNN else _efficient if backend == EFFICIENT else flash
    output = (run if target.device.is_gpu else _flash_on_cpu)(call)
    return output.squeeze(0) if has_no_batch else output


def flash(call: Attention) -> Any:
    width = call.query.shape[-1]
    padded = [functional.pad(each, (0, -width % _ALIGNMENT)) if width % _ALIGNMENT else each for each in call[:3]]
    output = aten._scaled_dot_product_flash_attention(*padded, call.dropout, call.causal)[0]
    return output[..., :width] if width % _ALIGNMENT else output


def _efficient(call: Attention) -> Any:
    bias = _additive(call)
    if bias is not None:
        bias = _aligned(bias).expand(*call.query.shape[:3], call.key.shape[2])
    kernel = aten._scaled_dot_product_efficient_attention
    return kernel(*call[:3], bias, call.needs_gradient, call.dropout, call.causal)[0]


def _cudnn(call: Attention) -> Any:
    kernel = aten._scaled_dot_product_cudnn_attention
    return kernel(*call[:3], _additive(call), call.needs_gradient, call.dropout, call.causal)[0]


def _flash_on_cpu(call: Attention) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu(*call[:3], 0.0, call.causal, attn_mask=_additive(call))[0]


def _additive(call: Attention) -> Tensor | None:
    """`convert_boolean_attn_mask`."""
    return call.mask.to(call.query.dtype) if call.mask is not None and call.mask.dtype == torch.bool else call.mask


def _aligned(bias: Tensor) -> Tensor:
    """`preprocess_mask`: rows must start on a boundary, so other masks are copied with padding."""
    if bias.stride(-1) == 1 and not any(stride % _ALIGNMENT for stride in bias.stride()[:-1]):
        return bias
    columns = bias.shape[-1]
    return functional.pad(bias, (0, _ALIGNMENT - columns % _ALIGNMENT))[..., :columns]
