"""Any optimizer, beside those that netfit knows by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from netfit.errors import SettingError, suggestion
from netfit.formats.pytorch.network import refusing
from netfit.formats.pytorch.references import import_object, parse_call
from netfit.runtimes.pytorch.feeding import name_of

OTHER = "other"
"""The `optimizer` of settings whose `optimizer_class` says what it is."""


def optimizer_factory(option: Any) -> Callable[..., Optimizer]:
    """From a class or a factory, a reference to one, a name in `torch.optim`, or an optimizer to imitate."""
    if isinstance(option, Optimizer):
        named = inspect.signature(type(option)).parameters
        return partial(type(option), **{name: value for name, value in option.defaults.items() if name in named})
    if isinstance(option, str):
        name, args, keywords = parse_call(option, "optimizer")
        option = import_object(option, "optimizer") if ":" in name else partial(_pytorchs(name), *args, **keywords)
    if not callable(option):
        raise SettingError(f"optimizer: {option!r:.60} is not an optimizer; pass a name such as adamw, or a class")
    factory: Callable[..., Optimizer] = option
    return factory


def _pytorchs(name: str) -> type[Optimizer]:
    classes = (each for each in vars(torch.optim).values() if isinstance(each, type) and each is not Optimizer)
    known = {each.__name__.lower(): each for each in classes}
    if name.lower() not in known:
        offer = suggestion(name, known)
        raise SettingError(f"optimizer: PyTorch has no {name!r}; name another library's as module:Class. {offer}")
    return known[name.lower()]


def make_optimizer(option: Any, parameters: Iterable[Tensor], rate: float) -> Optimizer:
    """With its own defaults. It is given a learning rate only if it has none."""
    factory = optimizer_factory(option)
    with refusing(f"optimizer: {name_of(factory)} could not be built from the parameters alone; give its arguments"):
        own_rate = inspect.signature(factory).parameters.get("lr")
        optimizer = factory(parameters, **({"lr": rate} if own_rate and own_rate.default is own_rate.empty else {}))
    if not isinstance(optimizer, Optimizer):
        raise SettingError(f"optimizer: {name_of(factory)} gave a {type(optimizer).__name__}, not an Optimizer")
    return optimizer
