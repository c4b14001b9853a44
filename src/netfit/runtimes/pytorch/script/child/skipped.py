"""Puts in the trace what the skipped steps of a loop would have kept, from the last two that were run."""

from __future__ import annotations

from collections.abc import Sequence

from netfit.memory import Buffer
from netfit.memory.trace import LIVE, Alloc, Free
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.script.child.history import Step
from netfit.runtimes.pytorch.tracing.ledger import Ledger, Origin
from netfit.units import KIB, MIB, round_up

_CARD_BLOCK = 512
_GROWTH = 512 * KIB
"""From one written step to the next, a tensor grows by about this much: a quarter of the step between segments."""
_MOST_EVENTS = 40_000
_SMALL = MIB
"""A step before the last leaves out its temporary tensors up to this size."""


def _origin(buffer: Buffer) -> Origin:
    return Origin(buffer.category, buffer.layer, buffer.stream, buffer.site)


def keep_as_before(ledger: Ledger, kept: Sequence[Buffer], steps: int, *, on_card: bool) -> None:
    """Each of `steps` keeps what one kept, and all of it goes when that does."""
    keep_with(ledger, kept, steps * sum(round_up(each.size, _CARD_BLOCK if on_card else 1) for each in kept))


def keep_with(ledger: Ledger, kept: Sequence[Buffer], size: int) -> None:
    """Hold `size` more for as long as the largest of `kept`."""
    largest = max(kept, key=lambda each: each.size)
    ledger.free_with(largest, ledger.allocate(size, _origin(largest)._replace(layer=None), TensorRole.SKIPPED))


def keep_growing(ledger: Ledger, before: Step, last: Step, steps: int) -> None:
    """Tensors that each step makes anew, a little larger, go on growing for `steps`.

    Enough steps are written out for the allocator to see them grow, which is what fragments it.
    """
    gains = {new: max(new.size - old.size, 0) for old, new in zip(before.buffers, last.buffers, strict=True)}
    remade = {new for old, new in zip(before.buffers, last.buffers, strict=True) if old.end != LIVE == new.end}
    entries = {entry.buffer: entry for entry in ledger.entries.values() if entry.buffer in remade}
    large = {each for each, gain in gains.items() if each.end != LIVE and each.size + gain * steps > _SMALL}
    written = large | entries.keys()
    changes = [event for event in last.events if isinstance(event, Alloc | Free) and event.buffer in written]
    passing = {each for each in gains if each.end != LIVE} | written
    every = [event for event in last.events if isinstance(event, Alloc | Free) and event.buffer in passing]
    most = max((gain for buffer, gain in gains.items() if buffer in entries), default=0) * steps
    count = max(min(most // _GROWTH, _MOST_EVENTS // max(len(changes), 1), steps), min(steps, 2))
    for ahead in sorted({steps - 1, *(steps * index // count for index in range(1, count + 1))} - {0}):
        made: dict[Buffer, Buffer] = {}
        for event in every if ahead == steps else changes:
            like, size = event.buffer, event.buffer.size + gains[event.buffer] * ahead
            if like in entries:
                ledger.charge(entries[like], size, _origin(like), like.role or like.label)
            elif isinstance(event, Alloc):
                made[like] = ledger.allocate(size, _origin(like), like.role or like.label)
            else:
                ledger.trace.free(made[like])
