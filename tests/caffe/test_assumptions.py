"""What a file leaves open: placeholders, data layers of its own, unknown layers, tests that never run."""

import pytest

import netfit
from netfit.errors import FileError, SettingError
from netfit.units import GIB, MIB
from tests.caffe.detectors import python
from tests.caffe.nets import conv, dense, layer, one, pool, source
from tests.caffe.samples import TRAIN_VAL
from tests.caffe.test_runtime import X_BYTES, X, estimate, findings, held

NO_CUDNN = {"cudnn": False}
SEGMENTER = (
    conv("data", "first", "num_output: 64 kernel_size: 3 pad: 1")
    + conv("first", "second", "num_output: 64 kernel_size: 3 pad: 1")
    + conv("second", "scores", "num_output: 2 kernel_size: 3 pad: 1")
    + layer("SoftmaxWithLoss", "scores label", "loss")
)
HD = {"data": (1, 3, 720, 1280), "label": (1, 1, 720, 1280)}


def test_a_placeholder_input_is_asked_about(save, tmp_path):
    path = save(
        source("image", 1, 3, 1, 1)
        + conv("image", "x", "num_output: 128 kernel_size: 3 pad: 1")
        + pool("kernel_size: 2 stride: 2")
        + conv("y", "z", "num_output: 128 kernel_size: 7 pad: 3")
    )
    settings = {"device": "gtx-1050", "options": NO_CUDNN}
    with pytest.raises(FileError, match=r"1x1 placeholder.*--input"):
        netfit.estimate(path, **settings)
    assert netfit.estimate(path, input=(480, 640), **settings).need.likely == pytest.approx(2.18 * GIB, rel=0.005)
    found = netfit.fit(path, input=(480, 640), **settings)
    assert netfit.estimate(found.write(tmp_path / "out.prototxt")[0], **settings).need == found.best.need


@pytest.mark.parametrize("body", [dense("x", "y"), conv("x", "up", kind="Deconvolution") + conv("up", "y")])
def test_a_vector_written_as_1x1_is_no_placeholder(body):
    assert estimate(source("x", 8, 100, 1, 1) + body).replay.layers[0].shape == (8, 100, 1, 1)


def test_engine_caffe_is_a_knob(save, tmp_path):
    grouped = "num_output: 2048 group: 2048 kernel_size: 3 pad: 1"
    path = save(source("x", 1, 2048, 8, 8) + conv("x", "y", grouped) + conv("y", "z", grouped + " engine: CUDNN"))
    found = netfit.fit(path, device="gtx-1050")
    assert found.original.verdict == "does not fit"
    assert found.choice.instructions == ["engine: CAFFE  # in the convolution_param of convolution_y and convolution_z"]
    assert found.best.need.likely == pytest.approx(136 * MIB, rel=0.01)
    assert netfit.estimate(found.write(tmp_path / "out.prototxt")[0], device="gtx-1050").need == found.best.need
    with pytest.raises(SettingError, match="engine: only a build with cuDNN"):
        netfit.estimate(path, device="cpu", options={"engine": "caffe"})


def test_given_shapes_settle_a_python_data_layer(save):
    own, plain = python("Feed", "", "data label"), source("data", *HD["data"]) + source("label", *HD["label"])
    settings = {"mode": "train", "device": "gtx-1050", "options": NO_CUDNN, "input": HD}
    assert estimate(own + SEGMENTER, **settings).need == estimate(plain + SEGMENTER, **settings).need
    assert estimate(own + SEGMENTER, **settings | {"device": "h100"}).verdict == "fits"
    assert estimate(own + SEGMENTER, **settings | {"input": {"data": HD["data"]}}).lower_bound
    most = [netfit.fit(save(each + SEGMENTER), vary="input", **settings).most for each in (own, plain)]
    assert most == [(396, 704)] * 2


@pytest.mark.parametrize(
    "data",
    [
        layer("CPMData", "", "x", "data_param { batch_size: 6 }"),
        layer("FrameData", "", "x", 'frame_data_param { batch_size: 6 folder: "clips" }'),
        python("Feed", "", "x", "{'batch_size': 6, 'split': 'train'}"),
    ],
)
def test_an_unknown_data_layer_gives_its_batch(save, tmp_path, data):
    path = save(data + conv("x", "y"))
    assert netfit.estimate(path).job.settings.batch == 6
    settings = {"input": (3, 64, 64), "device": "cpu", "options": {"prefetch": 0}}
    assert netfit.estimate(path, **settings).replay.layers[-1].shape == (6, 4, 62, 62)
    found = netfit.fit(path, budget=netfit.estimate(path, batch=2, **settings).need.high, **settings)
    assert found.write(tmp_path / "out.prototxt")[0].read_text() == path.read_text().replace(": 6", ": 2")


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "real",
    [
        one("Reshape", "shape { dim: [0, 0, 6, 7] }"),
        pool("kernel_size: 3 stride: 3"),
        one("ArgMax", "axis: 1"),
        one("Permute", "order: 0"),
        one("Crop", bottoms="x in"),
    ],
)
def test_a_lower_bound_is_below_whatever_the_unknown_layer_is(real, device, mode):
    start = source("in", 2, 4, 7, 6) + conv("in", "x", "num_output: 4 kernel_size: 1")
    end = dense("y", "z", rest="loss_weight: 1")
    whole = estimate(start + real + end, mode=mode, device=device)
    shape = next(row.shape for row in whole.replay.layers if row.name.endswith("_y"))
    hidden = start + real.replace('type: "', 'type: "Secret') + end
    for given in (None, {"y": shape}):
        bound = estimate(hidden, mode=mode, device=device, input=given)
        assert bound.lower_bound
        assert bound.need.low <= whole.need.low


def test_what_only_an_unknown_layer_reads_may_never_reach_the_gpu():
    assert held(estimate(X + python("Own", "x", "y")).timeline)["input"] == 0
    assert held(estimate(X + one("ReLU")).timeline)["input"] == X_BYTES


@pytest.mark.parametrize(
    ("fields", "runs"),
    [
        ("test_iter: 5 max_iter: 99", True),
        ("test_iter: 5 test_initialization: false", True),
        ("test_iter: 5 test_initialization: false max_iter: 100", True),
        ("test_iter: 5 test_initialization: false max_iter: 99", False),
        ("test_iter: 0", False),
    ],
)
def test_a_test_net_counts_as_run_only_if_the_solver_runs_it(fields, runs):
    answer = estimate(f"net_param {{ {TRAIN_VAL} }} test_interval: 100 {fields}", mode="train", options=NO_CUDNN)
    rows = answer.replay.layers
    tested = [each for each in answer.replay.trace.buffers if each.layer and rows[each.layer].name.endswith("(TEST)")]
    assert any(each.label == "output" for each in tested) == runs
    assert any(each.label == "prefetched batch" for each in tested)
    assert ("assumed to be loaded but never run" in " ".join(answer.warnings)) != runs
    assert ("first runs at iteration 100" in findings(answer)["test-net"].message) == (runs and "false" in fields)
