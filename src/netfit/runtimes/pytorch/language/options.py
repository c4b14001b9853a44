"""The options of `hf:` models."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from netfit.errors import SettingError
from netfit.runtimes.options import Options, choice, count, flag, number, option

FLASH = "flash_attention_2"
ALL_LINEAR = ("all-linear",)
"""peft's name for every linear layer but the head."""
EVERY_BLOCK = ("all",)
"""The value of `checkpoint` that stands for `gradient_checkpointing=True`."""


def names(value: Any, name: str) -> tuple[str, ...]:
    """A parser, for a list or for text with commas."""
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, Iterable):
        raise SettingError(f"{name}: {value!r} is not a list of names; write it like layer1,layer2.0")
    return tuple(dict.fromkeys(str(item).strip() for item in items if str(item).strip()))


@dataclass(frozen=True)
class LanguageOptions(Options):
    new_tokens: int | None = option(count(), "Tokens to generate after the prompt. Default: 128.")
    beams: int | None = option(count(), "Beams to search with in generation. Default: 1, which is greedy.")
    cache: str | None = option(choice("dynamic", "static"), "The KV cache of generation: dynamic or static.")
    attention: str | None = option(choice("sdpa", "eager", FLASH), "sdpa, eager or flash_attention_2.")
    lora: int | None = option(count(0), "Rank of LoRA adapters, which are trained in place of the weights.")
    lora_targets: tuple[str, ...] | None = option(names, "Layers to adapt, such as q_proj,v_proj. Default: all-linear.")
    lora_dropout: float | None = option(number(0, 1), "Dropout before each adapter.")
    quantize: str | None = option(choice("nf4", "int8"), "nf4 or int8: linear layers' weights, as in bitsandbytes.")
    double_quant: bool | None = option(flag, "The scales of nf4 are themselves quantized.")
    quantize_experts: bool | None = option(flag, "nf4 takes in the experts of a mixture too. Default: on.")
    images: int | None = option(count(0), "Images in each sample of a vision-language model. Default: 1.")
    image_size: int | None = option(count(), "Side of each image, where the model takes any. Default: the config's.")
