"""The engine's answers to estimate and fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from netfit.formats import Model
from netfit.inference_engine.graph.operators import Lookup
from netfit.inference_engine.planning.plan import ExecutionPlan
from netfit.inference_engine.precision import PRECISIONS
from netfit.runtimes import Knob, Layer, Replay, Runtime, Scale, Settings
from netfit.runtimes.netfit_engine.findings import findings
from netfit.runtimes.netfit_engine.options import EngineOptions, with_defaults
from netfit.runtimes.netfit_engine.planned import plan_for
from netfit.runtimes.netfit_engine.real import EngineRun
from netfit.runtimes.netfit_engine.tracing import trace_of
from netfit.runtimes.onnx_scales import OnnxScales
from netfit.runtimes.onnx_source import source_of
from netfit.runtimes.size_knobs import batch_knob, input_knob

_INPUT_STEPS = 8


class Engine(Runtime[Any, EngineOptions]):
    """What `netfit run` would hold, from the plan that it would make."""

    name = "netfit"
    formats = ("onnx", "darknet", "caffe", "cntk", "leela-zero")
    devices = ("cpu", "cuda")
    modes = ("infer",)
    precisions = PRECISIONS
    options = EngineOptions
    runs_for_real = True
    search_replays = 40

    def resolve(self, model: Model[Any], settings: Settings[EngineOptions]) -> Settings[EngineOptions]:
        inputs = source_of(model, settings.input).inputs
        return replace(with_defaults(settings), batch=inputs.batch(inputs.bind(settings.batch, settings.input)))

    def replay(self, model: Model[Any], settings: Settings[EngineOptions]) -> Replay:
        planned = plan_for(model, settings)
        plan, gpu = planned.plan, settings.device.is_gpu
        return Replay(
            trace_of(planned),
            list(_layers(plan, settings.batch or 1)),
            source_of(model, settings.input).parameters,
            plan.to_dict(),
            exact=["the weights, the arena, the workspace and the outputs"],
            modelled=["libraries, temporary arrays and Python's objects", *["the context and cuDNN's workspace"] * gpu],
            unknown=[
                f"{phrase[0].upper()}{phrase[1:]}; a run checks it against the budget as it arises."
                for phrase in plan.graph.unknown
            ],
            warnings=["the engine's CUDA path has not been run on a GPU"] * gpu,
            explain=lambda _: findings(model, settings, planned),
        )

    def knobs(self, model: Model[Any], settings: Settings[EngineOptions]) -> Sequence[Knob]:
        """The planner has already turned all that costs only time; these lower what its leanest plan needs."""
        sizes = OnnxScales(model, settings)
        batch, shape = sizes.batch(), sizes.input(smaller_only=True)
        found = batch and batch_knob(batch), shape and input_knob(shape, _INPUT_STEPS)
        return [knob for knob in found if knob and knob.steps]

    def scales(self, model: Model[Any], settings: Settings[EngineOptions]) -> Sequence[Scale]:
        sizes = OnnxScales(model, settings)
        return [scale for scale in (sizes.batch(), sizes.input()) if scale]

    def real_run(self, model: Model[Any], settings: Settings[EngineOptions]) -> EngineRun:
        return EngineRun(model, settings)

    def instructions(
        self, model: Model[Any], before: Settings[EngineOptions], after: Settings[EngineOptions]
    ) -> Sequence[str]:
        planned = plan_for(model, after)
        options, defaults = replace(after.options, threads=None, kernels=None).to_dict(), EngineOptions().to_dict()
        given = {
            "budget": planned.plan.request.budget,
            "device": "cuda" if after.device.is_gpu else None,
            "precision": None if after.precision == "fp32" else after.precision,
            "threads": after.options.threads,
            "batch": after.batch,
            "input": after.input,
            "options": {name: value for name, value in options.items() if value != defaults.get(name)},
        }
        keywords = "".join(f", {name}={value!r}" for name, value in given.items() if value)
        return [f"session = netfit.Session({str(model.path or 'zoo:' + model.name)!r}{keywords})"]


def _layers(plan: ExecutionPlan, batch: int) -> Iterator[Layer]:
    """The operators after fusion, in the order in which they run."""
    samples = batch if plan.samples == plan.batch else plan.samples
    for position, op in enumerate(plan.graph.operators):
        method, shape = plan.methods.get(position), op.primary.shape
        yield Layer(
            op.name,
            f"{op.kind} ({method.algorithm})" if method else op.kind,
            shape if samples == batch else (batch, *shape[1:]),
            op.table.size if isinstance(op, Lookup) else sum(tensor.elements for tensor in op.inputs if tensor.source),
            op.flops and op.flops // samples,
        )
