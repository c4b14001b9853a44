"""Scratch memory of the CPU's kernels.

The choice of kernel is `use_mkldnn` in ATen/native/Convolution.cpp (pytorch/pytorch cf30153c4c13). oneDNN's buffers
and their order are as PyTorch's profiler shows them, for 2.13.0 on an AMD EPYC with AVX2, and for 16-bit types on
an Intel Xeon with AMX; tests compare the two.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from netfit.bounds import Bounded
from netfit.formats.pytorch.internals import onednn_narrow_types
from netfit.runtimes.pytorch.kernel_roles import KernelRole
from netfit.runtimes.pytorch.kernels import common
from netfit.runtimes.pytorch.kernels.call import Call, Rule
from netfit.runtimes.pytorch.kernels.convolution import Operands
from netfit.units import MIB, round_up

REORDERED, COLUMNS = KernelRole.REORDERED, KernelRole.COLUMNS

_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""oneDNN's kernels take channels in blocks of this many, on this machine's processor."""
_NARROW_TYPES = onednn_narrow_types()
_SMALL_IMAGE = 20480
_LARGE_BATCH = 16
_SMALL_SIDES = 128


def _uses_onednn(conv: Operands, threads: int) -> bool:
    batch = conv.input.shape[0]
    if conv.input.dtype != torch.float32:
        return conv.input.dtype in _NARROW_TYPES
    worth_it = conv.is_strided or max(conv.dilation) > 1 or batch >= _LARGE_BATCH or max(conv.kernel) > 1 or threads > 1
    is_wide = len(conv.kernel) > 1 and min(conv.kernel[-2:]) > 3
    elements = math.prod(conv.input.shape[:4])
    return worth_it and (conv.groups > 1 or is_wide or batch > 1 or elements > _SMALL_IMAGE)


