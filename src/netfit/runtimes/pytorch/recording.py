"""What a driver leaves behind: plain data, which needs no PyTorch to read."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from netfit.devices import Device
from netfit.devices.context import Stack, context_cost
from netfit.memory import Category, Phase, Trace
from netfit.memory.cuda_cache import CudaCacheConfig
from netfit.memory.trace import Alloc
from netfit.runtimes import Layer, Replay
from netfit.runtimes.pytorch.pressure import Capacities, find_capacities, least_needed
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.shapes import Shape

_EXACT = ("weights, gradients and optimizer state", "the size and lifetime of each tensor")
_MODELLED_ON_GPU = ("the CUDA context", "CUDA's choice of kernels", "cuDNN workspaces", "the allocator's cache")
_MODELLED_ON_CPU = ("PyTorch's own code and data", "convolution scratch", "holes in the heap")

_GPU_TOLERANCE = (0.05, 0.05)
"""Other versions of PyTorch and cuDNN order some allocations differently, and so cut the cache differently."""
_CPU_TOLERANCE = (0.15, 0.25)
"""One program's resident size varies by this much from run to run."""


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
    """On a GPU the context in it is a stand-in: see `as_replay`."""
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
    def is_cached(self) -> bool:
        """Whether its tensors come from CUDA's caching allocator."""
        return isinstance(self.trace.pool.allocator, CudaCacheConfig)

    @property
    def has_tensors(self) -> bool:
        return any(each.category is not Category.OVERHEAD for each in self.trace.buffers)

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


def as_replay(recording: Recording, device: Device) -> Replay:
    """What a recording means on one device."""
    on_gpu = device.is_gpu
    return Replay(
        _with_context(recording.trace, device) if on_gpu else recording.trace,
        recording.layers,
        sum(layer.parameters for layer in recording.layers),
        exact=_EXACT,
        modelled=_MODELLED_ON_GPU if on_gpu else _MODELLED_ON_CPU,
        warnings=recording.assumptions,
        tolerance=_GPU_TOLERANCE if on_gpu else _CPU_TOLERANCE,
        least=(lambda timeline: least_needed(recording.capacities, timeline)) if on_gpu else None,
        reads_free_memory=recording.is_for_one_card,
    )


def _with_context(trace: Trace, card: Device) -> Trace:
    """A GPU's trace with one card's context in it. The other buffers are shared."""
    cost, own = context_cost(card, Stack.PYTORCH), copy.copy(trace)
    context = replace(trace.baseline[0], size=cost.likely, low=cost.low, high=cost.high)
    own.events, own.buffers = [Alloc(context), *trace.events[1:]], [context, *trace.buffers[1:]]
    own.baseline = [context, *trace.baseline[1:]]
    own.live_bytes += cost.likely
    return own
