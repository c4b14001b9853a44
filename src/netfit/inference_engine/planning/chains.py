"""Chains: consecutive operators that advance together, a band of rows at a time.

After step s an operator has made `s * rate + lead` rows. Leads are worked back from the chain's end, so that every row
is there when it is read. A tensor that only the chain uses is then a ring of the rows still needed, and no row is
computed twice.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from netfit.inference_engine.graph.operators import Operator
from netfit.inference_engine.planning.storage import Storage, Storages
from netfit.tiling.analysis import Dependency

LONGEST = 64
"""Operators in one chain; it keeps planning linear in the network's length."""


class RowSchedule(NamedTuple):
    rate: int
    lead: int = 0

    def rows(self, step: int, height: int) -> tuple[int, int]:
        """The rows made in one step."""
        done = step * self.rate + self.lead
        return min(max(done - self.rate, 0), height), min(max(done, 0), height)


class ChainLink(NamedTuple):
    """An operator at the front of a chain."""

    position: int
    schedule: RowSchedule
    ring: tuple[Storage, int] | None
    """The storage that this operator opens and that only the chain uses, with the rows to keep."""


@dataclass(slots=True)
class _RowUse:
    """What the chain's later operators do to a storage, in rows at step 0."""

    rate: int
    needed: float = -math.inf
    oldest: float = math.inf
    written: float = -math.inf


class Floors:
    """What a chain holds beside its rings, which does not depend on its rate."""

    def __init__(self, operators: Sequence[Operator], storages: Storages) -> None:
        self._live = storages.live
        self._ending = [sum(storage.size() for storage in each) for each in storages.ending]
        targets = (storages.of[op.primary] if op.outputs else None for op in operators)
        self._opened = [(x.last, x.size()) if x and x.first == at else (0, 0) for at, x in enumerate(targets)]
        joins = (op.row_dependencies is not None for op in operators)
        self._earliest = list(accumulate((0 if each else at + 1 for at, each in enumerate(joins)), max))

    def __call__(self, last: int) -> Iterator[tuple[int, int]]:
        """The first operator and the floor of each chain to `last` that may save memory, from the shortest on."""
        live, ending = self._live, self._ending
        held, unbanded = live[last] - ending[last], 0
        for position in range(last, max(last - LONGEST, self._earliest[last] - 1), -1):
            held += ending[position]
            if live[position] > unbanded:
                unbanded = live[position]
            end, size = self._opened[position]
            if size and end <= last:
                held -= size
                if held < unbanded:
                    yield position, held


def links(
    operators: Sequence[Operator], storages: Storages, last: int, rate: int, first: int = 0
) -> Iterator[ChainLink]:
    """Grow a chain backwards from the operator `last`, which makes `rate` rows a step, as far as `first` if it can."""
    chain = _Chain(storages)
    for position in range(last, max(last - LONGEST, first - 1), -1):
        op = operators[position]
        row_dependencies = op.row_dependencies
        if row_dependencies is None:
            return
        scale = 2.0 ** round(math.log2(max(op.primary.extent.height, 1) / max(operators[last].primary.extent[1], 1)))
        schedule = chain.prepend(op, row_dependencies, math.ceil(rate * scale))
        if schedule is None:
            return
        target = storages.of[op.primary] if op.outputs else None
        ring = (target, chain.kept(target)) if target and target.first == position and target.last <= last else None
        yield ChainLink(position, schedule, ring)


class _Chain:
    def __init__(self, storages: Storages) -> None:
        self.storages = storages
        self.uses: dict[Storage, _RowUse] = {}
        self.whole: set[Storage] = set()
        """Storages that must be complete before the chain starts."""

    def kept(self, storage: Storage) -> int:
        use = self.uses[storage]
        return min(int(use.written - use.oldest), storage.extent.height)

    def prepend(self, op: Operator, row_dependencies: Sequence[Dependency | None], rate: int) -> RowSchedule | None:
        """The operator's schedule, which is `rate` if nothing later in the chain sets it; None if it cannot join."""
        target = self.storages.of[op.primary] if op.outputs else None
        if target in self.whole:
            return None
        lead = 0
        if target in self.uses:
            rate, lead = self.uses[target].rate, int(self.uses[target].needed)
        sources = [
            (self.storages.of[x], dependency)
            for x, dependency in zip(op.inputs, row_dependencies, strict=True)
            if not x.source
        ]
        for source, dependency in sources:
            # Rows that a later operator overwrites must have been read by then.
            if dependency and source in self.uses and self.uses[source].written > dependency.first(lead):
                lead = math.ceil((self.uses[source].written * dependency.up + dependency.before) / dependency.stride)
        schedule = RowSchedule(rate, lead)
        if target:
            self._note(target, rate, lead, lead - rate)
            self.uses[target].written = max(self.uses[target].written, lead)
        return schedule if all(self._read(source, dependency, schedule) for source, dependency in sources) else None

    def _read(self, source: Storage, dependency: Dependency | None, schedule: RowSchedule) -> bool:
        known = self.uses.get(source)
        rate, rest = divmod(schedule.rate * dependency.stride, dependency.up) if dependency else (0, 0)
        if dependency and not rest and (known is None or known.rate == rate):
            self._note(source, rate, dependency.stop(schedule.lead), dependency.first(schedule.lead - schedule.rate))
            return True
        self.whole.add(source)
        return known is None or known.written == -math.inf

    def _note(self, storage: Storage, rate: int, needed: int, oldest: int) -> None:
        use = self.uses.setdefault(storage, _RowUse(rate))
        use.needed, use.oldest = max(use.needed, needed), min(use.oldest, oldest)
