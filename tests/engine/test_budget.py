"""The measured peak of a real process never passes the budget."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import netfit
from netfit.units import MIB
from tests.engine.graphs import KERNELS, Net, assert_close, detector, least_budget, reference
from tests.engine.transformers import RandomTransformer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def added(model, shapes, runs, **settings):
    job = json.dumps([str(model), shapes, runs, settings])
    return int(subprocess.check_output([sys.executable, Path(__file__).with_name("measured.py"), job]))


@pytest.mark.parametrize("kernels", KERNELS[:2])
def test_from_load_through_100_runs(tmp_path, kernels):
    path, settings = detector(tmp_path), {"threads": 2, "options": {"kernels": kernels}, "input": (96, 128)}
    budget = least_budget(path, **settings) + 4 * MIB
    assert added(path, [(1, 3, 96, 128)], 100, budget=budget, **settings) <= budget


def test_through_changes_of_size_and_batch(tmp_path):
    shapes = [(1, 3, 1024, 1024), (1, 3, 64, 64), (24, 3, 160, 160), (1, 3, 800, 1200)]
    assert 20 * MIB < added(detector(tmp_path), shapes, 4, budget=40 * MIB, threads=2) <= 40 * MIB


def test_with_weights_many_times_the_budget():
    assert added("zoo:caffenet", [(1, 3, 227, 227)], 1, budget=32 * MIB, threads=2, random_weights=True) <= 32 * MIB


def test_auto_holds_one_candidate_at_a_time(tmp_path):
    net = Net([1, 4096])
    path = net.save(tmp_path, net.op("Gemm", "x", net.weight(4096, 4096), transB=1))
    assert 64 * MIB < added(path, [(1, 4096)], 1, precision="auto", threads=2) < 80 * MIB


def test_with_operators_that_onnx_runtime_runs(tmp_path):
    net, shape = Net([1, 8, 384, 384]), (1, 8, 384, 384)
    x = net.op("InstanceNormalization", net.conv("x", 8, 16), net.weight(16), net.weight(16))
    path = net.save(tmp_path, net.conv(net.op("Atan", x), 16, 2))
    budget = least_budget(path, threads=2)
    assert added(path, [shape], 5, budget=budget, threads=2) <= budget


@pytest.mark.parametrize("kernels", KERNELS[:2])
def test_a_transformer_whose_scores_are_many_times_the_budget(tmp_path, kernels):
    graph = RandomTransformer(1, batch=2, tokens=1500)
    path, settings = graph.save(tmp_path), {"threads": 2, "options": {"kernels": kernels}}
    budget = least_budget(path, **settings) + MIB
    assert added(path, [graph.shape], 1, budget=budget, **settings) <= budget < 32 * MIB


def stretched(folder):
    """Like a speech model: the sum of the input sets the length of all that follows."""
    net = Net([1, "length"])
    frames = net.op("Cast", net.op("ReduceSum", "x", net.constant([1]), keepdims=0), to=onnx.TensorProto.INT64)
    x = net.op("Expand", net.weight(1, 16, 1), net.op("Concat", net.constant([1, 16]), frames, axis=0))
    x = net.op("ConvTranspose", x, net.weight(16, 16, 8), strides=[4])
    return net.save(folder, net.op("ReduceMax", net.op("Add", net.op("Tanh", x), x), net.constant([1])))


def test_sizes_that_depend_on_the_data_are_stopped_and_the_size_named_will_do(tmp_path):
    path, shape = stretched(tmp_path), (1, 200_000)
    budget = least_budget(path, input={"x": shape}, threads=2) + 30 * MIB
    session = netfit.Session(path, budget=budget, threads=2)
    with pytest.raises(netfit.BudgetError, match=r"too little for this input, so the run stopped at node Conv") as stop:
        session.run({"x": np.ones(shape, "f")})
    feeds = {"x": np.full(shape, 0.01, "f")}
    assert_close(session.run(feeds), reference(path, feeds))
    assert added(path, [shape], 1, budget=budget, threads=2, may_stop=True) <= budget
    assert budget < added(path, [shape], 2, budget=stop.value.least_bytes, threads=2) <= stop.value.least_bytes


def test_threads_that_share_a_session_keep_its_budget(tmp_path):
    path, shape = stretched(tmp_path), (1, 40_000)
    budget = least_budget(path, input={"x": shape}, threads=2) + 40 * MIB
    alone, shared = (added(path, [shape], 2, budget=budget, threads=2, callers=count) for count in (1, 8))
    assert shared <= min(alone + 4 * MIB, budget)


def test_the_command_bounds_the_whole_process(tmp_path):
    Image.fromarray(np.zeros((900, 1200, 3), np.uint8)).save(tmp_path / "photo.jpg")
    script = (
        "import atexit; from tests.engine.measured import memory; from netfit.cli import main;"
        "atexit.register(lambda: print(memory('VmHWM'))); main()"
    )
    command = [
        sys.executable,
        "-c",
        script,
        "run",
        detector(tmp_path),
        tmp_path / "photo.jpg",
        "-o",
        tmp_path / "out.npz",
    ]
    run = {"capture_output": True, "text": True, "cwd": Path(__file__).parents[2]}
    refused = subprocess.run([*command, "--budget", "50MiB"], **run)
    assert refused.returncode == 1
    least = int(refused.stderr.partition("would do is ")[2].partition("MiB")[0])
    done = subprocess.run([*command, "--budget", f"{least}MiB"], check=True, **run)
    peak = int(done.stdout.split()[-1])
    assert peak <= least * MIB
    assert float(done.stdout.partition("peaked at ")[2].split()[0]) == pytest.approx(peak / MIB, abs=2)
