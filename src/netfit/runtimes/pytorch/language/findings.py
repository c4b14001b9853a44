"""What fills a language model's peak, and what its estimate takes for granted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from netfit.devices.cudnn.sizes import AMPERE
from netfit.formats.pytorch import Network
from netfit.formats.pytorch.huggingface import HuggingFace
from netfit.formats.pytorch.quantization import Quantization
from netfit.memory import Buffer, Category, Timeline
from netfit.runtimes import Finding
from netfit.runtimes.pytorch.kernels.call import KernelTarget
from netfit.runtimes.pytorch.language.loading import quantization_of, weight_width
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.pretend.libraries.quantized_layers import (
    BITSANDBYTES,
    LEAST_CAPABILITY,
    packed_bytes,
    stacked_experts,
    to_quantize,
)
from netfit.runtimes.pytorch.recording import Recording
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.trace_findings import fullest_moment, is_notable, total
from netfit.units import format_size


def with_language_findings(
    found: Sequence[Finding], network: Network, settings: PyTorchSettings, recording: Recording, timeline: Timeline
) -> list[Finding]:
    if not isinstance(network, HuggingFace):
        return list(found)
    fullest = timeline.live_at(fullest_moment(timeline))
    is_generation = settings.mode == "generate"
    every = (
        _generation(settings, fullest, timeline) if is_generation else _logits(network, settings, recording, fullest)
    )
    own = [finding for finding in every if is_notable(finding, timeline)]
    replaced = {name for finding in own for name in finding.replaces}
    return [*own, *(finding for finding in found if finding.id not in replaced)]


def _logits(
    network: HuggingFace, settings: PyTorchSettings, recording: Recording, fullest: Sequence[Buffer]
) -> Iterator[Finding]:
    """The head's output, and what the loss, which is outside any submodule, makes of it."""
    template: Any = network.template(settings.options.num_classes)
    head = template.get_output_embeddings()
    name = next((name for name, each in template.named_modules() if each is head), None)
    shape = next((visit.shape for visit in recording.visits if visit.name == name), None)
    if not shape:
        return
    outer = (name, type(template).__name__)
    owners = {None, *(index for index, layer in enumerate(recording.layers) if layer.name in outer)}
    flowing = (each for each in fullest if each.category in (Category.ACTIVATIONS, Category.GRADIENTS))
    kept_anyway = (TensorRole.INPUT, TensorRole.PARAMETER_GRADIENTS)
    size = total(each for each in flowing if each.layer in owners and each.role not in kept_anyway)
    advice = (
        "Checkpointing, LoRA and quantizing leave them as they are. A smaller batch with accumulation shrinks them, "
        "and a loss fused with the head removes them: `TrainingArguments(use_liger_kernel=True)`, or Cut Cross-Entropy."
        if settings.training
        else "If only the next token is wanted, pass logits_to_keep=1, as `generate` does."
    )
    message = (
        f"At the peak {format_size(size)} is logits{' and their gradients' * settings.training}: "
        f"a score for each of {shape[-1]:,} words of the vocabulary, at each token."
    )
    yield Finding("logits", message, size, advice, replaces=["loss"])


def _generation(settings: PyTorchSettings, fullest: Sequence[Buffer], timeline: Timeline) -> Iterator[Finding]:
    cache, passing = (total(b for b in fullest if b.category is c) for c in (Category.KV_CACHE, Category.ACTIVATIONS))
    yield Finding(
        "kv-cache",
        f"At the peak the KV cache holds {format_size(cache)}.",
        cache,
        "It grows with the batch, the beams and the tokens so far, and quantizing the weights does not shrink it.",
        replaces=["first-run-growth"],
    )
    yield Finding(
        "prefill",
        f"At the peak {format_size(passing)} is temporary tensors, which are largest while the prompt is read.",
        passing,
        "`generate(prefill_chunk_size=...)` reads a long prompt in parts.",
        replaces=["first-run-growth"],
    )
    options, idle = settings.options, max(timeline.reserved) - max(timeline.requested)
    if settings.device.is_gpu and options.cache == "dynamic" and cache > passing and not options.allocator:
        is_full = timeline.peak.likely > (settings.device.memory or timeline.peak.likely)
        yield Finding(
            "growing-cache",
            f"Each token makes the cache's tensors too large for the blocks that they leave, so on a roomy card "
            f"PyTorch reserves {format_size(idle)} that it cannot use. It gives those back before it runs out"
            f"{', so expect nvidia-smi to show this card full at times' * is_full}.",
            idle,
            "--set allocator=expandable_segments:True or --set cache=static avoids it.",
            replaces=["slack", "allocator-cache"],
        )


def language_caveats(network: Network, settings: PyTorchSettings) -> Iterator[str]:
    if not isinstance(network, HuggingFace):
        return
    options, template = settings.options, network.template(settings.options.num_classes)
    if options.images == 0:
        yield "No image is counted, only text. With images=1 netfit makes one up, or says why it cannot."
    elif options.images:
        side = options.image_size or 0
        yield f"Each image is {side}x{side} and takes {network.image_tokens[side]} of its sample's tokens."
    is_older = settings.device.is_gpu and KernelTarget(settings.device).capability[0] < AMPERE
    if is_older and settings.precision == "bf16" and options.attention == "sdpa":
        yield "This card has no fused attention in bf16, so long inputs need far less with --precision fp16."
    if options.cache == "static":
        yield "On a GPU transformers compiles the model for a static cache. This assumes disable_compile=True."
    if isinstance(settings.input, tuple) and (longest := network.longest_sequence()):
        new = 0 if network.config.is_encoder_decoder else options.new_tokens or 0
        if settings.input[-1] + new > longest:
            yield f"{settings.input[-1] + new:,} tokens are more than the {longest:,} that the model was made for."
    if any(map(stacked_experts, template.modules())):
        yield "Every expert is loaded. Tokens are routed by made-up scores, which spread them evenly."
    yield from _of_quantizing(network, settings, template)


def _of_quantizing(network: HuggingFace, settings: PyTorchSettings, template: Any) -> Iterator[str]:
    stored, scheme = network.quantization, quantization_of(network, settings)
    width = weight_width(template, settings)
    if stored and not scheme:
        least = ".".join(map(str, LEAST_CAPABILITY[stored.method]))
        kept = template.num_parameters() * width - _saved(template, stored, width)
        yield (
            f"Without a card of compute capability {least}, transformers expands {stored.method.upper()} weights as it "
            f"loads them, so they are counted at full size. Where they are kept they take {format_size(kept)}."
        )
    if not scheme:
        return
    if scheme.method == "mxfp4":
        yield "This assumes that triton and kernels are installed. Without them transformers expands MXFP4 weights."
    if scheme.method in ("gptq", "awq"):
        yield f"Some kernels for {scheme.method.upper()} unpack a matrix at a time and some none; the range has both."
    if scheme.method in BITSANDBYTES and settings.training:
        yield "This is without prepare_model_for_kbit_training, which makes float32 of whatever is not quantized."
    experts = _saved(template, scheme, width) - _saved(template, scheme.without_experts(), width)
    if experts and scheme.method in BITSANDBYTES:
        yield (
            "The experts are taken as quantized too. transformers 5 leaves them alone, which takes "
            f"{format_size(experts)} more (--set quantize_experts=0), unless you quantize each of their parameters "
            "with bitsandbytes.nn.parametrize.replace_parameter_4bit."
        )


def _saved(template: Any, scheme: Quantization, width: int) -> int:
    shapes = (shape for _, _, shape in to_quantize(template, scheme))
    return sum(shape.numel() * width - packed_bytes(scheme, shape) for shape in shapes)
