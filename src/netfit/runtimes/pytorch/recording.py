"""What a driver leaves behind: plain data, which needs no PyTorch to read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from netfit.memory import Category, Phase, Trace
from netfit.runtimes import Layer
from netfit.runtimes.pytorch.pressure import Capacities, find_capacities
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.shapes import Shape


@dataclass(slots=True)
class Visit:
    """What was seen of one submodule."""

    name: str
    kind: str
    is_leaf: bool
    order: int | None = None
    """Its place among first calls; None if it was never called."""
    shape: Shape | None = None
    output_bytes: int = 0
    parameters: int = 0
    flops: int = 0
    """Of its own operators in one forward pass, for the whole batch."""
    changes_input: bool = False

    @property
    def title(self) -> str:
        return f"{self.name} ({self.kind})" if self.name else self.kind


@dataclass(frozen=True)
class Recording:
    trace: Trace
    """On a GPU the context in it is a stand-in: see `resident.with_context`."""
    layers: Sequence[Layer]
    visits: Sequence[Visit]
    """Every submodule, including those that are not among the layers."""
    first_backward: int | None
    unused: dict[str, int]
    """Bytes of each parameter that wants a gradient and gets none."""
    assumptions: Sequence[str]
    is_for_one_card: bool = False
    """The program asked about the card, so it may run otherwise on another of the same generation."""

    @cached_property
    def capacities(self) -> Capacities:
        """Of the CUDA cache. They take a search, which every card that shares the recording is spared."""
        return find_capacities(self.trace)

    @property
    def kept_bytes(self) -> int:
        """Activations that the first step leaves to the second."""
        moment = self.trace.phase_span(Phase.STEADY).start
        kept = (each for each in self.trace.buffers if each.start < moment <= each.end)
        return sum(b.size for b in kept if b.category is Category.ACTIVATIONS and b.role is not TensorRole.INPUT)


def number_layers(visits: Sequence[Visit], trace: Trace, batch: int) -> list[Layer]:
    """The leaves that ran and whatever else owns memory, in the order of their first calls. Buffers are renumbered."""
    owners = {buffer.layer for buffer in trace.buffers}
    kept = [i for i, visit in enumerate(visits) if i in owners or (visit.is_leaf and visit.order is not None)]
    kept.sort(key=lambda i: (visits[i].order is None, visits[i].order))
    positions: dict[int | None, int] = {layer: position for position, layer in enumerate(kept)}
    for buffer in trace.buffers:
        buffer.layer = positions.get(buffer.layer)
    rows = (visits[layer] for layer in kept)
    return [Layer(row.name or row.kind, row.kind, row.shape, row.parameters, row.flops // batch) for row in rows]
