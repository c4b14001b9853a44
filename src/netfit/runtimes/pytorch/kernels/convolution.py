"""The arguments of `convolution` and `convolution_backward`, under one set of names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from netfit.runtimes.pytorch.kernels.call import Call, layout_of


@dataclass(frozen=True)
class Operands:
    input: Tensor
    weight: Tensor
    output: Tensor
    """Or in the backward pass its gradient."""
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    groups: int

    @classmethod
    def forward(cls, call: Call) -> Operands:
        return cls._of(call.args[0], call.args[1], call.outputs[0], call.args[3:])

    @classmethod
    def backward(cls, call: Call) -> Operands:
        return cls._of(call.args[1], call.args[2], call.args[0], call.args[4:])

    @classmethod
    def _of(cls, image: Tensor, weight: Tensor, output: Any, geometry: Sequence[Any]) -> Operands:
        axes = weight.dim() - 2
        stride, padding, dilation = (tuple(each) * (axes // len(each)) for each in geometry[:3])
        return cls(image, weight, output, stride, padding, dilation, geometry[3], geometry[5])

    def lay_out(self, call: Call, *more: Tensor, reads_input: bool = True) -> None:
        """Every backend first copies operands into one dense layout (`_convolution`, `convolution_backward`)."""
        for operand in (self.input, self.weight, *more)[not reads_input :]:
            call.contiguous(operand, self.layout)

    @property
    def layout(self) -> torch.memory_format:
        return layout_of(self.input, self.weight)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[2:])

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.input.shape[1] and not self.transposed

    @property
    def is_strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def is_pointwise(self) -> bool:
        return max(self.kernel) == 1 and not self.is_strided and not any(self.padding)

    @property
    def positions(self) -> int:
        """Places in one sample at which the filters are applied."""
        return math.prod((self.input if self.transposed else self.output).shape[2:])
