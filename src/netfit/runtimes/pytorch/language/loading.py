"""An `hf:` model as its settings would load it: with their attention, quantized weights and LoRA adapters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from netfit.errors import SettingError, require
from netfit.formats.pytorch import Network
from netfit.formats.pytorch.huggingface import HuggingFace, Loading
from netfit.formats.pytorch.network import summary
from netfit.formats.pytorch.quantization import INT8, NF4, Quantization
from netfit.runtimes.pytorch.kernels.call import KernelTarget
from netfit.runtimes.pytorch.language.options import ALL_LINEAR, FLASH
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.pretend.libraries.quantized_layers import LEAST_CAPABILITY, quantize

_DTYPES = {"fp32": torch.float32, "amp": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def as_loaded(network: Network, settings: PyTorchSettings) -> Network:
    """The network to build and feed under resolved settings. Any but an `hf:` one is itself."""
    if not isinstance(network, HuggingFace):
        return network
    options, scheme = settings.options, quantization_of(network, settings)
    finish = _Finish(options.attention == FLASH, scheme, options.lora or 0, options.lora_targets, options.lora_dropout)
    attention = None if options.attention in (FLASH, own_attention(network, settings)) else options.attention
    dtype = _DTYPES.get(str(settings.precision)) if scheme or options.lora else None
    changes = finish if finish.flash or scheme or options.lora else None
    return network.loaded(Loading(dtype, attention, changes, options.images or 0, options.image_size or 0))


def weight_width(template: Any, settings: PyTorchSettings) -> int:
    """Bytes of a weight that is not quantized."""
    return int(_DTYPES.get(str(settings.precision), template.dtype).itemsize)


def own_attention(network: HuggingFace, settings: PyTorchSettings) -> str:
    """What transformers picks by itself: sdpa, if the model has it."""
    template: Any = network.template(settings.options.num_classes)
    return str(template.config._attn_implementation)


def quantization_of(network: HuggingFace, settings: PyTorchSettings) -> Quantization | None:
    """How the weights lie on the device."""
    options, stored = settings.options, network.quantization
    if options.quantize == "nf4":
        return replace(NF4, double=bool(options.double_quant), experts=bool(options.quantize_experts))
    if options.quantize == "int8":
        return INT8
    if stored and stored.method in LEAST_CAPABILITY:
        is_kept = KernelTarget(settings.device).capability >= LEAST_CAPABILITY[stored.method]
        return stored if settings.device.is_gpu and is_kept else None
    return stored


@dataclass(frozen=True)
class _Finish:
    flash: bool
    scheme: Quantization | None
    rank: int
    targets: tuple[str, ...] | None
    dropout: float | None

    def __call__(self, model: Any) -> None:
        if self.flash:  # Asked for while building, transformers would look for its package.
            model.config._attn_implementation = FLASH
        if self.scheme:
            quantize(model, self.scheme)
        if self.rank:
            self._add_adapters(model)

    def _add_adapters(self, model: Any) -> None:
        """peft changes the model in place, so its layers keep their names. A classifier's head is trained too."""
        peft = require("peft", "all", "lora")
        config = peft.LoraConfig(
            r=self.rank,
            target_modules=lora_targets(self.targets),
            lora_dropout=self.dropout or 0.0,
            task_type=task_type(model) if "Classification" in type(model).__name__ else None,
        )
        try:
            peft.get_peft_model(model, config)
        except ValueError as error:
            raise SettingError(
                f"lora_targets: peft cannot adapt {','.join(self.targets or ())} ({summary(error)}); "
                "name linear layers of the model, such as q_proj,v_proj"
            ) from error


def lora_targets(targets: tuple[str, ...] | None) -> str | list[str]:
    """As `LoraConfig` takes them."""
    return ALL_LINEAR[0] if targets in (None, ALL_LINEAR) else list(targets or ())


def task_type(model: Any) -> str | None:
    """peft's name for what a model does."""
    head = type(model).__name__
    if head.endswith(("SequenceClassification", "TokenClassification")):
        return "SEQ_CLS" if "Sequence" in head else "TOKEN_CLS"
    if not (model.can_generate() and model.main_input_name == "input_ids"):
        return None
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
