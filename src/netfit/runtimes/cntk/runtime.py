"""CNTK's defaults, and its replay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from netfit.bounds import Bounded
from netfit.devices.host import usable_cores
from netfit.errors import SettingError
from netfit.formats import Model
from netfit.formats.cntk.network import CONSTANT, INPUT, PARAMETER, Dynamic, Network
from netfit.formats.cntk.rules import OVER_STEPS, RULES
from netfit.formats.cntk.shapes import declared, inputs_of
from netfit.memory import Phase, Timeline
from netfit.runtimes import Changes, Knob, Replay, Runtime, Scale
from netfit.runtimes.cntk import knobs
from netfit.runtimes.cntk.compiled import CompiledNetwork, compile_for, minibatch_of, sized
from netfit.runtimes.cntk.findings import explain
from netfit.runtimes.cntk.options import CntkOptions, CntkSettings
from netfit.runtimes.cntk.process import LEARNER_COPIES, trace_process
from netfit.shapes import InputSpec
from netfit.units import format_names

_CPU_TOLERANCE = (0.04, 0.06)
_GPU_TOLERANCE = (0.1, 0.15)
"""A judgement, since nothing was measured on a GPU."""


class Cntk(Runtime[Network, CntkOptions]):
    name = "cntk"
    formats = ("cntk",)
    devices = ("cpu", "cuda")
    precisions = ("fp32", "fp16", "auto")
    optimizers = tuple(LEARNER_COPIES)
    options = CntkOptions

    def resolve(self, model: Model[Network], settings: CntkSettings) -> CntkSettings:
        network, options = sized(model.network, settings.input), settings.options
        if not settings.device.is_gpu:
            # MKL starts a thread for each physical core, but a Trainer asks for one for each logical core.
            threads = options.threads or usable_cores(logical=settings.training)
            options = replace(options, threads=threads, mkl_kernels=options.mkl_kernels or "generic")
        if settings.training:
            options = replace(options, momentum=options.momentum or 0.0)
        batch = settings.batch or _named_batch(network, settings.input)
        return replace(
            settings,
            batch=batch,
            input=_full_input(network, batch),
            precision=_precision(network, settings.precision),
            optimizer=(settings.optimizer or "sgd") if settings.training else None,
            options=options,
        )

    def replay(self, model: Model[Network], settings: CntkSettings) -> Replay:
        compiled, on_gpu = compile_for(model.network, settings), settings.device.is_gpu

        def peak_with(changes: Changes) -> int:
            return Timeline(trace_process(model.network, compiled, settings.changed(changes))).peak.likely

        layers = compiled.layers(minibatch_of(settings))
        owns_card = on_gpu and settings.budget is not None and settings.budget == settings.device.available
        return Replay(
            trace_process(model.network, compiled, settings),
            layers,
            sum(tensor.elements for _, tensor in compiled.leaves(PARAMETER)),
            exact=["weights", *["learner state"] * settings.training],
            modelled=[
                "shared values and gradients",
                *(
                    ["the CUDA context", "cuDNN's autotuning (read from CNTK's source, not measured on a GPU)"]
                    if on_gpu
                    else ["index tables", "MKL's buffers (measured on an AMD EPYC)", "code and the C heap"]
                ),
            ],
            unknown=_unknown(compiled, settings),
            warnings=_warnings(compiled, settings),
            tolerance=_GPU_TOLERANCE if on_gpu else _CPU_TOLERANCE,
            least=_without_workspace if owns_card else None,
            explain=lambda timeline: explain(timeline, settings, peak_with),
        )

    def knobs(self, model: Model[Network], settings: CntkSettings) -> Sequence[Knob]:
        return [knob for knob in knobs.knobs(model.network, settings) if knob.steps]

    def scales(self, model: Model[Network], settings: CntkSettings) -> Sequence[Scale]:
        return list(knobs.scales(model.network, settings))

    def instructions(self, model: Model[Network], before: CntkSettings, after: CntkSettings) -> Sequence[str]:
        return list(knobs.instructions(before, after))


def _named_batch(network: Network, spec: InputSpec | None) -> int:
    known = inputs_of(network)
    named = spec.items() if isinstance(spec, Mapping) else ()
    batches = {shape[0] for name, shape in named if shape and declared(network.nodes[known[name]]).dynamic}
    if len(batches) > 1:
        raise SettingError(f"input: the shapes start with {format_names(sorted(batches))}; give each the same batch")
    return batches.pop() if batches else 1


def _full_input(network: Network, batch: int) -> InputSpec | None:
    tensors = {name: declared(network.nodes[index]) for name, index in inputs_of(network).items()}
    if len(tensors) == 1:
        return next(iter(tensors.values())).shape[::-1] or None
    return {name: (batch,) * bool(tensor.dynamic) + tensor.shape[::-1] for name, tensor in tensors.items()} or None


def _precision(network: Network, asked: str | None) -> str:
    """The file's own; 'auto' for doubles, which have no name among the precisions."""
    sizes = {declared(node).element_size for node in network.nodes if node.is_leaf}
    own = "fp16" if 2 in sizes else "auto" if 8 in sizes else "fp32"
    if asked not in (None, "auto", own):
        raise SettingError(f"precision: CNTK runs {network.source} in the type that it was saved in; leave it out")
    return own


def _without_workspace(timeline: Timeline) -> Bounded:
    """The search takes only what is free, so a card that holds the first minibatch is enough."""
    live = timeline.live_at(timeline.phases[Phase.FIRST_RUN].peak_moment)
    return sum((Bounded(buffer.size, buffer.low, buffer.high) for buffer in live), Bounded.exactly(0))


def _unknown(compiled: CompiledNetwork, settings: CntkSettings) -> list[str]:
    nodes = compiled.network.nodes
    names: dict[str, list[str]] = {}
    for node in nodes:
        names.setdefault(node.op, []).append(node.name)
    unknown = [
        f"netfit has no rule for {op} ({format_names(named, 3)}), so its own memory, and outputs after it whose "
        "shapes the file does not hold, are left out; measure a real run with `netfit measure -- COMMAND`."
        for op, named in names.items()
        if op not in (*RULES, INPUT, PARAMETER, CONSTANT)
    ]
    stepping = [node.name for node in nodes if node.op in OVER_STEPS]
    has_sequences = any(node.saved and node.saved.dynamic == Dynamic.SEQUENCE for node in nodes if node.is_leaf)
    if stepping and has_sequences and settings.options.sequence_length is None:
        unknown.append(
            f"The network runs along sequences ({format_names(stepping, 3)}), and only one step is counted; "
            "give the longest with --set sequence_length=N."
        )
    if stacks := names.get("OptimizedRNNStack"):
        unknown.append(
            f"cuDNN's own workspace for OptimizedRNNStack ({format_names(stacks, 3)}) is left out; "
            "measure a real run with `netfit measure -- COMMAND`."
        )
    return unknown


def _warnings(compiled: CompiledNetwork, settings: CntkSettings) -> list[str]:
    gpu_only = [node.name for node in compiled.network.nodes if node.op == "OptimizedRNNStack"]
    gpu_only += [each.node.name for each in compiled.windowed if any(span.dilation > 1 for span in each.geometry.spans)]
    if settings.device.is_gpu or not gpu_only:
        return []
    return [f"CNTK runs dilated convolutions and OptimizedRNNStack only on a GPU: {format_names(gpu_only, 3)}"]
