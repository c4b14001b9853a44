"""One call of an operator, on which a kernel's rule writes what the real kernel allocates, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from netfit.bounds import Bounded
from netfit.devices import Device
from netfit.devices.cudnn.sizes import generation
from netfit.formats.pytorch.internals import suggest_memory_format
from netfit.runtimes.pytorch.kernel_roles import KernelRole

Release: TypeAlias = tuple[int, int]
"""PyTorch's major and minor version."""

INSTALLED: Release = int(torch.__version__.split(".")[0]), int(torch.__version__.split(".")[1])


class KernelTarget(NamedTuple):
    """What decides a kernel's allocations, beside its arguments."""

    device: Device
    threads: int = 1
    release: Release = INSTALLED

    @property
    def capability(self) -> tuple[int, int]:
        """The card's compute capability. A GPU that is no particular card is taken to be a recent one."""
        return self.device.compute_capability or (generation(self.device), 0)


class Action(Enum):
    OUTPUT = auto()
    TAKE = auto()
    GIVE = auto()
    SEARCH = auto()
    """Only under `cudnn.benchmark`, and only the first time."""


class Move(NamedTuple):
    """One allocation or free inside a kernel."""

    action: Action
    slot: int
    """The position of an output, or the number of a scratch buffer."""
    size: int | Bounded = 0
    """Of scratch; or of an output, if its shape does not say."""
    role: KernelRole = KernelRole.COPY


class Call:
    """Outputs that a rule does not place come after its scratch, and scratch that it does not give back goes last."""

    def __init__(self, args: Sequence[Any], outputs: Sequence[Tensor | None], target: KernelTarget) -> None:
        self.args, self.outputs, self.target = args, outputs, target
        self._moves: list[Move] = []
        self._unplaced = [position for position, output in enumerate(outputs) if output is not None]
        self._taken: list[int] = []

    def take(self, size: int | Bounded, role: KernelRole = KernelRole.COPY) -> int:
        """Allocate scratch, and return its slot for `give`."""
        slot = len(self._moves)
        if size:
            self._moves.append(Move(Action.TAKE, slot, size, role))
            self._taken.append(slot)
        return slot if size else -1

    def give(self, *slots: int) -> None:
        for slot in slots:
            if slot in self._taken:
                self._taken.remove(slot)
                self._moves.append(Move(Action.GIVE, slot))

    def briefly(self, size: int | Bounded, role: KernelRole) -> None:
        self.give(self.take(size, role))

    def search(self, size: Bounded) -> None:
        self._moves.append(Move(Action.SEARCH, len(self._moves), size))

    def output(self, *positions: int, size: int = 0) -> None:
        """Allocate these outputs now, or all that are left; with a `size`, in storage larger than their elements."""
        for position in positions or list(self._unplaced):
            if position in self._unplaced:
                self._unplaced.remove(position)
                self._moves.append(Move(Action.OUTPUT, position, size))

    def contiguous(self, tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> int:
        """`tensor.contiguous(layout)`, which copies unless the tensor is laid out so already."""
        return self.take(0 if tensor.is_contiguous(memory_format=layout) else tensor.nbytes)

    def moves(self) -> tuple[Move, ...]:
        self.output()
        self.give(*reversed(self._taken))
        return tuple(self._moves)


Rule: TypeAlias = Callable[[Call], None]


def layout_of(*tensors: Tensor) -> torch.memory_format:
    """Channels-last if any of the tensors looks so, as in ConvUtils.h's `cudnn_conv_suggest_memory_format`."""
    layouts: list[torch.memory_format] = [suggest_memory_format(tensor) for tensor in tensors]
    return next((layout for layout in layouts if layout != torch.contiguous_format), torch.contiguous_format)
