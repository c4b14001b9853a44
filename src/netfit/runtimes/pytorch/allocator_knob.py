"""`expandable_segments`, as something that `fit` may switch on."""

from __future__ import annotations

from itertools import accumulate

from netfit.formats.pytorch import Network
from netfit.formats.pytorch.huggingface import HuggingFace
from netfit.memory import Category
from netfit.memory.cuda_settings import parse_cache_config
from netfit.runtimes import Harm, Knob, Step
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.recording import Recording

_EXPANDABLE = "expandable_segments:True"
_GAPS_LEFT = 0.25
"""A rough share, which only chooses what to replay."""


def allocator_knobs(network: Network, settings: PyTorchSettings, recording: Recording) -> list[Knob]:
    """Where the tensors alone would fit; and for a language model, whose large logits or growing cache leave gaps."""
    present = settings.options.allocator or ""
    if not settings.device.is_gpu or parse_cache_config(present).expandable_segments:
        return []
    tensors = max(accumulate(change for _, buffer, change in recording.trace.changes() if not buffer.pool.host))
    is_language_model = isinstance(network, HuggingFace) and network.head.can_generate()
    if tensors > (settings.budget or 0) and not is_language_model:
        return []
    text = ",".join([*(each for each in present.split(",") if each and "expandable" not in each), _EXPANDABLE])
    cost = "nothing: the allocator grows its segments, and so leaves fewer gaps"
    step = Step(_EXPANDABLE, {"allocator": text}, Harm.NOTHING, cost, leaves={Category.SLACK: _GAPS_LEFT})
    return [Knob("allocator", present or "default", [step], ordered=True)]


def allocator_lines(before: PyTorchSettings, after: PyTorchSettings) -> list[str]:
    """Every release reads this name of the variable, and reads it before the newer PYTORCH_ALLOC_CONF."""
    if before.options.allocator == (text := after.options.allocator):
        return []
    return ["import os", f'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "{text}"  # before torch is imported']
