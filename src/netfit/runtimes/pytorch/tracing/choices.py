"""The choices that PyTorch makes by device above autograd, made for meta tensors as the real device would.

They are kernels under a dispatch key that PyTorch keeps for experiments. It is switched on for the tracing thread alone
and sits above autograd, so it also sees the calls that other operators make, and the blocks that backward recomputes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from netfit.formats.pytorch.internals import SPARE_KEY, SPARE_KEY_NAME, dispatching_everything, is_traced
from netfit.formats.pytorch.weightless import META
from netfit.runtimes.pytorch.kernels.call import layout_of
from netfit.runtimes.pytorch.tracing import autocast
from netfit.runtimes.pytorch.tracing.attention import attention
from netfit.runtimes.pytorch.tracing.fused import GRU, LSTM, PLAIN, pack, packed_recurrent, recurrent, rms_norm
from netfit.runtimes.pytorch.tracing.recorder import Recorder

_active = threading.local()


def _dropout(recorder: Recorder, source: Tensor, share: float, training: bool) -> Any:
    """CUDA's kernel and the compiler keep a byte for each element, where the CPU's keeps a number (Dropout.cpp)."""
    if not ((recorder.device.is_gpu or recorder.is_compiling) and training and 0 < share < 1):
        return NotImplemented
    return torch.native_dropout(source, share, True)[0]


def _batch_norm(recorder: Recorder, image: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    """cuDNN works on, and keeps, a dense copy of the input (`_batch_norm_impl_index` in Normalization.cpp)."""
    if not recorder.device.is_gpu or image.dim() < 3 or weight is None or weight.dtype != torch.float32:
        return NotImplemented
    dense = image.contiguous(memory_format=layout_of(image))
    return torch.native_batch_norm(dense, weight, bias, *rest[:-1])[0]


def _linear(_recorder: Recorder, source: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Where the bias cannot be fused it is added in place, though never on meta (Linear.cpp)."""
    if bias is None or source.dim() < 3 or source.is_contiguous():
        return NotImplemented
    return torch.matmul(source, weight.t()).add_(bias)


_RECURRENT = {"lstm": LSTM, "gru": GRU, "rnn_tanh": PLAIN, "rnn_relu": PLAIN}

_CHOICES: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "batch_norm": _batch_norm,
    "linear": _linear,
    "scaled_dot_product_attention": attention,
    "rms_norm": rms_norm,
    "mish_backward": lambda _recorder, gradient, _source: torch.empty_like(gradient),  # One kernel, but not on meta.
    "_pack_padded_sequence": pack,
    **{f"{name}.input": partial(recurrent, gates) for name, gates in _RECURRENT.items()},
    **{f"{name}.data": partial(packed_recurrent, gates) for name, gates in _RECURRENT.items()},
}
"""Each takes the recorder and the operator's arguments, and returns NotImplemented where meta's own way is right."""


def _kernel(name: str, op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    recorder = _active.recorder
    if _active.autocast.applies(name):
        return _active.autocast.call(name, op, args, kwargs)
    if name == "take_along_dim" and is_traced(args[0]) != is_traced(args[1]):  # It checks that the devices are one.
        both = (each if is_traced(each) else torch.empty_like(each, device=META).copy_(each) for each in args[:2])
        args = *both, *args[2:]
    if name in _CHOICES and is_traced(args[0]) and recorder.placement.of(args[0]) is recorder.ledger.home:
        result = _CHOICES[name](recorder, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return op.redispatch(keys.remove(SPARE_KEY), *args, **kwargs)


def _operator(name: str) -> Any:
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")


def _late_kernel(name: str, *args: Any, **kwargs: Any) -> Any:
    """For an operator of a library that may be imported later."""
    return _kernel(name, _operator(name), *args, **kwargs)


@cache
def _registered() -> tuple[Any, ...]:
    """The kernels last as long as these objects."""
    library: Any = torch.library.Library
    others, aten, vision = library("_", "IMPL"), library("aten", "IMPL"), library("torchvision", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, SPARE_KEY_NAME)
    for name in {*_CHOICES, "take_along_dim", *autocast.CUDA, *autocast.CPU}:
        aten.impl(name, partial(_kernel, name, _operator(name)), SPARE_KEY_NAME, with_keyset=True)
    for name in autocast.TORCHVISION:
        vision.impl(name, partial(_late_kernel, name), SPARE_KEY_NAME, with_keyset=True)
    return others, aten, vision


def clear_autocast_cache(original: Callable[[], None]) -> None:
    """Drop the narrow copies of weights whenever PyTorch drops its own."""
    _active.autocast.clear()
    original()


@contextmanager
def choosing_for(recorder: Recorder) -> Iterator[None]:
    """In this thread, make the choices of the recorder's device."""
    _registered()
    _active.recorder, _active.autocast = recorder, autocast.Autocast(recorder.device.is_gpu)
    try:
        with dispatching_everything():
            yield
    finally:
        del _active.recorder, _active.autocast
