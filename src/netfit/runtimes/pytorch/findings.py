"""Why a PyTorch job needs what it does, read from its trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from netfit.memory import Buffer, Category, Timeline
from netfit.runtimes import Finding
from netfit.runtimes.pytorch.feeding import name_of
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.own_optimizer import optimizer_factory
from netfit.runtimes.pytorch.pressure import least_needed
from netfit.runtimes.pytorch.recording import Recording
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.settings import FUSABLE
from netfit.runtimes.pytorch.trace_findings import at_the_peak, fullest_moment, is_notable, saved_activations, total
from netfit.units import format_names, format_size


def findings(recording: Recording, settings: PyTorchSettings, timeline: Timeline) -> list[Finding]:
    fullest = timeline.live_at(fullest_moment(timeline))
    found = [
        *saved_activations(recording, timeline),
        *_optimizer(settings, timeline.live_at(len(timeline.trace.events)), fullest),
        *at_the_peak(fullest),
        *_kept_output(recording, settings),
        *_cache(recording, settings, timeline),
    ]
    return [*(finding for finding in found if is_notable(finding, timeline)), *_unused(recording)]


def _optimizer(settings: PyTorchSettings, held: Sequence[Buffer], fullest: Sequence[Buffer]) -> Iterator[Finding]:
    state = total(buffer for buffer in held if buffer.role is TensorRole.OPTIMIZER_STATE)
    own = settings.options.optimizer_class
    name = settings.optimizer if own is None else name_of(optimizer_factory(own))
    yield Finding(
        "optimizer-state",
        f"{name} keeps {format_size(state)} of state, from the first step's end onwards.",
        state,
        "It does not depend on the batch. Freezing layers, or an optimizer with less state, shrinks it.",
    )
    temporary = total(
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
