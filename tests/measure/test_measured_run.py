import json
import subprocess
import sys
import threading

import numpy as np
import onnx
import psutil
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper

import netfit
from netfit import measured_run
from netfit.cli import cli
from netfit.measured_run import measure_model, supervisor
from netfit.serving_trial import RequestThreads
from netfit.units import MIB

FACTORY = """
import torch

def wide():
    return torch.nn.Sequential(torch.nn.Linear(4096, 4096, bias=False))
"""


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    """40 MiB of weights, and 8 KiB of output for each sample. malloc maps anything past 32 MiB, so sizes are exact."""
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "ids"], ["rows"])],
        "lookup",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch"])],
        [helper.make_tensor_value_info("rows", TensorProto.FLOAT, ["batch", 2048])],
        [numpy_helper.from_array(np.ones((5120, 2048), np.float32), "table")],
    )
    path = tmp_path_factory.mktemp("models") / "lookup.onnx"
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def growth(measurement):
    """The peak of the runs, measured and predicted, above the libraries."""
    imported, _, *runs = measurement.phases
    predicted = measurement.prediction
    real = max(phase.host.peak_bytes for phase in runs) - imported.host.held_bytes
    return real, predicted.first_run.then(predicted.steady).peak_bytes - predicted.baseline_bytes


@pytest.mark.parametrize("runtime", [None, "netfit"])
def test_a_converted_model_goes_through_every_phase(runtime):
    measured = measure_model("zoo:leela-1x32", runtime=runtime, batch=2, runs=6)
    counts = [(phase.name, phase.count) for phase in measured.phases]
    assert counts == [("import", 1), ("load", 1), ("run", 1), ("run", 1), ("run", 4)]
    assert (measured.prediction.runtime, measured.prediction.settings["batch"]) == (runtime or "onnxruntime", 2)


def test_the_engine_is_measured_on_its_leanest_plan_when_none_fits():
    measured = measure_model("zoo:leela-1x32", runtime="netfit", budget="10MiB", runs=6)
    assert [phase.name for phase in measured.phases] == ["import", "load", "run", "run", "run"]


def test_the_weights_and_the_batch_are_really_taken(lookup):
    """The margin is for the session's own code, and is less than either part."""
    real, predicted = growth(measure_model(lookup, batch=16384, runs=6))
    assert 168 * MIB <= real <= 184 * MIB
    assert predicted == pytest.approx(real, rel=0.05)


def test_pytorch_really_trains(tmp_path, monkeypatch):
    """Adam holds the weights, their gradients and two moments, and its update makes two more of their size."""
    (tmp_path / "measured_models.py").write_text(FACTORY)
    monkeypatch.syspath_prepend(tmp_path)
    measured = measure_model("measured_models:wide", mode="train", optimizer="adam", input=(4096,), runs=6)
    real, predicted = growth(measured)
    assert real // (64 * MIB) == 6
    assert predicted == pytest.approx(real, rel=0.07)


def test_a_model_too_large_for_this_machine_is_not_run(monkeypatch):
    monkeypatch.setattr(measured_run, "available_memory", lambda: 10 * MIB)
    with pytest.raises(netfit.BudgetError, match="was not run"):
        measure_model("zoo:leela-1x8")


def test_a_refusal_in_the_fresh_process_comes_back_as_one():
    with pytest.raises(netfit.NetfitError, match="precision"):
        measure_model("zoo:leela-1x8", precision="fp16")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_is_as_large_as_a_plain_script(lookup):
    script = f"""
import numpy, onnxruntime
session = onnxruntime.InferenceSession({str(lookup)!r})
for _ in range(8):
    session.run(None, {{"ids": numpy.ones(4096, "int64")}})
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
    plain = int(subprocess.check_output([sys.executable, "-c", script])) * 1024
    assert measure_model(lookup, batch=4096).host.peak_bytes == pytest.approx(plain, abs=6 * MIB)


@pytest.mark.parametrize(
    ("rises", "most", "kind", "runs"),
    [(1, 64, "jump", [8]), (12, 64, "jump", range(18, 24)), (12, 8, "unclear", [8]), (99, 64, "leak", [64])],
)
def test_a_trial_goes_on_until_it_is_level(tmp_path, rises, most, kind, runs):
    script = f"""
