"""The search for the fastest plan inside a budget.

A few ways to split the budget are each drafted in full: by slice size, by workspace limit, and with weights resident
or streamed. What the fastest leaves over then goes to workspace, to keeping weights, and to transformed filters.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from netfit.inference_engine.graph.operators import Graph
from netfit.inference_engine.planning.drafting import Choices, Drafter
from netfit.inference_engine.planning.methods import SCRATCH_BYTES, Method
from netfit.inference_engine.planning.plan import Fallback, Plan, Slot
from netfit.inference_engine.planning.request import Algorithm, Request
from netfit.inference_engine.planning.spans import Cutter
from netfit.memory.packing import ALIGNMENT
from netfit.memory.packing_check import validate
from netfit.units import MIB, format_size

_LANE_LIMITS = (math.inf, 4 * MIB, 2 * MIB, MIB, MIB // 2, 0)
_PACKING_TRIES = 4
_THREAD_BYTES, _THREADS_SHARE = 4 * MIB, 0.25
"""About what a thread costs. If the threads would take more than this share of the budget, fewer are tried too."""
_WORTH_STORING = 0.05
"""Transformed filters must save this share of their layer's time."""


class _Draft(NamedTuple):
    drafter: Drafter
    choices: Choices
    plan: Plan

    def changed(self, choices: Choices) -> _Draft:
        return _Draft(self.drafter, choices, self.drafter.draft(choices))


def make_plan(graph: Graph, request: Request) -> Plan:
    """The fastest plan inside the budget; if there is none, the plan that needs least."""
    budget, plans = math.inf if request.budget is None else request.budget, []
    for threads in _halves(request.threads) if request.may_shed_threads else [request.threads]:
        plans.append(_Search(graph, replace(request, threads=threads)).best())
        if plans[-1].peak_bytes <= budget and threads * _THREAD_BYTES <= _THREADS_SHARE * budget:
            break
    fitting = [plan for plan in plans if plan.peak_bytes <= budget]
    plan = min(fitting, key=lambda plan: plan.seconds) if fitting else min(plans, key=lambda plan: plan.peak_bytes)
    validate(list(plan.blocks.values()), plan.packing)
    return plan


def _halves(count: int) -> list[int]:
    """From `count` down to 1."""
    return list(dict.fromkeys(-(-count >> power) for power in range(count.bit_length() + 1)))


