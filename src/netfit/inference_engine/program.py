"""A plan bound to real memory, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.tensors import FLOAT, Tensor
from netfit.inference_engine.kernels import moves, rows
from netfit.inference_engine.kernels.arrays import NumpyArrays, Values
from netfit.inference_engine.kernels.compiled import Loops, load_loops
from netfit.inference_engine.kernels.context import Context, Exchange, Kernel, Operands, Task, finish_vectors
from netfit.inference_engine.kernels.convolution import Convolver
from netfit.inference_engine.kernels.foreign import ForeignSessions
from netfit.inference_engine.kernels.team import ONE_BLAS_THREAD, Team
from netfit.inference_engine.kernels.views import View
from netfit.inference_engine.loading import load
from netfit.inference_engine.planning.holdings import Holding
from netfit.inference_engine.planning.plan import Plan, Slot, Stage
from netfit.inference_engine.planning.request import Kernels, Request

Progress: TypeAlias = Callable[[float], None]
"""Told the share of a run that is done."""

_KERNELS: dict[type, Callable[[Any, Operands], Kernel]] = {
    ops.Convolution: rows.depthwise,
    ops.Elementwise: rows.elementwise,
    ops.Feed: moves.feed,
    ops.Fetch: moves.fetch,
    ops.Pad: moves.pad,
    ops.Pointwise: rows.pointwise,
    ops.Pool: rows.pool,
    ops.Reduce: moves.reduce,
    ops.Reshape: moves.reshape,
    ops.Resize: rows.resize,
    ops.ResponseNorm: rows.response_norm,
    ops.Slice: moves.take_slice,
    ops.Softmax: moves.softmax,
    ops.Transpose: moves.transpose,
}


def _contents(plan: Plan) -> list[object]:
    """The same for plans of any input size that keep the same weights in the same forms."""
    return [(holding.tensor.name, *holding[1:]) for holding in plan.resident]


class Resources:
    """What outlives a plan: the threads, the arena, and the resident weights."""

    def __init__(self, arrays: NumpyArrays, request: Request) -> None:
        self.arrays, self.team, self.foreign = arrays, Team(request.lanes), ForeignSessions()
        self.arena: Values = ()
        """With the workspace at its end."""
        self.weights: Values = ()
        self.loaded: list[object] | None = None
        """What `weights` holds."""

    def prepare(self, plan: Plan) -> bool:
        """Make room for a plan, freeing before allocating. True if its resident weights are already there."""
        needed = plan.packing.size + plan.request.lanes * plan.lane_bytes
        spare = float("inf") if plan.request.budget is None else plan.request.budget - plan.peak_bytes
        weight_bytes = max(sum(holding.size for holding in plan.resident), 1)
        keep_arena, keep_weights = needed <= len(self.arena) <= needed + spare, len(self.weights) == weight_bytes
        loaded = _contents(plan) == self.loaded
        self.arena, self.weights = self.arena if keep_arena else (), self.weights if keep_weights else ()
        self.loaded, self.team.lanes = None, plan.request.lanes
        self.foreign.keep_only([op for op in plan.graph.operators if isinstance(op, ops.Foreign)])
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
    def __init__(self, plan: Plan, resources: Resources) -> None:
        """Loads the resident weights, in the order in which they are used."""
        self.plan, self._resources, self._arrays = plan, resources, resources.arrays
        self._loaded = set(plan.resident) if resources.prepare(plan) else set()
        self._offsets = dict(zip(plan.blocks, plan.packing.offsets, strict=True))
        sizes = accumulate((holding.size for holding in plan.resident), initial=0)
        self._weight_offsets = dict(zip(plan.resident, sizes, strict=False))
        lanes = self._arrays.view(resources.arena, plan.packing.size, (plan.request.lanes, plan.lane_bytes // 4), FLOAT)
        self._context = Context(plan.request, self._arrays, resources.team, list(lanes), Exchange())
        library = load_loops() if plan.request.kernels is Kernels.COMPILED else None
        self._loops = library and Loops(library, self._context)
        self._streams: dict[int, list[tuple[Holding, Values]]] = {}
        with ONE_BLAS_THREAD:
            self._kernels = [self._kernel(op, self._operands(at)) for at, op in enumerate(plan.graph.operators)]
        resources.loaded = _contents(plan)
        self._heights = [op.subject.extent.height for op in plan.graph.operators]
        self._work = [(op.flops or 0) + 1 for op in plan.graph.operators]

    def _view(self, tensor: Tensor) -> View:
        storage = self.plan.storages.of[tensor]
        shape = storage.extent._replace(height=self.plan.rings.get(storage, storage.extent.height))
        whole = self._arrays.view(self._resources.arena, self._offsets[storage], shape, tensor.dtype)
        return View(tensor, whole[..., storage.channels[tensor] :][..., : tensor.extent.channels])

    def _constant(self, slot: Slot) -> View:
        holding = self.plan.holdings[slot.position][slot.place]
        if slot in self._offsets:
            array = self._arrays.view(self._resources.arena, self._offsets[slot], holding.shape, holding.dtype)
            self._streams.setdefault(slot.position, []).append((holding, array))
            return View(holding.tensor, array)
        if holding.small:
            array = self._arrays.from_host(np.empty(holding.shape, holding.dtype))
        else:
            offset = self._weight_offsets[holding]
            array = self._arrays.view(self._resources.weights, offset, holding.shape, holding.dtype)
        if holding.small or holding not in self._loaded:
            load(holding, array, self._context)
            self._loaded.add(holding)
        return View(holding.tensor, array)

    def _operands(self, position: int) -> Operands:
        op = self.plan.graph.operators[position]
        inputs = [
            self._constant(Slot(position, place)) if tensor.source else self._view(tensor)
            for place, tensor in enumerate(op.inputs)
        ]
        scale, bias = (None if vector is None else self._arrays.from_host(vector) for vector in finish_vectors(op))
        outputs = [self._view(tensor) for tensor in op.outputs]
        return Operands(self._context, inputs, outputs, self.plan.methods.get(position), scale, bias)

    def _kernel(self, op: ops.Operator, operands: Operands) -> Kernel:
        if self._loops and isinstance(op, ops.Convolution | ops.Pool | ops.Pointwise):
            return self._loops.kernel(op, operands)
        if isinstance(op, ops.Convolution) and operands.method:
            return Convolver(op, operands, operands.method)
        if isinstance(op, ops.Foreign):
            return self._resources.foreign.kernel(op, operands)
        if isinstance(op, ops.Concat):
            return moves.concat(op, operands, self.plan.storages.in_place(op))
        return _KERNELS[type(op)](op, operands)

    def run(self, feeds: Mapping[str, Array], progress: Progress | None = None) -> dict[str, Any]:
        """Not for two threads at once. The last slice overlaps the one before if the batch does not divide."""
        plan, exchange = self.plan, self._context.exchange
        results = {
            op.name: np.empty(self._unsliced(op.subject), op.subject.dtype)
            for op in plan.graph.operators
            if isinstance(op, ops.Fetch)
        }
        starts = [min(start, plan.batch - plan.samples) for start in range(0, plan.batch, plan.samples)]
        done, total = 0.0, sum(self._work) * len(starts)
        try:
            with ONE_BLAS_THREAD, np.errstate(all="ignore"), self._arrays.running(plan.request.threads):
                for start in starts:
                    exchange.feeds, exchange.results = self._slice(feeds, start), self._slice(results, start)
                    for stage in plan.stages:
                        for work in self._chain(stage) if stage.paces else self._alone(stage.positions[0]):
                            done += work
                            if progress:
                                progress(min(done / total, 1))
            return {name: (exchange.results | results)[name] for name in plan.graph.output_names}
        finally:
            self._context.team.release()
            exchange.feeds, exchange.results = {}, {}

    def _unsliced(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape if self.plan.samples == self.plan.batch else (self.plan.batch, *tensor.shape[1:])

    def _slice(self, arrays: Mapping[str, Array], start: int) -> dict[str, Array]:
        if self.plan.samples == self.plan.batch:
            return dict(arrays)
        return {name: array[start : start + self.plan.samples] for name, array in arrays.items() if array.ndim}

    def _alone(self, position: int) -> Iterator[float]:
        """Run one operator, yielding the work done."""
        kernel, height, split = self._kernels[position], self._heights[position], None
        for holding, array in self._streams.get(position, ()):
            if holding.is_part:
                split = holding, array
            else:
                load(holding, array, self._context)
        if split:
            filters, step = range(split[0].tensor.shape[0]), len(split[1])
            for part in (filters[first : first + step] for first in filters[::step]):
                load(*split, self._context, part)
                kernel(Task(0, height, part))
        else:
            kernel(Task(0, height))
        yield self._work[position]

    def _chain(self, stage: Stage) -> Iterator[float]:
        for position in stage.positions:
            for holding, array in self._streams.get(position, ()):
                load(holding, array, self._context)
        for step in stage.steps(self.plan.graph):
            for position, pace in zip(stage.positions, stage.paces, strict=True):
                top, bottom = pace.rows(step, self._heights[position])
                if top < bottom:
                    self._kernels[position](Task(top, bottom))
                    yield self._work[position] * (bottom - top) / self._heights[position]
