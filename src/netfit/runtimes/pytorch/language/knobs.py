"""What `fit` may turn for an `hf:` model, and what `--vary` may scale.

Among changes to the recipe an 8-bit optimizer does the least harm, then LoRA, then quantized weights under it.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import nn

from netfit.formats.pytorch import Network
from netfit.formats.pytorch.huggingface import HuggingFace
from netfit.formats.pytorch.quantization import INT8, NF4, Quantization
from netfit.memory import Buffer, Category, Role
from netfit.runtimes import Harm, Knob, Scale, Step
from netfit.runtimes.pytorch.language.loading import quantization_of, weight_width
from netfit.runtimes.pytorch.language.options import EVERY_BLOCK
from netfit.runtimes.pytorch.language.settings import has_attention
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.pretend.libraries.quantized_layers import packed_bytes, to_quantize
from netfit.runtimes.pytorch.recording import Recording
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.size_knobs import MOST_TOKENS, TOKEN_STEP
from netfit.shapes import Shape

_RANK = 16
_FORWARD_SHARE = 1 / 3
"""Of a step's time."""
_FLOWING: tuple[Category | Role, ...] = (Category.ACTIVATIONS, Category.GRADIENTS)


def language_knobs(network: Network, settings: PyTorchSettings, recording: Recording) -> list[Knob]:
    if not isinstance(network, HuggingFace) or settings.options.step is not None:
        return []
    template = network.template(settings.options.num_classes)
    found = list(_attention(template, settings, recording))
    if settings.training:
        found += [*_optimizer(template, settings), *_lora(template, settings)]
    if settings.device.is_gpu and not network.quantization:
        found += _quantize(template, settings, quantization_of(network, settings))
    return found


def _attention(template: Any, settings: PyTorchSettings, recording: Recording) -> Iterator[Knob]:
    if settings.options.attention == "eager" and has_attention(template, "sdpa"):
        flowing = _flowing_at_most(recording)
        softmax = sum(each.size for each in flowing if each.role is TensorRole.SOFTMAX)
        left = max(1 - 1.5 * softmax / sum(each.size for each in flowing), 0.1)  # The softmax, and its 16-bit copy.
        cost = "nothing: a fused kernel, which never holds the matrix of scores"
        step = Step("sdpa", {"attention": "sdpa"}, Harm.NOTHING, cost, leaves=dict.fromkeys(_FLOWING, left))
        yield Knob("attention", "eager", [step], ordered=True)


def _optimizer(template: Any, settings: PyTorchSettings) -> Iterator[Knob]:
    if settings.optimizer in ("adam", "adamw") and settings.device.is_gpu and template.can_generate():
        options = settings.options
        changes = {"optimizer": "adamw8bit"} | ({"fused": False} if options.fused else {})
        width = 4 if options.lora else weight_width(template, settings)
        leaves: dict[Category | Role, float] = {Category.OPTIMIZER: 0, TensorRole.OPTIMIZER_STATE: 1.02 / width}
        step = Step("adamw8bit", changes, Harm.RECIPE, "the optimizer's state is rounded to 8 bits", 1, leaves)
        yield Knob("optimizer", settings.optimizer, [step], ordered=True)


def _lora(template: Any, settings: PyTorchSettings) -> Iterator[Knob]:
    if settings.options.lora is None and template.can_generate() and importlib.util.find_spec("peft"):
        share = _adapter_bytes(template, _RANK) / (template.num_parameters() * weight_width(template, settings))
        leaves: dict[Category | Role, float] = {Category.WEIGHTS: 1 + share, Category.OPTIMIZER: share}
        leaves[TensorRole.PARAMETER_GRADIENTS] = share
        cost = f"LoRA: the weights are frozen, and adapters of rank {_RANK} are trained"
        yield Knob("lora", "none", [Step(_RANK, {"lora": _RANK}, Harm.RECIPE, cost, 2, leaves)], ordered=True)


