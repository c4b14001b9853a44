"""The inputs and the loss of a job, the same for a trace and for a real run."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from netfit.errors import SettingError
from netfit.formats.pytorch import Feed, Network
from netfit.formats.pytorch.internals import tree_leaves, tree_map_only
from netfit.formats.pytorch.network import first_layer, made_up, refusing
from netfit.formats.pytorch.references import import_object
from netfit.formats.pytorch.weightless import copy_with
from netfit.runtimes.pytorch.options import PyTorchSettings

_INTEGER_INPUT = re.compile(r"(^|_)(ids?|idx|index|indices|tokens?|labels?|positions|attention_mask)$")
_ELEMENTWISE_LOSS = re.compile(r"mse|l1|huber|bce|binary|kl_?div|poisson|soft_?margin", re.IGNORECASE)


def given(value: Any, name: str) -> Any:
    """The object in the option `name`, which may hold `package.module:name` for one."""
    return import_object(value, name) if isinstance(value, str) else value


def example_data(option: Any, name: str) -> Any:
    """The `example` or `target` option, called if it is a function."""
    value = given(option, name)
    with refusing(f"{name}: the function failed"):
        data = value() if callable(value) else value
    if value is not None and not tensors_in(data):
        raise SettingError(f"{name}: it holds no tensor; pass a tensor, a tuple or a dict, or package.module:name")
    return data


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):  # Older releases take a PackedSequence for a leaf.
        return [tensor for each in value for tensor in tensors_in(each)]
    leaves = tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def samples_listed(example: Any, module: nn.Module) -> list[Tensor]:
    """The first argument, if it is a list with a tensor for each sample, and not of tensors that each hold a batch.

    Such samples differ in length, or have a list of targets beside them, or are images without a batch axis.
    """
    arguments = example.values() if isinstance(example, Mapping) else example if type(example) is tuple else [example]
    first, *others = (each for each in arguments if tensors_in(each))
    if type(first) not in (list, tuple) or not all(isinstance(each, Tensor) and each.dim() for each in first):
        return []
    has_targets = any(type(each) in (list, tuple) and isinstance(each[0], Mapping) for each in others)
    are_images = first[0].dim() == 3 and isinstance(first_layer(module), nn.Conv2d)
    differ = len({len(each) for each in first}) > 1 == len({each.dim() for each in first})
    return list(first) if has_targets or are_images or differ else []


def make_feed(
    network: Network, module: nn.Module, settings: PyTorchSettings, dtype: torch.dtype, on: torch.device
) -> Feed:
    assert settings.batch is not None
    assert settings.input is not None
    if (example := example_data(settings.options.example, "example")) is not None:
        listed = len(samples_listed(example, module))
        example = placed(dict(example) if isinstance(example, Mapping) else example, settings.batch, dtype, on, listed)
        if isinstance(example, dict):
            return Feed((), example)
        return Feed(example if isinstance(example, tuple) else (example,), {})
    if isinstance(settings.input, Mapping):
        shapes = settings.input.items()
        return Feed((), {name: made_up(shape, _dtype_of(name, dtype), on) for name, shape in shapes})
    return network.feed(module, (settings.batch, *settings.input), dtype, on)


def _dtype_of(name: str, floating: torch.dtype) -> torch.dtype:
    return torch.long if _INTEGER_INPUT.search(name) else floating


def placed(data: Any, batch: int, dtype: torch.dtype, device: torch.device, listed: int = 0) -> Any:
    """A copy of a user's tensors on the device, with their samples cut or repeated to make `batch`.

    If the samples come in lists, `listed` is their number, and `data` holds the arguments or is one such list.
    """
    samples = listed or next((len(tensor) for tensor in tensors_in(data) if tensor.dim()), batch)

    def argument(value: Any) -> Any:
        if type(value) in (list, tuple) and len(value) == listed:
            one = partial(tree_map_only, Tensor, partial(place, samples=0))
            return type(value)(one(value[index % listed]) for index in range(batch))
        return tree_map_only(Tensor, place, value)

    def place(tensor: Tensor, samples: int = samples) -> Tensor:
        kind = dtype if tensor.dtype == torch.float32 else tensor.dtype
        if tensor.dim() and 0 < len(tensor) == samples != batch:
            moved = _repeated(tensor.detach(), torch.zeros(batch, *tensor.shape[1:], dtype=kind, device=device))
        else:
            moved = tensor.detach().to(device, kind, copy=True)
        return moved.requires_grad_(tensor.requires_grad)

    if not listed:
        return tree_map_only(Tensor, place, data)
    if isinstance(data, dict):
        return {name: argument(value) for name, value in data.items()}
    return tuple(map(argument, data)) if type(data) is tuple else argument(data)


def _repeated(samples: Tensor, batch: Tensor) -> Tensor:
    filled = min(len(samples), len(batch))
    batch[:filled].copy_(samples[:filled])
    while more := min(filled, len(batch) - filled):
        batch[filled : filled + more].copy_(batch[:more])
        filled += more
    return batch


class Objective:
    """From a model's output to its loss: the user's function, the head's own, or cross-entropy."""

    def __init__(self, settings: PyTorchSettings, dtype: torch.dtype, device: torch.device) -> None:
        assert settings.batch is not None
        self.function: Callable[..., Tensor] | None = _loss_function(settings.options.loss, device)
        target = example_data(settings.options.target, "target")
        is_listed = type(target) is list and isinstance(target[0], Mapping)
        self.target = placed(target, settings.batch, dtype, device, len(target) if is_listed else 0)

    def __call__(self, output: Any) -> Tensor:
        if self.function is None:
            return self._default(output)
        if _required_arguments(self.function) < 2:
            return self.function(output)
        if self.target is None:
            name = name_of(self.function)
            scores = _floating_outputs(output)[0]
            self.target = torch.zeros_like(scores) if _ELEMENTWISE_LOSS.search(name) else _class_indices(scores)
        return self.function(output, self.target)

    def _default(self, output: Any) -> Tensor:
        if isinstance(output, Mapping) and isinstance(own := output.get("loss"), Tensor):
            return own.mean() if own.dim() else own
        outputs = _floating_outputs(output)
        # Auxiliary heads, as in Inception, have the main head's shape.
        losses = [self._cross_entropy(scores) for scores in outputs if scores.shape == outputs[0].shape]
        return sum(losses[1:], losses[0])

    def _cross_entropy(self, scores: Tensor) -> Tensor:
        if scores.dim() < 2:
            return scores.mean()
        if scores.dim() == 3:
            scores = scores.flatten(0, 1)
            self.target = None if self.target is None else self.target.flatten()
        if self.target is None:
            self.target = _class_indices(scores)
        return functional.cross_entropy(scores, self.target)


