"""What the If, Loop and Scan kernels allocate around the runs of their subgraphs.

The rules are those of core/providers/cpu/controlflow: if.cc (commit 01960e7), loop.cc and scan_utils.cc (commit
01c57a8). Tests compare them with the allocations of version 1.32.0, where no subgraph gets a memory pattern.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from netfit.memory import Category
from netfit.runtimes.ort.graph import Tensor
from netfit.runtimes.ort.planner import Plan, PlanStep
from netfit.runtimes.serving import shares

if TYPE_CHECKING:
    from netfit.runtimes.ort.running import Frame, Held

_SETTLED = 3
"""Trips after which a body that keeps nothing repeats itself: the first may make the outputs, and two swap buffers."""
_COUNTERS = (8, 1)  # A Loop's trip number and condition.
_MOST_TRIPS = (32, 8, 3, 2, 1)
"""Like trips that are replayed, by how deep the loop is nested. Beyond this, one stands for several."""


def run(frame: Frame, step: PlanStep) -> Iterator[None]:
    """Run the subgraphs of one of `frame`'s nodes."""
    return {"If": _if, "Loop": _loop, "Scan": _scan}[step.op.kind](frame, step)


def _if(frame: Frame, step: PlanStep) -> Iterator[None]:
    """A branch writes into the node's outputs. Where the data decides, one is replayed and then the other."""
    for plan, repeats in step.trips:
        written_to = zip(plan.outputs, step.op.outputs, strict=False)
        yield from frame.enter(plan, step, written_to, certain=repeats is not None).run_and_free()


def _loop(frame: Frame, step: PlanStep) -> Iterator[None]:
    """Every trip's results are kept, and copied into the outputs at the end; carried values last one more trip."""
    states = len(step.op.attributes["body"].inputs) - 2
    finals, stacked = step.op.outputs[:states], step.op.outputs[states:]
    unknown = stacked[0].shape[0] if stacked and stacked[0].shape else _SETTLED
    carried: list[Held] = []
    kept = [frame.take(size, step, Category.WORKSPACE, "scratch") for size in _COUNTERS]
    lasting: list[Tensor] = []
    for plan, stands_for in _trips(frame, step, unknown, settles=not stacked):
        trip = frame.enter(plan, step)
        yield from trip.run()
        lasting = [*(each for each in plan.outputs if each.made_by("SequenceInsert")), *plan.outputs[1 + states :]]
        rows = [trip.held.pop(tensor) for tensor in lasting if tensor in trip.held]
        frame.runner.give_back(carried)
        carried = list(trip.held.values())
        if stands_for > 1:
            rows += [frame.take(tensor.size * (stands_for - 1), step) for tensor in lasting]
        kept += rows
    last = step.trips[-1][0].outputs[1:]
    # A value that grows for as long as the data decides was replayed at its first size, not at its bound.
    grown = [final for final, own in zip(finals, last, strict=False) if final.size > own.size and own not in lasting]
    kept += [frame.take(final.size, step) for final in grown]
    for tensor in step.op.outputs:
        frame.provide(step, tensor)
    frame.runner.give_back([*carried, *kept])


def _scan(frame: Frame, step: PlanStep) -> Iterator[None]:
    """The body writes into slices of the outputs, and each state into two buffers in turn.

    An input that is scanned along another axis than the first is transposed first, and such an output at the end.
    """
    op, given = step.op, step.op.attributes
    states = len(given["body"].inputs) - given["num_scan_inputs"]
    length = sum(repeats or 0 for _, repeats in step.trips)
    transposed = _across(op.inputs[states:], given.get("scan_input_axes", ()))
    late = _across(op.outputs[states:], given.get("scan_output_axes", ()))
    copies = [*transposed, *op.outputs[:states] * min(length - 1, 2), *late]
    scratch = [frame.take(tensor.size, step, Category.WORKSPACE, "scratch") for tensor in copies]
    direct = [None if tensor in late else tensor for tensor in op.outputs]
    for plan, _ in _trips(frame, step, _SETTLED, settles=True):
        yield from frame.enter(plan, step, zip(plan.outputs, direct, strict=False)).run_and_free()
    for tensor in late:
        frame.provide(step, tensor)
    frame.runner.give_back(scratch)


def _across(tensors: Sequence[Tensor], axes: Sequence[int]) -> list[Tensor]:
    return [tensor for tensor, axis in zip(tensors, axes, strict=False) if axis]


def _trips(frame: Frame, step: PlanStep, unknown: int, *, settles: bool) -> Iterator[tuple[Plan, int]]:
    """The trips to replay, and how many each stands for. `unknown` is taken for an open count."""
    most = _MOST_TRIPS[min(frame.depth, len(_MOST_TRIPS) - 1)]
    most = min(most, _SETTLED) if settles else most
    for plan, repeats in step.trips:
        for share in shares(unknown if repeats is None else repeats, most):
            yield plan, share