def _quantize(template: Any, settings: PyTorchSettings, present: Quantization | None) -> Iterator[Knob]:
    """In training it is refused without LoRA, so the search takes the two together."""
    width, training = weight_width(template, settings), settings.training
    adapters = _adapter_bytes(template, settings.options.lora or (_RANK if training else 0))

    def weights(scheme: Quantization | None) -> float:
        shapes = [shape for _, _, shape in to_quantize(template, scheme)] if scheme else []
        saved = sum(shape.numel() * width - packed_bytes(scheme, shape) for shape in shapes) if scheme else 0
        return float(template.num_parameters() * width + adapters - saved)

    name = "QLoRA: the frozen weights" if training else "the weights"
    ways: list[tuple[str, dict[str, Any], Quantization, str]] = [
        ("int8", {"quantize": "int8"}, INT8, f"{name} are rounded to 8 bits, and it runs slower"),
        ("nf4", {"quantize": "nf4"}, NF4, f"{name} are rounded to 4 bits"),
        (
            "nf4, double",
            {"quantize": "nf4", "double_quant": True},
            replace(NF4, double=True),
            f"{name} are rounded to 4 bits, and their scales to 8",
        ),
    ]
    now, steps = weights(present), []
    for size, (value, changes, scheme, cost) in enumerate(ways, 3):
        if (left := weights(scheme) / now) < 1 and not (training and scheme is INT8):
            leaves: dict[Category | Role, float] = {Category.WEIGHTS: left, TensorRole.PARAMETER_GRADIENTS: 1}
            steps.append(Step(value, changes, Harm.RECIPE if training else Harm.PRECISION, cost, size, leaves))
    if steps and template.can_generate():
        yield Knob("quantize", settings.options.quantize or "none", steps, ordered=True)


def _adapter_bytes(template: Any, rank: int) -> int:
    return sum(4 * rank * sum(shape) for _, _, shape in to_quantize(template, INT8))


def every_block_knob(network: Network, settings: PyTorchSettings, recording: Recording) -> Knob | None:
    """For a language model, the one kind of checkpointing that its trainers have a switch for."""
    template: Any = network.template(settings.options.num_classes)
    if not (isinstance(network, HuggingFace) and template.can_generate() and template.supports_gradient_checkpointing):
        return None
    blocks = tuple(f"{name}." for name, each in template.named_modules() if _is_block(template, each))
    inside = {index for index, layer in enumerate(recording.layers) if f"{layer.name}.".startswith(blocks)}
    flowing = _flowing_at_most(recording)
    total, saved = sum(each.size for each in flowing), sum(each.size for each in flowing if each.layer in inside)
    inputs = sum(visit.output_bytes for visit in recording.visits if f"{visit.name}." in blocks)
    # The peak comes at the loss, or in one block, with gradients for about half of what that has recomputed.
    left = min((inputs + max(total - saved, 1.5 * saved / max(len(blocks), 1))) / total, 1)
    cost, leaves = "slower: the forward pass runs twice", dict.fromkeys(_FLOWING, left)
    step = Step("all", {"checkpoint": EVERY_BLOCK}, Harm.TIME, cost, _FORWARD_SHARE, leaves)
    return Knob("checkpoint", "none", [step], ordered=True)


def _is_block(template: Any, module: nn.Module) -> bool:
    return type(module).__name__ in (template._no_split_modules or ())


def _flowing_at_most(recording: Recording) -> list[Buffer]:
    """The activations and their gradients, at the moment when they are at their most."""

    def flows(buffer: Buffer) -> bool:
        return buffer.category in _FLOWING and buffer.role is not TensorRole.PARAMETER_GRADIENTS

    changes = [(moment, change) for moment, buffer, change in recording.trace.changes() if flows(buffer)]
    levels = list(accumulate(change for _, change in changes))
    moment = changes[levels.index(max(levels))][0]
    return [each for each in recording.trace.buffers if each.start < moment <= each.end and flows(each)]


def prompt_shapes(network: Network, settings: PyTorchSettings) -> list[Shape]:
    """Every length of a language model's input that leaves room for its images and its new tokens; else nothing."""
    options, shape = settings.options, settings.input
    if not (isinstance(network, HuggingFace) and network.takes_tokens() and network.head.can_generate()):
        return []
    if not (isinstance(shape, tuple) and len(shape) == 1):
        return []
    images = options.images * (network.image_tokens[options.image_size or 0] + 1) if options.images else 0
    most = _positions(network) - (0 if network.config.is_encoder_decoder else options.new_tokens or 0)
    lengths = {*shape, *range(images // TOKEN_STEP * TOKEN_STEP + TOKEN_STEP, most + 1, TOKEN_STEP)}
    return [(length,) for length in sorted(lengths)]


def language_scales(network: Network, settings: PyTorchSettings) -> list[Scale]:
    if not isinstance(network, HuggingFace) or (present := settings.options.new_tokens) is None:
        return []
    is_prompt = isinstance(settings.input, tuple) and not network.config.is_encoder_decoder
    most = _positions(network) - (settings.input[-1] if is_prompt and isinstance(settings.input, tuple) else 1)
    counts = sorted({1, present, *range(TOKEN_STEP, most + 1, TOKEN_STEP)})
    return [Scale("new_tokens", counts, lambda count: {"new_tokens": count}, present)]


def _positions(network: HuggingFace) -> int:
    return network.longest_sequence() or getattr(network.config, "max_target_positions", MOST_TOKENS)
