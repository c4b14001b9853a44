"""The engine's answers to estimate and fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from netfit.formats import Model
from netfit.inference_engine.planning.plan import Plan
from netfit.inference_engine.precision import PRECISIONS
from netfit.runtimes import Harm, Knob, Layer, Replay, Runtime, Scale, Settings, Step
from netfit.runtimes.netfit_engine.findings import findings
from netfit.runtimes.netfit_engine.options import OPTIONS, with_defaults
from netfit.runtimes.netfit_engine.planned import plan_for
from netfit.runtimes.netfit_engine.tracing import trace_of
from netfit.runtimes.ort import knobs as onnx_knobs
from netfit.runtimes.ort.source import source_of

_INPUT_STEPS = 8


class Engine(Runtime[Any, Any]):
    name = "netfit"
    formats = ("onnx", "darknet", "caffe", "cntk", "leela-zero")
    devices = ("cpu", "cuda")
    modes = ("infer",)
    precisions = PRECISIONS
    options = OPTIONS
    search_replays = 40

    def resolve(self, model: Model[Any], settings: Settings) -> Settings:
        inputs = source_of(model, settings.input).inputs
        return replace(with_defaults(settings), batch=inputs.batch(inputs.bind(settings.batch, settings.input)))

    def replay(self, model: Model[Any], settings: Settings) -> Replay:
        planned = plan_for(model, settings)
        plan, gpu = planned.plan, settings.device.is_gpu
        return Replay(
            trace_of(planned),
            list(_layers(plan, settings.batch or 1)),
            source_of(model, settings.input).parameters,
            plan.to_dict(),
            exact=["the weights, the arena, the workspace and the outputs"],
            modelled=["libraries, temporary arrays and Python's objects", *["the context and cuDNN's workspace"] * gpu],
            unknown=[f"{phrase[0].upper()}{phrase[1:]}; no plan can bound it." for phrase in plan.graph.unknown],
            warnings=["the engine's CUDA path has not been run on a GPU"] * gpu,
            explain=lambda _: findings(model, settings, planned),
        )

    def knobs(self, model: Model[Any], settings: Settings) -> Sequence[Knob]:
        """The planner has already turned all that costs only time; these lower what its leanest plan needs."""
        scales = self.scales(model, settings)
        found = (Knob(each.name, each.value, list(_steps_down(each)), ordered=True) for each in scales)
        return [knob for knob in found if knob.steps]

    def scales(self, model: Model[Any], settings: Settings) -> Sequence[Scale]:
        return onnx_knobs.scales(model, settings)

    def instructions(self, model: Model[Any], before: Settings, after: Settings) -> Sequence[str]:
        planned = plan_for(model, after)
        options = {name: value for name, value in after.options.items() if name not in ("threads", "kernels")}
        given = {
            "budget": planned.plan.request.budget,
            "device": "cuda" if after.device.is_gpu else None,
            "precision": None if after.precision == "fp32" else after.precision,
            "threads": after.options["threads"],
            "batch": after.batch,
            "input": after.input,
            "options": {each.name: options[each.name] for each in OPTIONS if options.get(each.name) != each.default},
        }
        keywords = "".join(f", {name}={value!r}" for name, value in given.items() if value)
        return [f"session = netfit.Session({str(model.path or 'zoo:' + model.name)!r}{keywords})"]


def _steps_down(scale: Scale) -> Iterator[Step]:
    if scale.name == "batch":
        for size in (scale.value >> shift for shift in range(1, scale.value.bit_length())):
            yield Step(size, scale.changes(size), Harm.TIME, f"{-(-scale.value // size)} runs for each batch")
    else:
        smaller = scale.values[: scale.values.index(scale.value)][::-1]
        for size in smaller[:: -(-len(smaller) // _INPUT_STEPS) or 1]:
            yield Step(size, scale.changes(size), Harm.RESOLUTION, "a smaller input")


def _layers(plan: Plan, batch: int) -> Iterator[Layer]:
    """The operators after fusion, in the order in which they run."""
    samples = batch if plan.samples == plan.batch else plan.samples
    for position, op in enumerate(plan.graph.operators):
        method, shape = plan.methods.get(position), op.subject.shape
        yield Layer(
            op.name,
            f"{op.kind} ({method.algorithm})" if method else op.kind,
            shape if samples == batch else (batch, *shape[1:]),
            sum(tensor.elements for tensor in op.inputs if tensor.source),
            op.flops and op.flops // samples,
        )
