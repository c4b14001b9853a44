"""The device that a network runs on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from netfit.devices.profile import Profile


@dataclass(frozen=True, slots=True)
class Device:
    """The host, a particular card, or a kind of GPU."""

    name: str
    kind: Literal["cpu", "cuda", "opencl"]
    memory: int | None = None
    """Bytes that processes can use, their contexts included; None if no particular card is meant."""
    compute_capability: tuple[int, int] | None = None
    description: str = ""
    in_use: int = 0
    """Bytes already taken by the desktop and other processes."""
    context: int | None = None
    """The user's own figure for the context, in place of the modelled one."""
    multiprocessors: int | None = None
    memory_is_derived: bool = False
    """`memory` was worked out from the card's total size, for want of a report of what can be used."""
    profile: Profile | None = field(default=None, repr=False)
    """What `netfit calibrate` measured on this card, which takes the place of what is modelled."""
    note: str = field(default="", compare=False)
    """What an answer for this device should warn of."""

    @classmethod
    def from_profile(cls, name: str, profile: Profile) -> Device:
        capability = profile.compute_capability
        return cls(name, "cuda", profile.memory, capability, profile.card, profile=profile, note=profile.note or "")

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def available(self) -> int | None:
        """Bytes left for this process."""
        return None if self.memory is None else max(self.memory - self.in_use, 0)


CPU = Device("cpu", "cpu", description="the host's memory")
CUDA = Device("cuda", "cuda", description="a CUDA GPU, no particular card")
OPENCL = Device("opencl", "opencl", description="an OpenCL GPU, no particular card")
