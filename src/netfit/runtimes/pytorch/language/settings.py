"""The defaults of an `hf:` model's options, and those that cannot go together."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from netfit.devices.cudnn.sizes import AMPERE
from netfit.errors import SettingError
from netfit.formats.pytorch import Network
from netfit.formats.pytorch.huggingface import HuggingFace
from netfit.formats.pytorch.images import usual_side
from netfit.formats.pytorch.network import TOKENS
from netfit.runtimes.pytorch.kernels.call import KernelTarget
from netfit.runtimes.pytorch.language.loading import own_attention, quantization_of
from netfit.runtimes.pytorch.language.options import ALL_LINEAR, FLASH, LanguageOptions
from netfit.runtimes.pytorch.language.vision import learn_image_tokens
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.pretend.libraries.quantized_layers import stacked_experts

_GENERATION = {"new_tokens": 128, "beams": 1, "cache": "dynamic"}
_MOST = {"new_tokens": 1 << 24, "beams": 256, "lora": 1 << 14, "images": 256, "image_size": 1 << 13}


def with_images(network: Network, settings: PyTorchSettings) -> PyTorchSettings:
    """One image in each sample, if one can be made up and has room there. It goes before the input's default."""
    options, shape = settings.options, settings.input
    is_made_up = options.example is None and isinstance(shape, tuple | None)
    if not (isinstance(network, HuggingFace) and network.takes_images() and is_made_up):
        return _without(settings, ("images", "image_size"), "only a vision-language model's made-up inputs have it")
    _check_limits(settings)
    side = options.image_size or usual_side(network.config)
    if options.images is None and options.image_size is None:
        with contextlib.suppress(SettingError):  # The answer then says that no image is counted.
            return with_images(network, settings.changed({"images": 1}))
        return settings.changed({"images": 0})
    if options.images == 0:
        return settings
    taken = (options.images or 1) * (learn_image_tokens(network, side) + 1)
    if isinstance(shape, tuple) and shape[-1] <= taken:
        raise SettingError(f"input: a sample's images take {taken} of its tokens; give a longer input, or images=0")
    return settings.changed({"images": options.images or 1, "image_size": side, "input": shape or (taken + TOKENS,)})


def resolve_language(network: Network, settings: PyTorchSettings) -> PyTorchSettings:
    """For settings whose batch, input and precision are filled in."""
    if not isinstance(network, HuggingFace):
        if settings.mode == "generate":
            raise SettingError(f"mode: generate is for hf: models; give {network.name} as hf:FOLDER, or use infer")
        return _without(settings, tuple(LanguageOptions.help()), "only an hf: model has it")
    _check_limits(settings)
    for resolve in (_generation, _lora, _quantization, _attention):
        settings = resolve(network, settings)
    return settings


def _check_limits(settings: PyTorchSettings) -> None:
    for name, most in _MOST.items():
        if (value := getattr(settings.options, name) or 0) > most:
            raise SettingError(f"{name}: {value} is past the limit of {most}; give less")


def _without(settings: PyTorchSettings, names: tuple[str, ...], reason: str) -> PyTorchSettings:
    for name in names:
        if getattr(settings.options, name):
            raise SettingError(f"{name}: {reason}; leave it out")
    return settings.changed(dict.fromkeys(names))


def _with_defaults(settings: PyTorchSettings, defaults: dict[str, Any]) -> PyTorchSettings:
    return settings.changed({name: each for name, each in defaults.items() if getattr(settings.options, name) is None})


def _generation(network: HuggingFace, settings: PyTorchSettings) -> PyTorchSettings:
    if settings.mode != "generate":
        return _without(settings, tuple(_GENERATION), "only --mode generate has it")
    template: Any = network.template(settings.options.num_classes)
    if not template.can_generate():
        raise SettingError(f"mode: {network.name} is a {type(template).__name__}, which cannot generate; use infer")
    _without(settings, ("step", "keep_output"), "generation has no loop of its own to change")
    return _with_defaults(settings, _GENERATION)


def _lora(network: HuggingFace, settings: PyTorchSettings) -> PyTorchSettings:
    defaults: dict[str, Any] = {"lora_targets": ALL_LINEAR, "lora_dropout": 0.0}
    if (adapter := network.adapter) and adapter["peft_type"] == "LORA" and settings.options.lora != 0:
        own = {"lora": adapter.get("r", 8), "lora_targets": adapter.get("target_modules")}
        own["lora_dropout"] = adapter.get("lora_dropout")
        settings = _with_defaults(settings, LanguageOptions.parse(own, "pytorch").to_dict())
    if not settings.options.lora:
        return _without(settings, tuple(defaults), "only LoRA has it, which needs a rank such as lora=16")
    return _with_defaults(settings, defaults)


def _quantization(network: HuggingFace, settings: PyTorchSettings) -> PyTorchSettings:
    options, stored = settings.options, network.quantization
    if options.quantize and stored:
        raise SettingError(f"quantize: {network.name} is already quantized, with {stored.method}; leave it out")
    if options.quantize == "nf4":
        has_experts = any(map(stacked_experts, network.template(options.num_classes).modules()))
        settings = _with_defaults(
            settings, {"double_quant": False} | ({"quantize_experts": True} if has_experts else {})
        )
    else:
        settings = _without(settings, ("double_quant", "quantize_experts"), "only quantize=nf4 has it")
    scheme = quantization_of(network, settings)
    if scheme and not settings.device.is_gpu:
        raise SettingError(f"device: {scheme.method} weights are modelled on a CUDA card alone; name one")
    if scheme and settings.training and scheme.method in ("fp8", "mxfp4"):
        raise SettingError(f"mode: transformers cannot train {scheme.method} weights; give the unquantized model")
    if scheme and settings.training and not options.lora:
        raise SettingError(
            f"mode: {scheme.method} weights are integers, which have no gradients, so they cannot be trained; "
            f"add --set lora=16 to train adapters beside them, or {_unquantized(settings)}"
        )
    return settings


def _unquantized(settings: PyTorchSettings) -> str:
    return "leave quantize out" if settings.options.quantize else "give the unquantized model"


def _attention(network: HuggingFace, settings: PyTorchSettings) -> PyTorchSettings:
    asked, template = settings.options.attention, network.template(settings.options.num_classes)
    if asked == FLASH:
        if not settings.device.is_gpu or KernelTarget(settings.device).capability[0] < AMPERE:
            raise SettingError(
                f"attention: {FLASH} needs an Ampere card or newer, not {settings.device.name}; use sdpa"
            )
        if settings.precision == "fp32":
            raise SettingError(f"attention: {FLASH} works in 16 bits; add --precision bf16, or use sdpa")
    if asked and not has_attention(template, asked):
        raise SettingError(f"attention: transformers has no {asked} for {network.name}; leave the option out")
    return replace(settings, options=replace(settings.options, attention=asked or own_attention(network, settings)))


def has_attention(model: Any, name: str) -> bool:
    return bool({"sdpa": model._supports_sdpa, FLASH: model._supports_flash_attn}.get(name, True))
