"""The forks' layers in ONNX, against plain NumPy versions of their source."""

import numpy as np
import pytest

import netfit
from netfit.errors import FileError
from tests.caffe import detectors, nets
from tests.caffe.detectors import CLASSES, DETECTION, PRIORS, ssd_deploy
from tests.caffe.nets import conv, layer, one, source

pytestmark = pytest.mark.filterwarnings("ignore:.*stock Caffe")

X = source("x", 2, 4, 7, 6)
IMAGES = {"data": nets.values("images", (3, 3, 32, 32)).astype(np.float32)}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (one("Permute", "order: [0, 3]"), lambda x, w: x.transpose(0, 3, 1, 2)),
        (one("ShuffleChannel", "group: 2", "shuffle_channel"), lambda x, w: x[:, [0, 2, 1, 3]]),
        (one("Power", "scale: 9", tops="p") + one("ReLU6", bottoms="p"), lambda x, w: (9 * x).clip(0, 6)),
        (one("Normalize"), lambda x, w: w[0] * x / np.sqrt((x * x).sum((1, 2, 3), keepdims=True))),
        (
            one("Normalize", "across_spatial: false channel_shared: false eps: 0.5", "norm"),
            lambda x, w: w[0][:, None, None] * x / np.sqrt((x * x).sum(1, keepdims=True) + 0.5),
        ),
        *(
            (conv("x", "y", fields, kind=kind), lambda x, w: x * w[0][:, 0] + w[1][:, None, None])
            for kind, fields in [
                ("ConvolutionDepthwise", "kernel_size: 1"),
                ("DepthwiseConvolution", "kernel_size: 1 num_output: 4 group: 4"),
            ]
        ),
    ],
)
def test_layers(body, expected, tmp_path):
    wanted = expected(nets.feeds(X)["x"], nets.weights(nets.nodes_of(X + body)[-1]))
    np.testing.assert_allclose(nets.run_exported(X + body, tmp_path)[0], wanted, atol=1e-5)


def test_prior_boxes(tmp_path):
    fields = "min_size: 4.9 max_size: 16 aspect_ratio: 4 flip: false clip: true variance: 0.3"
    text = (
        source("x", 1, 1, 1, 2) + source("image", 1, 3, 10, 20) + one("PriorBox", fields, "prior_box", "y", "x image")
    )
    (((boxes, variances),),) = nets.run_exported(text, tmp_path)
    first_cell = [[3, 3, 7, 7], [1, 1, 9, 9], [1, 4, 9, 6]]
    in_pixels = np.concatenate([first_cell, np.add(first_cell, [10, 0, 10, 0])])
    np.testing.assert_allclose(boxes.reshape(-1, 4), in_pixels / [20, 10, 20, 10], atol=1e-6)
    assert set(variances) == {np.float32(0.3)}


def decode(offsets, priors, variances, code):
    offsets, sides = offsets * variances, priors[:, 2:] - priors[:, :2]
    if code != "CENTER_SIZE":
        return priors + offsets * (np.tile(sides, 2) if code == "CORNER_SIZE" else 1)
    centres, reach = (priors[:, :2] + priors[:, 2:]) / 2 + offsets[:, :2] * sides, np.exp(offsets[:, 2:]) * sides / 2
    return np.hstack([centres - reach, centres + reach])


def overlap(a, b):
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def detect(image, boxes, scores, most):
    rows = []
    for label in range(1, CLASSES):
        kept = []
        for place in np.argsort(-scores[:, label], kind="stable")[:50]:
            if scores[place, label] > 0.3 and all(overlap(boxes[place], boxes[other]) <= 0.45 for other in kept):
                kept.append(place)
        rows += [[image, label, scores[place, label], *boxes[place]] for place in kept]
    return [rows[place] for place in sorted(np.argsort([-row[2] for row in rows], kind="stable")[:most])]


@pytest.mark.parametrize(
    ("code", "most"), [("CENTER_SIZE", 20), ("CORNER_SIZE", 20), ("CENTER_SIZE", -1), ("CORNER", 999)]
)
def test_detections(code, most, tmp_path):
    start = detectors.SSD_SCORES + one("Power", "scale: 0.05", tops="loc", bottoms="loc") * (code == "CENTER_SIZE")
    fields = DETECTION.replace("CENTER_SIZE", code).replace("keep_top_k: 20", f"keep_top_k: {most}")
    text = start + one("DetectionOutput", fields, "detection_output", "y", "loc scores priors")
    bottoms = start + layer("Split", "priors", "same")
    offsets, scores, priors = nets.run_exported(bottoms, tmp_path, inputs=IMAGES)
    wanted = []
    for image in range(3):
        boxes = decode(offsets[image].reshape(-1, 4), *priors.reshape(2, PRIORS, 4), code)
        wanted += detect(image, boxes, scores[image].reshape(PRIORS, CLASSES), most if most > 0 else None)
    assert len(wanted) >= 60
    np.testing.assert_allclose(nets.run_exported(text, tmp_path, inputs=IMAGES)[0], [[wanted]], atol=1e-5)


def test_with_nothing_found_each_image_gets_a_row_of_minus_one(tmp_path):
    (found,) = nets.run_exported(ssd_deploy(DETECTION.replace("0.3", "2")), tmp_path, inputs=IMAGES)
    assert found.tolist() == [[[[image, *[-1] * 6] for image in range(3)]]]


def test_the_engine_runs_ssd(tmp_path):
    image = {"data": IMAGES["data"][:1]}
    (wanted,) = nets.run_exported(ssd_deploy(), tmp_path, inputs=image)
    found = netfit.Session(tmp_path / "net.prototxt", threads=1).run(image)["found"]
    np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ssd_deploy(DETECTION.replace("top_k: 50", "eta: 0.9")), "an eta below 1"),
        (detectors.SSD_TRAIN, "is for training"),
        (detectors.RCNN_TEST, "ProposalLayer layer .* cannot be converted"),
    ],
)
def test_what_cannot_be_converted_is_named(text, message, tmp_path):
    with pytest.raises(FileError, match=message):
        nets.run_exported(text, tmp_path)
