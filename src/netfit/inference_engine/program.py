"""A plan bound to real memory, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.tensors import FLOAT, Tensor
from netfit.inference_engine.graph.unplanned import Unplanned
from netfit.inference_engine.kernels import attention, moves, rows
from netfit.inference_engine.kernels.arrays import NumpyArrays, Values
from netfit.inference_engine.kernels.compiled import Loops, load_loops
from netfit.inference_engine.kernels.context import CallerArrays, Context, Kernel, Operands, Task, epilogue_vectors
from netfit.inference_engine.kernels.convolution import Convolver
from netfit.inference_engine.kernels.interpreter import unplanned
from netfit.inference_engine.kernels.ort_fallback import OrtSessions
from netfit.inference_engine.kernels.views import View
from netfit.inference_engine.kernels.workers import ONE_BLAS_THREAD, WorkerPool
from netfit.inference_engine.loading import load
from netfit.inference_engine.planning.plan import ExecutionPlan, Stage, StreamSlot
from netfit.inference_engine.planning.request import Kernels, PlanRequest
from netfit.inference_engine.planning.weight_layouts import WeightLayout

Progress: TypeAlias = Callable[[float], None]
"""Told the share of a run that is done."""

_KERNELS: dict[type, Callable[[Any, Operands], Kernel]] = {
    ops.Activation: rows.elementwise,
    ops.Attention: attention.attention,
    ops.Convolution: rows.depthwise,
    ops.Elementwise: rows.elementwise,
    ops.Feed: moves.feed,
    ops.Fetch: moves.fetch,
    ops.Gather: moves.gather,
    ops.GatherElements: moves.gather_elements,
    ops.GatherTuples: moves.gather_tuples,
    ops.Lookup: moves.lookup,
    ops.Normalize: rows.normalize,
    ops.Pad: moves.pad,
    ops.Pointwise: rows.pointwise,
    ops.Pool: rows.pool,
    ops.Product: attention.product,
    ops.Reduce: moves.reduce,
    ops.Reshape: moves.reshape,
    ops.Resize: rows.resize,
    ops.ResponseNorm: rows.response_norm,
    ops.Slice: moves.take_slice,
    ops.Softmax: moves.softmax,
    ops.TakeSamples: moves.take_samples,
    ops.Transpose: moves.transpose,
}


def _contents(plan: ExecutionPlan) -> list[object]:
    """The same for plans of any input size that keep the same weights in the same forms."""
    return [(layout.tensor.name, *layout[1:]) for layout in plan.resident]


class Resources:
    """What outlives a plan: the threads, the arena, and the resident weights."""

    def __init__(self, arrays: NumpyArrays, request: PlanRequest) -> None:
        self.arrays, self.pool, self.in_ort = arrays, WorkerPool(request.workers), OrtSessions()
        self.arena: Values = ()
        """With the workspace at its end."""
        self.weights: Values = ()
        self.loaded: list[object] | None = None
        """What `weights` holds."""

    def prepare(self, plan: ExecutionPlan) -> bool:
        """Make room for a plan, freeing before allocating. True if its resident weights are already there."""
        needed = plan.packing.size + plan.request.workers * plan.worker_bytes
        spare = float("inf") if plan.request.budget is None else plan.request.budget - plan.peak_bytes
        spare = 0 if any(isinstance(op, Unplanned) for op in plan.graph.operators) else spare
        weight_bytes = max(sum(layout.size for layout in plan.resident), 1)
        keep_arena, keep_weights = needed <= len(self.arena) <= needed + spare, len(self.weights) == weight_bytes
        loaded = _contents(plan) == self.loaded
        self.arena, self.weights = self.arena if keep_arena else (), self.weights if keep_weights else ()
        self.loaded, self.pool.workers = None, plan.request.workers
        self.in_ort.keep_only([op for op in plan.graph.operators if isinstance(op, ops.OrtFallback)])
        self.arrays.give_back()
        if not keep_arena:
            self.arena = self.arrays.allocate(needed)
        if not keep_weights:
            self.weights = self.arrays.allocate(weight_bytes)
        return loaded

    def free(self) -> None:
        self.arena, self.weights, self.loaded = (), (), None
        self.arrays.give_back()


class Program:
    def __init__(self, plan: ExecutionPlan, resources: Resources) -> None:
        """Loads the resident weights, in the order in which they are used."""
        self.plan, self._resources, self._arrays = plan, resources, resources.arrays
        self._loaded = set(plan.resident) if resources.prepare(plan) else set()
        self._offsets = dict(zip(plan.buffers, plan.packing.offsets, strict=True))
        sizes = accumulate((layout.size for layout in plan.resident), initial=0)
        self._weight_offsets = dict(zip(plan.resident, sizes, strict=False))
        workers = self._arrays.view(
            resources.arena, plan.packing.size, (plan.request.workers, plan.worker_bytes // 4), FLOAT
        )
        self._context = Context(plan.request, self._arrays, resources.pool, list(workers), CallerArrays())
        library = load_loops() if plan.request.kernels is Kernels.COMPILED else None
        self._loops = library and Loops(library, self._context)
        self._streams: dict[int, list[tuple[WeightLayout, Values]]] = {}
        with ONE_BLAS_THREAD:
            self._kernels = [self._kernel(op, self._operands(at)) for at, op in enumerate(plan.graph.operators)]
        resources.loaded = _contents(plan)
        self._heights = [op.primary.extent.height for op in plan.graph.operators]
        self._work = [(op.flops or 0) + 1 for op in plan.graph.operators]

    def _view(self, tensor: Tensor) -> View:
        storage = self.plan.storages.of[tensor]
        shape = storage.extent._replace(height=self.plan.rings.get(storage, storage.extent.height))
        whole = self._arrays.view(self._resources.arena, self._offsets[storage], shape, tensor.dtype)
        return View(tensor, whole[..., storage.channels[tensor] :][..., : tensor.extent.channels])

    def _constant(self, slot: StreamSlot) -> View:
        layout = self.plan.weight_layouts[slot.position][slot.place]
        if slot in self._offsets:
            array = self._arrays.view(self._resources.arena, self._offsets[slot], layout.shape, layout.dtype)
            self._streams.setdefault(slot.position, []).append((layout, array))
            return View(layout.tensor, array)
        if layout.small:
            array = self._arrays.from_host(np.empty(layout.shape, layout.dtype))
        else:
            offset = self._weight_offsets[layout]
            array = self._arrays.view(self._resources.weights, offset, layout.shape, layout.dtype)
        if layout.small or layout not in self._loaded:
            load(layout, array, self._context)
            self._loaded.add(layout)
        return View(layout.tensor, array)

    def _operands(self, position: int) -> Operands:
        op = self.plan.graph.operators[position]
        inputs = [
            self._constant(StreamSlot(position, place)) if tensor.source else self._view(tensor)
            for place, tensor in enumerate(op.inputs)
        ]
        if op.goes_by_pixels:
            filters = 1 if isinstance(op, ops.Convolution) else None
            inputs = [view if place == filters else view.with_rows_of(op.primary) for place, view in enumerate(inputs)]
        scale, bias = (None if vector is None else self._arrays.from_host(vector) for vector in epilogue_vectors(op))
        outputs = [self._view(tensor) for tensor in op.outputs]
        return Operands(self._context, inputs, outputs, self.plan.methods.get(position), scale, bias)

    def _kernel(self, op: ops.Operator, operands: Operands) -> Kernel:
        if self._loops and (compiled := self._loops.kernel(op, operands)):
            return compiled
        if isinstance(op, ops.Convolution) and operands.method:
            return Convolver(op, operands, operands.method)
        if isinstance(op, ops.OrtFallback):
            return self._resources.in_ort.kernel(op, operands)
        if isinstance(op, Unplanned):
            return unplanned(op, operands, self.plan.unplanned_room)
        if isinstance(op, ops.Concat):
            return moves.concat(op, operands, self.plan.storages.in_place(op))
        return _KERNELS[type(op)](op, operands)

    def run(self, feeds: Mapping[str, Array], progress: Progress | None = None) -> dict[str, Any]:
        """Not for two threads at once. The last slice overlaps the one before if the batch does not divide."""
        plan, caller = self.plan, self._context.caller
        results = {name: np.empty(each.shape, each.dtype) for name, each in plan.graph.outputs.items() if each}
        caller.feeds, caller.results, caller.samples = feeds, results, plan.samples
        starts = [min(start, plan.batch - plan.samples) for start in range(0, plan.batch, plan.samples)]
        done, total = 0.0, sum(self._work) * len(starts)
        try:
            with ONE_BLAS_THREAD, np.errstate(all="ignore"), self._arrays.running(plan.request.threads):
                for start in starts:
                    caller.first_sample = start
                    for stage in plan.stages:
                        for work in self._chain(stage) if stage.schedules else self._alone(stage.positions[0]):
                            done += work
                            if progress:
                                progress(min(done / total, 1))
            return {name: results[name] for name in plan.graph.outputs}
        finally:
            self._context.pool.release()
            caller.feeds, caller.results = {}, {}

    def _alone(self, position: int) -> Iterator[float]:
        """Run one operator, yielding the work done."""
        kernel, height, split = self._kernels[position], self._heights[position], None
        for layout, array in self._streams.get(position, ()):
            if layout.is_part:
                split = layout, array
            else:
                load(layout, array, self._context)
        if split:
            filters, step = range(self.plan.graph.operators[position].primary.extent.channels), len(split[1])
            for part in (filters[first : first + step] for first in filters[::step]):
                load(*split, self._context, part)
                kernel(Task(0, height, part))
        else:
            kernel(Task(0, height))
        yield self._work[position]

    def _chain(self, stage: Stage) -> Iterator[float]:
        for position in stage.positions:
            for layout, array in self._streams.get(position, ()):
                load(layout, array, self._context)
        for step in stage.steps(self.plan.graph):
            for position, schedule in zip(stage.positions, stage.schedules, strict=True):
                top, bottom = schedule.rows(step, self._heights[position])
                if top < bottom:
                    self._kernels[position](Task(top, bottom))
                    yield self._work[position] * (bottom - top) / self._heights[position]
