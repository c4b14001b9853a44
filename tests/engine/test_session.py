import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import netfit
from netfit.inference_engine import precision, runner
from netfit.inference_engine.kernels.arrays import NumpyArrays
from netfit.units import MIB
from tests.engine.graphs import KERNELS, Net, assert_close, check, detector, least_budget, noise, reference


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return detector(tmp_path_factory.mktemp("model"))


@pytest.fixture
def allocations(monkeypatch):
    """The size of each large buffer that the engine asks for."""
    sizes, allocate = [], NumpyArrays.allocate
    monkeypatch.setattr(NumpyArrays, "allocate", lambda self, size: sizes.append(size) or allocate(self, size))
    return sizes


def test_a_budget_that_cannot_be_met_is_refused_before_any_work(model, allocations):
    with pytest.raises(
        netfit.BudgetError, match=r"1.00 MiB is too little; the least that would do is \d+MiB"
    ) as refusal:
        netfit.Session(model, budget="1MiB", input=(256, 256))
    least = refusal.value.least_bytes
    assert not allocations
    assert netfit.Session(model, budget=least, input=(256, 256)).plan.peak_bytes <= least


def test_an_open_size_is_planned_at_the_first_run(model):
    session, feeds = netfit.Session(model), {"x": noise(1, 3, 40, 24)}
    assert session.inputs == {"x": ("batch", 3, "height", "width")}
    with pytest.raises(netfit.SettingError, match="pass input="):
        _ = session.plan
    assert_close(session.run(feeds), reference(model, feeds))
    assert session.plan.to_dict()["peak_bytes"] == sum(session.plan.to_dict()["bytes"].values())


def test_buffers_are_reallocated_only_when_they_must_grow(model, allocations):
    session = netfit.Session(model, input=(96, 96), options={"algorithm": "im2col"})
    counts = []
    for shape in [(1, 3, 96, 96), (1, 3, 41, 33), (2, 3, 32, 32), (1, 3, 96, 96), (1, 3, 200, 160)]:
        feeds = {"x": noise(*shape)}
        assert_close(session.run(feeds), reference(model, feeds))
        counts.append(len(allocations))
    assert counts == [2, 2, 2, 2, 3]


def test_a_refused_size_leaves_the_session_usable(model):
    session = netfit.Session(model, budget="24MiB", input=(32, 32), threads=1)
    with pytest.raises(netfit.BudgetError):
        session.run({"x": np.broadcast_to(np.float32(0), (1, 3, 8192, 8192))})
    feeds = {"x": noise(1, 3, 32, 32)}
    assert_close(session.run(feeds), reference(model, feeds))


def test_another_format_is_converted_again_for_a_new_size(tmp_path):
    session = netfit.Session("zoo:squeezenet-1.1", random_weights=True)
    netfit.export("zoo:squeezenet-1.1", tmp_path / "net.onnx", input=(99, 131), random_weights=True)
    feeds = {name: noise(2, 3, 99, 131) for name in session.inputs}
    assert_close(session.run(feeds), reference(tmp_path / "net.onnx", feeds))


