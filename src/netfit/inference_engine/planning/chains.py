"""Chains: consecutive operators that advance together, a band of rows at a time.

After step s an operator has made `s * rate + lead` rows. Leads are worked back from the chain's end, so that every row
is there when it is read. A tensor that only the chain uses is then a ring of the rows still needed, and no row is
computed twice.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from netfit.inference_engine.graph.operators import Operator, Reach
from netfit.inference_engine.planning.storage import Storage, Storages

LONGEST = 64
"""Operators in one chain; it keeps planning linear in the network's length."""


class Pace(NamedTuple):
    rate: int
    lead: int = 0

    def rows(self, step: int, height: int) -> tuple[int, int]:
        """The rows made in one step."""
        done = step * self.rate + self.lead
        return min(max(done - self.rate, 0), height), min(max(done, 0), height)


class Link(NamedTuple):
    """An operator at the front of a chain."""

    position: int
    pace: Pace
    ring: tuple[Storage, int] | None
    """The storage that this operator opens and that only the chain uses, with the rows to keep."""
    held_bytes: int
    """Of all tensors, while the chain that starts here runs."""


@dataclass(slots=True)
class _Traffic:
    """What the chain's later operators do to a storage, in rows at step 0."""

    rate: int
    needed: float = -math.inf
    oldest: float = math.inf
    written: float = -math.inf


def links(operators: Sequence[Operator], storages: Storages, last: int, rate: int) -> Iterator[Link]:
    """Grow a chain backwards from the operator `last`, which makes `rate` rows a step, for as long as it can."""
    chain = _Chain(storages)
    held = storages.live[last]
    for position in range(last, max(last - LONGEST, -1), -1):
        op = operators[position]
        reaches = op.reaches()
        if reaches is None or not op.subject.is_image:
            return
        scale = 2.0 ** round(math.log2(max(op.subject.extent.height, 1) / max(operators[last].subject.extent[1], 1)))
        pace = chain.prepend(op, reaches, math.ceil(rate * scale))
        if pace is None:
            return
        held += sum(storage.size() for storage in storages.ending[position]) if position < last else 0
        target = storages.of[op.subject] if op.outputs else None
        ring = (target, chain.kept(target)) if target and target.first == position and target.last <= last else None
        held -= ring[0].size() - ring[0].size(ring[1]) if ring else 0
        yield Link(position, pace, ring, held)


class _Chain:
    def __init__(self, storages: Storages) -> None:
        self.storages = storages
        self.traffic: dict[Storage, _Traffic] = {}
        self.whole: set[Storage] = set()
        """Storages that must be complete before the chain starts."""

    def kept(self, storage: Storage) -> int:
        traffic = self.traffic[storage]
        return min(int(traffic.written - traffic.oldest), storage.extent.height)

    def prepend(self, op: Operator, reaches: Sequence[Reach | None], rate: int) -> Pace | None:
        """The operator's pace, which is `rate` if nothing later in the chain sets it; None if it cannot join."""
        target = self.storages.of[op.subject] if op.outputs else None
        if target in self.whole:
            return None
        lead = 0
        if target in self.traffic:
            rate, lead = self.traffic[target].rate, int(self.traffic[target].needed)
        sources = [(self.storages.of[x], reach) for x, reach in zip(op.inputs, reaches, strict=True) if not x.source]
        for source, reach in sources:
            # Rows that a later operator overwrites must have been read by then.
            if reach and source in self.traffic and self.traffic[source].written > reach.first(lead):
                lead = math.ceil((self.traffic[source].written * reach.up + reach.before) / reach.stride)
        pace = Pace(rate, lead)
        if target:
            self._note(target, rate, lead, lead - rate)
            self.traffic[target].written = max(self.traffic[target].written, lead)
        return pace if all(self._read(source, reach, pace) for source, reach in sources) else None

    def _read(self, source: Storage, reach: Reach | None, pace: Pace) -> bool:
        known = self.traffic.get(source)
        rate, rest = divmod(pace.rate * reach.stride, reach.up) if reach else (0, 0)
        if reach and not rest and (known is None or known.rate == rate):
            self._note(source, rate, reach.stop(pace.lead), reach.first(pace.lead - pace.rate))
            return True
        self.whole.add(source)
        return known is None or known.written == -math.inf

    def _note(self, storage: Storage, rate: int, needed: int, oldest: int) -> None:
        traffic = self.traffic.setdefault(storage, _Traffic(rate))
        traffic.needed, traffic.oldest = max(traffic.needed, needed), min(traffic.oldest, oldest)
