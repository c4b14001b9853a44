import json
import os
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

import netfit
from netfit.cli import cli
from netfit.errors import SettingError
from tests.tiling.cases import graph, random_feeds
from tests.tiling.test_loops import assert_equal

JOB = {"input": "1024x1024"}


def convolutions(middle="Relu(a)", opset=17):
    """At 1024x1024 the tensors in the middle take 256 MiB each."""
    random = np.random.default_rng(0)
    shapes = {"w0": (64, 3, 3, 3), "w1": (2, 64, 3, 3)}
    weights = [numpy_helper.from_array(random.random(shape, np.float32) / 30, name) for name, shape in shapes.items()]
    body = f"a = Conv<pads=[1,1,1,1]>(x, w0)  b = {middle}  y = Conv<pads=[1,1,1,1]>(b, w1)"
    return graph("float[batch,3,height,width] x", body, opset, weights=weights)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(convolutions(), "model.onnx")


def fit(flags):
    return CliRunner().invoke(cli, f"fit model.onnx --input 1024x1024 {flags}", catch_exceptions=False)


def words(text):
    return " ".join(text.split())


def test_the_written_file_is_the_one_that_was_estimated():
    result = fit("--budget 256MiB --write small.onnx --json")
    answer = json.loads(result.stdout)
    assert (result.exit_code, [change["knob"] for change in answer["changes"]]) == (0, ["tiling"])
    assert "a loop over" in answer["notes"][0]
    again = netfit.estimate("small.onnx", budget="256MiB", **JOB)
    assert again.fits()
    assert again.peak_bytes == pytest.approx(answer["need_bytes"], rel=0.01)
    assert_equal(convolutions(), onnx.load("small.onnx"), {"batch": 2, "height": 700, "width": 9})
    stated = netfit.estimate("model.onnx", options={"tiling": answer["changes"][0]["to"]}, **JOB)
    assert stated.peak_bytes == answer["need_bytes"]


def test_a_loop_takes_no_second_block_from_the_real_arena(capfd):
    """Each of the body's three tensors nearly fills a region, so a memory pattern would need a new one."""
    body = "a = Add(x, z)  b = Neg(a)  c = Mul(a, b)  y = ReduceSum(c, [1])"
    onnx.save(graph("float[8000,1] x, float[2000] z", body), "model.onnx")
    found = netfit.fit("model.onnx", budget="1GiB", options={"tiling": "95MiB"})
    found.write("small.onnx")
    onnxruntime.set_default_logger_severity(1)
    try:
        onnxruntime.InferenceSession("small.onnx").run(None, random_feeds(onnx.load("model.onnx")))
    finally:
        onnxruntime.set_default_logger_severity(2)
    logged = sum(map(int, re.findall(r"Extended allocation by (\d+)", capfd.readouterr().err)))
    assert 0 < logged <= 1.1 * found.best.replay.figures["arena_total_allocated_bytes"]


def test_external_weights_stay_external():
    weights = [numpy_helper.from_array(np.ones(shape, np.float32), f"w{shape[0]}") for shape in ((8, 999), (999, 8))]
    model = graph("float[tokens,8] x", "a = MatMul(x, w8)  b = Tanh(a)  y = MatMul(b, w999)", weights=weights)
    onnx.save(model, "split.onnx", save_as_external_data=True, location="split.data")
    found = netfit.fit("split.onnx", input={"tokens": 100_000}, budget="200MiB", vary="tiling")
    assert [path.name for path in found.write("small.onnx")] == ["small.onnx", "small.onnx.data"]
    again = netfit.estimate("small.onnx", input={"tokens": 100_000})
    assert again.peak_bytes == pytest.approx(found.best.peak_bytes, rel=0.01)
    feeds = {"x": np.ones((3, 8), np.float32)}
    results = [onnxruntime.InferenceSession(name).run(None, feeds) for name in ("split.onnx", "small.onnx")]
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_when_nothing_fits_the_tensor_is_named_and_nothing_is_written():
    onnx.save(convolutions("MeanVarianceNormalization(a)"), "model.onnx")
    result = fit("--budget 256MiB --vary tiling --write small.onnx")
    assert (result.exit_code, os.listdir()) == (1, ["model.onnx"])
    assert "(1x64x1024x1024, 256 MiB): MeanVarianceNormalization (node b) has no cut" in words(result.stdout)


def test_weights_that_are_in_the_way_are_named():
    note = netfit.fit("model.onnx", input="2x2", budget="1MiB", vary="tiling").notes[0]
    assert note == "Tiling cannot shrink the weights, which take 11.2 KiB; the largest is `w0` (6.75 KiB)."


def test_a_cut_in_resolution_comes_with_what_would_run_the_full_size():
    text = words(fit("--budget 256MiB --vary input").stdout)
    assert "With tiling the full size would fit: --vary tiling needs" in text
    assert "With --runtime netfit the full size would fit" in text
    text = words(fit("--budget 80MiB --vary input,enable_mem_pattern").stdout)
    assert "With tiling alone the full size would not fit" in text
    assert "full size" not in fit("--budget 4GiB --vary input").stdout


def test_a_change_that_the_file_cannot_hold_is_pointed_out():
    result = fit("--budget 256MiB --vary input --write small.onnx")
    assert "small.onnx cannot hold the change of input" in words(result.stderr)


def test_the_model_is_never_written_over():
    before = onnx.load("model.onnx")
    assert fit("--budget 256MiB --write model.onnx --force").exit_code == 2
    assert onnx.load("model.onnx") == before


def test_what_cannot_be_tiled_is_refused_with_the_way_out():
    onnx.save(convolutions(opset=10), "old.onnx")
    with pytest.raises(SettingError, match="opset 10, and loops need 11"):
        netfit.estimate("old.onnx", options={"tiling": "8MiB"}, **JOB)
    with pytest.raises(SettingError, match="netfit export"):
        netfit.estimate("zoo:yolov3-tiny", runtime="onnxruntime", options={"tiling": "8MiB"})
    with pytest.raises(SettingError, match="write it with"):
        netfit.measure_model("model.onnx", input="64x64", options={"tiling": "64KiB"})
