"""Which kernel `scaled_dot_product_attention` picks, by release of PyTorch, card and the program's own switches.

The conditions are those of cuda/sdp_utils.cpp and sdp_utils_cpp.{h,cpp} in ATen/native/transformers, read at 2.6, 2.9
and 2.11, with what the headers of 2.13.0 and 2.14.1 add. Tests compare the CPU's choice with PyTorch's own.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from netfit.devices.cudnn.sizes import AMPERE, VOLTA
from netfit.formats.pytorch.internals import attention_priority
from netfit.runtimes.pytorch.kernels.call import KernelTarget

switches: Any = torch.backends.cuda

FLASH, EFFICIENT, CUDNN, MATH = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
)
HALVES = (torch.float16, torch.bfloat16)

SHARED_HEADS_SINCE = (2, 14)
"""The memory-efficient kernel takes grouped queries, and every fused one a single key head or no batch axis."""
_GROUPS_ON_CPU_SINCE = (2, 9)
_WIDE_CUDNN_HEADS_SINCE = (2, 9)

_DEFAULT_ORDER = (FLASH, EFFICIENT, MATH, CUDNN)
_CUDNN_FIRST = (CUDNN, FLASH, EFFICIENT, MATH)
_HOPPER = (9, 0)


class Attention(NamedTuple):
    """The arguments that decide the kernel. Tensors are (batch, heads, length, width) where a fused kernel applies."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    dropout: float = 0.0
    causal: bool = False
    grouped: bool = False
    """`enable_gqa`: several query heads share each head of the keys and values."""

    @property
    def needs_gradient(self) -> bool:
        """Whether a backward pass may follow."""
        return torch.is_grad_enabled() and any(each.requires_grad for each in self[:3] if isinstance(each, Tensor))

    @property
    def widths(self) -> tuple[int, int]:
        """Of a head of the query, and of the value."""
        return self.query.shape[-1], self.value.shape[-1]


def choose_backend(call: Attention, target: KernelTarget) -> SDPBackend:
    """`select_sdp_backend`: the first kernel, in order of priority, that is switched on and takes the call."""
    tests = _ON_GPU if target.device.is_gpu else _ON_CPU
    for backend in _priority_order(target) if target.device.is_gpu else _DEFAULT_ORDER:
        if backend == MATH and switches.math_sdp_enabled():
            return MATH
        if backend in tests and _is_dense(call) and tests[backend](call, target):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def _priority_order(target: KernelTarget) -> tuple[SDPBackend, ...]:
    order = tuple(map(SDPBackend, attention_priority()))
    is_default = order[: len(_DEFAULT_ORDER)] == _DEFAULT_ORDER
    return _CUDNN_FIRST if is_default and _prefers_cudnn(target) else order


def _prefers_cudnn(target: KernelTarget) -> bool:
    """`check_prefer_cudnn_attention`. 2.10 asks for a newer cuDNN than its default wheels hold."""
    if target.release == (2, 9):
        return target.capability in (_HOPPER, (10, 0)) and os.environ.get("TORCH_CUDNN_SDPA_PREFERRED") != "0"
    is_data_centre = target.capability in (_HOPPER, (10, 0), (10, 3))
    return is_data_centre and target.release >= (2, 11) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"


def _is_dense(call: Attention) -> bool:
    """What every fused kernel asks."""
    tensors = call.query, call.key, call.value
    if any(each.dim() != 4 or not each.numel() or len(each) != len(call.query) for each in tensors):
        return False
    return all(each.stride(-1) == 1 for each in tensors) and call.query.shape[-1] == call.key.shape[-1]


def _takes_heads(call: Attention, target: KernelTarget, groups: bool = True) -> bool:
    """`check_batch_size_and_num_heads_dense`."""
    heads, key_heads = call.query.shape[1], call.key.shape[1]
    if key_heads != call.value.shape[1]:
        return False
    if call.grouped and groups:
        return not heads % key_heads
    return heads == key_heads or (key_heads == 1 and target.release >= SHARED_HEADS_SINCE)


def _takes_mask(call: Attention) -> bool:
    """`check_attn_mask_shape`: a mask that is learned, or has three axes, rules out cuDNN's kernel and the CPU's."""
    return call.mask is None or (not call.mask.requires_grad and call.mask.dim() in (2, 4))


def _has_dense_rows(mask: Tensor | None) -> bool:
    return mask is None or mask.stride(-1) == 1


def _flash(call: Attention, target: KernelTarget) -> bool:
    width, value_width = call.widths
    if not switches.flash_sdp_enabled() or target.capability[0] < AMPERE or call.query.dtype not in HALVES:
        return False
    if call.mask is not None or width != value_width or width > 256:
        return False
    has_little_shared_memory = (8, 6) <= target.capability <= (8, 9) or target.capability[0] == 12
    if has_little_shared_memory and call.needs_gradient and width > 192 and (width <= 224 or call.dropout):
        return False
    return (not call.causal or call.query.shape[2] == call.key.shape[2]) and _takes_heads(call, target)


def _efficient(call: Attention, target: KernelTarget) -> bool:
    major, dtype = target.capability[0], call.query.dtype
    types = (torch.float32, *HALVES) if major >= AMPERE else (torch.float32, torch.float16)
    if not switches.mem_efficient_sdp_enabled() or major < 5 or dtype not in types:
        return False
    alignment = 8 if dtype in HALVES and major >= VOLTA else 4 if major >= AMPERE else 1  # minimum_gemm_alignment
    if any(width % alignment for width in call.widths) or not _has_dense_rows(call.mask):
        return False
    return _takes_heads(call, target, groups=target.release >= SHARED_HEADS_SINCE)


def _cudnn(call: Attention, target: KernelTarget) -> bool:
    if not switches.cudnn_sdp_enabled() or target.capability[0] < AMPERE or call.query.dtype not in HALVES:
        return False
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    widest = 256 if target.capability == _HOPPER and target.release >= _WIDE_CUDNN_HEADS_SINCE else 128
    widest = 192 if target.capability[0] == 10 and call.widths == (192, 128) else widest
    if any(width % 8 or width > widest for width in call.widths):
        return False
    if call.key.shape[2] == 1 or (call.query.shape[2] == 1 and call.dropout):
        return False
    return _takes_mask(call) and _has_dense_rows(call.mask) and _takes_heads(call, target)


def _flash_on_cpu(call: Attention, target: KernelTarget) -> bool:
    if not switches.flash_sdp_enabled() or call.dropout or call.widths[0] != call.widths[1]:
        return False
    return _takes_mask(call) and _takes_heads(call, target, groups=target.release >= _GROUPS_ON_CPU_SINCE)


_ON_GPU: dict[SDPBackend, Callable[[Attention, KernelTarget], bool]] = {
    FLASH: _flash,
    EFFICIENT: _efficient,
    CUDNN: _cudnn,
}
_ON_CPU: dict[SDPBackend, Callable[[Attention, KernelTarget], bool]] = {FLASH: _flash_on_cpu}
