"""Cutting the operators into chains: the fastest cut for a given room, or the one that needs least.

Working out a chain's rings is the slow part. A chain is grown only while its floor, with the rings so far, may serve.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from netfit.inference_engine.planning.builder import PlanBuilder, Span
from netfit.inference_engine.planning.chains import links

_RATES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class _Option(NamedTuple):
    """A span, less its last operator."""

    first: int
    rate: int
    size: float
    seconds: float = 0.0
    calls: float = 0.0
    """Of kernels. Unlike its time, it does not depend on the budget."""


class ChainPartitioner:
    def __init__(self, builder: PlanBuilder, workspace: float) -> None:
        """Times are those with a workspace of up to `workspace`."""
        self._builder, self._workspace, self._live = builder, workspace, builder.storages.live
        weights = (sum(each.size for each in held.values() if not each.small) for held in builder.weight_layouts)
        self._weights_before = list(accumulate(weights, initial=0))
        self._parts = [
            sum(each.part().size for each in held.values() if not each.small) for held in builder.weight_layouts
        ]
        self._seconds, self.fastest, self._least = cache(self._time), cache(self._fastest), cache(self._least_room)

    def _fastest(self, room: float, *, streamed: bool, banded: bool) -> list[Span] | None:
        """None if no cut keeps what is alive within `room`."""
        if self._builder.request.band:
            return self._forced(self._builder.request.band)
        if all(self._alone(position, streamed) <= room for position in range(len(self._live))):
            return [Span(position, position) for position in range(len(self._live))]
        if not banded or self._least(streamed) > room:
            return None
        return self._best(partial(self._within, room, streamed, False), lambda before, each: before + each.seconds)[1]

    def leanest(self, *, streamed: bool) -> list[Span]:
        """Of the cuts that need least, the one with the fewest calls."""
        if self._builder.request.band:
            return self._forced(self._builder.request.band)
        options = partial(self._within, self._least(streamed), streamed, True)
        return self._best(options, lambda before, each: before + each.calls)[1]

    def _least_room(self, streamed: bool) -> float:
        bound = self._best(
            lambda last: [_Option(last, 0, self._alone(last, streamed)), *self._floors(last, streamed)],
            lambda before, each: max(before, each.size),
        )[0]
        needs = [bound]
        for last in range(len(self._live)):
            best = max(needs[last], self._alone(last, streamed))
            floors = [each for each in self._floors(last, streamed) if max(needs[each.first], each.size) < best]
            for rate in self._rates(last) if floors else ():
                reached = False
                for each in self._grown(last, rate, streamed, floors, lambda: best):  # noqa: B023
                    reached = each is None
                    best = min(best, max(needs[each.first], each.size)) if each else best
                if reached:
                    break
            needs.append(best)
        return needs[-1]

    def _within(self, room: float, streamed: bool, thinnest: bool, last: int) -> Iterator[_Option]:
        """The spans to `last` that fit, and that are one operator or hold one that does not fit alone."""
        if self._alone(last, streamed) <= room:
            yield _Option(last, 0, 0, self._seconds(last, self._builder.operators[last].primary.extent.height))
        floors = [each for each in self._floors(last, streamed) if each.size < room]
        places = range(last, floors[-1].first - 1, -1) if floors else ()
        tight = next((place for place in places if self._alone(place, streamed) > room), -1)
        floors = [each for each in floors if each.first <= tight]
        for rate in self._rates(last) if floors else ():
            grown = list(self._grown(last, rate, streamed, floors, lambda: room))
            yield from (fitting := [each for each in grown if each and each.size <= room])
            if None in grown and (thinnest or not fitting):
                break

    def _grown(
        self, last: int, rate: int, streamed: bool, floors: list[_Option], room: Callable[[], float]
    ) -> Iterator[_Option | None]:
        """The chains that start where `floors` do; then None, unless it was the rate that kept it from the rest."""
        builder, waiting, seconds, rings = self._builder, floors[::-1], 0.0, 0
        lowest = list(accumulate((each.size for each in waiting), min))
        bands = builder.operators[last].primary.extent.height / rate
        for link in links(builder.operators, builder.storages, last, rate):
            seconds += self._seconds(link.position, link.schedule.rate)
            rings += link.ring[0].size(link.ring[1]) if link.ring else 0
            if link.position == waiting[-1].first:
                yield _Option(
                    link.position, rate, waiting.pop().size + rings, seconds, (last - link.position + 1) * bands
                )
            if not waiting or lowest[len(waiting) - 1] + rings > room():
                yield None
                return

    def _best(
        self, options: Callable[[int], Iterable[_Option]], join: Callable[[float, _Option], float]
    ) -> tuple[float, list[Span]]:
        """Dynamic programming over the place where each span ends."""
        costs, chosen = [0.0], []
        for last in range(len(self._live)):
            found = ((join(costs[each.first], each), each) for each in options(last))
            cost, option = min(found, default=(math.inf, _Option(last, 0, 0)))
            costs.append(cost)
            chosen.append(option)
        spans, last = [], len(chosen) - 1
        while last >= 0:
            spans.append(Span(chosen[last].first, last, chosen[last].rate))
            last = chosen[last].first - 1
        return costs[-1], spans[::-1]

    def _time(self, position: int, rows: int) -> float:
        filters = self._builder.operators[position].primary.extent.channels
        return self._builder.seconds(position, rows, self._builder.method(position, rows, filters, self._workspace))

    def _alone(self, position: int, streamed: bool) -> int:
        return self._live[position] + streamed * self._parts[position]

    def _floors(self, last: int, streamed: bool) -> list[_Option]:
        """The shortest first. A chain holds all of its streamed weights at once."""
        if self._builder.request.band == 0 or not self._rates(last):
            return []
        before, floors = self._weights_before, self._builder.floors(last)
        return [_Option(first, 1, size + streamed * (before[last + 1] - before[first])) for first, size in floors]

    def _rates(self, last: int) -> tuple[int, ...]:
        """Those that give at least two bands."""
        return _RATES[: (self._builder.operators[last].primary.extent.height // 2).bit_length()]

    def _forced(self, rows: int) -> list[Span]:
        """The longest chains that bands of `rows` allow."""
        builder, spans, last = self._builder, [], len(self._live) - 1
        while last >= 0:
            first = min(
                (link.position for link in links(builder.operators, builder.storages, last, rows)), default=last
            )
            spans.append(Span(first, last, rows if first < last else 0))
            last = first - 1
        return spans[::-1]
