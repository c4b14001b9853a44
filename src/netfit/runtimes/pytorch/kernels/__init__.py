"""What each operator's real kernel allocates: its outputs and its scratch, worked out once for each set of shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netfit.runtimes.pytorch.kernels import cpu, cuda
from netfit.runtimes.pytorch.kernels.call import Call, KernelTarget, Move
from netfit.runtimes.pytorch.kernels.common import MATRIX_PRODUCTS
from netfit.runtimes.pytorch.kernels.convolution import Operands
from netfit.runtimes.pytorch.kernels.shapes import OUTPUTS


class Layout(NamedTuple):
    """A tensor without its storage."""

    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype


class KernelPlan(NamedTuple):
    """What a call returns, and what it allocates and frees on the way."""

    container: type | None
    """What the outputs are returned in; None for a lone one."""
    outputs: Sequence[Any]
    """A `Layout` for each tensor, and anything else as it is."""
    moves: Sequence[Move]
    flops: int


def plan_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any], target: KernelTarget) -> KernelPlan:
    """For an operator that returns new tensors, called on meta tensors."""
    return plan_result(func, args, OUTPUTS.get(func.overloadpacket.__name__, func)(*args, **kwargs), target)


def plan_result(func: Any, args: Sequence[Any], result: Any, target: KernelTarget) -> KernelPlan:
    """For a call whose result is known."""
    name = func.overloadpacket.__name__
    container = list if isinstance(result, list) else tuple if isinstance(result, tuple) else None
    outputs = result if container else [result]
    call = Call(args, [each if isinstance(each, Tensor) else None for each in outputs], target)
    if rule := (cuda if target.device.is_gpu else cpu).RULES.get(name):
        rule(call)
    layouts = [Layout(each.shape, each.stride(), each.dtype) if isinstance(each, Tensor) else each for each in outputs]
    return KernelPlan(container, layouts, call.moves(), _flops(name, call))


def _flops(name: str, call: Call) -> int:
    """Of convolutions, matrix products and attention; the rest is small beside them."""
    if name == "convolution":
        conv = Operands.forward(call)
        return 2 * len(conv.input) * conv.positions * conv.weight.numel()
    if name in MATRIX_PRODUCTS:
        left, right = (call.args[position] for position in MATRIX_PRODUCTS[name])
        return int(2 * left.numel() * right.shape[-1])
    if name.startswith("_scaled_dot_product") and not name.endswith("backward"):
        query, key, value = call.args[:3]
        return int(2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1]))
    return 0
