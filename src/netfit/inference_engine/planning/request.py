"""What a plan is made for."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from netfit.devices.device import CPU, Device


class Algorithm(StrEnum):
    WINOGRAD_STORED = "winograd-stored"
    """F(4x4,3x3) with the filters kept transformed, at four times their size."""
    WINOGRAD = "winograd"
    """F(4x4,3x3) with the filters transformed as they are used."""
    IM2COL = "im2col"
    PACKED = "packed"
    """As im2col, by the compiled loops' own product, with the filters kept in the order in which it reads them."""
    DIRECT = "direct"
    """Tap by tap on the source where it lies, with no workspace."""
    CUDNN = "cudnn"


class Kernels(StrEnum):
    COMPILED = "compiled"
    NUMPY = "numpy"
    TORCH = "torch"


@dataclass(frozen=True)
class PlanRequest:
    """Each of the last five, if set, takes a choice away from the planner."""

    budget: int | None
    """Bytes that the engine may add; None for no limit."""
    kernels: Kernels
    threads: int
    device: Device = CPU
    may_shed_threads: bool = True
    """Whether a plan may use fewer threads, since each costs memory."""
    half: bool = False
    """Whether filters are stored as fp16."""
    reserve: int = 0
    """The least room to leave for the nodes whose sizes only a run shows."""
    algorithm: Algorithm | None = None
    storage: Literal["resident", "streamed"] | None = None
    workspace: int | None = None
    band: int | None = None
    """Rows of a chain's result at a time; 0 for no bands."""
    slice: int | None = None

    @property
    def workers(self) -> int:
        """Threads that each have a share of the workspace. Torch has threads of its own."""
        return 1 if self.kernels is Kernels.TORCH else self.threads

    @property
    def block_elements(self) -> int:
        """How many values an array kernel takes at a time: what a cache holds, or what hides a GPU's launches."""
        return 1 << 21 if self.device.is_gpu else 1 << 16