class _Search:
    def __init__(self, graph: Graph, request: Request) -> None:
        self.graph, self.request = graph, request
        self.budget = math.inf if request.budget is None else request.budget
        self.ceiling = min(max(self.budget / 2 - 1, 0), math.inf if request.workspace is None else request.workspace)
        """The most workspace allowed."""
        self.streaming = [False, True] if request.storage is None else [request.storage == "streamed"]
        self.always_stored = request.algorithm is Algorithm.WINOGRAD_STORED

    def best(self) -> Plan:
        batch = self.graph.separable_batch
        sizes = [min(self.request.slice, batch)] if self.request.slice else _halves(batch)
        drafts: list[_Draft] = []
        for samples in sizes:
            drafter = Drafter(self.graph, self.request, batch, samples)
            cutter = Cutter(drafter, self.ceiling)
            for draft in self._drafts(drafter, cutter, banded=samples == sizes[-1]):
                drafts.append(self._spend(draft))
                if self._is_unhindered(draft):
                    return self._explained(min(drafts, key=lambda each: each.plan.seconds))
        if not drafts:
            least = self._least(drafter)
            drafts.append(self._spend(least) if least.plan.peak_bytes <= self.budget else least)
        return self._explained(min(drafts, key=lambda each: each.plan.seconds))

    def _is_unhindered(self, draft: _Draft) -> bool:
        """Whether it gives nothing up, so that no later draft can be faster."""
        plain = not draft.plan.chains or self.request.band
        streams = draft.choices.streamed and self.request.storage is None
        return bool(plain) and not streams and draft.choices.workspace == self.ceiling

    def _drafts(self, drafter: Drafter, cutter: Cutter, *, banded: bool) -> Iterator[_Draft]:
        lanes = self.request.lanes
        scale = 64 if self.request.device.is_gpu else lanes
        for limit in dict.fromkeys(min(scale * lane, self.ceiling) for lane in _LANE_LIMITS):
            for streamed in self.streaming:
                weights = 0 if streamed else sum(holding.size for holding in drafter.large)
                room = self.budget - sum(drafter.fixed) - weights - lanes * SCRATCH_BYTES
                for _ in range(_PACKING_TRIES):
                    spans = cutter.fastest(room, streamed=streamed, banded=banded) if room >= 0 else None
                    if spans is None:
                        break
                    draft = self._draft(drafter, Choices(spans, limit), streamed)
                    if draft.plan.peak_bytes <= self.budget:
                        yield draft
                        break
                    room = min(room, draft.plan.packing.lower_bound) - (draft.plan.peak_bytes - self.budget)

    def _draft(self, drafter: Drafter, choices: Choices, streamed: bool) -> _Draft:
        if streamed:
            choices = choices._replace(streamed=frozenset(drafter.large))
        elif self.always_stored:
            choices = choices._replace(stored=range(len(drafter.operators)))
        return _Draft(drafter, choices, drafter.draft(choices))

    def _least(self, drafter: Drafter) -> _Draft:
        """It does not depend on the budget, so that a budget of its size is sure to be met."""
        cutter = Cutter(drafter, 0)
        drafts = []
        for streamed in self.streaming:
            spans = cutter.fastest(cutter.least_room(streamed=streamed), streamed=streamed, banded=True)
            drafts.append(self._draft(drafter, Choices(spans or (), 0), streamed))
        return min(drafts, key=lambda draft: draft.plan.peak_bytes)

    def _spend(self, draft: _Draft) -> _Draft:
        for improve in (self._more_workspace, self._more_resident, self._more_stored):
            choices = improve(draft, self.budget - draft.plan.peak_bytes)
            if choices != draft.choices and (better := draft.changed(choices)).plan.peak_bytes <= self.budget:
                draft = better
        return draft

    def _more_workspace(self, draft: _Draft, free: float) -> Choices:
        limit = min(draft.plan.parts.workspace + free - self.request.lanes * ALIGNMENT, self.ceiling)
        return draft.choices._replace(workspace=max(limit, 0))

    def _more_resident(self, draft: _Draft, free: float) -> Choices:
        """First the weights that are slow to read, then the small, so that the slots they leave are not needed."""
        streamed = set(draft.choices.streamed)
        for holding in sorted(draft.drafter.large, key=lambda each: (each.in_pieces, each.size)):
            if holding in streamed and holding.size <= free and self.request.storage is None:
                streamed.remove(holding)
                free -= holding.size
        return draft.choices._replace(streamed=streamed)

    def _more_stored(self, draft: _Draft, free: float) -> Choices:
        drafter, plan = draft.drafter, draft.plan
        if self.request.half or self.request.algorithm:
            return draft.choices
        gains, limit = [], min(plan.parts.workspace, self.ceiling)
        for position, rows, method in self._convolutions(draft):
            held = plan.holdings[position][1]
            if held in plan.resident:
                stored = drafter.method(position, rows, held.shape[0], limit, stored=True)
                if stored and stored.seconds < (1 - _WORTH_STORING) * method.seconds:
                    saved = drafter.seconds(position, rows, method) - drafter.seconds(position, rows, stored)
                    gains.append((-saved / held.size, position, held.transformed().size - held.size))
        positions = set()
        for _, position, size in sorted(gains):
            if size <= free:
                positions.add(position)
                free -= size
        return draft.choices._replace(stored=positions, workspace=limit) if positions else draft.choices

    def _convolutions(self, draft: _Draft) -> Iterator[tuple[int, int, Method]]:
        """The position of each that has a method, and its rows in one call."""
        for _, position, rows, _ in draft.drafter.calls(draft.plan.stages):
            if position in draft.plan.methods:
                yield position, rows, draft.plan.methods[position]

    def _explained(self, draft: _Draft) -> Plan:
        plan, fallbacks = draft.plan, []
        free = max(self.budget - plan.peak_bytes, 0) + plan.parts.workspace
        for position, rows, method in self._convolutions(draft):
            whole = plan.graph.operators[position].subject.extent.channels
            filters = plan.holdings[position][1].shape[0] if Slot(position, 1) in plan.blocks else whole
            wanted = draft.drafter.method(position, rows, filters, math.inf, stored=position in draft.choices.stored)
            size = wanted.workspace(self.request.lanes) if wanted else 0
            if wanted and wanted != method and size > min(free, self.ceiling):
                fallbacks.append(Fallback(position, wanted, self._reason(size, free)))
        return replace(plan, fallbacks=fallbacks)

    def _reason(self, size: int, free: float) -> str:
        if self.request.workspace is not None and size > self.request.workspace:
            return f"exceeds the limit of {format_size(self.request.workspace)}"
        return "reaches half of the budget" if 2 * size >= self.budget else f"exceeds the {format_size(free)} free"
