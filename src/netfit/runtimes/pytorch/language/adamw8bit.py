"""The state of bitsandbytes' 8-bit AdamW, for a trace that does without the package."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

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
                    self.state[each] = _first_state(each.detach())


def _first_state(parameter: Tensor) -> dict[str, Tensor]:
    if parameter.numel() < _LEAST_8BIT:
        return {name: torch.zeros_like(parameter, dtype=torch.float32) for name in ("state1", "state2")}
    moments = {name: torch.zeros_like(parameter, dtype=torch.uint8) for name in ("state1", "state2")}
    blocks = math.ceil(parameter.numel() / _BLOCK)
    return moments | {name: parameter.new_zeros(blocks, dtype=torch.float32) for name in ("absmax1", "absmax2")}
