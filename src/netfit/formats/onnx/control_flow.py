"""The trips that an If, a Loop or a Scan makes through its subgraphs, and the shapes of its outputs.

Most loops are alike on every trip, and one walk of the body with the trip's number left open shows it. Otherwise, as
when a body slices by that number or joins its results, the trips are followed one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netfit.formats.onnx.folding import attribute_values
from netfit.formats.onnx.resolved import Resolved, Trips
from netfit.formats.onnx.rules import OPEN, Info, holding

KINDS = ("If", "Loop", "Scan")

_ENDLESS = 2**31 - 1
_FEW_TRIPS = 16
"""Of a longer loop that has settled into a rhythm, only the last trip is followed, since it may be a short one."""
_INDEX, _FLAG = Info(ir.DataType.INT64, ()), Info(ir.DataType.BOOL, ())
_TRUE = holding(_FLAG, True)


class _Repetition(NamedTuple):
    """A Loop or a Scan, as a body that is run again and again."""

    body: ir.Graph
    most: int | None
    carried: list[Info]
    feed: Callable[[int | None, Sequence[Info]], list[Info]]
    """The body's inputs, from the trip's number, if it is given, and the carried values."""
    conditional: bool
    """Whether the body's first output says if there is another trip."""


class _Course(NamedTuple):
    trips: list[Trips]
    carried: list[Info]
    rows: list[Info]
    """What one trip adds to each of the outputs that are stacked."""
    length: int | None
    exact: bool
    """False if the data may end it sooner."""


@dataclass
class ControlFlow:
    """Resolves one control node of the graph whose answer is `result`."""

    node: ir.Node
    result: Resolved
    walk: Callable[[ir.Graph, Sequence[Info]], Resolved]
    """Resolves a subgraph for its inputs."""
    may_follow: Callable[[], bool]
    """False once following trips one by one has taken too long."""

    def outputs(self, inputs: Sequence[Info | None]) -> list[Info]:
        """The node's outputs. Its trips are recorded in `result`."""
        rule = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[self.node.op_type]
        trips, outputs = rule(inputs)
        if len(outputs) != len(self.node.outputs):
            raise ValueError("its subgraph has another number of outputs")
        self.result.add_trips(self.node, trips)
        results = [value for each in trips for value in each.body.outputs]
        for marked in (self.result.unsure, self.result.bounded):
            if not marked.isdisjoint(results):
                marked.update(self.node.outputs)
        return outputs

    def _if(self, inputs: Sequence[Info | None]) -> tuple[list[Trips], list[Info]]:
        given, condition = attribute_values(self.node), _scalar(inputs[0])
        if condition is not None:
            body = given["then_branch" if condition else "else_branch"]
            taken = Trips(body, self.walk(body, ()))
            return [taken], _results(taken)
        trips = [Trips(given[name], self.walk(given[name], ()), None) for name in ("then_branch", "else_branch")]
        outputs = []
        for value, one, other in zip(self.node.outputs, *map(_results, trips), strict=True):
            if one.shape != other.shape:
                self.result.bounded.add(value)
            outputs.append(one if one == other else _shape_of(max(one, other, key=lambda info: info.size)))
        return trips, outputs

    def _loop(self, inputs: Sequence[Info | None]) -> tuple[list[Trips], list[Info]]:
        def feed(trip: int | None, carried: Sequence[Info]) -> list[Info]:
            return [_INDEX if trip is None else holding(_INDEX, trip), _TRUE, *carried]

        limit, condition, *_ = (*inputs, None, None)
        most, starts = _scalar(limit), condition is None or _scalar(condition)
        most = 0 if starts == 0 else None if most is None or most >= _ENDLESS else max(most, 0)
        carried, body = [info or Info() for info in inputs[2:]], attribute_values(self.node)["body"]
        course = self._course(_Repetition(body, most, carried, feed, conditional=True))
        if course.length is not None and (starts is None or not course.exact):
            self.result.bounded.update(self.node.outputs[len(carried) :])
        return course.trips, [*course.carried, *(_stacked(row, 0, course.length) for row in course.rows)]

    def _scan(self, inputs: Sequence[Info | None]) -> tuple[list[Trips], list[Info]]:
        given, present = attribute_values(self.node), [info or Info() for info in inputs]
        states = len(inputs) - given["num_scan_inputs"]
        zeros = [0] * len(inputs)
        axes, backward = given.get("scan_input_axes", zeros), given.get("scan_input_directions", zeros)
        scanned = list(zip(present[states:], axes, backward, strict=False))

        def feed(trip: int | None, carried: Sequence[Info]) -> list[Info]:
            return [
                *carried,
                *(_row(info, axis, trip if trip is None or not back else ~trip) for info, axis, back in scanned),
            ]

        length = (present[states].shape or ())[axes[0]]
        course = self._course(_Repetition(given["body"], length, present[:states], feed, conditional=False))
        rows = zip(course.rows, given.get("scan_output_axes", [0] * len(course.rows)), strict=False)
        return course.trips, [*course.carried, *(_stacked(row, axis, length) for row, axis in rows)]

    def _course(self, loop: _Repetition) -> _Course:
        fed = list(map(_shape_of, loop.carried))
        any_trip = Trips(loop.body, self.walk(loop.body, loop.feed(None, fed)), loop.most)
        goes_on, carried, rows = _parts(loop, any_trip)
        finals = list(map(_steady, fed, carried))
        alike = not (any_trip.resolved.unknown or any_trip.resolved.bounded) and finals == fed
        if not (alike and goes_on) and loop.most != 0 and (course := self._follow(loop, unconditional=bool(goes_on))):
            return course
        return _Course([any_trip], finals, rows, loop.most, exact=bool(goes_on))

    def _follow(self, loop: _Repetition, *, unconditional: bool) -> _Course | None:
        """Trip by trip. None if the data decides how many there are, or if they are too many to follow."""
        trips: list[Trips] = []
        carried, done, exact = loop.carried, 0, True
        while self.may_follow():
            trip, before = Trips(loop.body, self.walk(loop.body, loop.feed(done, carried))), carried
            goes_on, carried, rows = _parts(loop, trip)
            if trip.resolved.unknown or (loop.most is None and (goes_on is None or unconditional)):
                return None
            repeated, more = bool(trips) and _same_shapes(trips[-1].resolved, trip.resolved), 1
            left = (loop.most or 0) - done
            if repeated and (unconditional or goes_on is None) and carried == before and left > _FEW_TRIPS:
                more = left - 1
            trips.append(trip._replace(repeats=more + ((trips.pop().repeats or 0) if repeated else 0)))
            done += more
            if goes_on == 0 or done == loop.most:
                return _Course(trips, carried if exact else list(map(_shape_of, carried)), rows, done, exact)
            exact = exact and goes_on is not None
        return None


