"""The search for the fastest plan inside a budget.

A few ways to split the budget are each built in full: by slice size, by workspace limit, and with weights resident
or streamed. What the fastest leaves over then goes to workspace, to keeping weights, and to transformed filters.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from netfit.inference_engine.graph.operators import Graph
from netfit.inference_engine.graph.samples import Samples
from netfit.inference_engine.planning.builder import Choices, PlanBuilder
from netfit.inference_engine.planning.methods import SCRATCH_BYTES, ConvMethod
from netfit.inference_engine.planning.partition import ChainPartitioner
from netfit.inference_engine.planning.plan import AlgorithmFallback, ExecutionPlan, StreamSlot
from netfit.inference_engine.planning.request import Algorithm, PlanRequest
from netfit.memory.packing import ALIGNMENT
from netfit.memory.packing_check import validate
from netfit.units import MIB, format_size

_WORKER_LIMITS = (math.inf, 4 * MIB, 2 * MIB, MIB, MIB // 2, 0)
_PACKING_TRIES = 4
_THREAD_BYTES, _THREADS_SHARE = 4 * MIB, 0.25
"""About what a thread costs. If the threads would take more than this share of the budget, fewer are tried too."""
_WORTH_STORING = 0.05
"""Transformed filters must save this share of their layer's time."""


class _Candidate(NamedTuple):
    builder: PlanBuilder
    choices: Choices
    plan: ExecutionPlan

    def changed(self, choices: Choices) -> _Candidate:
        return _Candidate(self.builder, choices, self.builder.build(choices))


def make_plan(graph: Graph, request: PlanRequest) -> ExecutionPlan:
    """The fastest plan inside the budget; if there is none, the plan that needs least."""
    budget = math.inf if request.budget is None else request.budget
    counts = _halves(request.threads) if request.may_shed_threads else [request.threads]
    samples = Samples(graph)
    search = cache(
        lambda threads: _Search(samples, replace(request, threads=threads)).best(final=threads == counts[-1])
    )
    plans: list[ExecutionPlan] = []
    for threads in counts:
        found = search(threads) or search(counts[-1])
        plans += [found] if found else []
        if search(threads) and threads * _THREAD_BYTES <= _THREADS_SHARE * budget:
            break
        if plans[-1].peak_bytes > budget:  # Even the fewest threads do not fit.
            break
    fitting = [plan for plan in plans if plan.peak_bytes <= budget]
    plan = min(fitting, key=lambda plan: plan.seconds) if fitting else min(plans, key=lambda plan: plan.peak_bytes)
    validate(list(plan.buffers.values()), plan.packing)
    return plan


def _halves(count: int) -> list[int]:
    """From `count` down to 1."""
    return list(dict.fromkeys(-(-count >> power) for power in range(count.bit_length() + 1)))


