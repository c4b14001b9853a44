import json
from pathlib import Path

import numpy as np
import pytest

import netfit
from netfit.errors import FileError
from netfit.formats import Lowering, Weights, to_onnx
from netfit.formats.onnx.shapes import Shapes
from tests.darknet.cfgs import DETECTOR, cfg, conv, input_for, model, shapes_of, weights_for
from tests.darknet.recorded import NETWORKS, digest

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
RANDOM = Lowering(Weights.RANDOM)

pytestmark = pytest.mark.filterwarnings("ignore:.*NDEBUG")


def exported(folder, text, weights=None, **request):
    (folder / "net.cfg").write_text(text)
    (folder / "net.weights").write_bytes(weights_for(text) if weights is None else weights)
    netfit.export(folder / "net.cfg", folder / "net.onnx", force=True, **request)
    return folder / "net.onnx"


def run(path, images):
    return pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"input": images})


@pytest.mark.parametrize("case", RECORDED)
def test_outputs_equal_darknets_own_at_any_place_in_a_batch(tmp_path, case):
    text, decode = NETWORKS[case.split()[0]], case.endswith("decoded")
    image = input_for(text)
    outputs = [each[1] for each in run(exported(tmp_path, text, decode=decode), np.concatenate([1 - image, image]))]
    values = np.concatenate(outputs, axis=1) if decode else np.concatenate([each.ravel() for each in outputs])
    assert digest(values) == pytest.approx(RECORDED[case], abs=2e-5)


def test_the_reference_outputs(truth, tmp_path):
    for recorded in sorted((truth / "darknet/outputs").glob("*.npz")):
        arrays = np.load(recorded)
        netfit.export(recorded.with_suffix(".cfg"), tmp_path / "net.onnx", force=True)
        for index, output in enumerate(run(tmp_path / "net.onnx", arrays["input"])):
            np.testing.assert_allclose(output, arrays[f"output{index}"], atol=1e-4)


def test_relu6(tmp_path):
    path = exported(tmp_path, cfg("activation activation=relu6", net="inputs=3"))
    assert run(path, np.float32([[-1, 2, 9]]))[0].ravel().tolist() == [0, 2, 6]


@pytest.mark.parametrize("name", ["strides", "blur", "local", "average", "reverse-reorg", "misaligned", "yolo"])
def test_the_shape_rules_agree_with_onnx(name):
    shapes = Shapes(to_onnx(model(NETWORKS[name]), RANDOM))
    resolved = shapes.resolve(shapes.bind(3, None))
    for sized in shapes_of(NETWORKS[name]).layers:
        made = [value for value in resolved.info if value.producer() and value.name.startswith(sized.layer.name)]
        assert (3, *sized.passed.shape) in map(resolved.shape, made), sized.layer.name


def test_a_zoo_network_exports_with_random_weights_at_another_size(tmp_path):
    netfit.export("zoo:yolov3-tiny", tmp_path / "net.onnx", random_weights=True, input=(64, 96), decode=True)
    boxes, scores = run(tmp_path / "net.onnx", np.ones((1, 3, 64, 96), np.float32))
    assert (boxes.shape, scores.shape) == ((1, 90, 4), (1, 90, 80))
    assert np.isfinite(boxes).all()
    assert 0 < scores.min() < scores.max() < 1


def test_older_headers(tmp_path):
    text = cfg("connected output=3 activation=linear", net="inputs=3")
    image, values = np.float32([[1, 0, 0]]), np.float32([0, 0, 0, *range(9)]).tobytes()
    short, transposed = weights_for(text, (0, 1, 0))[:16], weights_for(text, (0, 1001, 0))[:20]
    assert run(exported(tmp_path, text, short + values), image)[0].ravel().tolist() == [0, 3, 6]
    assert run(exported(tmp_path, text, transposed + values), image)[0].ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (weights_for(DETECTOR)[:2000], "ends before the end of layer 1 [convolutional]"),
        (weights_for(DETECTOR)[:-4], "ends before the end of layer 7 [convolutional]"),
        (weights_for(DETECTOR) + bytes(8), "goes on for 8 B after layer 7 [convolutional]"),
        (weights_for(DETECTOR)[:20] + weights_for(DETECTOR)[20:][::-1], "impossible batch-norm variances for layer 0"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"", "is empty"),
        (b"\x0a\x03net" * 9, "is not a Darknet weights file"),
    ],
    ids=["short", "one short", "long", "other", "pointer", "empty", "foreign"],
)
def test_weights_that_do_not_match_are_refused_and_nothing_is_written(tmp_path, weights, message):
    with pytest.raises(FileError) as refusal:
        exported(tmp_path, DETECTOR, weights)
    assert message in str(refusal.value)
    assert not (tmp_path / "net.onnx").exists()


@pytest.mark.parametrize(
    "section",
    [
        "lstm output=2",
        "mystery",
        conv(4, "xnor=1"),
        conv(4, "coordconv=1"),
        conv(4, "dilation=2 pad=0"),
        conv(4, "groups=3"),
        "connected activation=mish",
        "softmax tree=9k.tree",
        "maxpool size=2 padding=6",
        "reorg3d stride=3",
        "scale_channels from=0",
        "crop crop_width=9 crop_height=9",
    ],
)
def test_a_layer_that_cannot_be_converted_is_named(section):
    with pytest.raises(FileError, match=rf"test.cfg:14: layer 1 \[{section.split()[0]}\] cannot be converted"):
        to_onnx(model(cfg(conv(4), section)), RANDOM)


def test_a_route_from_a_blurred_layer_is_refused():
    with pytest.raises(FileError, match="mixes blurred and unblurred"):
        to_onnx(model(cfg(conv(4, "stride=2 antialiasing=1"), "route layers=0")), RANDOM)


def test_a_branch_that_only_training_uses_is_left_out():
    text = cfg(conv(6), "yolo classes=1", "route layers=0", conv(4), "contrastive yolo_layer=1")
    assert [value.name for value in to_onnx(model(text), RANDOM).graph.outputs] == ["yolo_1"]


def test_decoding_needs_a_head():
    with pytest.raises(netfit.NetfitError, match="leave --decode out"):
        to_onnx(model(cfg(conv(4))), Lowering(Weights.RANDOM, decode=True))
