"""The GPU's rules, which are read from Caffe's source, and the options and findings."""

import pickle
from collections import Counter

import pytest

import netfit
from netfit.devices import CUDA
from netfit.devices.context import cudnn_handle_cost
from netfit.errors import SettingError
from netfit.units import MIB
from tests.caffe import nets
from tests.caffe.nets import conv, layer, one, source
from tests.caffe.samples import DEPLOY, SOLVER, TRAIN_VAL

X = source("x", 2, 4, 7, 6)
X_BYTES = 4 * 2 * 4 * 7 * 6
BATCH_BYTES = 4 * 12 * (3 * 32 * 32 + 1)


def estimate(text, **settings):
    return netfit.estimate(nets.read(text), **settings)


def held(timeline):
    sizes = Counter()
    for buffer in timeline.live_at(len(timeline.trace.events)):
        sizes[buffer.label] += buffer.size
    return sizes


def findings(answer):
    return {finding.id: finding for finding in answer.findings}


def test_weights_wait_on_the_host_until_the_first_run():
    answer = estimate(DEPLOY, options={"cudnn": False}).to_dict()
    weights = 4 * answer["model"]["parameters"]
    assert answer["device"] == "cuda"
    assert answer["phases"]["load"]["held"]["requested"] == 0
    assert answer["phases"]["first_run"]["categories"]["weights"] == weights
    assert answer["host"]["phases"]["load"]["categories"]["weights"] == 2 * weights  # and the parsed file
    assert answer["host"]["phases"]["steady"]["categories"]["activations"] == 4 * 8 * (3 * 32 * 32 + 10)


@pytest.mark.parametrize(
    ("body", "label", "with_cudnn", "without"),
    [
        (conv("x", "y"), "column buffer", 0, 4 * 4 * 9 * 5 * 4),
        (conv("x", "y", "num_output: 4 kernel_size: 3 engine: CAFFE"), "column buffer", 2880, 2880),
        (conv("x", "y", "num_output: 4 kernel_size: 3 dilation: 2"), "column buffer", 864, 864),
        (conv("x", "y", kind="Deconvolution"), "column buffer", 6048, 6048),
        (one("LRN"), "LRN scale", 0, X_BYTES),
        (one("LRN", "local_size: 17"), "LRN scale", X_BYTES, X_BYTES),
        (one("LRN", "norm_region: WITHIN_CHANNEL"), "cuDNN workspace", 2 * X_BYTES, 0),
        (nets.pool("kernel_size: 1"), "pooling mask", X_BYTES, X_BYTES),
        (one("Dropout"), "dropout mask", 0, 0),
        (one("Softmax"), "softmax scale", 0, X_BYTES // 4),
        (one("ArgMax"), "output", 0, 0),
        (one("EuclideanLoss", bottoms="x x"), "input gradient", 0, 0),
        (source("t", 2, 4, 7, 6) + one("SigmoidCrossEntropyLoss", bottoms="x t"), "input gradient", 2688, 2688),
        (source("t", 2, 7, 6) + one("SoftmaxWithLoss", bottoms="x t"), "input gradient", X_BYTES, X_BYTES),
    ],
)
def test_buffers_on_a_gpu(body, label, with_cudnn, without):
    assert held(estimate(X + body).timeline)[label] == with_cudnn
    assert held(estimate(X + body, options={"cudnn": 0}).timeline)[label] == without


def test_each_group_of_a_cudnn_convolution_has_three_handles_and_workspaces():
    answer = estimate(
        source("x", 32, 64, 28, 28)
        + conv("x", "y", "num_output: 64 kernel_size: 3 group: 64")
        + one("ReLU", bottoms="y")
    )
    assert held(answer.timeline)["cuDNN handles"] == 3 * 64 * cudnn_handle_cost(CUDA).likely
    assert "193 cuDNN handles" in findings(answer)["cudnn-handles"].message
    workspace = next(buffer for buffer in answer.timeline.buffers if buffer.label == "cuDNN workspace")
    assert workspace.high <= 3 * 64 * 8 * MIB
    assert workspace.size % (3 * 64) == 0


def test_the_drivers_rounding_only_widens_the_range():
    answer = estimate(source("x", 3, MIB // 4) + one("ELU"), options={"cudnn": 0, "context": 0})
    assert (answer.peak_bytes, answer.range_bytes) == (6 * MIB, (6 * MIB, 8 * MIB))


def test_cudnn_gives_the_image_no_gradient():
    assert held(estimate(TRAIN_VAL, mode="train").timeline)["input gradient"] == 0
    assert held(estimate(TRAIN_VAL, mode="train", options={"cudnn": 0}).timeline)["input gradient"] == BATCH_BYTES - 48


@pytest.mark.parametrize(
    ("optimizer", "copies"), [("none", 0), ("sgd", 1), ("rmsprop", 1), ("adadelta", 2), ("adam", 2)]
)
def test_solvers_keep_no_temporaries_on_a_gpu(optimizer, copies):
    answer = estimate(TRAIN_VAL, mode="train", optimizer=optimizer)
    assert answer.categories["optimizer"] == copies * 4 * answer.replay.parameters


def test_a_data_layer_holds_four_batches_more_at_load_and_three_at_the_peak():
    plain = nets.requested(estimate(TRAIN_VAL, mode="train", device="cpu", options={"prefetch": 0}))
    for options, depth in [({}, 4), ({"prefetch": 2}, 2)]:
        found = nets.requested(estimate(TRAIN_VAL, mode="train", device="cpu", options=options))
        assert found == [plain[0] + depth * BATCH_BYTES, plain[1] + (depth - 1) * BATCH_BYTES]
    on_gpu = estimate(TRAIN_VAL, mode="train")
    assert held(on_gpu.timeline)["prefetched batch"] == held(on_gpu.host)["prefetched batch"] == 3 * BATCH_BYTES


def test_hdf5_data_is_a_lower_bound_where_the_file_counts():
    text = layer("HDF5Data", "", "x", "hdf5_data_param { batch_size: 2 }") + conv("x", "y")
    assert "whole data file" in estimate(text, device="cpu", input=(1, 8, 8)).replay.unknown[0]
    assert not estimate(text, input=(1, 8, 8)).lower_bound


def test_oversampling_runs_ten_crops_of_each_image():
    crops = estimate(DEPLOY, batch=3, device="cpu", options={"oversample": 1})
    assert crops.peak_bytes == estimate(DEPLOY, batch=30, device="cpu").peak_bytes
    assert findings(crops)["oversample"].bytes == 9 * crops.categories["activations"] // 10
    assert netfit.estimate("zoo:caffenet", options={"oversample": 1}).settings_dict()["batch"] == 1


def test_a_test_net_has_its_own_activations_and_shares_the_weights(save):
    save(TRAIN_VAL)
    both = netfit.estimate(save(SOLVER, "solver.prototxt"), mode="train", device="cpu")
    alone = estimate(TRAIN_VAL, mode="train", optimizer="adam", device="cpu")
    assert findings(both)["test-net"].bytes == both.peak_bytes - alone.peak_bytes
    assert both.categories["weights"] == alone.categories["weights"]
    assert sum(row.parameters for row in both.replay.layers) == both.replay.parameters == alone.replay.parameters


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (DEPLOY, {"batch": 3, "input": (40, 48)}),
        (DEPLOY, {"input": {"data": (25, 1, 20, 20)}, "options": {"oversample": True}}),
        (TRAIN_VAL.replace("mean_value: 2 mean_value: 3", ""), {"mode": "train"}),
        (nets.SOLVERS["test net"], {"mode": "train", "input": (12, 12), "device": "cpu"}),
        (nets.NETS["lstm"], {"mode": "train"}),
    ],
)
def test_the_settings_shown_give_the_same_answer_again(text, settings):
    first = estimate(text, **settings).to_dict()
    assert estimate(text, device=first["device"], **first["settings"]).to_dict() == first


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "cpu", "options": {"cudnn": 1}},
        {"mode": "train", "options": {"oversample": 1}},
        {"options": {"iter_size": 2}},
        {"mode": "train", "options": {"test_batch": 2}},
    ],
)
def test_an_option_that_would_do_nothing_is_refused(settings):
    with pytest.raises(SettingError, match="leave it out"):
        estimate(TRAIN_VAL, **settings)