def _has_blocked_kernel(conv: Operands) -> bool:
    """False where oneDNN falls back on im2col and a matrix product."""
    if conv.input.dtype in _NARROW_TYPES:
        return True
    whole_blocks = not (conv.input.shape[1] // conv.groups % _LANES or conv.output.shape[1] // conv.groups % _LANES)
    if conv.groups > 1 and not conv.is_depthwise and not whole_blocks:
        return False
    return conv.is_depthwise or conv.padding[-1] <= 3 or max(conv.dilation) == 1 == max(conv.stride)


def _has_blocked_filter_gradient(conv: Operands) -> bool:
    if conv.input.dtype in _NARROW_TYPES:
        return True
    if conv.is_depthwise:
        return max(conv.kernel) <= 3 and max(conv.dilation) == 1
    return _has_blocked_kernel(conv) and max(conv.dilation) == 1


def _blocked(image: Tensor) -> int:
    """The kernels for 16-bit types take channels last instead, with no padding."""
    if image.dtype in _NARROW_TYPES:
        return image.nbytes
    return image.nbytes // image.shape[1] * round_up(image.shape[1], _LANES)


def _blocked_input(conv: Operands) -> int:
    """A first layer's few channels are read as they lie."""
    return 0 if conv.input.shape[1] < _LANES and conv.groups == 1 else _blocked(conv.input)


def _columns(conv: Operands) -> int:
    """One sample's and one group's im2col matrix."""
    return 0 if conv.is_pointwise else conv.weight[0].nbytes * conv.positions


def _convolution(call: Call) -> None:
    conv = Operands.forward(call)
    conv.lay_out(call)
    if not _uses_onednn(conv, call.target.threads):
        call.take(_columns(conv) * conv.input.shape[0], COLUMNS)
    elif conv.layout != torch.contiguous_format:
        call.output()
        call.take(conv.weight.nbytes * (1 if conv.is_depthwise else 2), REORDERED)
    elif _has_blocked_kernel(conv):
        operands = call.take(_blocked_input(conv), REORDERED), call.take(conv.weight.nbytes, REORDERED)
        call.take(_blocked(conv.output), REORDERED)
        call.give(*operands)
        call.take(conv.output.nbytes if conv.transposed or conv.input.dtype in _NARROW_TYPES else 0, REORDERED)
    else:
        columns = call.take(_columns(conv) * min(call.target.threads, len(conv.input) * conv.groups), COLUMNS)
        call.take(conv.output.nbytes, REORDERED)
        call.give(columns)


def _convolution_backward(call: Call) -> None:
    conv = Operands.backward(call)
    conv.lay_out(call, conv.output)
    if not _uses_onednn(conv, call.target.threads):
        call.output()
        call.take(_columns(conv) * conv.input.shape[0], COLUMNS)
    elif conv.layout != torch.contiguous_format:
        call.output()
        call.take(conv.weight.nbytes * 3, REORDERED)
        call.take(_columns(conv) if conv.is_depthwise and max(conv.kernel) > 3 else 0, COLUMNS)
    else:
        if call.outputs[0] is not None:
            _input_gradient(call, conv)
        if call.outputs[1] is not None:
            _filter_gradient(call, conv)


def _input_gradient(call: Call, conv: Operands) -> None:
    by_strides = conv.is_strided and not conv.is_depthwise and not conv.transposed
    by_strides |= conv.input.dtype in _NARROW_TYPES
    if by_strides or _has_blocked_kernel(conv):
        operands = call.take(_blocked(conv.output), REORDERED), call.take(conv.weight.nbytes, REORDERED)
        result = call.take(conv.input.nbytes if by_strides else _blocked(conv.input), REORDERED)
        call.give(*operands)
    else:
        result = call.take(conv.input.nbytes, REORDERED)
        call.briefly(_columns(conv), COLUMNS)
    channels_last = call.take(conv.input.nbytes if by_strides else 0, REORDERED)
    call.output(0)
    call.give(channels_last, result)


def _filter_gradient(call: Call, conv: Operands) -> None:
    if _has_blocked_filter_gradient(conv):
        scratch = [call.take(_blocked(conv.output), REORDERED), call.take(_blocked_input(conv), REORDERED)]
    else:
        scratch = [call.take(_columns(conv) + 4 * conv.weight.nbytes, COLUMNS)]
    call.take(conv.weight.nbytes, REORDERED)
    call.give(*scratch)


def _product(name: str, call: Call) -> None:
    """oneDNN multiplies 16-bit matrices, and each thread packs blocks of one, about as much as its cache holds."""
    common.RULES[name](call)
    matrix = call.args[common.MATRIX_PRODUCTS[name][1]]
    if matrix.dtype in _NARROW_TYPES:
        call.take(Bounded(min(matrix.nbytes, MIB), 0, 3 * MIB) * call.target.threads, KernelRole.PACKED)


def _batch_norm_backward(call: Call) -> None:
    """`batch_norm_backward_cpu_template` allocates the input's gradient, and then again in the kernel's layout."""
    if call.outputs[0] is not None:
        call.take(call.outputs[0].nbytes)


def _attention_backward(call: Call) -> None:
    call.output()
    if not call.args[0].transpose(1, 2).is_contiguous():
        call.take(call.args[0].nbytes)


def _upsample(call: Call) -> None:
    """Small images go through the channels-last kernel (`_use_vectorized_kernel_cond_2d` in UpSampleKernel.cpp)."""
    call.output()
    result = call.outputs[0]
    if result is not None and sum(result.shape[2:]) <= _SMALL_SIDES:
        call.contiguous(call.args[0], torch.channels_last)
        call.contiguous(result, torch.channels_last)


def _promoted(call: Call) -> None:
    """On the CPU, operands of another type than the result are first converted (TensorIterator's `compute_types`)."""
    result = call.outputs[0]
    for operand in call.args:
        if result is not None and isinstance(operand, Tensor) and operand.dim() and operand.dtype != result.dtype:
            call.take(operand.numel() * result.element_size())


RULES: dict[str, Rule] = {
    **common.RULES,
    **{name: partial(_product, name) for name in common.MATRIX_PRODUCTS},
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "upsample_nearest2d": _upsample,
    "upsample_bilinear2d": _upsample,
    **dict.fromkeys(("add", "sub", "mul", "div"), _promoted),
    "native_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
