"""Cutting the operators into chains: the fastest cut for a given room, or the one that needs least."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from netfit.inference_engine.planning.chains import links
from netfit.inference_engine.planning.drafting import Drafter, Span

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


class Cutter:
    def __init__(self, drafter: Drafter, workspace: float) -> None:
        """Times are those with a workspace of up to `workspace`."""
        self._drafter, self._workspace = drafter, workspace
        self._seconds = cache(self._time)
        self._weights = [sum(each.size for each in held.values() if not each.small) for held in drafter.holdings]
        self._alone = [
            _Option(position, 0, live, self._part_bytes(position), self._seconds(position, op.subject.extent.height))
            for position, (op, live) in enumerate(zip(drafter.operators, drafter.storages.live, strict=True))
        ]

    def _part_bytes(self, position: int) -> int:
        return sum(each.part().size for each in self._drafter.holdings[position].values() if not each.small)

    def _time(self, position: int, rows: int) -> float:
        filters = self._drafter.operators[position].subject.extent.channels
        return self._drafter.seconds(position, rows, self._drafter.method(position, rows, filters, self._workspace))

    def fastest(self, room: float, *, streamed: bool, banded: bool) -> list[Span] | None:
        """None if no cut keeps what is alive within `room`."""
        if self._drafter.request.band:
            return self._forced(self._drafter.request.band)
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
            options = [alone, *self._chains[last]] if banded and self._drafter.request.band is None else [alone]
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
            [option for rate in _RATES if 2 * rate <= op.subject.extent.height for option in self._grown(last, rate)]
            for last, op in enumerate(self._drafter.operators)
        ]

    def _grown(self, last: int, rate: int) -> Iterator[_Option]:
        drafter = self._drafter
        seconds, weights, unbanded = 0.0, 0, 0
        for link in links(drafter.operators, drafter.storages, last, rate):
            seconds += self._seconds(link.position, link.pace.rate)
            weights += self._weights[link.position]
            unbanded = max(unbanded, drafter.storages.live[link.position])
            if link.ring and link.held_bytes < unbanded:
                yield _Option(link.position, rate, link.held_bytes, weights, seconds)

    def _forced(self, rows: int) -> list[Span]:
        """The longest chains that bands of `rows` allow."""
        drafter, spans, last = self._drafter, [], len(self._alone) - 1
        while last >= 0:
            first = min(
                (link.position for link in links(drafter.operators, drafter.storages, last, rows)), default=last
            )
            spans.append(Span(first, last, rows if first < last else 0))
            last = first - 1
        return spans[::-1]
