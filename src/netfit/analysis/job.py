"""A model, its runtime and checked settings: what every question is asked about."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypedDict, Unpack

from netfit.devices import Device
from netfit.devices.lookup import find_device
from netfit.errors import SettingError, every_choice
from netfit.formats import Mode, Model
from netfit.runtimes import Changes, Runtime, Scale, Settings, find_runtime, native_runtime
from netfit.runtimes.options import choice
from netfit.shapes import parse_count, parse_input
from netfit.sources import load_model
from netfit.units import format_names, format_size, parse_size

Size: TypeAlias = int | float | str
"""Bytes, or text such as '8GiB'."""


class JobSettings(TypedDict, total=False):
    """The keywords that `estimate`, `compare`, `fit` and `sweep` share."""

    runtime: str | None
    device: str | os.PathLike[str] | Device | None
    mode: str | None
    batch: int | None
    input: object
    precision: str | None
    optimizer: object
    options: Mapping[str, Any] | None
    budget: Size | None
    in_use: Size | None


@dataclass(frozen=True)
class Job:
    """What one replay is made of."""

    model: Model[Any]
    runtime: Runtime[Any, Any]
    settings: Settings[Any]
    """With every default filled in."""
    asked: Settings[Any] | None = None
    """As the user gave them."""
    given: Sequence[str] = ()
    """The options that the user named, less any that a search has changed."""
    changes: Changes = field(default_factory=dict)
    """What a search has changed since."""
    assumes_idle: bool = False
    """Whether it has a whole card only because nobody said what else uses it."""

    @property
    def scales(self) -> dict[str, Scale]:
        return {scale.name: scale for scale in self.runtime.scales(self.model, self.settings)}

    def changed(self, changes: Changes) -> Job:
        settings = self.runtime.resolve(self.model, self.settings.changed(changes))
        given = [name for name in self.given if name not in changes]
        return replace(self, settings=settings, given=given, changes={**self.changes, **changes})

    def without(self, names: Sequence[str]) -> Job:
        """The job as it would be if the user had left these options out."""
        asked = self.asked or self.settings
        defaults = self.runtime.options().to_dict()
        asked = asked.changed({name: defaults.get(name) for name in names})
        job = replace(self, asked=asked, settings=self.runtime.resolve(self.model, asked))
        return job.changed(self.changes) if self.changes else job

    def on(self, card: Device) -> Job:
        """The same job with all of another card to itself."""
        return self._moved(replace(card, context=self.settings.device.context), card.available)

    def sharing(self, in_use: int) -> Job:
        """The same job with part of its card taken by others."""
        device = replace(self.settings.device, in_use=in_use)
        return self._moved(device, min(self.settings.budget or 0, device.available or 0))

    def _moved(self, device: Device, budget: int | None) -> Job:
        settings = self.runtime.resolve(self.model, replace(self.settings, device=device, budget=budget))
        asked = self.asked and replace(self.asked, device=device, budget=budget)
        return replace(self, settings=settings, asked=asked, assumes_idle=False)


def prepare(source: object, **given: Unpack[JobSettings]) -> Job:
    """Read the model and check what the user asked for against its runtime."""
    for name in given.keys() - JobSettings.__annotations__.keys():
        raise SettingError(f"{name} is not a setting. {every_choice(name, JobSettings.__annotations__)}")
    named, asked = given.get("runtime"), given.get("mode", "infer")
    model, runtime = load_for(source, None if named is None else find_runtime(named), asked)
    mode = _mode(asked, model.default_mode)
    if mode == "generate" and mode not in runtime.modes:
        raise SettingError(f"mode: generate is for hf: models, not for {runtime.name}; use --mode infer")
    if mode not in runtime.modes:
        raise SettingError(f"mode: {runtime.name} is modelled for inference only; use --mode infer")

    options = given.get("options") or {}
    if not isinstance(options, Mapping):
        raise SettingError(f"options: {options!r} is not a mapping of names to values")
    options, known = dict(options), [*runtime.options.help(), *runtime.more_options(model), "context"]
    for name in options:
        if name == "input_files" and name not in known:
            raise SettingError(f"{runtime.name} takes no input files; give their size with --input, or leave them out")
        if name not in known:
            elsewhere = runtime.not_an_option(model, name, options[name])
            raise SettingError(f"{runtime.name} has no option {name!r}. {elsewhere}{every_choice(str(name), known)}")
    device = _device(runtime, given.get("device"), given.get("in_use"), options.pop("context", None))
    optimizer = given.get("optimizer")
    if runtime.other_optimizers and mode == "train" and str(optimizer).strip().lower() not in runtime.optimizers:
        options, optimizer = {runtime.other_optimizers: optimizer, **options}, None
    batch, shape, precision = given.get("batch"), given.get("input"), given.get("precision")
    settings = Settings(
        device=device,
        options=runtime.options.parse(options, runtime.name),
        mode=mode,
        batch=None if batch is None else parse_count(batch, "batch"),
        input=None if shape is None else parse_input(shape),
        precision=None if precision is None else choice(*runtime.precisions)(precision, f"precision on {runtime.name}"),
        optimizer=_optimizer(runtime, mode, optimizer),
        budget=_budget(device, given.get("budget")),
    )
    named_options = [name for name, value in options.items() if value is not None]
    idle = device.is_gpu and device.memory is not None and not device.in_use and given.get("in_use") is None
    return Job(model, runtime, runtime.resolve(model, settings), settings, named_options, assumes_idle=idle)


def load_for(
    source: object, runtime: Runtime[Any, Any] | None, mode: str | None, beside: Sequence[str] = ()
) -> tuple[Model[Any], Runtime[Any, Any]]:
    """The model and its runtime. Of a zoo name's variants: the runtime's own, or else one of the formats `beside`."""
    usable = runtime.formats if runtime else ()
    prefer = [name for name in (*usable[:1], *beside, *usable) if name in usable]
    model = load_model(source, _mode(mode, "infer"), prefer)
    if runtime is None or model.format not in runtime.formats:
        native = find_runtime(native_runtime(model.format))
        runtime = native if runtime is None or runtime.name == native.name else runtime
    if model.format not in runtime.formats:
        raise SettingError(
            f"runtime: {runtime.name} cannot run {model.name}, a {model.format} model; "
            f"leave the runtime out, or use {native_runtime(model.format)}"
        )
    return model, runtime


def split_names(given: object) -> tuple[str, ...]:
    """Names from None, a list, or text with commas."""
    items = () if given is None else given if isinstance(given, list | tuple) else [given]
    return tuple(dict.fromkeys(name.strip() for item in items for name in str(item).split(",") if name.strip()))


def _mode(asked: str | None, default: Mode) -> Mode:
    return default if asked is None else choice("infer", "train", "generate")(asked, "mode")


def _device(
    runtime: Runtime[Any, Any], name: str | os.PathLike[str] | Device | None, in_use: Size | None, context: Size | None
) -> Device:
    device = name if isinstance(name, Device) else find_device(runtime.devices[0] if name is None else name)
    is_card = device.is_gpu and device.memory is not None
    if device.kind not in runtime.devices and not (is_card and "opencl" in runtime.devices):
        raise SettingError(f"device: {runtime.name} runs on {format_names(runtime.devices)}, not on {device.name}")
    if in_use is not None:
        device = replace(device, in_use=parse_size(in_use, "in-use", allow_zero=True))
    if context is not None:
        if not device.is_gpu:
            raise SettingError("context: only a GPU has one; leave it out, or name a GPU with --device")
        device = replace(device, context=parse_size(context, "context", allow_zero=True))
    return device


def _budget(device: Device, budget: Size | None) -> int | None:
    """What is in use comes off the budget, or off the card; with both, the smaller holds."""
    total = None if budget is None else parse_size(budget, "budget")
    total = min((size for size in (total, device.memory) if size is not None), default=None)
    if total is None:
        if device.in_use:
            raise SettingError("in-use: there is no total to take it from; add --budget SIZE or --device CARD")
        return None
    if device.in_use >= total:
        raise SettingError(f"in-use: {format_size(device.in_use)} leaves nothing of {format_size(total)}; give less")
    return total - device.in_use


def _optimizer(runtime: Runtime[Any, Any], mode: str, optimizer: object) -> str | None:
    if optimizer is None:
        return None
    if mode != "train":
        raise SettingError("optimizer: only training has one; add --mode train, or leave it out")
    name: str = choice(*runtime.optimizers)(optimizer, f"optimizer on {runtime.name}")
    return name
