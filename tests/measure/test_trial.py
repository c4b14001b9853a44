from types import SimpleNamespace

import psutil
import pytest

import netfit
from netfit.measured_run import measure_model
from netfit.units import MIB

FACTORY = """
import torch

def wide():
    return torch.nn.Sequential(torch.nn.Linear(2048, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 10))
"""


def growth(measurement):
    """Measured and predicted, above the libraries."""
    predicted = measurement.prediction
    peak = max(phase.host.peak_bytes for phase in measurement.phases[1:])
    return peak - measurement.phases[0].host.held_bytes, predicted.peak_bytes - predicted.baseline_bytes


@pytest.mark.parametrize("runtime", [None, "netfit"])
def test_a_converted_model_goes_through_every_phase(runtime):
    measured = measure_model("zoo:leela-1x32", runtime=runtime, batch=128, runs=6)
    counts = [(phase.name, phase.count) for phase in measured.phases]
    assert counts == [("import", 1), ("load", 1), ("run", 1), ("run", 1), ("run", 4)]
    assert (measured.prediction.runtime, measured.prediction.settings["batch"]) == (runtime or "onnxruntime", 128)
    real, predicted = growth(measured)
    assert real == pytest.approx(predicted, rel=0.5, abs=20 * MIB)


def test_pytorch_really_trains(tmp_path, monkeypatch):
    (tmp_path / "measured_models.py").write_text(FACTORY)
    monkeypatch.syspath_prepend(tmp_path)
    measured = measure_model("measured_models:wide", mode="train", optimizer="adam", input=(2048,), runs=6)
    real, predicted = growth(measured)
    weights = 2048 * 4096 * 4
    assert real > 4 * weights
    assert real == pytest.approx(predicted, rel=0.35)


def test_a_model_too_large_for_this_machine_is_not_run(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10 * MIB))
    with pytest.raises(netfit.BudgetError, match="was not run"):
        measure_model("zoo:leela-1x8")


def test_a_refusal_in_the_fresh_process_comes_back_as_one():
    with pytest.raises(netfit.NetfitError, match="precision"):
        measure_model("zoo:leela-1x8", precision="fp16")
