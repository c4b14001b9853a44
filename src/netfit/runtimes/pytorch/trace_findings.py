"""Findings that any driver's trace can give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from netfit.memory import Buffer, Category, Timeline
from netfit.runtimes import Finding
from netfit.runtimes.pytorch.kernel_roles import KernelRole
from netfit.runtimes.pytorch.recording import Recording
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.units import format_names, format_size

_NOTABLE = 0.05
"""A finding about less than this share of what the job adds to the baseline is left out."""


def is_notable(finding: Finding, timeline: Timeline) -> bool:
    added = min(timeline.peak.likely - timeline.baseline_bytes, 2 * max(timeline.requested))  # A cache may be vast.
    return finding.bytes >= max(_NOTABLE * added, 1)


def fullest_moment(timeline: Timeline) -> int:
    """When the tensors are at their most, whatever the allocator holds."""
    return timeline.requested.index(max(timeline.requested))


def total(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.size for buffer in buffers)


def saved_activations(recording: Recording, timeline: Timeline) -> Iterator[Finding]:
    if recording.first_backward is None:
        return
    kinds: Counter[str] = Counter()
    for buffer in timeline.live_at(recording.first_backward):
        if buffer.category is Category.ACTIVATIONS and buffer.role is not TensorRole.INPUT:
            kinds["the loss" if buffer.layer is None else recording.layers[buffer.layer].kind] += buffer.size
    largest = format_names(f"{kind} ({format_size(size)})" for kind, size in kinds.most_common(3))
    yield Finding(
        "saved-activations",
        f"The forward pass keeps {format_size(kinds.total())} for the backward pass, most of it from {largest}.",
        kinds.total(),
        "A smaller batch with accumulation, checkpointed blocks and amp each shrink it; `netfit fit` picks among them.",
        replaces=["first-run-growth"],
    )


def at_the_peak(fullest: Sequence[Buffer]) -> Iterator[Finding]:
    flowing = (Category.ACTIVATIONS, Category.GRADIENTS)
    outside = (b for b in fullest if b.layer is None and b.category in flowing and b.role is not TensorRole.INPUT)
    loss = total({*outside, *(b for b in fullest if b.role in (TensorRole.LOG_SOFTMAX, TensorRole.LOSS_GRADIENT))})
    yield Finding(
        "loss",
        f"At the peak the loss holds {format_size(loss)}: copies of the scores for every class, and their gradients.",
        loss,
        "Checkpointing does not shrink it; a smaller batch with accumulation does.",
    )
    attention = total(buffer for buffer in fullest if buffer.role in (TensorRole.SOFTMAX, KernelRole.ATTENTION_MATRIX))
    yield Finding(
        "softmax-outputs",
        f"At the peak {format_size(attention)} is softmax outputs; in attention they grow with the length squared.",
        attention,
        "scaled_dot_product_attention avoids them where a fused kernel applies: on the CPU, only without dropout.",
    )
    workspace = total(buffer for buffer in fullest if buffer.role is KernelRole.CUDNN_WORKSPACE)
    yield Finding(
        "cudnn-workspace",
        f"At the peak a convolution takes about {format_size(workspace)} of cuDNN workspace.",
        workspace,
        "On a full card PyTorch falls back on a slower plan that needs less.",
    )