@pytest.mark.parametrize("kernels", KERNELS[:2])
def test_concurrent_runs_are_safe(model, kernels):
    before = threadpoolctl.threadpool_info()
    sessions = [netfit.Session(model, threads=2, options={"kernels": kernels, "band": 2}) for _ in range(2)]
    jobs = [(sessions[seed % 2], {"x": noise(1, 3, 48 + seed // 12, 40, seed=seed)}) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: job[0].run(job[1]), jobs))
    for result, (_, feeds) in zip(results, jobs, strict=True):
        assert_close(result, reference(model, feeds))
    assert threadpoolctl.threadpool_info() == before


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def replace_by_another(path):
    other = path.with_name("other")
    other.write_bytes(bytes(path.stat().st_size))
    other.replace(path)


def overwrite_in_place(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("damage", [cut_short, replace_by_another, overwrite_in_place, os.remove])
def test_weights_that_change_in_mid_run_give_an_error(model, tmp_path, damage):
    path, feeds = shutil.copy2(model, tmp_path / "copy.onnx"), {"x": noise(1, 3, 32, 32)}
    streamed, resident = (
        netfit.Session(path, input=(32, 32), options={"storage": each}) for each in ("streamed", "resident")
    )
    expected, pending = streamed.run(feeds), [path]
    with pytest.raises(netfit.FileError, match=r"copy\.onnx"):
        streamed.run(feeds, progress=lambda done: done > 0.3 and pending and damage(pending.pop()))
    with pytest.raises(netfit.FileError):
        streamed.run(feeds)
    assert_close(resident.run(feeds), expected)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_large_streamed_layer_runs_in_parts(tmp_path, kernels):
    net = Net([1, 300, 6, 5])
    x = net.op("Relu", net.conv("x", 300, 530))
    path = net.save(tmp_path, net.op("Gemm", net.op("Flatten", x), net.weight(100, 530 * 30), transB=1))
    plan = check(
        path, noise(1, 300, 6, 5), options={"kernels": kernels, "storage": "streamed", "algorithm": "winograd"}
    )
    assert plan.parts.arena < 5.2 * MIB < plan.streamed_bytes / 2


def test_an_empty_batch_gives_empty_outputs(model):
    (result,) = netfit.Session(model).run({"x": np.zeros((0, 3, 16, 16), "f")}).values()
    assert result.shape == (0, 10, 2, 2)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("algorithm", [None, "im2col"])
def test_a_wide_matrix_is_streamed_some_columns_at_a_time(tmp_path, kernels, algorithm):
    net = Net([3, 200])
    path = net.save(tmp_path, net.op("Gemm", "x", net.weight(200, 13_003), net.weight(13_003)))
    plan = check(path, noise(3, 200), options={"kernels": kernels, "storage": "streamed", "algorithm": algorithm})
    assert plan.parts.arena < plan.streamed_bytes / 2


def test_progress_rises_to_one(model):
    shares = []
    netfit.Session(model, options={"band": 2, "slice": 1}).run({"x": noise(3, 3, 64, 64)}, progress=shares.append)
    assert shares == sorted(shares)
    assert shares[-1] == pytest.approx(1)


def test_an_interrupted_run_leaves_the_session_usable(model):
    def interrupt(done):
        if done > 0.5:
            raise KeyboardInterrupt

    session, feeds = netfit.Session(model, threads=2), {"x": noise(1, 3, 64, 64)}
    with pytest.raises(KeyboardInterrupt):
        session.run(feeds, progress=interrupt)
    assert_close(session.run(feeds), reference(model, feeds))


@pytest.mark.parametrize(("seconds", "tolerance", "chosen"), [(1, 0.01, "fp16"), (1, 1e-7, "fp32"), (3, 0.01, "fp32")])
def test_auto_takes_half_only_if_faster_and_accurate(model, monkeypatch, seconds, tolerance, chosen):
    def timed(program, feeds, *, timed):
        return precision.run_trial(program, feeds, timed=False)._replace(
            seconds=seconds if program.plan.request.half else 2
        )

    monkeypatch.setattr(runner, "run_trial", timed)
    session = netfit.Session(model, input=(32, 32), precision="auto", options={"tolerance": tolerance})
    feeds = {"x": noise(1, 3, 48, 48)}
    assert_close(session.run(feeds), reference(model, feeds), 5e-3 if chosen == "fp16" else 1e-4)
    assert session.plan.precision == chosen
    assert 1e-5 < session.plan.error < 5e-3
    assert f"{session.plan.error:.1e}" in str(session.plan)


def test_weights_past_the_range_of_half(tmp_path):
    net = Net([1, 4])
    path = net.save(tmp_path, net.op("MatMul", "x", net.weight(4, 4, scale=1e6)))
    with pytest.raises(netfit.SettingError, match="c0 has values that fp16 cannot hold"):
        netfit.Session(path, precision="fp16")
    assert check(path, noise(1, 4), precision="auto").precision == "fp32"


@pytest.mark.parametrize("mode", ["fp16", "auto"])
def test_the_least_budget_covers_the_trial_of_half(model, mode):
    least = least_budget(model, input=(64, 64), precision=mode)
    assert netfit.Session(model, input=(64, 64), precision=mode, budget=least).plan.peak_bytes <= least


def test_inputs_of_other_types_and_layouts_are_converted(model):
    session, x = netfit.Session(model), np.arange(3 * 16 * 16).reshape(1, 3, 16, 16) % 251
    expected = reference(model, {"x": x.astype("f")})
    for given in (
        x.astype("u1"),
        np.asfortranarray(x, "f8"),
        x.astype(">f4"),
        x.tolist(),
        x[..., ::-1].copy()[..., ::-1],
    ):
        assert_close(session.run({"x": given}), expected)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (np.zeros(3), "pass a mapping"),
        ({"X": 0}, "no input 'X'. Did you mean x?"),
        ({}, "x must be given"),
        ({"x": np.zeros((1, 4, 8, 8))}, "1x4x8x8 does not suit x"),
        ({"x": np.zeros((3, 8, 8))}, "does not suit x"),
        ({"x": "text"}, "holds <U4"),
        ({"x": [[1], [1, 2]]}, "is not an array"),
    ],
)
def test_bad_inputs(model, feeds, message):
    with pytest.raises(netfit.SettingError, match=message):
        netfit.Session(model).run(feeds)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": "8 goats"}, "not a size"),
        ({"device": "tpu"}, "device"),
        ({"precision": "bf16"}, "precision"),
        ({"threads": 0}, "threads"),
        ({"options": {"algoritm": "direct"}}, "Did you mean algorithm"),
        ({"options": {"algorithm": "cudnn"}}, "--device cuda"),
        ({"options": {"algorithm": "winograd-stored"}, "precision": "fp16"}, "fp32 only"),
        ({"options": 3}, "not a mapping"),
        ({"random_weights": True}, "brings its own"),
    ],
)
def test_bad_settings(model, settings, message):
    with pytest.raises(netfit.SettingError, match=message):
        netfit.Session(model, **settings)


def test_with_no_budget_it_keeps_to_what_is_free(model, monkeypatch):
    monkeypatch.setattr("netfit.budgeted_run.available_memory", lambda: 40 * MIB)
    assert netfit.Session(model, input=(1024, 1024), threads=2).plan.peak_bytes <= 40 * MIB
    with pytest.raises(netfit.BudgetError, match="too little memory is free"):
        netfit.Session(model, input=(16384, 16384))


@pytest.mark.parametrize("kernels", KERNELS[:2])
@pytest.mark.parametrize("algorithm", ["winograd-stored", "winograd", "im2col", "direct"])
def test_wide_layers_stay_inside_their_workspace(tmp_path, monkeypatch, kernels, algorithm):
    guards, allocate = [], NumpyArrays.allocate

    def guarded(self, size):
        buffer = allocate(self, size + MIB)
        guards.append(buffer[size:])
        guards[-1][:] = 0xA5
        return buffer[:size]

    monkeypatch.setattr(NumpyArrays, "allocate", guarded)
    net = Net([1, 261, 9, 131])
    path = net.save(tmp_path, net.conv("x", 261, 139))
    stored = algorithm == "winograd-stored"
    for workspace, filters in (("400KiB", "fp32" if stored else "fp16"), ("8MiB", "fp32")):
        options = {"kernels": kernels, "algorithm": algorithm, "workspace": workspace}
        tolerance = 1e-4 if filters == "fp32" else 2e-3
        check(path, noise(1, 261, 9, 131), threads=1, options=options, precision=filters, tolerance=tolerance)
    assert all((guard == 0xA5).all() for guard in guards)


def test_without_the_compiled_loops_numpy_runs(model, monkeypatch):
    monkeypatch.setattr("netfit.runtimes.netfit_engine.options.load_loops", lambda: None)
    assert check(model, noise(1, 3, 32, 32)).to_dict()["kernels"] == "numpy"
    with pytest.raises(netfit.SettingError, match="were not built"):
        netfit.Session(model, options={"kernels": "compiled"})
