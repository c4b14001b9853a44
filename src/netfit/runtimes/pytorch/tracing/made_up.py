"""Made-up values, for results that follow from weights or that would take too long to work out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netfit.formats.pytorch.weightless import HOST

_MANY = 1 << 16
"""A reduction of more made-up numbers than this is itself made up."""

_DEAR = ("conv", "attention", "_loss", "layer_norm", "batch_norm", "group_norm", "pool", "roi_", "linalg_", "_fft")
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "_addmm_activation", "_grouped_mm", "_scaled_mm"})
_REDUCTIONS = frozenset({"sum", "mean", "var", "std", "var_mean", "norm", "any", "all", "argmax", "argmin"})
_SAMPLING = frozenset({"multinomial", "isin"})
"""Never worked out from made-up scores: a sampled token is an ordinary one, so generation runs to its full length."""
_FALSE = frozenset({"any", "isin", "isnan", "isinf", "isposinf", "isneginf"})


class MadeUp(NamedTuple):
    """The values of one storage. The same seed gives the same ones, so a recomputed block selects as it did."""

    seed: int = 0
    truth: bool = True
    """Of every flag. A true mask keeps the most."""
    below: int = 1
    """Integers are drawn from zero up to this."""

    def draw(self, count: int, dtype: torch.dtype) -> Tensor:
        """Numbers are normally distributed, but that a lone one, such as a loss, is 1."""
        generator = torch.Generator(HOST).manual_seed(self.seed % (1 << 63))
        if dtype == torch.bool:
            return torch.full((count,), self.truth, device=HOST)
        if count == 1 and self.below == 1:
            return torch.ones(1, dtype=dtype, device=HOST)
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(count, generator=generator, device=HOST).to(dtype)
        return torch.randint(self.below, (count,), generator=generator, device=HOST).to(dtype)


def is_dear(name: str) -> bool:
    """Whether an operator is one of a network's layers or losses."""
    return name in _PRODUCTS or any(part in name for part in _DEAR)


def is_not_worth_computing(name: str, shape: Sequence[int], result: Tensor) -> bool:
    """For an operator whose operands are made up themselves. Counts are worked out, since sizes follow from them."""
    if name in _SAMPLING:
        return True
    is_count = name == "sum" and not result.is_floating_point()
    return name in _REDUCTIONS and not is_count and math.prod(shape) > _MANY


def result_of(name: str, args: Sequence[Any], seed: int) -> MadeUp:
    """Sensible values for an operator's result: no check for overflow fires, and an index is in range."""
    if name in ("argmax", "argmin", "multinomial") and args[0].dim():
        axis = -1 if name == "multinomial" else args[1] if len(args) > 1 else None
        return MadeUp(seed, below=max(args[0].numel() if axis is None else args[0].shape[axis], 1))
    return MadeUp(seed, truth=name not in _FALSE)
