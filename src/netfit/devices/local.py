"""This machine's own cards, as NVIDIA's driver reports them through NVML. Tested against a mock, not yet on a GPU."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from netfit.devices.catalogue import matching_cards
from netfit.devices.device import Device
from netfit.errors import SettingError

_ASK_CUDA = """
import ctypes, sys, uuid
cuda, device, name = ctypes.CDLL(sys.argv[1]), ctypes.c_int(), ctypes.create_string_buffer(16)
if not (cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0) or cuda.cuDeviceGetUuid(name, device)):
    print(f"GPU-{uuid.UUID(bytes=name.raw)}", end="")
"""


@contextlib.contextmanager
def nvml_session(what: str, remedy: str) -> Iterator[ModuleType]:
    """The pynvml module, started. Its failures become a refusal of `what`."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise SettingError(f"{what}: no NVIDIA driver and card answered on this machine ({error}); {remedy}") from error
    try:
        yield pynvml
    except pynvml.NVMLError as error:
        raise SettingError(
            f"{what}: the card refused a query ({error}), as cards do that are in MIG mode or share the host's "
            f"memory; {remedy}"
        ) from error
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def local_device(name: str, index: int | None = None) -> Device:
    """The card that nvidia-smi numbers `index`, or else the first that CUDA would see, with what is in use now."""
    with nvml_session(f"device {name}", "name a card from `netfit devices`, or give a profile file") as nvml:
        return describe(nvml, _handle(nvml, name, index), name)


def describe(nvml: ModuleType, handle: Any, name: str) -> Device:
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        usable = memory.total - memory.reserved
    except nvml.NVMLError:  # Drivers before 510 lack this call; their total already leaves out their own share.
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        usable = memory.total
    description = nvml.nvmlDeviceGetName(handle)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Device(
        name,
        "cuda",
        memory=usable,
        compute_capability=(major, minor),
        description=description,
        in_use=max(usable - memory.free, 0),
        multiprocessors=next((card.multiprocessors for card in matching_cards(description)), None),
    )


def card_handles(nvml: ModuleType) -> tuple[dict[int, Any], dict[int, str]]:
    """By nvidia-smi's numbers: the cards that can be asked, and why each of the others cannot."""
    handles, refusals = {}, {}
    for number in range(nvml.nvmlDeviceGetCount()):
        try:
            handles[number] = nvml.nvmlDeviceGetHandleByIndex(number)
        except nvml.NVMLError as error:
            refusals[number] = str(error)
    return handles, refusals


def _handle(nvml: ModuleType, name: str, index: int | None) -> Any:
    count = nvml.nvmlDeviceGetCount()
    if not count:
        raise SettingError(f"device {name}: the NVIDIA driver found no card; name one from `netfit devices`")
    choices = "local:0" if count == 1 else f"local:0 to local:{count - 1}"
    if index is not None:
        if index >= count:
            raise SettingError(f"device {name}: this machine has no such card; use {choices}")
        return nvml.nvmlDeviceGetHandleByIndex(index)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    # NVML numbers cards by their place on the bus. By default CUDA puts the fastest first, by a rule of its own.
    if first.isdigit() and count > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        first = _first_cuda_uuid() or first
    if first in map(str, range(count)):
        return nvml.nvmlDeviceGetHandleByIndex(int(first))
    for handle in card_handles(nvml)[0].values() if first.startswith("GPU-") else ():
        with contextlib.suppress(nvml.NVMLError):
            if nvml.nvmlDeviceGetUUID(handle).startswith(first):
                return handle
    raise SettingError(f"device {name}: CUDA_VISIBLE_DEVICES names no whole card here; unset it, or use {choices}")


def _first_cuda_uuid() -> str | None:
    """CUDA's device 0, or None where CUDA does not start and so has no order.

    Another process asks, since one that has started CUDA can neither fork nor change which cards it sees.
    """
    library = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
    return (
        subprocess.run([sys.executable, "-I", "-c", _ASK_CUDA, library], capture_output=True, text=True).stdout or None
    )
