"""Turning a set of choices into a plan with every size counted."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from netfit.inference_engine.graph.operators import Attention, Convolution, Graph, Product
from netfit.inference_engine.planning import allowances, cost_model
from netfit.inference_engine.planning.chains import Floors, links
from netfit.inference_engine.planning.methods import SCRATCH_BYTES, ConvMethod, ConvProblem, choose_method
from netfit.inference_engine.planning.plan import ExecutionPlan, PlanBytes, Stage, StreamSlot
from netfit.inference_engine.planning.request import Algorithm, PlanRequest
from netfit.inference_engine.planning.storage import Storage, Storages
from netfit.inference_engine.planning.weight_layouts import WeightLayout, WeightOrder, weight_layouts
from netfit.memory.packing import ALIGNMENT, ArenaBuffer, pack
from netfit.units import round_up

_PARTIAL_BANDS = 0.25
"""A chain's first and last bands are short, and cost this much of a whole one beyond their rows."""


class Span(NamedTuple):
    """The operators `first` to `last` as a chain whose end makes `rate` rows a step; with no rate, one operator."""

    first: int
    last: int
    rate: int = 0


class Choices(NamedTuple):
    spans: Sequence[Span]
    workspace: float
    """The limit."""
    streamed: Collection[WeightLayout] = frozenset()
    stored: Collection[int] = frozenset()
    """The convolutions that may keep their filters transformed."""


