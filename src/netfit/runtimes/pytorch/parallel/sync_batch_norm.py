"""The kernels of `SyncBatchNorm`, which only CUDA has (Normalization.cuh). Statistics are in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from netfit.runtimes.pytorch.tracing.recorder import Recorder


def _for_each_channel(count: int) -> Callable[[Tensor], tuple[Tensor, ...]]:
    return lambda image: tuple(image.new_zeros(image.shape[1], dtype=torch.float32) for _ in range(count))


_KERNELS: dict[str, Callable[[Tensor], Any]] = {
    "batch_norm_stats": _for_each_channel(2),
    "batch_norm_gather_stats_with_counts": _for_each_channel(2),
    "batch_norm_elemt": torch.empty_like,
    "batch_norm_backward_reduce": _for_each_channel(4),
    "batch_norm_backward_elemt": torch.empty_like,
}


def stand_in(recorder: Recorder, func: Any, args: Any, _kwargs: Any) -> Any:
    if (kernel := _KERNELS.get(func.overloadpacket.__name__)) is None:
        return NotImplemented
    with recorder:
        return kernel(args[0])
