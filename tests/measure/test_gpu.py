import os
import sys
from types import SimpleNamespace

import pynvml
import pytest

from netfit import measure
from netfit.devices import local
from netfit.devices.lookup import find_device
from netfit.errors import SettingError
from netfit.units import MIB
from tests.devices.stand_ins import mock_nvml, nvml_card


class DriverError(Exception):
    pass


@pytest.fixture
def cards(monkeypatch):
    """Two mock cards, each a mapping from process id to bytes. Every process is listed as compute and as graphics."""
    cards = [{}, {}]

    def handle(index):
        if cards[index] is None:
            raise DriverError("Insufficient Permissions")
        return cards[index]

    def processes(card):
        if "refuses" in card:
            raise DriverError("Not Supported")
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in list(card.items())]

    nvml = SimpleNamespace(
        NVMLError=DriverError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=handle,
        nvmlDeviceGetComputeRunningProcesses=processes,
        nvmlDeviceGetGraphicsRunningProcesses=processes,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    return cards


def test_only_our_processes_count_summed_over_cards(cards):
    cards[0][-1], cards[1][os.getpid()] = 5000 * MIB, 300 * MIB
    with measure.record() as recording:
        for step in range(1, 9):
            with measure.phase("step"):
                cards[0][os.getpid()] = step * 20 * MIB
    measured = recording.measurement
    assert [phase.gpu.peak_bytes // MIB for phase in measured.phases] == [320, 340, 460]
    assert (measured.gpu_growth.kind, measured.gpu_growth.bytes_each) == ("leak", 20 * MIB)


@pytest.mark.parametrize(
    ("listed", "measured", "note"),
    [({-1: MIB}, True, "in use"), ({}, True, "listed no process"), ({"us": None}, False, "only the host")],
)
def test_a_driver_that_cannot_tell_is_named(cards, listed, measured, note):
    del cards[1]
    cards[0].update({os.getpid() if pid == "us" else pid: size for pid, size in listed.items()})
    with measure.record() as recording:
        pass
    assert bool(recording.measurement.gpu) == measured
    assert note in recording.measurement.notes[0]


def test_without_a_driver_it_says_so_and_measures_the_host(cards):
    def fail():
        raise DriverError

    sys.modules["pynvml"].nvmlInit = fail
    with measure.record() as recording:
        pass
    assert (recording.measurement.gpu, recording.measurement.host.peak_bytes > MIB) == (None, True)
    assert "No NVIDIA GPU driver" in recording.measurement.notes[0]


@pytest.mark.parametrize("refusing", [None, {"refuses": 1}, {os.getpid(): None}])
def test_a_card_that_refuses_does_not_lose_the_others(cards, refusing):
    cards[:] = refusing, {os.getpid(): 300 * MIB}
    with measure.record() as recording:
        pass
    (note,) = recording.measurement.notes
    assert (recording.measurement.gpu.peak_bytes, "GPU 0 " in note, "lower bound" in note) == (300 * MIB, True, True)


@pytest.mark.parametrize(("order", "first"), [("FASTEST_FIRST", "Fast"), ("PCI_BUS_ID", "Slow")])
def test_local_is_cuda_s_first_card(monkeypatch, order, first):
    mock_nvml(monkeypatch, nvml_card("Slow"), nvml_card("Fast", uuid="GPU-bb22"))
    monkeypatch.setattr(local, "_ASK_CUDA", "print('GPU-bb22', end='')")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    assert (find_device("local").description, find_device("local:0").description) == (first, "Slow")


def test_local_on_a_card_that_refuses_is_not_called_a_missing_driver(monkeypatch):
    def refuse(*_, **__):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    driver = mock_nvml(monkeypatch, nvml_card())
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", refuse)
    with pytest.raises(SettingError, match=r"the card refused a query \(Not Supported\)"):
        find_device("local")
    assert driver.sessions == 0
