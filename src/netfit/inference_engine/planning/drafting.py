"""Turning a set of choices into a plan with every size counted."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from netfit.inference_engine.graph.operators import Convolution, Fetch, Graph
from netfit.inference_engine.planning import allowances, speeds
from netfit.inference_engine.planning.chains import links
from netfit.inference_engine.planning.holdings import Holding, holdings
from netfit.inference_engine.planning.methods import SCRATCH_BYTES, Method, Problem, choose_method
from netfit.inference_engine.planning.plan import Parts, Plan, Slot, Stage
from netfit.inference_engine.planning.request import Algorithm, Request
from netfit.inference_engine.planning.storage import Storage, Storages
from netfit.memory.packing import Block, aligned, pack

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
    streamed: Collection[Holding] = frozenset()
    stored: Collection[int] = frozenset()
    """The convolutions that may keep their filters transformed."""


class Drafter:
    """For one graph at one slice size."""

    def __init__(self, whole: Graph, request: Request, batch: int, samples: int) -> None:
        self.request, self.batch, self.samples = request, batch, samples
        self.graph = whole if samples == batch else whole.sliced(samples)
        self.operators = self.graph.operators
        self.storages = Storages(self.operators)
        self.holdings = [holdings(op, half=request.half) for op in self.operators]
        every = dict.fromkeys(holding for held in self.holdings for holding in held.values())
        self.large = [holding for holding in every if not holding.small]
        self.fixed, self._host_bytes = self._fixed_parts(whole, every)

    def _fixed_parts(self, whole: Graph, every: Collection[Holding]) -> tuple[Parts, int]:
        """What no choice changes, on the device and on the host beside it."""
        request, graph = self.request, self.graph
        weights = sum(each.size for each in every if each.small) + sum(map(allowances.finish_bytes, self.operators))
        kernels, overhead = allowances.kernel_temporaries(graph, request), allowances.device_overhead(request)
        passing = allowances.reading_temporaries(every, request) + allowances.foreign_temporaries(graph, request)
        outputs = sum(op.subject.size for op in whole.operators if isinstance(op, Fetch))
        host = allowances.host_overhead(graph, request)
        if request.device.is_gpu:
            return Parts(weights, 0, 0, kernels, 0, overhead), passing + outputs + host
        return Parts(weights, 0, 0, kernels + passing, outputs, overhead + host), 0

    def method(self, position: int, rows: int, filters: int, limit: float, *, stored: bool = False) -> Method | None:
        """For `rows` rows and `filters` filters at a time; None for an operator that has no choice of method."""
        op = self.operators[position]
        if not isinstance(op, Convolution) or op.depthwise:
            return None
        return choose_method(Problem.of(op, rows, filters), self.request, limit, stored=stored)

    def seconds(self, position: int, rows: int, method: Method | None) -> float:
        """For all of an operator's rows, `rows` at a time."""
        subject = self.operators[position].subject
        height = subject.extent.height
        calls = 1 if rows >= height else height / rows + _PARTIAL_BANDS
        each = method.seconds if method else speeds.other_call(int(subject.elements / calls), self.request.lanes)
        return calls * each

    def draft(self, choices: Choices) -> Plan:
        stages, rings = self._stages(choices.spans)
        held = [dict(each) for each in self.holdings]
        methods: dict[int, Method] = {}
        slots: dict[Storage | Slot, Block] = {}
        seconds = 0.0
        for number, position, rows, alone in self.calls(stages):
            for place, holding in held[position].items():
                if holding in choices.streamed:
                    held[position][place] = holding.part() if alone else holding
                    slots[Slot(position, place)] = Block(held[position][place].size, number, number + 1)
                    seconds += speeds.streaming(
                        holding.tensor.size, in_pieces=holding.in_pieces, half=self.request.half
                    )
            channels = self.operators[position].subject.extent.channels
            filters = held[position][1].shape[0] if isinstance(self.operators[position], Convolution) else channels
            method = self.method(position, rows, filters, choices.workspace, stored=position in choices.stored)
            seconds += self.seconds(position, rows, method) * (channels / filters if method else 1)
            if method:
                methods[position] = method
                if method.algorithm is Algorithm.WINOGRAD_STORED:
                    held[position][1] = held[position][1].transformed()
        blocks = self._blocks(stages, rings) | slots
        return self._plan(stages, rings, blocks, held, methods, seconds)

    def calls(self, stages: Sequence[Stage]) -> Iterator[tuple[int, int, int, bool]]:
        """For each operator: its stage's number, its position, its rows in one call, and whether it runs alone."""
        for number, stage in enumerate(stages):
            for index, position in enumerate(stage.positions):
                rows = stage.paces[index].rate if stage.paces else self.operators[position].subject.extent.height
                yield number, position, rows, not stage.paces

    def _stages(self, spans: Sequence[Span]) -> tuple[list[Stage], dict[Storage, int]]:
        stages = []
        rings: dict[Storage, int] = {}
        for first, last, rate in spans:
            grown = links(self.operators, self.storages, last, rate) if rate else ()
            chain = [link for link in grown if link.position >= first]
            stages.append(Stage(range(first, last + 1), [link.pace for link in reversed(chain)]))
            rings.update(link.ring for link in chain if link.ring)
        return stages, rings

    def _blocks(self, stages: Sequence[Stage], rings: Mapping[Storage, int]) -> dict[Storage | Slot, Block]:
        numbers = [number for number, stage in enumerate(stages) for _ in stage.positions]
        return {
            storage: Block(storage.size(rings.get(storage)), numbers[storage.first], numbers[storage.last] + 1)
            for storage in self.storages.all
        }

    def _plan(
        self,
        stages: Sequence[Stage],
        rings: Mapping[Storage, int],
        blocks: Mapping[Storage | Slot, Block],
        held: Sequence[Mapping[int, Holding]],
        methods: Mapping[int, Method],
        seconds: float,
    ) -> Plan:
        resident: dict[Holding, int] = {}
        for position, each in enumerate(held):
            for place, holding in each.items():
                if not holding.small and Slot(position, place) not in blocks:
                    resident.setdefault(holding, position)
        packing = pack(list(blocks.values()))
        lane_bytes = aligned(max([SCRATCH_BYTES, *(method.lane_bytes for method in methods.values())]))
        library_bytes = max((method.library_bytes for method in methods.values()), default=0)
        parts = self.fixed._replace(
            weights=self.fixed.weights + sum(holding.size for holding in resident),
            arena=packing.size,
            workspace=self.request.lanes * lane_bytes + library_bytes,
        )
        return Plan(
            request=self.request,
            graph=self.graph,
            batch=self.batch,
            samples=self.samples,
            stages=stages,
            storages=self.storages,
            rings=rings,
            blocks=blocks,
            packing=packing,
            holdings=held,
            resident=resident,
            methods=methods,
            lane_bytes=lane_bytes,
            parts=parts,
            host_bytes=self._host_bytes,
            seconds=seconds * math.ceil(self.batch / self.samples),
        )
