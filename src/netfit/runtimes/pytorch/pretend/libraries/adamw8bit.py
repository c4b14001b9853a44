"""The state of bitsandbytes' 8-bit AdamW, for a trace that does without the package."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from netfit.formats.pytorch.internals import device_interceptor

_LEAST_8BIT = 4096
"""`min_8bit_size`: a smaller parameter has float32 state."""
_BLOCK = 256


class AdamW8bit(torch.optim.Optimizer):
    """`Optimizer2State.init_state` in bitsandbytes 0.51. The update is one kernel, which allocates nothing."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for each in group["params"]:
                if each.grad is not None and each not in self.state:
                    self.state[each] = _first_state(each.detach(), is_wide=self._is_wide(each))

    def _is_wide(self, parameter: Tensor) -> bool:
        return parameter.numel() < _LEAST_8BIT


class TrainersAdamW8bit(AdamW8bit):
    """`Trainer.create_optimizer` keeps the state of embeddings in 32 bits."""

    def _is_wide(self, parameter: Tensor) -> bool:
        tables = (each.weight for _, each in device_interceptor().layers.alive() if isinstance(each, nn.Embedding))
        return super()._is_wide(parameter) or any(parameter is table for table in tables)


def _first_state(parameter: Tensor, *, is_wide: bool) -> dict[str, Tensor]:
    if is_wide:
        return {name: torch.zeros_like(parameter, dtype=torch.float32) for name in ("state1", "state2")}
    moments = {name: torch.zeros_like(parameter, dtype=torch.uint8) for name in ("state1", "state2")}
    blocks = math.ceil(parameter.numel() / _BLOCK)
    return moments | {name: parameter.new_zeros(blocks, dtype=torch.float32) for name in ("absmax1", "absmax2")}
