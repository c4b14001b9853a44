"""Stand-ins that only a process of the script's own can have: data loaders, threads, and the build of PyTorch."""

from __future__ import annotations

import copy
import threading
from functools import partial
from typing import Any, Self
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

from netfit.formats.pytorch.internals import factories
from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.pretend.tensors import as_device, as_tensor_type
from netfit.runtimes.pytorch.script.child.loops import Loops
from netfit.runtimes.pytorch.script.child.samples import ReusedSamples, can_reuse
from netfit.runtimes.pytorch.speed.settings import compiled
from netfit.runtimes.pytorch.tracing.recorder import Recorder
from netfit.runtimes.pytorch.tracing.sites import is_called_by_user

_CALLS = "forward", "_call_impl"
"""The methods that stand for their module; `Module.compile` passes the second."""
_CUDA_VERSION = "12.8"
"""What a build without CUDA claims. Libraries only test that there is one, and that it is recent."""


def stand_in_process_wide(pretend: PretendDevice, loops: Loops) -> None:
    patches, recorder = pretend.patches, pretend.recorder

    def batches(original: Any, loader: DataLoader[Any]) -> Any:
        """Workers and pinning are the host's affair, and traced tensors cannot cross between processes."""
        plain = copy.copy(loader)
        vars(plain).update(num_workers=0, pin_memory=False, persistent_workers=False, timeout=0, prefetch_factor=None)
        if recorder.device.is_gpu and not loops.whole and can_reuse(loader.dataset):
            vars(plain)["dataset"] = ReusedSamples(loader.dataset, pretend.tensors.traced)
        try:
            length = len(loader)
        except (TypeError, NotImplementedError):
            length = None
        return loops.batches(original(plain), length)

    def start(original: Any, thread: threading.Thread) -> Any:
        run = thread.run

        def run_inside() -> None:
            with pretend.in_this_thread():
                run()

        thread.run = run_inside  # type: ignore[method-assign]
        return original(thread)

    def set_threads(count: int) -> None:
        recorder.target = recorder.target._replace(threads=count)

    patches.wrap(DataLoader, "__iter__", batches)
    patches.wrap(torch.optim.LBFGS, "step", partial(_without_converging, recorder))
    patches.wrap(threading.Thread, "start", start)
    patches.answer(torch, {"set_num_threads": set_threads, "get_num_threads": lambda: recorder.target.threads})
    patches.answer(torch, {"compile": partial(_compile, recorder)})
    if recorder.device.is_gpu:
        patches.answer(torch, {"set_default_tensor_type": _set_default_tensor_type})
    if recorder.device.is_gpu and torch.version.cuda is None:
        patches.replace(torch.version, "cuda", _CUDA_VERSION)
        patches.replace(torch, "device", _Device)
        makers = [each.__name__ for each in factories()] + [name for name in vars(torch) if name.endswith("_like")]
        for name in {name for name in makers if hasattr(torch, name)} - {"tensor", "as_tensor"}:
            patches.wrap(torch, name, _with_numbered_card)
        patches.wrap(nn.Module, "to", _to_numbered_card)


class _NeverMet:
    """A tolerance with which every comparison is false."""

    def __neg__(self) -> Self:
        return self

    def __lt__(self, _other: object) -> bool:
        return False

    __le__ = __gt__ = __ge__ = __lt__


def _without_converging(recorder: Recorder, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Made-up losses are all alike, which L-BFGS would take for convergence before it has any history."""
    recorder.assumptions.note("L-BFGS at {} is taken not to converge, so its history fills.")
    group = optimizer.param_groups[0]
    with mock.patch.dict(group, tolerance_grad=_NeverMet(), tolerance_change=_NeverMet()):
        return original(optimizer, *args, **kwargs)


def _set_default_tensor_type(kind: Any) -> None:
    kind = as_tensor_type(kind)
    torch.set_default_dtype(torch.float32 if kind is torch.Tensor else kind.dtype)
    torch.set_default_device("cuda" if kind.is_cuda is True else None)


def _to_numbered_card(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    args = (as_device(args[0]), *args[1:]) if args and type(args[0]) is int else args
    return _with_numbered_card(original, module, *args, **kwargs)


def _with_numbered_card(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A build without CUDA does not take `device=0`."""
    if type(kwargs.get("device")) is int:
        kwargs["device"] = as_device(kwargs["device"])
    return original(*args, **kwargs)


def _compile(recorder: Recorder, model: Any = None, *, disable: bool = False, **settings: Any) -> Any:
    """Only a module is modelled, since a function may hold a backward pass or an optimizer's step."""
    if model is None:
        return partial(_compile, recorder, disable=disable, **settings)
    module = getattr(model, "__self__", None) if getattr(model, "__name__", "") in _CALLS else model
    if disable or not (isinstance(module, nn.Module) or is_called_by_user()):
        return model
    if not isinstance(module, nn.Module) or settings.get("backend", "inductor") != "inductor":
        recorder.assumptions.note("torch.compile at {} is traced as eager code. Compiled, it often needs less.")
        return model
    if settings.get("mode") in ("reduce-overhead", "max-autotune"):
        recorder.assumptions.note("The CUDA graphs of torch.compile at {} keep memory that is not counted.")
    compiled(module)
    return module.forward if getattr(model, "__name__", "") == "forward" else model


_DEVICE = torch.device


class _AnyDevice(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _DEVICE)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_number = len(args) == 1 and type(args[0]) is int and not kwargs
        return _DEVICE("cuda", args[0]) if is_number else _DEVICE(*args, **kwargs)


class _Device(metaclass=_AnyDevice):
    """`torch.device`, which in a build without CUDA does not take a bare number for a card."""
