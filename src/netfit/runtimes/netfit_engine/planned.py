"""The plans that a process running the engine would make under given settings."""

from __future__ import annotations

from typing import Any, NamedTuple

import onnx_ir as ir

from netfit.bounds import Bounded
from netfit.devices.context import Stack, context_cost
from netfit.formats import Model
from netfit.inference_engine.graph.importer import import_graph
from netfit.inference_engine.planning.plan import ExecutionPlan
from netfit.inference_engine.planning.request import Kernels
from netfit.inference_engine.precision import candidate_plans
from netfit.runtimes import Settings
from netfit.runtimes.netfit_engine.options import EngineOptions, make_request
from netfit.runtimes.onnx_source import source_of
from netfit.units import MIB

# Resident memory of `netfit run` before it opens a model: CPython 3.11 with NumPy 2.4, onnx 1.24, onnx-ir 1.2 and
# Pillow on Linux x86-64. Torch's CPU build adds the low figure and its CUDA build the high one.
_LIBRARIES = Bounded(94 * MIB, 80 * MIB, 100 * MIB)
_TORCH = Bounded(200 * MIB, 175 * MIB, 520 * MIB)


class Planned(NamedTuple):
    plans: list[ExecutionPlan]
    """Built in turn."""
    plan: ExecutionPlan
    """The one that stays. Which one `auto` keeps depends on a timing, so fp32's stands for it."""
    libraries: Bounded
    context: Bounded
    input_bytes: int
    """The caller's arrays."""
    outside_bytes: int
    """The most that the device holds beside the engine; it comes off the budget."""


def plan_for(model: Model[Any], settings: Settings[EngineOptions]) -> Planned:
    source, gpu = source_of(model, settings.input), settings.device.is_gpu
    lowered = ir.Model(source.graph, ir_version=model.network.ir_version if model.format == "onnx" else 8)
    graph = import_graph(lowered, source.shapes, source.shapes.bind(settings.batch, settings.input))
    libraries = _LIBRARIES + _TORCH * (settings.options.kernels == Kernels.TORCH)
    context = context_cost(settings.device, Stack.PYTORCH)
    input_bytes = sum(tensor.size for tensor in graph.inputs.values())
    outside = context.high if gpu else libraries.high + input_bytes
    budget = None if settings.budget is None else max(settings.budget - outside, 0)
    plans = candidate_plans(graph, make_request(settings, budget), settings.precision or "fp32")
    return Planned(plans, plans[settings.precision == "fp16"], libraries, context, input_bytes, outside)
