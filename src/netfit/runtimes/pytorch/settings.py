"""The defaults of every setting, and the settings that cannot go together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from netfit.devices.host import usable_cores
from netfit.errors import SettingError, suggestion
from netfit.formats.pytorch import Network
from netfit.runtimes.pytorch.checkpointing import check_blocks
from netfit.runtimes.pytorch.feeding import example_data, samples_listed, tensors_in
from netfit.runtimes.pytorch.language.settings import resolve_language, with_images
from netfit.runtimes.pytorch.loop import DTYPES, OPTIMIZERS, own_dtype
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.own_optimizer import OTHER, optimizer_factory
from netfit.runtimes.pytorch.parallel.settings import resolve_parallel
from netfit.runtimes.pytorch.speed.settings import check_speed
from netfit.shapes import InputSpec

FUSABLE = ("sgd", "adam", "adamw", "adagrad")

_TRAINING_ONLY = (
    "accumulate",
    "checkpoint",
    "foreach",
    "freeze",
    "fused",
    "loss",
    "momentum",
    "target",
    "optimizer_class",
)


def resolve(network: Network, settings: PyTorchSettings) -> PyTorchSettings:
    template = network.template(settings.options.num_classes)
    settings = with_images(network, settings)
    batch, shape = _batch_and_input(network, settings)
    precision = settings.precision
    if precision in (None, "auto"):
        precision = next((name for name, dtype in DTYPES.items() if dtype == own_dtype(template)), "auto")
    options = settings.options
    options = replace(options, keep_output=settings.training if options.keep_output is None else options.keep_output)
    if not settings.device.is_gpu:
        options = replace(options, threads=options.threads or usable_cores())
    resolved = replace(settings, batch=batch, input=shape, precision=precision, options=options)
    resolved = resolve_language(network, resolved)
    if options.allocator and not settings.device.is_gpu:
        raise SettingError("allocator: these are settings of the CUDA allocator; leave them out, or name a GPU")
    resolved = resolve_parallel(resolved)
    check_speed(resolved)
    if options.step and (precision == "amp" or options.passes > 1 or options.loss is not None):
        raise SettingError("step: your step does its own autocast, accumulation and loss; leave those settings out")
    if settings.training:
        return _for_training(template, resolved)
    for name, value in options.to_dict().items():
        if name in _TRAINING_ONLY and (isinstance(value, torch.Tensor) or value):
            raise SettingError(f"{name}: only training has it; add --mode train, or leave it out")
    return resolved.changed(dict.fromkeys(_TRAINING_ONLY))


def _for_training(template: nn.Module, settings: PyTorchSettings) -> PyTorchSettings:
    settings = _with_own_optimizer(settings)
    optimizer, given = settings.optimizer or "adam", settings.options
    if given.no_grad:
        raise SettingError("no_grad: training needs gradients; leave it out, or use --mode infer")
    by_default = settings.device.is_gpu and not given.fused and optimizer != "adafactor"
    foreach = by_default if given.foreach is None else given.foreach
    options = replace(
        given, accumulate=given.passes, momentum=given.momentum or 0.0, fused=bool(given.fused), foreach=foreach
    )
    if optimizer == OTHER:
        options = replace(options, foreach=None, fused=None, momentum=None)
    if options.fused and optimizer not in FUSABLE:
        raise SettingError(f"fused: PyTorch has no fused {optimizer}; leave it out, or use {', '.join(FUSABLE)}")
    if options.fused and options.foreach:
        raise SettingError("fused: an optimizer cannot be both fused and foreach; leave one out")
    if options.momentum and optimizer not in ("sgd", "rmsprop"):
        raise SettingError(f"momentum: {optimizer} takes none; leave it out, or add --optimizer sgd")
    if optimizer == "adamw8bit" and not settings.device.is_gpu:
        raise SettingError("optimizer: adamw8bit is modelled on a CUDA card alone; name one, or use adamw")
    check_blocks(template, options.checkpoint or ())
    if frozen := options.freeze:
        known = [name for name, _ in template.named_modules(remove_duplicate=False) if name]
        for name in set(frozen).difference(known):
            raise SettingError(f"freeze: the model has no submodule {name!r}. {suggestion(name, known)}")
    return replace(settings, optimizer=optimizer, options=options)


def _with_own_optimizer(settings: PyTorchSettings) -> PyTorchSettings:
    """A class that netfit knows goes by its name, so that `fit` can turn its implementation."""
    options = settings.options
    if options.optimizer_class is None:
        if settings.optimizer == OTHER:
            raise SettingError("optimizer: say which, with a name such as nadam or with package.module:Class")
        return settings
    if settings.optimizer not in (None, OTHER):
        raise SettingError("optimizer_class: --optimizer names another; leave one of the two out")
    factory = optimizer_factory(options.optimizer_class)
    for name, known in OPTIMIZERS.items():
        if factory is getattr(torch.optim, known):
            return settings.changed({"optimizer": name, "optimizer_class": None})
    for name in ("foreach", "fused", "momentum"):
        if getattr(options, name) is not None:
            raise SettingError(f"{name}: give it as the optimizer's own argument, as in 'nadam(foreach=False)'")
    return replace(settings, optimizer=OTHER)


def _batch_and_input(network: Network, settings: PyTorchSettings) -> tuple[int, InputSpec]:
    shape = settings.input
    if (example := example_data(settings.options.example, "example")) is not None:
        first = next((tensor for tensor in tensors_in(example) if tensor.dim()), torch.empty(1))
        if listed := samples_listed(example, network.template(settings.options.num_classes)):
            first = torch.empty(len(listed), *listed[0].shape, device="meta")
        if not len(first):
            raise SettingError("example: it has no samples; pass a batch of at least one")
        if shape not in (None, first.shape[1:] or (1,)):
            raise SettingError("input: the example sets the input's shape; leave one of the two out")
        return settings.batch or len(first), tuple(first.shape[1:]) or (1,)
    if isinstance(shape, Mapping):
        samples = next((each[0] for each in shape.values() if each), 1)
        batch = settings.batch or samples
        return batch, {name: (batch, *each[1:]) if each[:1] == (samples,) else each for name, each in shape.items()}
    default = network.default_shape()
    if shape and default and len(shape) == 2 and len(default) > 2:
        shape = (*default[:-2], *shape)
    shape = shape or default
    if shape is None:
        raise SettingError(
            f"input: {network.name} does not say what it takes; give one sample's shape, such as --input 3x224x224"
        )
    return settings.batch or 1, shape
