"""GPU memory of given processes, through NVML. Tested against a mock, not yet on a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from types import ModuleType

from netfit.devices.local import card_handles, nvml_session
from netfit.errors import SettingError

_HOST_ONLY = "only the host was measured"


class Gpus:
    """Every card that the driver has. One that refuses a query is left out, and `notes` names it.

    By nvml.h, a card in MIG mode lists its processes only to a privileged caller, and WDDM gives no sizes.
    """

    def __init__(self, nvml: ModuleType | None) -> None:
        self._nvml = nvml
        self._handles, self._refusals = card_handles(nvml) if nvml else ({}, {})
        self.has_cards = bool(self._handles or self._refusals)
        self._found_ours = self._found_others = self._answered = False

    @property
    def complete(self) -> bool:
        """Whether the figures can be trusted: every card answered, and the processes were found on one."""
        return self._found_ours and not self._refusals

    def used(self, pids: Collection[int]) -> int | None:
        """What nvidia-smi lists for these processes, summed over the cards; None if no card answers."""
        sizes = [size for card in self._handles if (size := self._used_on(card, pids)) is not None]
        self._answered |= bool(sizes)
        return sum(sizes) if sizes else None

    def notes(self) -> Iterator[str]:
        if not self.has_cards:
            yield f"No NVIDIA GPU driver answered with a card, so {_HOST_ONLY}."
        outcome = "the GPU figures are a lower bound" if self._answered else _HOST_ONLY
        for card, cause in sorted(self._refusals.items()):
            yield f"GPU {card} did not say what its processes use ({cause}), so {outcome}."
        if self._answered and not self._found_ours:
            seen = (
                "The GPU is in use, but under none of these ids" if self._found_others else "The GPU listed no process"
            )
            yield (
                f"{seen}. If the program did use it, the figure of 0 is wrong: in a container the driver hides "
                "processes or lists the host's ids, so start the container with --pid=host."
            )

    def _used_on(self, card: int, pids: Collection[int]) -> int | None:
        nvml, handle = self._nvml, self._handles[card]
        assert nvml is not None
        try:
            listed = list(nvml.nvmlDeviceGetComputeRunningProcesses(handle))
        except nvml.NVMLError as error:
            self._refusals[card] = str(error)
            return None
        self._found_others |= any(process.pid not in pids for process in listed)
        with contextlib.suppress(nvml.NVMLError):  # CUDA and OpenCL programs are all in the first list.
            listed += nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
        sizes = {process.pid: process.usedGpuMemory for process in listed if process.pid in pids}
        if None in sizes.values():
            self._refusals[card] = "this driver gives no sizes, as under WDDM"
            return None
        self._found_ours |= bool(sizes)
        return sum(sizes.values())


@contextlib.contextmanager
def open_gpus() -> Iterator[Gpus]:
    with contextlib.ExitStack() as stack:
        try:
            with contextlib.ExitStack() as attempt:
                gpus = Gpus(attempt.enter_context(nvml_session("GPU", _HOST_ONLY)))
                stack.push(attempt.pop_all())
        except SettingError:
            gpus = Gpus(None)
        yield gpus
