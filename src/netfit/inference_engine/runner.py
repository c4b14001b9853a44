"""An ONNX model, planned for one set of input shapes at a time and run inside a budget."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from netfit.errors import BudgetError
from netfit.formats.onnx.shapes import Shapes
from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph.importer import import_graph
from netfit.inference_engine.kernels.arrays import NumpyArrays, TorchArrays
from netfit.inference_engine.loading import HalfRangeError
from netfit.inference_engine.planning.plan import ExecutionPlan
from netfit.inference_engine.planning.planner import make_plan
from netfit.inference_engine.planning.request import Kernels, PlanRequest
from netfit.inference_engine.precision import candidate_plans, prefers_half, relative_error, run_trial, synthetic_input
from netfit.inference_engine.program import Program, Resources
from netfit.shapes import Shape
from netfit.units import MIB, format_size


def budget_error(budget: int | None, least: int) -> BudgetError:
    """None for no budget but the free memory. The message rounds up, so that its size does when typed back."""
    problem = "too little memory is free" if budget is None else f"budget: {format_size(budget)} is too little"
    return BudgetError(
        f"{problem}; the least that would do is {math.ceil(least / MIB)}MiB, or use a smaller input or batch", least
    )


class Runner:
    """Not for two threads at once."""

    def __init__(self, request: PlanRequest, precision: str, tolerance: float) -> None:
        """`tolerance` is the most error with which 'auto' may choose fp16."""
        self._request, self._precision, self._tolerance = request, precision, tolerance
        arrays = TorchArrays(request.device.kind) if request.kernels is Kernels.TORCH else NumpyArrays()
        self._resources = Resources(arrays, request)
        self._shapes: Shapes | None = None
        self._sizes: Mapping[str, Shape] | None = None
        self._program: Program | None = None
        self._error: float | None = None

    def ready_for(self, sizes: Mapping[str, Shape]) -> Program | None:
        return self._program if sizes == self._sizes else None

    def prepare(self, model: ir.Model, sizes: Mapping[str, Shape], feeds: Mapping[str, Array] | None = None) -> Program:
        """Plan and load. A refusal by the planner leaves the present program as it is."""
        known = self._shapes if self._shapes and self._shapes.graph is model.graph else None
        shapes = known or Shapes(model)
        graph = import_graph(model, shapes, sizes)
        settled = self._error is not None
        plans = [make_plan(graph, self._request)] if settled else candidate_plans(graph, self._request, self._precision)
        least, budget = max(plan.peak_bytes for plan in plans), self._request.budget
        if budget is not None and least > budget:
            raise budget_error(budget, least)
        self._program, self._shapes, self._sizes = None, shapes, dict(sizes)
        if not known:
            self._resources.loaded = None
        if len(plans) > 1:
            program = self._compare(
                plans, feeds or {name: synthetic_input(each) for name, each in graph.inputs.items()}
            )
        else:
            program = Program(plans[0], self._resources)
        program.plan = replace(program.plan, error=self._error)
        # Threads that have run keep their memory, so later plans must count them all.
        threads = plans[0].request.threads
        self._program, self._request = program, replace(self._request, threads=threads, may_shed_threads=False)
        return program

    def _compare(self, plans: Sequence[ExecutionPlan], feeds: Mapping[str, Array]) -> Program:
        """Try fp32 and then fp16, freeing each before the next is built, and settle on one for good."""
        timed = self._precision == "auto"
        self._resources.free()
        full = run_trial(Program(plans[0], self._resources), feeds, timed=timed)
        self._resources.free()
        try:
            program = Program(plans[1], self._resources)
        except HalfRangeError:
            if not timed:
                raise
            self._error = 1.0
        else:
            half = run_trial(program, feeds, timed=timed)
            self._error = relative_error(full, half)
            if not timed or prefers_half(full, half, self._tolerance):
                self._request = replace(self._request, half=True)
                return program
            del program
        self._resources.free()
        return Program(plans[0], self._resources)
