"""`--runtime netfit`: the plan through estimate and fit."""

import pickle

import pytest

import netfit
from netfit.memory import Category
from netfit.units import MIB
from tests.engine.graphs import Net, detector


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return detector(tmp_path_factory.mktemp("model"))


def estimate(model, **settings):
    return netfit.estimate(model, runtime="netfit", **{"options": {"threads": 2}, **settings})


def test_the_estimate_is_the_sessions_plan(model):
    result = estimate(model, input=(1024, 1024), budget="150MiB")
    figures = result.to_dict()["runtime_figures"]
    session = netfit.Session(model, input=(1024, 1024), budget=figures["budget_bytes"], threads=2)
    assert figures == session.plan.to_dict()
    assert result.fits()
    assert result.peak.high - figures["peak_bytes"] == 150 * MIB - figures["budget_bytes"]
    assert {"bands", "arena", "least-budget"} <= {finding.id for finding in result.findings}


def test_later_runs_take_no_more_than_the_first(model):
    phases = estimate(model, input=(256, 256)).to_dict()["phases"]
    assert phases["first_run"]["peak"] == phases["steady"]["peak"]
    assert phases["load"]["held"]["process"] == phases["steady"]["held"]["process"]


def test_an_impossible_budget_shows_the_leanest_plan(model):
    result = estimate(model, input=(1024, 1024), budget="10MiB")
    assert result.verdict == "does not fit"
    assert estimate(model, input=(1024, 1024), budget=result.peak.high).fits()


def test_settings_give_the_same_answer_when_passed_back():
    first = estimate("zoo:leela-4x64", batch=8, precision="fp16")
    assert estimate("zoo:leela-4x64", **first.settings_dict()).to_dict() == first.to_dict()


def test_layers_keep_the_whole_batch_and_one_samples_flops(model):
    whole, sliced = (estimate(model, input=(64, 64), batch=6, options={"slice": size}) for size in (6, 2))
    assert [layer[2:] for layer in whole.replay.layers] == [layer[2:] for layer in sliced.replay.layers]
    assert whole.replay.layers[1][2:] == ((6, 16, 64, 64), 16 * 27, 2 * 16 * 27 * 64 * 64)


def test_fit_gives_up_resolution_only_when_no_plan_fits(model):
    for budget, same in (("400MiB", True), ("150MiB", False)):
        found = netfit.fit(model, runtime="netfit", input=(2048, 2048), budget=budget, options={"threads": 1}).to_dict()
        assert found["fits"]
        assert (found["best"]["settings"]["input"] == [2048, 2048]) == same


def test_on_a_gpu_the_context_is_counted_and_the_host_is_apart():
    result = estimate("zoo:yolov3-tiny", device="rtx-3060", options={"context": "300MiB"})
    assert result.timeline.baseline_bytes == 300 * MIB
    assert result.host.peak.likely > 200 * MIB
    assert result.categories[Category.WEIGHTS] >= 4 * 8_800_000
    assert "has not been run on a GPU" in result.warnings[-1]


def test_a_size_that_depends_on_the_data_makes_a_lower_bound(tmp_path):
    net = Net([1, 8])
    result = estimate(net.save(tmp_path, net.op("NonZero", "x")))
    assert result.lower_bound
    assert "depends on the data" in result.replay.unknown[0]


def test_a_real_run_follows_the_estimated_plan(model):
    result = estimate(model, input=(96, 96), options={"band": 2})
    run = result.job.runtime.real_run(result.job.model, result.job.settings)
    run.load()
    run.step()
    assert run.runner.plan.to_dict() == result.replay.figures


def test_the_trace_is_plain_data(model):
    trace = estimate(model, input=(64, 64)).replay.trace
    copy = pickle.loads(pickle.dumps(trace))
    assert [(each.size, each.pool) for each in copy.buffers] == [(each.size, each.pool) for each in trace.buffers]
