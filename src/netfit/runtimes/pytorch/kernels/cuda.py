"""Scratch memory of CUDA's kernels, none of it measured on a GPU by itself.

Each rule follows the function that it names, in ATen/native of pytorch/pytorch: Convolution.cpp at 00131b6bd4be,
attention_backward.cu at 00afd8f2c657, flash_api.cpp at 02ab03ff574c, and the headers and derivatives of 2.14.1.
"""

from __future__ import annotations

import math

import torch

from netfit.bounds import Bounded
from netfit.devices import cudnn
from netfit.devices.cudnn import Direction
from netfit.runtimes.pytorch.kernels import common
from netfit.runtimes.pytorch.kernels.call import Call, Rule, layout_of
from netfit.runtimes.pytorch.kernels.convolution import Operands
from netfit.runtimes.pytorch.kernels.roles import KernelRole
from netfit.units import round_up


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
    _sum_in_tiles(call, 128, 32 if call.args[1].shape[-1] <= 128 else 64)


def _efficient_backward(call: Call) -> None:
    """In float32 `delta` comes of a whole product (`kKernelComputesDelta`). cutlassB.h has `workspace_size`'s tiles."""
    call.contiguous(call.args[0].transpose(1, 2))
    call.output()
    call.briefly(call.args[0].nbytes * (call.args[0].dtype == torch.float32), KernelRole.ATTENTION_ACCUMULATOR)
    _sum_in_tiles(call, 64 if call.args[1].shape[-1] <= 64 else 128, 64)


def _sum_in_tiles(call: Call, tile_rows: int, tile_width: int) -> None:
    """Both fused kernels sum the query's gradient in float32."""
    batch, heads, rows, width = call.args[1].shape
    tiles = round_up(rows, tile_rows) * round_up(width, tile_width)
    call.take(batch * heads * tiles * torch.float32.itemsize, KernelRole.ATTENTION_ACCUMULATOR)


RULES: dict[str, Rule] = {
    **common.RULES,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
