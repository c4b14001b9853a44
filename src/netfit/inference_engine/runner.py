"""An ONNX model, planned for one set of input shapes at a time and run inside a budget."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from netfit.errors import SettingError
from netfit.formats.onnx.shapes import Shapes
from netfit.formats.onnx.weights import Array
from netfit.inference_engine.budget import ShortfallError
from netfit.inference_engine.graph.importer import import_graph
from netfit.inference_engine.graph.operators import Graph
from netfit.inference_engine.kernels.arrays import NumpyArrays, TorchArrays
from netfit.inference_engine.kernels.interpreter import OutOfRoomError
from netfit.inference_engine.loading import HalfRangeError
from netfit.inference_engine.planning.plan import ExecutionPlan
from netfit.inference_engine.planning.planner import make_plan
from netfit.inference_engine.planning.request import Kernels, PlanRequest
from netfit.inference_engine.precision import candidate_plans, prefers_half, relative_error, run_trial, synthetic_input
from netfit.inference_engine.program import Program, Progress, Resources
from netfit.shapes import Shape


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
        self._graph: Graph | None = None
        self._plan: ExecutionPlan | None = None
        self._error: float | None = None

    def is_ready_for(self, sizes: Mapping[str, Shape]) -> bool:
        return self._program is not None and sizes == self._sizes

    @property
    def plan(self) -> ExecutionPlan | None:
        """The latest that was loaded."""
        return self._plan

    def run(self, feeds: Mapping[str, Any], progress: Progress | None = None) -> dict[str, Any]:
        """Run what is prepared. If sizes that depend on the data outgrow their room, a leaner plan starts again."""
        while self._program and self._graph:
            try:
                return self._program.run(feeds, progress)
            except OutOfRoomError as error:
                needed, place = error.needed, str(error)
            self._leave_room(self._graph, needed, place)
        raise SettingError("run: the model is not loaded, since loading it failed; open the session again")

    def _leave_room(self, graph: Graph, needed: int, place: str) -> None:
        """Twice what is needed if the budget allows, so that a run starts again only a few times."""
        budget = self._request.budget
        least = make_plan(graph, replace(self._request, budget=0, reserve=needed)).peak_bytes
        if budget is None or self._request.device.is_gpu or least > budget:
            raise ShortfallError(budget, least, stopped_at=place)
        self._program = None
        plan = make_plan(graph, replace(self._request, reserve=needed + min(needed, budget - least)))
        self._adopt(Program(plan, self._resources))

    def _adopt(self, program: Program) -> None:
        self._plan = program.plan = replace(program.plan, error=self._error)
        # Threads that have run keep their memory, so later plans must count them all.
        threads = program.plan.request.threads
        self._program, self._request = program, replace(self._request, threads=threads, may_shed_threads=False)

    def prepare(self, model: ir.Model, sizes: Mapping[str, Shape], feeds: Mapping[str, Any] | None = None) -> None:
        """Plan and load. A refusal by the planner leaves the present program as it is."""
        known = self._shapes if self._shapes and self._shapes.graph is model.graph else None
        shapes = known or Shapes(model)
        graph = import_graph(model, shapes, sizes)
        settled = self._error is not None
        plans = [make_plan(graph, self._request)] if settled else candidate_plans(graph, self._request, self._precision)
        least, budget = max(plan.peak_bytes for plan in plans), self._request.budget
        if budget is not None and least > budget:
            raise ShortfallError(budget, least, open_ended=bool(graph.unknown))
        self._program, self._shapes, self._sizes, self._graph = None, shapes, dict(sizes), graph
        if not known:
            self._resources.loaded = None
        if len(plans) == 1:
            self._adopt(Program(plans[0], self._resources))
            return
        try:
            self._adopt(self._compare(plans, feeds or {n: synthetic_input(each) for n, each in graph.inputs.items()}))
        except OutOfRoomError as error:
            raise ShortfallError(budget, least + error.needed, stopped_at=str(error)) from None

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
