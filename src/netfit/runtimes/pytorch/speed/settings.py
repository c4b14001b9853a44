"""Checks the options for speed, and applies them to a module, traced or real."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from netfit.errors import SettingError
from netfit.formats.pytorch import Feed
from netfit.formats.pytorch.internals import device_interceptor, tree_map_only
from netfit.runtimes.pytorch.options import PyTorchSettings

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
"""By the number of axes."""


def check_speed(settings: PyTorchSettings) -> None:
    options = settings.options
    if options.cudnn_benchmark and not settings.device.is_gpu:
        raise SettingError("cudnn_benchmark: cuDNN runs on a GPU; leave it out, or name one")
    if options.channels_last and options.is_sharded:
        raise SettingError("channels_last: FSDP shards only contiguous weights; leave one of the two out")
    if options.compile and settings.mode == "generate":
        raise SettingError("compile: compiled generation is not modelled; leave it out, and use cache=static")


def to_channels_last(module: nn.Module, feed: Feed) -> Feed:
    """The module is changed in place."""
    axes = max((each.dim() for each in module.parameters() if not nn.parameter.is_lazy(each)), default=0)
    module.to(memory_format=_LAYOUTS.get(axes, torch.channels_last))  # type: ignore[call-overload]

    def laid_out(tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=_LAYOUTS[tensor.dim()]) if tensor.dim() in _LAYOUTS else tensor

    return Feed(*tree_map_only(Tensor, laid_out, tuple(feed)))


def compiled(module: nn.Module) -> Any:
    """`torch.compile`, or on the pretend device the model of it."""
    if recorder := device_interceptor():
        from netfit.runtimes.pytorch.speed.compiling import compile_in_place

        return compile_in_place(recorder, module)
    return torch.compile(module)


@contextmanager
def cudnn_searching(wanted: bool) -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, wanted
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
