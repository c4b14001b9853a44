"""Which tensors share memory: results written over their inputs, and concatenations written in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from netfit.inference_engine.graph.operators import Concat, Convolution, Operator
from netfit.inference_engine.graph.tensors import Extent, Tensor


@dataclass(eq=False, slots=True)
class Storage:
    """Memory for one or more tensors, from the operator `first` through the operator `last`."""

    extent: Extent
    item_bytes: int
    first: int
    last: int = 0
    channels: dict[Tensor, int] = field(default_factory=dict)
    """The channel at which each of its tensors starts."""
    current: list[Tensor] = field(default_factory=list)
    """While tensors are being placed, those of its own that may still be needed."""

    def size(self, rows: int | None = None) -> int:
        """Bytes, if only that many rows of each sample are kept."""
        samples, height, width, channels = self.extent
        return samples * (height if rows is None else rows) * width * channels * self.item_bytes


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.is_image, tensor.row_axis


class Storages:
    def __init__(self, operators: Sequence[Operator]) -> None:
        self.of: dict[Tensor, Storage] = {}
        self._last_use = {tensor: index for index, op in enumerate(operators) for tensor in (*op.outputs, *op.inputs)}
        self._adopted: set[tuple[Concat, int]] = set()
        for index, op in enumerate(operators):
            self._place(op, index)
        self.all = list(dict.fromkeys(self.of.values()))
        self.ending: list[list[Storage]] = [[] for _ in operators]
        changes = [0] * (len(operators) + 1)
        for storage in self.all:
            storage.last = max(map(self._last_use.__getitem__, storage.channels))
            self.ending[storage.last].append(storage)
            changes[storage.first] += storage.size()
            changes[storage.last + 1] -= storage.size()
        self.live = list(accumulate(changes[:-1]))
        """Bytes held at each operator when nothing runs in bands."""

    def in_place(self, op: Concat) -> list[bool]:
        """For each input, whether it already lies where the result needs it."""
        return [(op, place) in self._adopted for place in range(len(op.inputs))]

    def _place(self, op: Operator, index: int) -> None:
        overwritten = next((tensor for tensor in op.may_overwrite() if self._is_dead(tensor, op, index)), None)
        for tensor in op.outputs:
            storage = self.of[overwritten] if overwritten else Storage(tensor.extent, tensor.dtype.itemsize, index)
            storage.channels[tensor] = storage.channels[overwritten] if overwritten else 0
            storage.current = [*(each for each in storage.current if self._last_use[each] > index), tensor]
            self.of[tensor] = storage
        if isinstance(op, Concat) and op.across_channels and op.primary.is_image:
            self._adopt_inputs(op)

    def _is_dead(self, tensor: Tensor, op: Operator, index: int) -> bool:
        """Whether nothing needs the tensor's bytes, but `op` and then only at the place that it is writing."""
        if tensor not in self.of or _form(tensor) != _form(op.primary):
            return False
        starts = self.of[tensor].channels
        low, high = starts[tensor], starts[tensor] + tensor.extent.channels
        if isinstance(op, Convolution) and op.inputs[0] is tensor:
            return False
        needed = (other for other in self.of[tensor].current if other is not tensor and self._last_use[other] >= index)
        overlapped = any(starts[other] < high and low < starts[other] + other.extent.channels for other in needed)
        return self._last_use[tensor] == index and not overlapped

    def _adopt_inputs(self, op: Concat) -> None:
        """Move each input that fills its own storage into the result's, so that its maker writes it there."""
        whole = self.of[op.primary]
        starts = accumulate((tensor.extent.channels for tensor in op.inputs), initial=0)
        for place, (tensor, start) in enumerate(zip(op.inputs, starts, strict=False)):
            part = self.of.get(tensor)
            if part is not None and part is not whole and part.extent == tensor.extent:
                whole.channels |= {member: start + channel for member, channel in part.channels.items()}
                self._adopted.add((op, place))
                whole.current += part.current
                whole.first = min(whole.first, part.first)
                self.of |= dict.fromkeys(part.channels, whole)
