"""The forks' layers. Each figure is worked out by hand from the fork's source."""

import pytest

import netfit
from netfit.errors import FileError, SettingError
from netfit.units import GIB
from tests.caffe import detectors
from tests.caffe.detectors import PRIORS, RCNN_TEST, RCNN_TRAIN, SEGNET, SSD_TRAIN, python, ssd_deploy
from tests.caffe.nets import conv, layer, one, source
from tests.caffe.test_runtime import X_BYTES, X, estimate, held

NO_CUDNN = {"cudnn": False}
LEARNS = conv("in", "x", "num_output: 4 kernel_size: 1")
DEPTHWISE = "num_output: 4 group: 4 kernel_size: 3 pad: 1"


def shapes(answer):
    return {row.name: row.shape for row in answer.replay.layers}


def owned(answer, kind, label):
    """Bytes on the device under `label` that belong to layers of one kind."""
    rows = answer.replay.layers
    buffers = (each for each in answer.replay.trace.buffers if each.layer is not None and not each.pool.host)
    return sum(each.size for each in buffers if each.label == label and rows[each.layer].kind == kind)


@pytest.mark.parametrize(
    ("body", "shape", "parameters"),
    [
        (one("Permute", "order: 0 order: 2"), (2, 7, 4, 6), 0),
        (one("Normalize"), (2, 4, 7, 6), 1),
        (one("Normalize", "channel_shared: false", "norm"), (2, 4, 7, 6), 4),
        (one("PriorBox", "min_size: 3 aspect_ratio: [2, 0.5, 1]", "prior_box", bottoms="x x"), (1, 2, 504), 0),
        (one("PriorBox", "min_size: [3, 4] max_size: [5, 6]", "prior_box", bottoms="x x"), (1, 2, 672), 0),
        (one("BN"), (2, 4, 7, 6), 8),
        (one("BN", "frozen: true"), (2, 4, 7, 6), 16),
        (one("Upsample", "scale: 3"), (2, 4, 21, 18), 0),
        (one("Upsample", "upsample_h: 13 upsample_w: 11", bottoms="x x"), (2, 4, 13, 11), 0),
        (one("ShuffleChannel", "group: 2", "shuffle_channel"), (2, 4, 7, 6), 0),
        (conv("x", "y", "kernel_size: 3 stride: 2", kind="ConvolutionDepthwise"), (2, 4, 3, 2), 40),
        (conv("x", "y", DEPTHWISE, kind="DepthwiseConvolution"), (2, 4, 7, 6), 40),
        (conv("x", "y", "num_output: 1 kernel_size: 3 pad: 2 hole: 2"), (2, 1, 7, 6), 37),
        (
            source("r", 9, 5) + one("PSROIPooling", "output_dim: 1 group_size: 2", "psroi_pooling", "y", "x r"),
            (9, 1, 2, 2),
            0,
        ),
    ],
)
def test_shapes_and_parameters(body, shape, parameters):
    answer = estimate(X + body)
    assert (answer.replay.layers[-1].shape, answer.replay.parameters) == (shape, parameters)
    assert not answer.lower_bound