@pytest.mark.parametrize(
    ("model", "settings", "warning"),
    [
        ("zoo:caffenet", {"batch": 10000}, "Caffe would stop at conv1"),
        ("zoo:caffenet", {"input": (300, 300)}, "changes the parameters of fc6"),
        (nets.read(DEPLOY), {"mode": "train"}, "No layer runs backward"),
    ],
)
def test_warnings(model, settings, warning):
    assert warning in " ".join(netfit.estimate(model, **settings).warnings)


@pytest.mark.parametrize(
    ("body", "name", "size"),
    [
        (conv("x", "y"), "column-buffers", 2880),
        (one("BatchNorm"), "normalization-copies", 2 * X_BYTES),
        (one("ReLU"), "not-in-place", X_BYTES),
        (one("Dropout"), "masks", X_BYTES),
    ],
)
def test_findings_come_from_the_trace(body, name, size):
    found = findings(estimate(X + body, device="cpu"))
    assert found[name].bytes == size
    assert sum(step for _, step in found["first-run-growth"].steps) == found["first-run-growth"].bytes


def test_a_trace_survives_pickling():
    trace = estimate(TRAIN_VAL, mode="train").replay.trace
    sent = pickle.loads(pickle.dumps(trace))
    assert [(each.size, each.role, each.pool) for each in sent.buffers] == [
        (each.size, each.role, each.pool) for each in trace.buffers
    ]


def test_flops_are_for_one_sample():
    rows = estimate(DEPLOY).replay.layers
    assert [row.flops for row in rows if row.flops] == [2 * 16 * 27 * 15 * 15, 2 * 16 * 10]


def test_a_solver_for_the_cpu_is_pointed_out_on_a_gpu(save):
    save(TRAIN_VAL)
    solver = save(SOLVER + "\nsolver_mode: CPU\n", "solver.prototxt")
    assert "use --device cpu" in " ".join(netfit.estimate(solver, mode="train").warnings)
    assert not netfit.estimate(solver, mode="train", device="cpu").warnings


@pytest.mark.parametrize(
    ("model", "settings", "name", "advice"),
    [
        ("zoo:squeezenet-1.1", {}, "cudnn-handles", ""),
        ("zoo:caffenet", {}, "cudnn-handles", "engine: CAFFE trades them for a column buffer."),
        ("zoo:squeezenet-1.0", {"batch": 1}, "activations-outweigh-weights", "input; fewer weights would hardly help."),
        ("zoo:caffenet", {"batch": 64}, "activations-outweigh-weights", "Use a smaller batch or input."),
        ("zoo:squeezenet-1.1", {"batch": 1, "device": "cpu"}, "column-buffers", "not with the batch."),
    ],
)
def test_advice_is_only_what_can_help(model, settings, name, advice):
    given = findings(netfit.estimate(model, **settings))[name].advice
    assert given.endswith(advice) if advice else not given
    assert "smaller batch" not in given or settings["batch"] > 1