class PlanBuilder:
    """For one graph at one slice size."""

    def __init__(self, graph: Graph, request: PlanRequest, batch: int, samples: int) -> None:
        self.request, self.batch, self.samples = request, batch, samples
        self.graph = graph
        self.operators = self.graph.operators
        self._methods = lru_cache(1024)(partial(choose_method, request=request))
        self.storages = Storages(self.operators)
        self.weight_layouts = [weight_layouts(op, half=request.half) for op in self.operators]
        every = dict.fromkeys(layout for held in self.weight_layouts for layout in held.values())
        self.large = [layout for layout in every if not layout.small]
        self.fixed, self._host_bytes = self._fixed_parts(every)

    @cached_property
    def floors(self) -> Floors:
        return Floors(self.operators, self.storages)

    def _fixed_parts(self, every: Collection[WeightLayout]) -> tuple[PlanBytes, int]:
        """What no choice changes, on the device and on the host beside it."""
        request, graph = self.request, self.graph
        weights = sum(each.size for each in every if each.small) + sum(map(allowances.epilogue_bytes, self.operators))
        kernels, overhead = allowances.kernel_temporaries(graph, request), allowances.device_overhead(request)
        passing = allowances.reading_temporaries(every, request) + allowances.ort_temporaries(graph, request)
        outputs = sum(tensor.size for tensor in graph.outputs.values() if tensor)
        host = allowances.host_overhead(graph, request)
        if request.device.is_gpu:
            return PlanBytes(weights, 0, 0, kernels, 0, overhead), passing + outputs + host
        return PlanBytes(weights, 0, 0, kernels + passing, outputs, overhead + host), 0

    def method(
        self, position: int, rows: int, filters: int, limit: float, *, stored: bool = False, streamed: bool = False
    ) -> ConvMethod | None:
        """For `rows` rows and `filters` filters at a time; None for an operator that has no choice of method."""
        op = self.operators[position]
        if not isinstance(op, Convolution) or op.depthwise:
            return None
        # A matrix whose filters are its columns must be rearranged as it is read anyway, and into panels most easily.
        streamed = streamed and op.filters_first
        return self._methods(ConvProblem.of(op, rows, filters), limit=limit, stored=stored, streamed=streamed)

    def seconds(self, position: int, rows: int, method: ConvMethod | None) -> float:
        """For all of an operator's rows, `rows` at a time."""
        primary = self.operators[position].primary
        height = primary.extent.height
        calls = 1 if rows >= height else height / rows + _PARTIAL_BANDS
        each = method.seconds if method else cost_model.other_call(int(primary.elements / calls), self.request.workers)
        if isinstance(op := self.operators[position], Attention | Product):
            each += cost_model.paired_products(op.flops / height, min(rows, height), self.request.workers)
        return calls * each

    def build(self, choices: Choices) -> ExecutionPlan:
        stages, rings = self._stages(choices.spans)
        held = [dict(each) for each in self.weight_layouts]
        methods: dict[int, ConvMethod] = {}
        slots: dict[Storage | StreamSlot, ArenaBuffer] = {}
        seconds = 0.0
        for number, position, rows, alone in self.calls(stages):
            for place, layout in held[position].items():
                if layout in choices.streamed:
                    held[position][place] = layout.part() if alone else layout
                    slots[StreamSlot(position, place)] = ArenaBuffer(held[position][place].size, number, number + 1)
                    seconds += cost_model.streaming(
                        layout.tensor.size, in_pieces=layout.in_pieces, half=self.request.half
                    )
            channels = self.operators[position].primary.extent.channels
            filters = held[position][1].shape[0] if isinstance(self.operators[position], Convolution) else channels
            stored, streamed = position in choices.stored, StreamSlot(position, 1) in slots
            method = self.method(position, rows, filters, choices.workspace, stored=stored, streamed=streamed)
            seconds += self.seconds(position, rows, method) * (channels / filters if method else 1)
            if method:
                methods[position] = method
                if method.algorithm is Algorithm.WINOGRAD_STORED:
                    held[position][1] = held[position][1].transformed()
                elif method.algorithm is Algorithm.PACKED:
                    held[position][1] = held[position][1]._replace(weight_order=WeightOrder.PANELS)
        buffers = self._buffers(stages, rings) | slots
        return self._plan(stages, rings, buffers, held, methods, seconds)

    def calls(self, stages: Sequence[Stage]) -> Iterator[tuple[int, int, int, bool]]:
        """For each operator: its stage's number, its position, its rows in one call, and whether it runs alone."""
        for number, stage in enumerate(stages):
            for index, position in enumerate(stage.positions):
                rows = (
                    stage.schedules[index].rate if stage.schedules else self.operators[position].primary.extent.height
                )
                yield number, position, rows, not stage.schedules

    def _stages(self, spans: Sequence[Span]) -> tuple[list[Stage], dict[Storage, int]]:
        stages = []
        rings: dict[Storage, int] = {}
        for first, last, rate in spans:
            chain = list(links(self.operators, self.storages, last, rate, first)) if rate else []
            stages.append(Stage(range(first, last + 1), [link.schedule for link in reversed(chain)]))
            rings.update(link.ring for link in chain if link.ring)
        return stages, rings

    def _buffers(
        self, stages: Sequence[Stage], rings: Mapping[Storage, int]
    ) -> dict[Storage | StreamSlot, ArenaBuffer]:
        numbers = [number for number, stage in enumerate(stages) for _ in stage.positions]
        return {
            storage: ArenaBuffer(storage.size(rings.get(storage)), numbers[storage.first], numbers[storage.last] + 1)
            for storage in self.storages.all
        }

    def _plan(
        self,
        stages: Sequence[Stage],
        rings: Mapping[Storage, int],
        buffers: Mapping[Storage | StreamSlot, ArenaBuffer],
        held: Sequence[Mapping[int, WeightLayout]],
        methods: Mapping[int, ConvMethod],
        seconds: float,
    ) -> ExecutionPlan:
        resident: dict[WeightLayout, int] = {}
        for position, each in enumerate(held):
            for place, layout in each.items():
                if not layout.small and StreamSlot(position, place) not in buffers:
                    resident.setdefault(layout, position)
        packing = pack(list(buffers.values()))
        worker_bytes = round_up(max([SCRATCH_BYTES, *(method.worker_bytes for method in methods.values())]), ALIGNMENT)
        library_bytes = max((method.library_bytes for method in methods.values()), default=0)
        parts = self.fixed._replace(
            weights=self.fixed.weights + sum(layout.size for layout in resident),
            arena=packing.size,
            workspace=self.request.workers * worker_bytes + library_bytes,
        )
        return ExecutionPlan(
            request=self.request,
            graph=self.graph,
            batch=self.batch,
            samples=self.samples,
            stages=stages,
            storages=self.storages,
            rings=rings,
            buffers=buffers,
            packing=packing,
            weight_layouts=held,
            resident=resident,
            methods=methods,
            worker_bytes=worker_bytes,
            parts=parts,
            host_bytes=self._host_bytes,
            seconds=seconds * math.ceil(self.batch / self.samples),
        )
