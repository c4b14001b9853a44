"""Why a PyTorch job needs what it does, read from its trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from netfit.memory import Buffer, Category, Timeline
from netfit.runtimes import Finding
from netfit.runtimes.pytorch.kernels.roles import KernelRole
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.pressure import least_needed
from netfit.runtimes.pytorch.recording import Recording
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.settings import FUSABLE
from netfit.units import format_names, format_size

_NOTABLE = 0.05
"""A finding about less than this share of what the job adds to the baseline is left out."""


def findings(recording: Recording, settings: PyTorchSettings, timeline: Timeline) -> list[Finding]:
    fullest = timeline.live_at(timeline.requested.index(max(timeline.requested)))
    found = [
        *_saved_activations(recording, timeline),
        *_optimizer(settings, timeline.live_at(len(timeline.trace.events)), fullest),
        *_at_the_peak(fullest),
        *_kept_output(recording, settings),
        *_cache(recording, settings, timeline),
    ]
    notable = max(_NOTABLE * (timeline.peak.likely - timeline.baseline_bytes), 1)
    return [*(finding for finding in found if finding.bytes >= notable), *_unused(recording)]


def _total(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.size for buffer in buffers)


def _saved_activations(recording: Recording, timeline: Timeline) -> Iterator[Finding]:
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


def _optimizer(settings: PyTorchSettings, held: Sequence[Buffer], fullest: Sequence[Buffer]) -> Iterator[Finding]:
    state = _total(buffer for buffer in held if buffer.role is TensorRole.OPTIMIZER_STATE)
    yield Finding(
        "optimizer-state",
        f"{settings.optimizer} keeps {format_size(state)} of state, from the first step's end onwards.",
        state,
        "It does not depend on the batch. Freezing layers, or an optimizer with less state, shrinks it.",
    )
    temporary = _total(
        b for b in fullest if b.category is Category.OPTIMIZER and b.role is not TensorRole.OPTIMIZER_STATE
    )
    yield Finding(
        "optimizer-temporaries",
        f"The most is in use during the optimizer's step, which makes {format_size(temporary)} of temporary tensors.",
        temporary,
        "Pass fused=True to the optimizer."
        if settings.optimizer in FUSABLE
        else "Pass foreach=False to the optimizer." * bool(settings.options.foreach),
    )


def _at_the_peak(fullest: Sequence[Buffer]) -> Iterator[Finding]:
    flowing = (Category.ACTIVATIONS, Category.GRADIENTS)
    outside = (b for b in fullest if b.layer is None and b.category in flowing and b.role is not TensorRole.INPUT)
    loss = _total({*outside, *(b for b in fullest if b.role in (TensorRole.LOG_SOFTMAX, TensorRole.LOSS_GRADIENT))})
    yield Finding(
        "loss",
        f"At the peak the loss holds {format_size(loss)}: copies of the scores for every class, and their gradients.",
        loss,
        "Checkpointing does not shrink it; a smaller batch with accumulation does.",
    )
    attention = _total(buffer for buffer in fullest if buffer.role in (TensorRole.SOFTMAX, KernelRole.ATTENTION_MATRIX))
    yield Finding(
        "softmax-outputs",
        f"At the peak {format_size(attention)} is softmax outputs; in attention they grow with the length squared.",
        attention,
        "scaled_dot_product_attention avoids them where a fused kernel applies: on the CPU, only without dropout.",
    )
    workspace = _total(buffer for buffer in fullest if buffer.role is KernelRole.CUDNN_WORKSPACE)
    yield Finding(
        "cudnn-workspace",
        f"At the peak a convolution takes about {format_size(workspace)} of cuDNN workspace.",
        workspace,
        "On a full card PyTorch falls back on a slower plan that needs less.",
    )


def _kept_output(recording: Recording, settings: PyTorchSettings) -> Iterator[Finding]:
    size = recording.kept_bytes
    if settings.options.keep_output:
        message = f"The last step's output, {format_size(size)}, is still held while the next step runs."
        yield Finding("kept-output", message, size, "Delete it (`del output`) as soon as it has been used.")


def _cache(recording: Recording, settings: PyTorchSettings, timeline: Timeline) -> Iterator[Finding]:
    if settings.device.is_gpu:
        peak, least = timeline.peak.likely, least_needed(recording.capacities, timeline).likely
        message = (
            f"With memory to spare nvidia-smi shows {format_size(peak)}, but the job runs in {format_size(least)}: "
            "short of memory, PyTorch gives back what it has cached."
        )
        yield Finding("allocator-cache", message, peak - least, replaces=["slack"])


def _unused(recording: Recording) -> Iterator[Finding]:
    if size := sum(recording.unused.values()):
        message = f"{format_size(size)} of parameters get no gradient: {format_names(recording.unused, 3)}."
        yield Finding("unused-parameters", message, size, "If they are never used, remove them from the model.")