def name_of(function: Any) -> str:
    """Of a function, a class or an object, also with arguments bound."""
    inner = function.func if isinstance(function, partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


def _loss_function(option: Any, device: torch.device) -> Any:
    """A class is built, and a module's own tensors go to the device. A bare name is one of PyTorch's."""
    if isinstance(option, str) and re.fullmatch(r"\w+(\(.*)?", option):
        option = f"torch.nn{'' if option[0].isupper() else '.functional'}:{option}"
    function = given(option, "loss")
    if isinstance(function.func if isinstance(function, partial) else function, type):
        with refusing(f"loss: {name_of(function)} could not be built; give its arguments, or pass an instance"):
            function = function()
    if isinstance(function, nn.Module) and function.state_dict():
        return copy_with(function, lambda tensor: _moved(tensor, device))
    return function


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    moved = tensor.detach().to(device, copy=True)
    return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved


def _floating_outputs(output: Any) -> list[Tensor]:
    """Those that a gradient can flow through."""
    fields = output
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        fields = [getattr(output, each.name) for each in dataclasses.fields(output)]
    outputs = [tensor for tensor in tensors_in(fields) if tensor.is_floating_point()]
    if not outputs:
        raise SettingError(f"loss: the model's output, a {type(output).__name__}, has no scores; pass your own loss")
    if not any(tensor.requires_grad for tensor in outputs):
        raise SettingError(
            "mode: the model's output depends on no trained parameter; unfreeze some, or use --mode infer"
        )
    return [tensor for tensor in outputs if tensor.requires_grad]


def _class_indices(scores: Tensor) -> Tensor:
    return torch.zeros((*scores.shape[:1], *scores.shape[2:]), dtype=torch.long, device=scores.device)


def _required_arguments(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except ValueError:
        return 2
    return sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters.values())
