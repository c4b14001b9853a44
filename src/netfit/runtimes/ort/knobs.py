"""What `fit` may turn, and what `--vary` may grow."""

from __future__ import annotations

from typing import Any

from netfit.devices.context import Stack, context_cost
from netfit.formats import Model
from netfit.runtimes import Harm, Knob, Scale, Step, serving
from netfit.runtimes.onnx_scales import OnnxScales
from netfit.runtimes.ort.options import AS_REQUESTED, LEVELS, NO_PACKING, OrtSettings
from netfit.runtimes.size_knobs import batch_knob, input_knob
from netfit.units import MIB

_INPUT_STEPS = 12

_SWITCHES = {
    "enable_mem_pattern": (False, "a little slower: each tensor is allocated on its own"),
    "arena_extend_strategy": (AS_REQUESTED, "slower first runs: the arena grows in more steps"),
}
_CPU_SWITCHES = {
    "enable_cpu_mem_arena": (False, "slower: tensors come from malloc, and memory varies from run to run"),
    NO_PACKING: (True, "slower matrix products"),
}
_CUDA_SWITCHES = {"cudnn_conv_algo_search": ("DEFAULT", "much slower convolutions")}
_LEVEL_COSTS = ("much slower: no optimisation", "slower: few fused kernels", "slower convolutions on x86")


def knobs(model: Model[Any], settings: OrtSettings) -> list[Knob]:
    gpu, present = settings.device.is_gpu, settings.options.to_dict()
    found = [_limit(settings)] if gpu else []
    for name, (value, cost) in (_SWITCHES | (_CUDA_SWITCHES if gpu else _CPU_SWITCHES)).items():
        if present[name] != value:
            found.append(Knob(name, present[name], [Step(value, {name: value}, Harm.TIME, cost)]))
    found.append(_level(settings))
    for scale in _sizes(model, settings, smaller_only=True):
        found.append(batch_knob(scale) if scale.name == "batch" else input_knob(scale, _INPUT_STEPS, ordered=False))
    if gpu and settings.precision == "fp32":
        found.append(Knob("precision", "fp32", [Step("fp16", {"precision": "fp16"}, Harm.PRECISION, "half precision")]))
    return [knob for knob in (*found, *serving.knobs(settings)) if knob.steps]


def scales(model: Model[Any], settings: OrtSettings) -> list[Scale]:
    return [*_sizes(model, settings, smaller_only=False), *serving.scales(settings)]


def _sizes(model: Model[Any], settings: OrtSettings, *, smaller_only: bool) -> list[Scale]:
    if settings.options.input_files:
        return []  # The files fix the batch and the size.
    sizes = OnnxScales(model, settings, settings.options.bounds)
    found = [sizes.batch(), None if settings.options.input_shapes else sizes.input(smaller_only=smaller_only)]
    return [scale for scale in found if scale]


def _limit(settings: OrtSettings) -> Knob:
    """A limit cuts the arena's last doubling down to what is left."""
    present = settings.options.gpu_mem_limit
    share = (settings.budget or 0) // (settings.options.workers or 1)
    room = (share - context_cost(settings.device, Stack.CUDNN).high) * 9 // 10 // MIB * MIB
    useful = room > 0 and (present is None or room < present)
    step = Step(room, {"gpu_mem_limit": room}, Harm.NOTHING, "nothing, unless a larger input comes")
    return Knob("gpu_mem_limit", present, [step] * useful)


def _level(settings: OrtSettings) -> Knob:
    name = "graph_optimization_level"
    below = range(min(settings.options.level, 2 if settings.device.is_gpu else 3))
    steps = [Step(LEVELS[level], {name: LEVELS[level]}, Harm.TIME, _LEVEL_COSTS[level]) for level in reversed(below)]
    return Knob(name, settings.options.graph_optimization_level, steps)
