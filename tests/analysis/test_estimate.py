import json

import pytest

import netfit
from netfit import SettingError

JOBS = [
    ("zoo:yolov3-tiny", {"mode": "train", "batch": 8, "device": "rtx-3060", "options": {"context": "300MiB"}}),
    ("zoo:squeezenet-1.1", {"device": "cpu"}),
    ("zoo:leela-2x16", {"precision": "auto"}),
    ("zoo:alexnet", {"runtime": "cntk", "options": {"threads": 2}}),
    ("zoo:squeezenet-1.1", {"runtime": "onnxruntime", "batch": 2}),
    ("zoo:squeezenet-1.1", {"runtime": "netfit", "batch": 1}),
]


@pytest.mark.parametrize(("model", "settings"), JOBS)
def test_every_runtime_s_answer_adds_up_and_its_settings_give_it_again(model, settings):
    answer = json.loads(json.dumps(netfit.estimate(model, **settings).to_dict()))
    for phase in answer["phases"].values():
        assert sum(phase["categories"].values()) == phase["peak"]["process"] >= phase["held"]["process"]
        assert phase["peak"]["requested"] <= phase["peak"]["reserved"]
    low, high = answer["range_bytes"]
    assert low <= answer["peak_bytes"] == max(phase["peak"]["process"] for phase in answer["phases"].values()) <= high
    sizes = [finding["bytes"] for finding in answer["findings"]]
    assert sizes == sorted(sizes, reverse=True)
    again = netfit.estimate(model, runtime=answer["runtime"], device=answer["device"], **answer["settings"])
    assert again.peak_bytes == answer["peak_bytes"]


def test_the_verdict_follows_the_range():
    need = netfit.estimate("zoo:yolov3-tiny", batch=64).need
    verdicts = [
        netfit.estimate("zoo:yolov3-tiny", batch=64, budget=budget).verdict
        for budget in (need.high, need.high - 1, need.low, need.low - 1)
    ]
    assert verdicts == ["fits", "tight", "tight", "does not fit"]
    tight = netfit.estimate("zoo:yolov3-tiny", batch=64, budget=need.likely)
    assert (tight.fits(), tight.fits(optimistic=True)) == (False, True)
    assert netfit.estimate("zoo:yolov3-tiny").verdict is None


def test_what_is_in_use_comes_off_the_smaller_of_card_and_budget():
    card = netfit.estimate("zoo:yolov3-tiny", device="v100-16gb", in_use="1GiB")
    both = netfit.estimate("zoo:yolov3-tiny", device="v100-16gb", budget="4GiB", in_use="1GiB")
    assert (card.budget_bytes, both.budget_bytes) == ((16160 - 1024) << 20, 3 << 30)


def test_the_context_can_be_set():
    assert netfit.estimate("zoo:yolov3-tiny", options={"context": "100MiB"}).timeline.baseline_bytes == 100 << 20


def test_an_unknown_layer_never_fits(tmp_path):
    path = tmp_path / "odd.cfg"
    path.write_text("[net]\nwidth=32\nheight=32\nchannels=3\n[convolutional]\nfilters=4\n[warp]\n")
    estimate = netfit.estimate(path, budget="64GiB")
    assert (estimate.verdict, estimate.fits(optimistic=True), estimate.to_dict()["lower_bound"]) == (
        "unknown",
        False,
        True,
    )
    assert "at least" in str(estimate)
    assert "warp" in str(estimate)
    assert not netfit.fit(path, budget="64GiB").fits


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime": "darknett"}, "Did you mean darknet"),
        ({"runtime": "caffe"}, "caffe cannot run yolov3-tiny"),
        ({"mode": "test"}, "Choose from infer, train"),
        ({"device": "opencl"}, "not on opencl"),
        ({"device": "rtx-306"}, "rtx-3060"),
        ({"options": {"subdivision": 2}}, "Did you mean subdivisions"),
        ({"options": {"cudnn": "maybe"}}, "not a switch"),
        ({"options": ["cudnn"]}, "not a mapping"),
        ({"options": {"context": 1}, "device": "cpu"}, "only a GPU"),
        ({"optimizer": "adam"}, "only training"),
        ({"precision": "int4"}, "precision on darknet"),
        ({"batch": 0}, "batch"),
        ({"in_use": "1GiB"}, "no total"),
        ({"in_use": "2GiB", "budget": "1GiB"}, "leaves nothing"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        netfit.estimate("zoo:yolov3-tiny", **settings)


@pytest.mark.parametrize(
    ("model", "message"),
    [("zoo:yolov-3", "Did you mean yolov3"), ({"weight": 1}, "type dict is not a model"), ("", "not a")],
)
def test_what_is_no_model_is_refused(model, message):
    with pytest.raises(SettingError, match=message):
        netfit.estimate(model)