import os, sys, netfit.measure
kept = []
while len(kept) < {most} and not os.path.exists(sys.argv[1]):
    with netfit.measure.phase("run"):
        kept.append(b"x" * (2 << 20) * (len(kept) < {rises}))
"""
    watcher = supervisor.Supervisor(8, tmp_path / "enough")
    command = [sys.executable, "-c", script, tmp_path / "enough"]
    measured = watcher.concluded(netfit.measure.run(command, supervise=watcher.watching))
    assert (measured.host_growth.kind, sum(phase.count for phase in measured.phases) in runs) == (kind, True)


def test_a_trial_is_stopped_before_the_memory_runs_out(tmp_path, monkeypatch):
    def available(whole_cache):
        try:
            return 300 * MIB - sum(child.memory_info().rss for child in psutil.Process().children())
        except psutil.Error:
            return 300 * MIB

    monkeypatch.setattr(supervisor, "available_memory", available)
    text = """<ir_version: 8, opset_import: ["": 17]> greedy (int64[2] x) => (float[a, b] y) <int64 side = {20000}> {
        shape = Mul(x, side)
        y = ConstantOfShape<value = float[1] {1}>(shape)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "greedy.onnx")
    measured = measure_model(tmp_path / "greedy.onnx", budget="8GiB")
    assert (measured.stopped, measured.verdict, measured.host.peak_bytes < 1500 * MIB) == (True, "unknown", True)
    assert "Stopped before it exhausted" in " ".join(str(measured).split())


@pytest.mark.skipif(sys.platform != "linux", reason="shared pages")
def test_workers_each_hold_the_weights_and_their_tensors(lookup):
    others = set(psutil.Process().children())
    measured = measure_model(lookup, batch=4096, runs=6, options={"workers": 3})
    assert (measured.processes, [phase.count for phase in measured.phases]) == (3, [1, 1, 1, 1, 4])
    assert 3 * 72 * MIB <= growth(measured)[0] <= 3 * 90 * MIB
    assert set(psutil.Process().children()) <= others


def test_requests_share_the_weights_and_have_their_own_inputs(tmp_path):
    text = '<ir_version: 8, opset_import: ["": 17]> total (float[n] x) => (float[1] y) { y = ReduceSum(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "total.onnx")
    measured = measure_model(tmp_path / "total.onnx", input={"x": (10 * MIB,)}, runs=6, options={"concurrency": 3})
    assert 120 * MIB <= growth(measured)[0] <= 140 * MIB


def test_requests_run_at_once_and_a_failure_comes_back():
    met = threading.Barrier(3, timeout=10)
    RequestThreads([met.wait] * 3).step()
    with pytest.raises(ZeroDivisionError):
        RequestThreads([int, lambda: 1 / 0]).step()


def test_real_inputs_settle_what_made_up_ones_cannot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """<ir_version: 8, opset_import: ["": 17]> filled (int64[2] x) => (float[a, b] y) {
        y = ConstantOfShape<value = float[1] {1}>(x)
    }"""
    onnx.save(onnx.parser.parse_model(text), "filled.onnx")
    np.save("x.npy", np.array([1024, 25600], np.int32))
    made_up, real = (
        CliRunner().invoke(cli, ["measure", "filled.onnx", *files, "--budget", "120MiB", "--json"])
        for files in ([], ["x.npy"])
    )
    assert [(each.exit_code, json.loads(each.stdout)["verdict"]) for each in (made_up, real)] == [
        (1, "unknown"),
        (1, "does not fit"),
    ]
    grown = json.loads(real.stdout)["host"]["peak_bytes"] - json.loads(made_up.stdout)["host"]["peak_bytes"]
    assert grown == pytest.approx(100 * MIB, abs=5 * MIB)
