"""Scratch memory of CUDA's kernels, none of it measured on a GPU by itself.

Each rule follows the function that it names, in ATen/native of pytorch/pytorch: Convolution.cpp at 00131b6bd4be,
attention_backward.cu at 00afd8f2c657, flash_api.cpp at 02ab03ff574c, and the headers and derivatives of 2.14.1.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from netfit.bounds import Bounded
from netfit.devices import cudnn
from netfit.devices.cudnn import Direction
from netfit.runtimes.pytorch.kernel_roles import KernelRole
from netfit.runtimes.pytorch.kernels import common
from netfit.runtimes.pytorch.kernels.call import Call, Rule, layout_of
from netfit.runtimes.pytorch.kernels.convolution import Operands
from netfit.units import round_up

_ACCUMULATOR = KernelRole.ATTENTION_ACCUMULATOR
_IN_REGISTERS = 128
"""The widest head whose sums the memory-efficient kernels keep in registers."""


def _described(conv: Operands) -> cudnn.Convolution:
    """As a plane convolution: a line is one row high, and a volume's depth counts as more samples."""
    image, result = (conv.output, conv.input) if conv.transposed else (conv.input, conv.output)

    def plane(sizes: tuple[int, ...], missing: int) -> tuple[int, int]:
        return (missing, *sizes)[-2], sizes[-1]

    return cudnn.Convolution(
        image.shape[0] * math.prod(image.shape[2:-2]),
        image.shape[1],
        *plane(tuple(image.shape[2:]), 1),
        result.shape[1],
        plane(conv.kernel, 1),
        plane(conv.stride, 1),
        plane(conv.padding, 0),
        plane(conv.dilation, 1),
        conv.groups,
        image.element_size(),
        tensor_cores=True,
    )


def _workspace(call: Call, conv: Operands, direction: Direction) -> None:
    planar = conv.layout == torch.contiguous_format
    if conv.is_depthwise and planar:
        return  # `select_conv_backend` takes PyTorch's own kernel, or in float16 cuDNN's direct one.
    size = cudnn.workspace(_described(conv), direction, call.target.device)
    # On tensor cores the workspace holds channels-last copies, which channels-last operands do not need.
    size = size if planar else Bounded(0, 0, size.likely)
    # A search takes one workspace for the hungriest plan that there is room for (`generate_and_filter_plans`).
    hungriest = max(size.high, *cudnn.algorithm_sizes(_described(conv), direction, call.target.device).values())
    call.search(Bounded(hungriest, size.low, hungriest))
    if size.high:
        call.briefly(size, KernelRole.CUDNN_WORKSPACE)


def _convolution(call: Call) -> None:
    conv = Operands.forward(call)
    conv.lay_out(call)
    call.output()
    _workspace(call, conv, Direction.BACKWARD_DATA if conv.transposed else Direction.FORWARD)


def _convolution_backward(call: Call) -> None:
    conv = Operands.backward(call)
    conv.lay_out(call, conv.output, reads_input=call.outputs[1] is not None)
    directions = Direction.FORWARD if conv.transposed else Direction.BACKWARD_DATA, Direction.BACKWARD_FILTER
    for position, direction in enumerate(directions):
        if call.outputs[position] is not None:
            call.output(position)
            _workspace(call, conv, direction)


def _batch_norm_backward(call: Call) -> None:
    """In training the derivative of `cudnn_batch_norm` lays the gradient out like the input (derivatives.yaml)."""
    if call.args[7]:
        call.contiguous(call.args[0], layout_of(call.args[1]))


def _flash_backward(call: Call) -> None:
    """`_flash_attention_backward` wants the output dense too; `mha_bwd` sums in `dq_accum`."""
    for dense in (call.args[0], call.args[4]):
        call.contiguous(dense.transpose(1, 2))
    call.output()
    _sum_in_tiles(call, call.args[1], 128, 32 if call.args[1].shape[-1] <= 128 else 64)
    _expand_groups(call)


def _cudnn_attention_backward(call: Call) -> None:
    """cuDNN does not document its workspace. It is a flash kernel, so it is taken to hold what `mha_bwd` does."""
    call.output()
    _sum_in_tiles(call, call.args[1], 128, 32)
    _expand_groups(call)


def _efficient(call: Call) -> None:
    """Heads too wide for the registers are summed in float32 (`kNeedsOutputAccumulatorBuffer` in kernel_forward.h)."""
    call.output()
    query, _, value = call.args[:3]
    if query.dtype != torch.float32 and value.shape[-1] > _IN_REGISTERS:
        call.take(query.shape[:-1].numel() * value.shape[-1] * torch.float32.itemsize, _ACCUMULATOR)


def _efficient_backward(call: Call) -> None:
    """In float32 `delta` comes of a whole product (`kKernelComputesDelta`). cutlassB.h has `workspace_size`'s tiles."""
    gradient, query, key, value = call.args[:4]
    call.contiguous(gradient.transpose(1, 2))
    call.output()
    _expand_groups(call)
    call.briefly(gradient.nbytes * (gradient.dtype == torch.float32), _ACCUMULATOR)
    _sum_in_tiles(call, query, 64 if query.shape[-1] <= 64 else 128, 64)
    if gradient.dtype != torch.float32 and max(query.shape[-1], value.shape[-1]) > _IN_REGISTERS:  # kNeedsAccumGradK
        _sum_in_tiles(call, key, 64, 128)
        _sum_in_tiles(call, value, 64, 128)


def _sum_in_tiles(call: Call, operand: Tensor, tile_rows: int, tile_width: int) -> None:
    """The fused kernels sum an operand's gradient in float32, for each head of the query."""
    tiles = round_up(operand.shape[2], tile_rows) * round_up(operand.shape[3], tile_width)
    call.take(call.args[1].shape[:2].numel() * tiles * torch.float32.itemsize, _ACCUMULATOR)


def _expand_groups(call: Call) -> None:
    """Shared keys and values get a gradient for each query head, summed afterwards (`dk_expanded` in `mha_bwd`)."""
    query, key, value = call.args[1:4]
    if (group := query.shape[1] // key.shape[1]) > 1:
        call.take(group * key.nbytes, KernelRole.EXPANDED_HEADS)
        call.take(group * value.nbytes, KernelRole.EXPANDED_HEADS)


RULES: dict[str, Rule] = {
    **common.RULES,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_attention_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
