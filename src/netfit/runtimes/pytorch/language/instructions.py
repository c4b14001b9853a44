"""The lines of transformers, peft and bitsandbytes that take a language model from one set of settings to another."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from netfit.formats.pytorch import Network
from netfit.formats.pytorch.huggingface import HuggingFace
from netfit.runtimes.pytorch.language.loading import lora_targets, task_type
from netfit.runtimes.pytorch.language.options import EVERY_BLOCK
from netfit.runtimes.pytorch.options import PyTorchSettings

_DTYPES = {"fp32": "torch.float32", "amp": "torch.float32", "fp16": "torch.float16", "bf16": "torch.bfloat16"}
_TRAINERS_NAMES = {"adam": "adamw_torch", "adamw": "adamw_torch", "adafactor": "adafactor"}
"""`optim` in `TrainingArguments`. AdamW takes what Adam does."""


def language_lines(network: Network, before: PyTorchSettings, after: PyTorchSettings) -> list[str] | None:
    """None where the general lines serve: for any other model, and where only the loop of a training changes."""
    options = after.options
    if not _is_language_model(network, after) or (after.training and _recipe(before) == _recipe(after)):
        return None
    assert isinstance(network, HuggingFace)
    template = network.template(options.num_classes)
    lines = [*_loading(network, template, before, after), *_adapters(template, before, after)]
    if before.input != after.input and isinstance(after.input, tuple):
        lines.append(f"max_length = {after.input[-1]}  # cut each sample to this many tokens")
    if after.training:
        return [*lines, *_training(before, after)]
    if before.batch != after.batch:
        lines.append(f"batch_size = {after.batch}")
    if before.options.keep_output != options.keep_output:
        lines.append("del output  # before the next call of the model")
    if before.options.new_tokens != options.new_tokens:
        lines.append(f"output = model.generate(**inputs, max_new_tokens={options.new_tokens})")
    return lines


def trainer_comments(network: Network, before: PyTorchSettings, after: PyTorchSettings) -> list[str]:
    """What stands for the general lines in a program that uses `Trainer`."""
    if not (after.training and _is_language_model(network, after)) or _arguments(before) == _arguments(after):
        return []
    return [f"# {line}" for line in _call("With Trainer: TrainingArguments(", _arguments(after))]


def _is_language_model(network: Network, settings: PyTorchSettings) -> bool:
    template: Any = network.template(settings.options.num_classes)
    return isinstance(network, HuggingFace) and settings.options.step is None and template.can_generate()


def _recipe(settings: PyTorchSettings) -> tuple[object, ...]:
    options = settings.options
    return (
        settings.optimizer,
        options.checkpoint,
        options.attention,
        options.lora,
        options.quantize,
        options.double_quant,
    )


def _call(start: str, arguments: Mapping[str, object], end: str = ")") -> list[str]:
    """Arguments of None are left out, and one with no name is positional."""
    given = (f"    {name}{'=' * bool(name)}{value}," for name, value in arguments.items() if value is not None)
    return [start, *given, end]


def _loading(network: HuggingFace, template: Any, before: PyTorchSettings, after: PyTorchSettings) -> Iterator[str]:
    def loaded(settings: PyTorchSettings) -> tuple[object, ...]:
        options = settings.options
        return _DTYPES.get(str(settings.precision)), options.attention, options.quantize, options.double_quant

    if loaded(before) == loaded(after):
        return
    options, head, dtype = after.options, type(template).__name__, _DTYPES.get(str(after.precision))
    yield f"from transformers import {'BitsAndBytesConfig, ' * bool(options.quantize)}{head}"
    if options.quantize == "int8":
        yield "quantization = BitsAndBytesConfig(load_in_8bit=True)"
    elif options.quantize:
        bits = {"load_in_4bit": True, "bnb_4bit_quant_type": '"nf4"', "bnb_4bit_compute_dtype": dtype}
        bits["bnb_4bit_use_double_quant"] = options.double_quant or None
        yield from _call("quantization = BitsAndBytesConfig(", bits)
    name, revision = network.place
    arguments = {"": json.dumps(name), "revision": revision and json.dumps(revision), "dtype": dtype}
    arguments["attn_implementation"] = json.dumps(options.attention)
    arguments["quantization_config"] = "quantization" if options.quantize else None
    arguments["device_map"] = '"cuda"' if after.device.is_gpu and not options.parallel else None
    yield from _call(f"model = {head}.from_pretrained(", arguments)


def _adapters(template: Any, before: PyTorchSettings, after: PyTorchSettings) -> Iterator[str]:
    options = after.options
    if options.lora and (before.options.lora, before.options.quantize) != (options.lora, options.quantize):
        yield "from peft import LoraConfig, get_peft_model"
        arguments = {"r": options.lora, "target_modules": json.dumps(lora_targets(options.lora_targets))}
        arguments["lora_dropout"] = options.lora_dropout or None
        arguments["task_type"] = (task := task_type(template)) and json.dumps(task)
        yield from _call("model = get_peft_model(model, LoraConfig(", arguments, "))")


def _arguments(settings: PyTorchSettings) -> dict[str, object]:
    options, optimizer = settings.options, _TRAINERS_NAMES.get(str(settings.optimizer), settings.optimizer)
    if optimizer == "adamw_torch" and options.fused:
        optimizer += "_fused"
    return {
        "per_device_train_batch_size": settings.batch,
        "gradient_accumulation_steps": options.passes if options.passes > 1 else None,
        "gradient_checkpointing": options.checkpoint == EVERY_BLOCK or None,
        "optim": None if optimizer in (None, "none", "adamw8bit") else json.dumps(optimizer),
        "fp16" if settings.device.is_gpu else "bf16": settings.precision == "amp" or None,
    }


def _training(before: PyTorchSettings, after: PyTorchSettings) -> Iterator[str]:
    if (before.optimizer, _arguments(before)) != (after.optimizer, _arguments(after)):
        yield "from transformers import TrainingArguments"
        yield from _call("args = TrainingArguments(", _arguments(after))
    if after.optimizer == "adamw8bit" != before.optimizer:
        yield "from bitsandbytes.optim import AdamW8bit"
        yield "optimizer = AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=args.learning_rate)"
        yield '# Give Trainer optimizers=(optimizer, None): optim="adamw_8bit" keeps 32 bits for the embeddings.'
    if before.options.keep_output != after.options.keep_output:
        yield "# In a loop of your own, `del output` once the loss is taken from it. Trainer does so."
    if before.options.foreach and not (after.options.foreach or after.options.fused):
        yield "# Make the optimizer with foreach=False."
