"""Cfgs for other Darknets, layers of unknown kind, mistyped numbers, and what a verdict takes for granted."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import netfit
from netfit import FileError, formats
from netfit.formats import Lowering, Weights
from netfit.units import MIB
from tests.darknet.cfgs import DETECTOR, cfg, conv, estimate, finding, layer_floats, model, requested


def shapes(answer):
    return [layer.shape and layer.shape[1:] for layer in answer.replay.layers]


def said(answer):
    return " ".join(answer.warnings)


def test_an_unknown_layer_that_shrinks_its_input_does_not_rule_a_card_out():
    def answer(kind):
        text = cfg(conv(8), f"{kind} stride=8 size=8", conv(768, "size=1"), net="width=960 height=960 channels=3")
        return estimate(text, device="gtx-1050")

    unknown, known = answer("spacetobatch"), answer("maxpool")
    assert (unknown.verdict, known.verdict) == ("unknown", "fits")
    assert requested(unknown) <= requested(known)


def test_after_an_unknown_layer_only_what_is_certain_counts():
    answer = estimate(cfg(conv(4), "mystery", conv(5), "maxpool", conv(6), "route layers=0", conv(7)))
    assert shapes(answer) == [(4, 8, 8), None, None, None, None, (4, 8, 8), (7, 8, 8)]
    assert [layer.parameters for layer in answer.replay.layers[2:5]] == [5 * 9 + 5, 0, 6 * 5 * 9 + 6]
    assert "layers 2, 3 and 4 depend on an unknown layer" in answer.replay.unknown[1]


KNOWN = st.sampled_from(
    [
        *(conv(1, "stride=8"), conv(8, "batch_normalize=1 groups=2"), "maxpool size=2 stride=2", "avgpool", "dropout"),
        *("upsample", "upsample stride=-2", "reorg stride=2 reverse=1", "connected output=3", "route layers=-1,0"),
        *("route layers=-1 groups=2", "shortcut from=0", "scale_channels from=0", "crnn output=2 pad=1", "empty"),
    ]
)


@given(KNOWN, st.lists(KNOWN, max_size=3), st.sampled_from(["cpu", "cuda"]), st.sampled_from(["infer", "train"]))
def test_a_lower_bound_is_under_the_need_whatever_the_unknown_layer_is(hidden, later, device, mode):
    try:
        real = estimate(cfg(conv(4), hidden, *later, conv(6)), device=device, mode=mode)
    except FileError:
        return
    assert requested(estimate(cfg(conv(4), "mystery", *later, conv(6)), device=device, mode=mode)) <= requested(real)


@pytest.mark.parametrize(
    ("head", "filters"),
    [("yolo mask=0,1,2 num=9 classes=1", 18), ("Gaussian_yolo mask=0,1,2 num=9 classes=1", 30), ("region num=5", 125)],
)
def test_a_head_of_another_width_is_estimated_with_a_warning_and_not_exported(head, filters):
    text = cfg(conv(21), head)
    answer = estimate(text)
    assert shapes(answer)[1] == (21, 8, 8)
    assert not answer.lower_bound
    assert "Darknet itself would refuse" in said(answer)
    assert f"set filters={filters} in the section at line 8" in said(answer)
    with pytest.raises(FileError, match=f"set filters={filters}"):
        formats.to_onnx(model(text), Lowering(Weights.RANDOM))


def test_each_head_that_needs_a_fix_is_named():
    assert said(estimate(DETECTOR.replace("classes=2", "classes=3"))).count("set filters=8") == 2


def test_what_darknet_can_run_is_read_as_it_does_and_a_ports_file_as_the_port_does():
    start = ("reorg", conv(4, "activation=silu"))
    own = estimate(cfg(*start))
    assert shapes(own) == [(3, 8, 8), (4, 8, 8)]
    assert "stride=2 in a PyTorch port, and Darknet reads it as stride=1. This estimate takes stride=1" in said(own)
    assert "This estimate takes activation=relu" in said(own)

    ported = estimate(
        cfg(*start, "implicit_add filters=4", "route layers=1", "shift_channels from=2", "route_lhalf layers=-1")
    )
    assert shapes(ported) == [(12, 4, 4), (4, 4, 4), (4, 1, 1), (4, 4, 4), (4, 4, 4), (2, 4, 4)]
    assert not ported.lower_bound
    assert "This estimate takes stride=2" in said(ported)
    assert "[shift_channels] is a layer of a PyTorch port, and Darknet itself cannot run it" in said(ported)
    assert "the layers of other forks" in ported.replay.modelled


def test_the_originals_layers_are_counted_as_it_makes_them():
    text = cfg("deconv filters=5 size=4 stride=2 padding=1", "logistic", "l2norm", "iseg classes=2 ids=3")
    answer, area, weights = estimate(text, {"cudnn": 0}), 5 * 16 * 16, 3 * 5 * 4 * 4 + 5
    assert shapes(answer) == 4 * [(5, 16, 16)]
    assert [layer_floats(answer, index) for index in range(4)] == [2 * (weights + area), 3 * area, 3 * area, 2 * area]
    assert answer.replay.figures["workspace_bytes"] == 4 * (8 * 8 * 4 * 4 * 5)
    assert said(answer).count("is a layer of the original Darknet") == 4
    with pytest.raises(FileError, match="written for the original Darknet"):
        formats.to_onnx(model(text), Lowering(Weights.RANDOM))


@pytest.mark.parametrize(
    ("section", "shape", "warning"),
    [
        ("crnn output_filters=6 hidden_filters=5", (6, 8, 8), "Darknet itself would ignore them"),
        ("rnn output=6", (6, 1, 1), "without hidden as hidden=1"),
        ("shortcut from=0 beta=.1", (4, 8, 8), "Darknet ignores beta"),
        ("reorg stride=1 extra=1", (4, 8, 8), "Darknet ignores extra"),
    ],
)
def test_the_originals_keys_are_warned_of(section, shape, warning):
    answer = estimate(cfg(conv(4), section))
    assert shapes(answer)[1] == shape
    assert warning in said(answer)


SOUND = cfg(
    conv(64, "stride=2"),
    conv(256, "stride=4 size=5"),
    conv(512, "stride=2 pad=0 padding=1"),
    "upsample stride=2",
    conv(18, "size=1"),
    "yolo mask=0,1,2 num=3 classes=1 random=1",
    net="batch=32 subdivisions=8 width=160 height=128 channels=3",
)


@pytest.mark.parametrize(
    ("meant", "typed"),
    [
        ("filters=256", "filters=256256"),
        ("filters=512", "filters=5122"),
        ("filters=512", "filters=99999"),
        ("filters=64", "filters=644"),
        ("filters=18", "filters=1818"),
        ("size=5", "size=55"),
        ("padding=1", "padding=111"),
        ("[upsample]\nstride=2", "[upsample]\nstride=22"),
        ("width=160", "width=1600"),
        ("height=128", "height=128128"),
        ("batch=32", "batch=3232"),
        ("random=1", "random=11"),
    ],
)
def test_a_mistyped_number_is_named_with_its_line(meant, typed):
    text, written = SOUND.replace(meant, typed), typed.split()[-1]
    answer = netfit.estimate(model(text), mode="train", device="gtx-1060")
    message = finding(answer, "mistyped-number").message
    assert message.startswith(f"test.cfg:{text.splitlines().index(written) + 1}: {written} in ")
    assert finding(answer, "workspace") is None


def test_the_finding_gives_the_need_with_the_likely_number():
    typo = estimate(SOUND.replace("filters=256", "filters=256256"))
    assert finding(typo, "mistyped-number").bytes == requested(typo) - requested(estimate(SOUND))


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (SOUND, {}),
        (SOUND.replace("filters=512", "filters=4096"), {}),
        (SOUND.replace("width=160", "width=1600"), {"input": (128, 160)}),
        (cfg(conv(64), "avgpool", "connected output=21841", "softmax"), {}),
    ],
    ids=["sound", "wide", "overridden", "classes"],
)
def test_a_number_that_is_meant_or_unused_is_not_blamed(text, settings):
    assert finding(estimate(text, mode="train", **settings), "mistyped-number") is None


def test_a_nearly_full_card_is_said_to_be_taken_as_idle():
    text = cfg(conv(96, "batch_normalize=1"), net="batch=19 width=320 height=320 channels=3")
    answer = netfit.estimate(model(text), mode="train", device="gtx-1650")
    assert answer.verdict == "fits"
    assert "takes the card to be idle" in answer.caveats[0]
    assert "--in-use" in answer.caveats[0]
    assert netfit.estimate(model(text), mode="train", device="gtx-1650", in_use=768 * MIB).verdict != "fits"


@pytest.mark.parametrize(
    ("options", "warned"), [({}, True), ({"cudnn_workspace": "50MB"}, False), ({"cudnn": 0}, False)]
)
def test_cudnns_workspace_is_said_to_stray_until_it_is_settled(options, warned):
    answer = netfit.estimate(model(cfg(conv(24), conv(48))), device="rtx-2060", options=options)
    assert any("far more" in each and "cudnn_workspace" in each for each in answer.caveats) is warned