class _Search:
    def __init__(self, samples: Samples, request: PlanRequest) -> None:
        self.samples, self.request = samples, request
        self.budget = math.inf if request.budget is None else request.budget
        self.ceiling = min(max(self.budget / 2 - 1, 0), math.inf if request.workspace is None else request.workspace)
        """The most workspace allowed."""
        self.streaming = [False, True] if request.storage is None else [request.storage == "streamed"]
        self.always_stored = request.algorithm is Algorithm.WINOGRAD_STORED

    def best(self, *, final: bool) -> ExecutionPlan | None:
        """If none fits, the plan that needs least, or None unless this is the `final` search."""
        batch = self.samples.batch
        sizes = [min(self.request.slice, batch)] if self.request.slice else _halves(batch)
        candidates: list[_Candidate] = []
        for samples in sizes:
            builder = PlanBuilder(self.samples.sliced(samples), self.request, batch, samples)
            partitioner = ChainPartitioner(builder, self.ceiling)
            for candidate in self._candidates(builder, partitioner, banded=samples == sizes[-1]):
                candidates.append(self._use_spare_memory(candidate))
                if self._is_unconstrained(candidate):
                    return self._explained(min(candidates, key=lambda each: each.plan.seconds))
        if not candidates:
            least = self._least(builder, partitioner)
            if least.plan.peak_bytes > self.budget and not final:
                return None
            candidates.append(self._use_spare_memory(least) if least.plan.peak_bytes <= self.budget else least)
        return self._explained(min(candidates, key=lambda each: each.plan.seconds))

    def _is_unconstrained(self, candidate: _Candidate) -> bool:
        """Whether it gives nothing up, so that no later candidate can be faster."""
        plain = not candidate.plan.chains or self.request.band
        streams = candidate.choices.streamed and self.request.storage is None
        return bool(plain) and not streams and candidate.choices.workspace == self.ceiling

    def _candidates(self, builder: PlanBuilder, partitioner: ChainPartitioner, *, banded: bool) -> Iterator[_Candidate]:
        workers = self.request.workers
        scale = 64 if self.request.device.is_gpu else workers
        for limit in dict.fromkeys(min(scale * worker, self.ceiling) for worker in _WORKER_LIMITS):
            for streamed in self.streaming:
                weights = 0 if streamed else sum(layout.size for layout in builder.large)
                room = self.budget - sum(builder.fixed) - weights - workers * SCRATCH_BYTES
                for _ in range(_PACKING_TRIES):
                    spans = partitioner.fastest(room, streamed=streamed, banded=banded) if room >= 0 else None
                    if spans is None:
                        break
                    candidate = self._candidate(builder, Choices(spans, limit), streamed)
                    if candidate.plan.peak_bytes <= self.budget:
                        yield candidate
                        break
                    room = min(room, candidate.plan.packing.lower_bound) - (candidate.plan.peak_bytes - self.budget)

    def _candidate(self, builder: PlanBuilder, choices: Choices, streamed: bool) -> _Candidate:
        if streamed:
            choices = choices._replace(streamed=frozenset(builder.large))
        elif self.always_stored:
            choices = choices._replace(stored=range(len(builder.operators)))
        return _Candidate(builder, choices, builder.build(choices))

    def _least(self, builder: PlanBuilder, partitioner: ChainPartitioner) -> _Candidate:
        """It does not depend on the budget, so that a budget of its size is sure to be met."""
        candidates = []
        for streamed in self.streaming:
            spans = partitioner.leanest(streamed=streamed)
            candidates.append(self._candidate(builder, Choices(spans, 0), streamed))
        return min(candidates, key=lambda candidate: candidate.plan.peak_bytes)

    def _use_spare_memory(self, candidate: _Candidate) -> _Candidate:
        for improve in (self._more_workspace, self._more_resident, self._more_stored):
            choices = improve(candidate, self.budget - candidate.plan.peak_bytes)
            if choices != candidate.choices and (better := candidate.changed(choices)).plan.peak_bytes <= self.budget:
                candidate = better
        return candidate

    def _more_workspace(self, candidate: _Candidate, free: float) -> Choices:
        limit = min(candidate.plan.parts.workspace + free - self.request.workers * ALIGNMENT, self.ceiling)
        return candidate.choices._replace(workspace=max(limit, 0))

    def _more_resident(self, candidate: _Candidate, free: float) -> Choices:
        """First the weights that are slow to read, then the small, so that the slots they leave are not needed."""
        streamed = set(candidate.choices.streamed)
        for layout in sorted(candidate.builder.large, key=lambda each: (each.in_pieces, each.size)):
            if layout in streamed and layout.size <= free and self.request.storage is None:
                streamed.remove(layout)
                free -= layout.size
        return candidate.choices._replace(streamed=streamed)

    def _more_stored(self, candidate: _Candidate, free: float) -> Choices:
        builder, plan = candidate.builder, candidate.plan
        if self.request.half or self.request.algorithm:
            return candidate.choices
        gains, limit = [], min(plan.parts.workspace, self.ceiling)
        for position, rows, method in self._convolutions(candidate):
            held = plan.weight_layouts[position][1]
            if held in plan.resident:
                stored = builder.method(position, rows, held.shape[0], limit, stored=True)
                if stored and stored.seconds < (1 - _WORTH_STORING) * method.seconds:
                    saved = builder.seconds(position, rows, method) - builder.seconds(position, rows, stored)
                    gains.append((-saved / held.size, position, held.transformed().size - held.size))
        positions = set()
        for _, position, size in sorted(gains):
            if size <= free:
                positions.add(position)
                free -= size
        return candidate.choices._replace(stored=positions, workspace=limit) if positions else candidate.choices

    def _convolutions(self, candidate: _Candidate) -> Iterator[tuple[int, int, ConvMethod]]:
        """The position of each that has a method, and its rows in one call."""
        for _, position, rows, _ in candidate.builder.calls(candidate.plan.stages):
            if position in candidate.plan.methods:
                yield position, rows, candidate.plan.methods[position]

    def _explained(self, candidate: _Candidate) -> ExecutionPlan:
        plan, fallbacks = candidate.plan, []
        free = max(self.budget - plan.peak_bytes, 0) + plan.parts.workspace
        for position, rows, method in self._convolutions(candidate):
            whole = plan.graph.operators[position].primary.extent.channels
            streamed = StreamSlot(position, 1) in plan.buffers
            filters = plan.weight_layouts[position][1].shape[0] if streamed else whole
            wanted = candidate.builder.method(
                position, rows, filters, math.inf, stored=position in candidate.choices.stored, streamed=streamed
            )
            size = wanted.workspace(self.request.workers) if wanted else 0
            if wanted and wanted != method and size > min(free, self.ceiling):
                fallbacks.append(AlgorithmFallback(position, wanted, self._reason(size, free)))
        return replace(plan, fallbacks=fallbacks)

    def _reason(self, size: int, free: float) -> str:
        if self.request.workspace is not None and size > self.request.workspace:
            return f"exceeds the limit of {format_size(self.request.workspace)}"
        return "reaches half of the budget" if 2 * size >= self.budget else f"exceeds the {format_size(free)} free"
