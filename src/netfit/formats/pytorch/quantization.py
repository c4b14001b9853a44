"""How a model's weights are stored, from the `quantization_config` of its config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from netfit.errors import SettingError


@dataclass(frozen=True)
class Quantization:
    method: str
    """nf4 (which stands for fp4 too), int8, gptq, awq, fp8 or mxfp4."""
    bits: int
    group: int = 0
    """How many weights of a row share a scale; 0 for the whole row."""
    rows: int = 1
    """How many rows share it; 0 for all."""
    double: bool = False
    """nf4's scales are quantized in turn."""
    experts: bool = True
    """It takes in the stacked weights of a mixture of experts."""
    skipped: tuple[str, ...] = ()
    """Patterns of the layers that are left as they are, beside the head."""

    def without_experts(self) -> Quantization:
        return replace(self, experts=False)


NF4 = Quantization("nf4", 4, 64)
INT8 = Quantization("int8", 8, experts=False)


def read_quantization(fields: Mapping[str, Any]) -> Quantization | None:
    """None for a method that is not modelled. The defaults are those of transformers' quantization_config.py."""
    named = fields.get("quant_method", "bitsandbytes")
    method = str(getattr(named, "value", named)).lower()
    skipped = tuple(map(str, fields.get("modules_to_not_convert") or fields.get("llm_int8_skip_modules") or ()))
    if method == "bitsandbytes" and fields.get("load_in_4bit"):
        double = bool(fields.get("bnb_4bit_use_double_quant"))
        return Quantization("nf4", 4, NF4.group, double=double, skipped=skipped)
    if method == "bitsandbytes" and fields.get("load_in_8bit"):
        return Quantization("int8", 8, experts=False, skipped=skipped)
    if method in ("gptq", "awq"):
        bits, group = _whole(fields.get("bits", 4), "bits", 2, 8), fields.get("group_size", 128)
        return Quantization(method, bits, 0 if group == -1 else _whole(group, "group_size"), skipped=skipped)
    if method == "fp8":
        block = fields.get("weight_block_size", (128, 128))
        rows, group = (_whole(each, "weight_block_size") for each in block) if block else (0, 0)
        return Quantization(method, 8, group, rows, skipped=skipped)
    return Quantization(method, 4, 32, skipped=skipped) if method == "mxfp4" else None


def working_dtype(quantization: Quantization | None) -> torch.dtype:
    """Of the other tensors, where a quantized config does not say. These formats' kernels take 16-bit inputs."""
    return torch.float16 if quantization and quantization.method in ("gptq", "awq", "int8") else torch.bfloat16


def _whole(value: Any, name: str, least: int = 1, most: int = 1 << 20) -> int:
    if type(value) is not int or not least <= value <= most:
        raise SettingError(f"model: the quantization_config has {name} {value!r:.40}; give {least} to {most} there")
    return value
