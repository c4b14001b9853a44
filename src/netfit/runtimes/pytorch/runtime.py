"""A module under the built-in loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from netfit.devices.context import Stack
from netfit.formats import Model
from netfit.formats.pytorch import Network
from netfit.runtimes import Knob, RealRun, Replay, Runtime, Scale, serving
from netfit.runtimes.pytorch.allocator_knob import allocator_knobs
from netfit.runtimes.pytorch.caveats import caveats
from netfit.runtimes.pytorch.findings import findings
from netfit.runtimes.pytorch.instructions import instructions
from netfit.runtimes.pytorch.knobs import knobs, scales
from netfit.runtimes.pytorch.language.findings import with_language_findings
from netfit.runtimes.pytorch.language.knobs import language_knobs, language_scales
from netfit.runtimes.pytorch.loop import OPTIMIZERS
from netfit.runtimes.pytorch.options import PyTorchOptions, PyTorchSettings
from netfit.runtimes.pytorch.parallel.settings import gpus_scales
from netfit.runtimes.pytorch.pressure import find_capacities, least_needed
from netfit.runtimes.pytorch.real import PyTorchRun
from netfit.runtimes.pytorch.recording import as_replay
from netfit.runtimes.pytorch.recordings import recording_of
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.settings import resolve

_LEAST_REPLAYS = 4
_EVENTS_IN_A_SEARCH = 20_000
"""Tracing this many allocations and frees takes about as long as importing PyTorch."""


class PyTorch(Runtime[Network, PyTorchOptions]):
    name = "pytorch"
    formats = ("pytorch",)
    devices = ("cuda", "cpu")
    modes = ("infer", "train", "generate")
    precisions = ("fp32", "fp16", "bf16", "amp", "auto")
    optimizers = (*OPTIMIZERS, "adamw8bit", "none")
    other_optimizers = "optimizer_class"
    options = PyTorchOptions
    runs_for_real = True
    search_replays = 24
    weight_roles = (TensorRole.PARAMETER_GRADIENTS,)
    stack = Stack.PYTORCH

    def search_allowance(self, replay: Replay) -> int:
        return min(_LEAST_REPLAYS + _EVENTS_IN_A_SEARCH // len(replay.trace.events), self.search_replays)

    def not_an_option(self, model: Model[Network], name: str, value: object) -> str:
        if not model.network.takes_arguments:
            return ""
        return f"If it is an argument of the model, write '{model.name.partition('(')[0]}({name}={value})'. "

    def resolve(self, model: Model[Network], settings: PyTorchSettings) -> PyTorchSettings:
        return resolve(model.network, settings)

    def replay(self, model: Model[Network], settings: PyTorchSettings) -> Replay:
        one = self._one_request(model, serving.alone(settings))
        return serving.served(one, settings, lambda timeline: least_needed(find_capacities(timeline.trace), timeline))

    def _one_request(self, model: Model[Network], settings: PyTorchSettings) -> Replay:
        recording = recording_of(model.network, settings)
        return replace(
            as_replay(recording, settings.device),
            explain=lambda timeline: with_language_findings(
                findings(recording, settings, timeline), model.network, settings, recording, timeline
            ),
            caveats=partial(caveats, model.network, settings, recording),
        )

    def knobs(self, model: Model[Network], settings: PyTorchSettings) -> Sequence[Knob]:
        network, alone = model.network, serving.alone(settings)
        recording = recording_of(network, alone)
        own = [
            *knobs(network, alone),
            *allocator_knobs(network, alone, recording),
            *language_knobs(network, alone, recording),
        ]
        return [*own, *serving.knobs(settings)]

    def scales(self, model: Model[Network], settings: PyTorchSettings) -> Sequence[Scale]:
        own = [*scales(model.network, serving.alone(settings)), *language_scales(model.network, settings)]
        return [*own, *serving.scales(settings), *gpus_scales(settings)]

    def instructions(self, model: Model[Network], before: PyTorchSettings, after: PyTorchSettings) -> Sequence[str]:
        return [*instructions(model.network, before, after), *serving.instructions(before, after)]

    def real_run(self, model: Model[Network], settings: PyTorchSettings) -> RealRun:
        return PyTorchRun(model, settings)


RUNTIME = PyTorch()
