"""What an estimate of a module takes for granted."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from netfit.errors import NetfitError
from netfit.formats.pytorch import Network, detectors
from netfit.memory import Timeline
from netfit.runtimes.pytorch.language.findings import language_caveats
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.recording import Recording
from netfit.runtimes.pytorch.recordings import recording_of
from netfit.units import format_size


def caveats(network: Network, settings: PyTorchSettings, recording: Recording, _timeline: Timeline) -> Iterator[str]:
    options = settings.options
    if variant := network.variant(options.num_classes, training=settings.training):
        yield variant
    if detectors.is_detector(template := network.template(options.num_classes)):
        yield detectors.resizing(template)
        if settings.training and (said := detectors.objects(template, are_made_up=options.example is None)):
            yield said
    yield from language_caveats(network, settings)
    if settings.mode == "infer" and options.no_grad is not False:
        yield f"This assumes torch.no_grad(){_cost_of_forgetting(network, settings, recording)}"


def _cost_of_forgetting(network: Network, settings: PyTorchSettings, recording: Recording) -> str:
    try:
        with_graph = recording_of(network, settings.changed({"no_grad": False}), steps=1)
    except NetfitError:
        return "; without it the model fails."
    if (more := _most_in_use(with_graph) - _most_in_use(recording)) <= 0:
        return ", though it needs no more without."
    return (
        f", which model.eval() does not imply. Without it a pass takes {format_size(more)} more, "
        "and as much again for each output that is kept."
    )


def _most_in_use(recording: Recording) -> int:
    changes = recording.trace.changes()
    return max(accumulate((change for _, buffer, change in changes if not buffer.pool.host), initial=0))
