"""Cutting the operators into chains: the fastest cut for a given room, or the one that needs least."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from netfit.inference_engine.planning.builder import PlanBuilder, Span
from netfit.inference_engine.planning.chains import links

_RATES = (1, 2, 4, 8, 16, 32, 64, 128)


class _Option(NamedTuple):
    first: int
    rate: int
    tensor_bytes: int
    weight_bytes: int
    """What streamed weights add."""
    seconds: float

    def size(self, streamed: bool) -> int:
        return self.tensor_bytes + streamed * self.weight_bytes


class ChainPartitioner:
    def __init__(self, builder: PlanBuilder, workspace: float) -> None:
        """Times are those with a workspace of up to `workspace`."""
        self._builder, self._workspace = builder, workspace
        self._seconds = cache(self._time)
        self._weights = [sum(each.size for each in held.values() if not each.small) for held in builder.weight_layouts]
        self._alone = [
            _Option(position, 0, live, self._part_bytes(position), self._seconds(position, op.primary.extent.height))
            for position, (op, live) in enumerate(zip(builder.operators, builder.storages.live, strict=True))
        ]

    def _part_bytes(self, position: int) -> int:
        return sum(each.part().size for each in self._builder.weight_layouts[position].values() if not each.small)

    def _time(self, position: int, rows: int) -> float:
        filters = self._builder.operators[position].primary.extent.channels
        return self._builder.seconds(position, rows, self._builder.method(position, rows, filters, self._workspace))

    def fastest(self, room: float, *, streamed: bool, banded: bool) -> list[Span] | None:
        """None if no cut keeps what is alive within `room`."""
        if self._builder.request.band:
            return self._forced(self._builder.request.band)
        if all(option.size(streamed) <= room for option in self._alone):
            return [Span(position, position) for position in range(len(self._alone))]
        cost, spans = self._best(
            lambda before, option: before + option.seconds if option.size(streamed) <= room else math.inf, banded
        )
        return spans if cost < math.inf else None

    def least_room(self, *, streamed: bool) -> float:
        return self._best(lambda before, option: max(before, option.size(streamed)), True)[0]

    def _best(self, join: Callable[[float, _Option], float], banded: bool) -> tuple[float, list[Span]]:
        """Dynamic programming over the place where each span ends."""
        costs, chosen = [0.0], []
        for last, alone in enumerate(self._alone):
            options = [alone, *self._chains[last]] if banded and self._builder.request.band is None else [alone]
            cost, option = min((join(costs[option.first], option), option) for option in options)
            costs.append(cost)
            chosen.append(option)
        spans, last = [], len(chosen) - 1
        while last >= 0:
            spans.append(Span(chosen[last].first, last, chosen[last].rate))
            last = chosen[last].first - 1
        return costs[-1], spans[::-1]

    @cached_property
    def _chains(self) -> Sequence[Sequence[_Option]]:
        """By its last operator, every chain that needs less than its operators do one at a time."""
        return [
            [option for rate in _RATES if 2 * rate <= op.primary.extent.height for option in self._grown(last, rate)]
            for last, op in enumerate(self._builder.operators)
        ]

    def _grown(self, last: int, rate: int) -> Iterator[_Option]:
        builder = self._builder
        seconds, weights, unbanded = 0.0, 0, 0
        for link in links(builder.operators, builder.storages, last, rate):
            seconds += self._seconds(link.position, link.schedule.rate)
            weights += self._weights[link.position]
            unbanded = max(unbanded, builder.storages.live[link.position])
            if link.ring and link.held_bytes < unbanded:
                yield _Option(link.position, rate, link.held_bytes, weights, seconds)

    def _forced(self, rows: int) -> list[Span]:
        """The longest chains that bands of `rows` allow."""
        builder, spans, last = self._builder, [], len(self._alone) - 1
        while last >= 0:
            first = min(
                (link.position for link in links(builder.operators, builder.storages, last, rows)), default=last
            )
            spans.append(Span(first, last, rows if first < last else 0))
            last = first - 1
        return spans[::-1]
