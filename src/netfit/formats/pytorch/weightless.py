"""Building and copying modules with their weights on the meta device, where a tensor is a shape and a type."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from netfit.formats.pytorch.internals import Interceptor, forward_hooks, tree_leaves
from netfit.units import KIB, MIB

META = torch.device("meta")
HOST = torch.device("cpu")


def is_small(tensor: Tensor) -> bool:
    """Whether a tensor's values are cheap enough to keep: models branch on masks, indices and short tables."""
    return tensor.numel() * tensor.element_size() <= (256 * KIB if tensor.is_floating_point() else 4 * MIB)


def lazy_like(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """For a parameter or buffer that a lazy module has not yet given a shape."""
    kind: Any = type(tensor)
    lazy: Tensor = kind(tensor.requires_grad, device, dtype)
    return lazy


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """For an operator's arguments, which nest only in plain containers. Several times faster than PyTorch's trees."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) is dict:
        return {name: map_tensors(convert, each) for name, each in value.items()}
    return type(value)(map_tensors(convert, each) for each in value) if type(value) in (list, tuple) else value


def on_meta(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    args, kwargs = map_tensors(lambda t: t if t.is_meta else torch.empty_like(t, device=META), (args, kwargs))
    return args, {**kwargs, "device": META} if "device" in kwargs else kwargs


class WithoutCuda(TorchFunctionMode):
    """Sends to another device whatever code asks to put on a GPU, which this machine may not have."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            return args[0].to(self.device)
        if func is Tensor.to:
            args = [self.device if _names_gpu(each) else each for each in args]
        if _names_gpu(kwargs.get("device")):
            kwargs = {**kwargs, "device": self.device}
        return func(*args, **kwargs)


def _names_gpu(value: object) -> bool:
    return type(value) is int or (isinstance(value, str | torch.device) and str(value).startswith("cuda"))


class _Weightless(Interceptor):  # type: ignore[no-untyped-call]
    """Puts uninitialised and large tensors on meta. Small ones stay real, since constructors compute with them."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if not tensors and "device" in kwargs:
            made = func(*args, **{**kwargs, "device": META})
            is_weight = "empty" in func.__name__ and made.is_floating_point() and made.numel() > 1
            return made if is_weight or not is_small(made) else func(*args, **kwargs)
        if not any(each.is_meta for each in tensors):
            return func(*args, **kwargs)
        if func.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in func.tags:
            return args[0]
        args, kwargs = on_meta(args, kwargs)
        return func(*args, **kwargs)


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules built inside have no memory behind their weights."""
    with WithoutCuda(HOST), _Weightless():
        yield


def copy_with(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """A deep copy whose tensors are `convert` of the originals. What cannot be copied, such as a lock, is shared."""
    memo: dict[int, Any] = {}
    for each in module.modules():
        for tensor in tree_leaves(vars(each)):
            if isinstance(tensor, Tensor) and id(tensor) not in memo:
                memo[id(tensor)] = convert(tensor)
    try:
        return copy.deepcopy(module, dict(memo))
    except (TypeError, RuntimeError):
        return copy.deepcopy(module, memo | _uncopyable(module, memo))


def _uncopyable(module: nn.Module, tensors: dict[int, Any]) -> dict[int, Any]:
    found, bookkeeping = {}, vars(nn.Module())
    skipped = tensors | {id(each): each for each in module.modules()}
    for each in module.modules():
        attributes = [value for name, value in vars(each).items() if name not in bookkeeping]
        for value in [*attributes, *forward_hooks(each)]:
            try:
                copy.deepcopy(value, dict(skipped))
            except (TypeError, RuntimeError):
                found[id(value)] = value
    return found