@pytest.mark.parametrize(
    ("body", "kind", "label", "size"),
    [
        (one("Permute", "order: 1"), "Permute", "output", X_BYTES),
        (one("Permute", "order: 0"), "Permute", "output", 0),
        (one("Normalize"), "Normalize", "copy of the input", X_BYTES // 2),
        (one("BN"), "BN", "copy of the input", 2 * X_BYTES),
        (one("BN", "bn_mode: INFERENCE"), "BN", "copy of the input", X_BYTES),
        (one("BN", "frozen: true"), "BN", "copy of the input", X_BYTES),
        (
            conv("x", "y", DEPTHWISE, kind="ConvolutionDepthwise"),
            "ConvolutionDepthwise",
            "gradient terms",
            10 * X_BYTES,
        ),
        (conv("x", "y", DEPTHWISE, kind="DepthwiseConvolution"), "DepthwiseConvolution", "column buffer", 0),
        (conv("x", "y", DEPTHWISE, kind="DepthwiseConvolution"), "DepthwiseConvolution", "cuDNN handles", 0),
        (layer("SmoothL1Loss", "x in", "y"), "SmoothL1Loss", "differences", 2 * X_BYTES),
    ],
)
def test_buffers_in_training_on_a_gpu(body, kind, label, size):
    text = "force_backward: true\n" + source("in", 2, 4, 7, 6) + LEARNS + body
    assert owned(estimate(text, mode="train"), kind, label) == size


def test_depthwise_convolution_has_a_column_buffer_only_on_the_cpu():
    answer = estimate(X + conv("x", "y", DEPTHWISE, kind="DepthwiseConvolution"), device="cpu")
    assert held(answer.timeline)["column buffer"] == 9 * X_BYTES // 2


@pytest.mark.parametrize(
    "body",
    [
        one("Normalize", 'normalize_type: "L2"'),
        one("PriorBox", "min_size: 3 density: 4", "prior_box", bottoms="x x"),
        one("Upsample", bottoms="x x x"),
        python("ProposalLayer", "x x x x x", "y"),
    ],
)
def test_another_forks_layer_of_the_same_name_is_unknown(body):
    answer = estimate(X + body)
    assert answer.lower_bound
    assert answer.replay.layers[-1].shape is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (X + one("Permute", "order: 1 order: 1"), "each axis at most once"),
        (X + one("PriorBox", "max_size: 3", "prior_box", bottoms="x x"), "needs a min_size"),
        (X + one("PriorBox", "min_size: 3 aspect_ratio: 0", "prior_box", bottoms="x x"), "each above 0"),
        (X + one("ShuffleChannel", "group: 3", "shuffle_channel"), "divide into 3 groups"),
        (ssd_deploy("num_classes: 21"), f"21 scores for each of {PRIORS} prior boxes"),
        (SSD_TRAIN.replace("WARP", "FIT_SMALL_SIZE"), "give it with --input"),
        (X + conv("x", "y", "num_output: ${CLASSES}"), "template's variable"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(FileError, match=message):
        estimate(text)


def test_ssd_inference():
    answer = estimate(ssd_deploy(), batch=2)
    assert shapes(answer)["concat_priors"] == (1, 2, 4 * PRIORS)
    assert shapes(answer)["detectionoutput_found"] == (1, 1, 40, 7)
    assert owned(answer, "DetectionOutput", "decoded boxes and scores") == 4 * 2 * PRIORS * (4 + 3)
    assert owned(answer, "DetectionOutput", "output") == 0
    before = estimate(detectors.SSD_SCORES, batch=2).replay.figures["memory_required_for_data"]
    assert answer.replay.figures["memory_required_for_data"] == before + 4 * 7


def test_ssd_training():
    answer = estimate(SSD_TRAIN, mode="train")
    batch = 4 * 12 * (3 * 32 * 32 + 8)
    assert (answer.job.settings.batch, answer.lower_bound) == (12, False)
    assert answer.replay.parameters == estimate(ssd_deploy()).replay.parameters > 0
    assert owned(answer, "AnnotatedData", "prefetched batch") == 3 * batch
    assert owned(answer, "Concat", "output gradient") == 4 * 12 * PRIORS * (4 + 3)
    chosen = next(each for each in answer.replay.trace.buffers if each.label == "chosen boxes")
    assert chosen.low < chosen.size < chosen.high == 4 * 12 * PRIORS * (20 + 4 * 3 + 2)


def test_faster_rcnn_runs_at_its_programs_size_and_says_so():
    answer = estimate(RCNN_TEST)
    assert (shapes(answer)["input_data"], shapes(answer)["roipooling_pooled"]) == ((1, 3, 600, 1000), (300, 16, 7, 7))
    assert owned(answer, "ROIPooling", "pooling mask") == 4 * 300 * 16 * 49
    assert owned(answer, "ProposalLayer", "overlap mask") == 2 * 6000 * (20 + 8 * 94)  # Once in each pass.
    assert "up to 600x1000 (--input) and 300 regions" in " ".join(answer.warnings)
    told = shapes(estimate(RCNN_TEST, input=(224, 224), options={"rois": 50}))
    assert (told["input_data"], told["roipooling_pooled"]) == ((1, 3, 224, 224), (50, 16, 7, 7))
    by_name = estimate(RCNN_TEST, input={"rois": (70, 5)})
    assert (shapes(by_name)["roipooling_pooled"], by_name.job.settings.options.rois) == ((70, 16, 7, 7), None)
    with pytest.raises(FileError, match="a batch of one image"):
        estimate(RCNN_TEST, batch=2)
    with pytest.raises(SettingError, match="rois: no layer"):
        estimate(X, options={"rois": 5})


def test_faster_rcnn_training():
    answer = estimate(RCNN_TRAIN, mode="train")
    assert not answer.lower_bound
    assert shapes(answer)["python_anchor_labels_wanted_inside_outside"] == (1, 1, 9 * 37, 62)
    assert owned(answer, "ROIPooling", "output gradient") == 4 * 128 * 16 * 49
    assert owned(answer, "ProposalLayer", "output") == 0  # Only another Python layer reads it.


def test_fast_rcnn_takes_its_regions_from_the_data_or_asks():
    body = conv("data", "features") + detectors.REGION_HEAD
    trained = estimate(python("RoIDataLayer", "", "data rois labels a b c") + body, mode="train")
    assert (trained.job.settings.batch, shapes(trained)["roipooling_pooled"]) == (2, (128, 4, 7, 7))
    deploy = source("data", 1, 3, 64, 64) + source("rois", 1, 5) + body
    assert "--input rois=Nx5" in estimate(deploy).replay.unknown[0]
    assert not estimate(deploy, input={"rois": (2000, 5)}).lower_bound


def test_segnet_and_deeplab_bring_a_label_for_each_pixel():
    answer = estimate(SEGNET, mode="train")
    assert shapes(answer)["upsample_large"] == (4, 8, 45, 60)
    assert owned(answer, "DenseImageData", "prefetched batch") == 0
    assert owned(answer, "Pooling", "output gradient") == 4 * 4 * 8 * 23 * 30  # None for the mask.
    old = 'layers { name: "d" type: IMAGE_SEG_DATA top: "data" top: "label" image_data_param { batch_size: 3 } '
    old += 'transform_param { crop_size: 9 } } layers { type: SEG_ACCURACY bottom: "data" bottom: "label" top: "a" }'
    assert owned(estimate(old), "ImageSegData", "prefetched batch") == 5 * 4 * 3 * (3 + 1) * 81


@pytest.mark.parametrize(
    ("text", "mode", "knob"),
    [
        (SSD_TRAIN, "train", "batch"),
        (SSD_TRAIN, "train", "input"),
        (SEGNET, "train", "input"),
        (RCNN_TEST, "infer", "input"),
    ],
)
def test_a_written_fork_needs_what_fit_said(save, tmp_path, text, mode, knob):
    settings = {"mode": mode, "options": NO_CUDNN}
    path = save(text)
    found = netfit.fit(path, budget=netfit.estimate(path, **settings).need.high - 1, vary=knob, **settings)
    assert [change.knob for change in found.choice.changes] == [knob]
    assert netfit.estimate(found.write(tmp_path / "fitted.prototxt")[0], **settings).need == found.best.need


def test_faster_rcnns_changes_go_to_its_configuration(save, tmp_path):
    path = save(RCNN_TRAIN)
    wanted = netfit.estimate(path, mode="train", options={"rois": 64})
    found = netfit.fit(path, mode="train", budget=wanted.need.high, vary="rois")
    assert found.choice.instructions == ["TRAIN.BATCH_SIZE: 64  # in py-faster-rcnn's configuration"]
    net, configuration = found.write(tmp_path / "fitted.prototxt")
    assert (net.read_text(), configuration.read_text()) == (RCNN_TRAIN, "TRAIN:\n  BATCH_SIZE: 64\n")


def test_layers_after_a_chain_of_fork_layers_are_counted():
    text = (
        source("in", 16, 8, 256, 256)
        + conv("in", "each", "kernel_size: 3 pad: 1", kind="ConvolutionDepthwise")
        + one("ShuffleChannel", "group: 4", "shuffle_channel", "mixed", "each")
        + layer("BN", "mixed", "even")
        + conv("even", "x", "num_output: 512 kernel_size: 1")
        + one("Permute", "order: [0, 2, 3, 1]")
    )
    answer = estimate(text, device="gtx-1050")
    assert (answer.verdict, answer.replay.parameters) == ("does not fit", 80 + 16 + 9 * 512)
    assert answer.need.likely == pytest.approx(4.3 * GIB, rel=0.01)
