"""Input files for `estimate` and `fit`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import netfit
from netfit import FileError, SettingError
from netfit.cli import cli
from netfit.runtimes.ort import real_inputs
from tests.onnx import graphs
from tests.onnx.graphs import integers, make, save


@pytest.fixture
def voice(tmp_path, monkeypatch):
    """Makes as many frames as its durations add up to, and keeps the loud ones. Its weight is in a file beside it."""
    text = """(int64[T] durations) => (float[?, ?] y) {
        total = ReduceSum<keepdims = 0>(durations)  steps = Range(zero, total, one)  times = Cast<to = 1>(steps)
        column = Unsqueeze(times, last)  frames = MatMul(column, w)  loud = Greater(times, four)
        y = Compress<axis = 0>(frames, loud)
    }"""
    model = make(text, zero=np.int64(0), one=np.int64(1), last=integers(1), four=np.float32(4), w=(1, 2048))
    monkeypatch.chdir(tmp_path)
    np.save("long.npy", np.array([1000, 2000], np.int32))
    return save(tmp_path, model, save_as_external_data=True)


def last_shape(estimate):
    return estimate.replay.layers[-1].shape


def test_one_real_run_settles_every_size_that_depends_on_the_data(voice):
    assert "Real inputs settle" in netfit.estimate(voice, input={"durations": (2,)}).replay.unknown[-1]
    estimate = netfit.estimate(voice, options={"input_files": ["long.npy"]})
    assert (last_shape(estimate), estimate.lower_bound) == ((2995, 2048), False)
    assert "one real run" in estimate.caveats[0]
    assert netfit.estimate(voice, **estimate.settings_dict()).peak == estimate.peak


def test_a_search_runs_the_model_once(voice, monkeypatch):
    runs, probe = [], real_inputs._probe
    monkeypatch.setattr(real_inputs, "_probe", lambda *given: runs.append(1) or probe(*given))
    result = CliRunner().invoke(cli, ["fit", str(voice), "durations=long.npy", "--budget", "90MiB", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["fits"], len(runs)) == (1, False, 1)


def test_files_give_the_batch_and_the_size_and_nothing_runs_if_no_size_is_open(tmp_path, monkeypatch):
    monkeypatch.delattr(real_inputs, "_probe")
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png")
    path, options = save(tmp_path, graphs.convolutional("S")), {"input_files": [tmp_path / "a.png"] * 2}
    own, resized = (netfit.estimate(path, input=size, options=options) for size in (None, "64x64"))
    assert [each.job.settings.input["x"] for each in (own, resized)] == [(2, 3, 40, 40), (2, 3, 64, 64)]
    assert own.peak == netfit.estimate(path, batch=2, input="40x40").peak
    exported = netfit.estimate("zoo:yolov3-tiny", runtime="onnxruntime", input="96x96", options=options)
    assert list(exported.job.settings.input.values()) == [(2, 3, 96, 96)]


@pytest.mark.parametrize(
    ("values", "keywords", "error", "message"),
    [
        ([1.5], {}, SettingError, "holds float64"),
        ([[[1]]], {}, SettingError, "does not suit"),
        ([1], {"batch": 3}, SettingError, "hold a batch of 1"),
        ([1 << 50], {}, FileError, "could not run it on these inputs"),
    ],
)
def test_inputs_that_do_not_suit_are_refused(voice, values, keywords, error, message):
    np.save("bad.npy", np.array(values))
    with pytest.raises(error, match=message):
        netfit.estimate(voice, options={"input_files": "bad.npy"}, **keywords)


def test_another_runtime_says_that_it_takes_no_files():
    with pytest.raises(SettingError, match="darknet takes no input files"):
        netfit.estimate("zoo:yolov3-tiny", options={"input_files": ["a.png"]})