def _scalar(info: Info | None) -> int | None:
    values = info and info.values
    return None if values is None else int(values.item())


def _shape_of(info: Info) -> Info:
    return info._replace(data=None)


def _results(trips: Trips) -> list[Info]:
    return [trips.resolved.info.get(value, Info()) for value in trips.body.outputs]


def _parts(loop: _Repetition, trip: Trips) -> tuple[int | None, list[Info], list[Info]]:
    """A trip's results: whether another follows, if that is known; the carried values; and the rows to stack."""
    condition, *results = _results(trip) if loop.conditional else [_TRUE, *_results(trip)]
    return _scalar(condition), results[: len(loop.carried)], results[len(loop.carried) :]


def _same_shapes(one: Resolved, other: Resolved) -> bool:
    return one.info.keys() == other.info.keys() and all(
        info.shape == other.info[value].shape for value, info in one.info.items()
    )


def _steady(before: Info, after: Info) -> Info:
    """A carried value after any number of trips: an axis that one trip changes is open."""
    if before.items != after.items or before.shape is None or len(before.shape) != len(after.shape or ()):
        return Info(after.dtype)
    pairs = zip(before.shape, after.shape or (), strict=True)
    return Info(after.dtype, tuple(old if old == new else OPEN for old, new in pairs), items=after.items)


def _row(info: Info, axis: int, index: int | None) -> Info:
    shape = list(info.shape or ())
    del shape[axis]
    row, values = Info(info.dtype, tuple(shape)), info.values
    return row if index is None or values is None else holding(row, np.take(values, index, axis))


def _stacked(row: Info, axis: int, length: int | None) -> Info:
    if row.shape is None:
        return Info(row.dtype)
    axis %= len(row.shape) + 1
    return Info(row.dtype, (*row.shape[:axis], OPEN if length is None else length, *row.shape[axis:]))
