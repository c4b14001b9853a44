"""Caffe's blobs: two buffers each, allocated on the host or the GPU when first touched and then kept."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from netfit.bounds import Bounded
from netfit.devices import Device
from netfit.devices.context import Stack, context_cost, cudnn_handle_cost
from netfit.devices.driver import page_tails
from netfit.memory import HOST, HOST_OUTSIDE, MAIN, OUTSIDE, Buffer, Category, Role, Trace
from netfit.memory.trace import LIVE
from netfit.units import MIB

ELEMENT_BYTES = 4

# `caffe train` held 17 to 23 MiB above its blobs (conda-forge's CPU build with OpenBLAS on one thread, x86-64 Linux).
_PROGRAM = Bounded(20, 10, 30) * MIB


class BufferRole(Role):
    """The buffers that findings are about."""

    INPUT = "input"
    OUTPUT = "output"
    OUTPUT_GRADIENT = "output gradient"
    INPUT_COPY = "copy of the input"
    INPUT_COPY_GRADIENT = "copy of the input gradient"
    COLUMNS = "column buffer"
    POOLING_MASK = "pooling mask"
    DROPOUT_MASK = "dropout mask"
    PREFETCHED = "prefetched batch"
    HANDLES = "cuDNN handles"
    CUDNN_WORKSPACE = "cuDNN workspace"


_GRADIENT_ROLES: dict[str, BufferRole] = {
    BufferRole.OUTPUT: BufferRole.OUTPUT_GRADIENT,
    BufferRole.INPUT_COPY: BufferRole.INPUT_COPY_GRADIENT,
}


class Memory:
    """The trace, and the build and mode of Caffe that writes it."""

    def __init__(self, device: Device, cudnn: bool) -> None:
        self.trace = Trace()
        self.device, self.gpu, self.cudnn = device, device.is_gpu, cudnn
        self.host_pool = HOST if self.gpu else MAIN
        self.heap_pool = HOST_OUTSIDE if self.gpu else OUTSIDE
        """Host memory that belongs to no blob."""
        self.scratch_pool = MAIN
        """Where blobs that last for one call are counted."""
        self.handles: Counter[int | None] = Counter()
        """cuDNN handles, by layer."""
        if self.gpu:
            self.trace.add_baseline(context_cost(device, Stack.CUDNN if cudnn else Stack.CUDA), "CUDA context")
        else:
            self.trace.add_baseline(_PROGRAM, "the program")

    def allow_for_rounding(self) -> None:
        """The driver may round large buffers up to whole pages. A Titan X showed no sign of it, so it is not likely."""
        tails = page_tails(each.size for each in self.trace.buffers if each.pool == MAIN and each.end == LIVE)
        self.trace.alloc(Bounded(0, 0, tails), Category.SLACK, None, "driver rounding", OUTSIDE)

    def add_handles(self, count: int, layer: int | None) -> None:
        """The context's cost already covers the first handle."""
        cost = cudnn_handle_cost(self.device) * (count if self.handles else count - 1)
        self.trace.alloc(cost, Category.OVERHEAD, layer, BufferRole.HANDLES, OUTSIDE)
        self.handles[layer] += count

    def add_workspace(self, size: int | Bounded, layer: int | None) -> None:
        self.trace.alloc(size, Category.WORKSPACE, layer, BufferRole.CUDNN_WORKSPACE)


@dataclass(slots=True, eq=False)
class SyncedMemory:
    """A buffer with a copy on the host and one on the GPU, each made at first use (syncedmem.cpp to_cpu, to_gpu)."""

    memory: Memory
    size: int
    category: Category
    layer: int | None
    label: str
    users: int = 1
    on_host: Buffer | None = None
    on_gpu: Buffer | None = None

    def touch(self) -> None:
        """Use it wherever Caffe computes."""
        if not self.memory.gpu:
            self.touch_host()
        elif self.on_gpu is None and self.size:
            self.on_gpu = self.memory.trace.alloc(self.size, self.category, self.layer, self.label)

    def touch_host(self) -> None:
        if self.on_host is None and self.size:
            self.on_host = self.memory.trace.alloc(
                self.size, self.category, self.layer, self.label, self.memory.host_pool
            )

    def replaced_by(self, other: SyncedMemory) -> SyncedMemory:
        """Move one user over to `other`. The last to leave frees this one."""
        other.users += 1
        self.users -= 1
        if not self.users:
            for buffer in (self.on_host, self.on_gpu):
                if buffer is not None:
                    self.memory.trace.free(buffer)
        return other


class Blob:
    """Values and their gradients."""

    __slots__ = ("data", "diff")

    def __init__(self, memory: Memory, count: int, category: Category, layer: int | None, label: str) -> None:
        self.data = SyncedMemory(memory, ELEMENT_BYTES * count, category, layer, label)
        gradient = _GRADIENT_ROLES.get(label, f"{label} gradient")
        self.diff = SyncedMemory(memory, ELEMENT_BYTES * count, Category.GRADIENTS, layer, gradient)

    def share_data(self, other: Blob) -> None:
        self.data = self.data.replaced_by(other.data)

    def share_diff(self, other: Blob) -> None:
        self.diff = self.diff.replaced_by(other.diff)

    def share(self, other: Blob) -> None:
        self.share_data(other)
        self.share_diff(other)
