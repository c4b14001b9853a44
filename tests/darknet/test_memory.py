"""Darknet's allocation rules on networks small enough to work out by hand."""

import pickle
from dataclasses import replace
from itertools import pairwise

import pytest

import netfit
from netfit.bounds import Bounded
from netfit.devices import CUDA
from netfit.errors import SettingError
from netfit.memory import Phase
from netfit.runtimes.darknet import workspace
from netfit.units import GIB, MIB
from tests.darknet.cfgs import DETECTOR, cfg, conv, estimate, finding, layer_floats, model, requested

# Behind conv(4), at a mini-batch of 2 and 8x8: a 4-channel buffer in training, and the weights of a 3x3 4-to-4 conv.
A, W = 2 * 4 * 64, 4 * 4 * 9
TRAINED_CONV = 2 * (W + 4 + A)
ONE = A // 2


@pytest.mark.parametrize(
    ("section", "infer", "train"),
    [
        (conv(4), W + 4 + ONE, TRAINED_CONV),
        (conv(4, "batch_normalize=1"), W + 4 + ONE, TRAINED_CONV + 8 * 4 + A),
        (conv(4, "activation=mish"), W + 4 + ONE, TRAINED_CONV + A),
        (conv(4, "binary=1"), 2 * W + 4 + ONE, TRAINED_CONV + W),
        (conv(4, "sway=1"), 2 * W + 4 + ONE, TRAINED_CONV + W),
        (conv(4, "assisted_excitation=1"), W + 4 + ONE + 2 * 64, TRAINED_CONV + 2 * 2 * 64),
        (conv(4, "xnor=1"), 2 * (W + 4 + ONE) + 2 * 96 * 36 + 129 / 4, TRAINED_CONV + W + 4 + A),
        (conv(4, "stride=2 antialiasing=1"), W + 4 + 2 * ONE + 40 + 64, TRAINED_CONV + A + 2 * (40 + 128)),
        ("maxpool size=3", ONE, 3 * A),
        ("local_avgpool size=3", ONE, 2 * A),
        ("route layers=0,0 groups=2", 2 * ONE, 2 * A),
        ("shortcut from=0 activation=swish", 2 * ONE + 5, 3 * A + 5),
        ("shortcut from=0 weights_type=per_channel weights_normalization=relu", ONE + 5 + 8, 2 * A + 5 + 16),
        ("sam from=0", 2 * ONE, 2 * A),
        ("softmax", 3 * ONE, 3 * A),
        ("normalization", 4 * ONE, 4 * A),
        ("dropout dropblock=1", ONE + 1, A + 2),
        ("crop crop_width=4 crop_height=4", 64 + 8, 128 + 16),
        ("batchnorm", ONE + 24, 3 * A + 40),
        ("connected output=3", 2 * (256 * 3 + 3 + 3), 2 * (256 * 3 + 3 + 6)),
        ("local filters=1 size=8", 2 * 256 + 2 + 256 + 2, 2 * 256 + 2 + 256 + 4),
        ("gru output=1", 3 * (516 + 6) + 2 + 7, 3 * (518 + 8) + 4 + 14),
        ("lstm output=1", 4 * (516 + 6) + 3 + 13, 4 * (518 + 8) + 6 + 26),
        ("rnn output=1 hidden=1", 516 + 2 * 6 + 2, 518 + 2 * 8 + 4),
        ("crnn output=4 hidden=4 pad=1", 3 * (W + 4 + ONE) + 2 * ONE, 3 * TRAINED_CONV + 2 * A),
        ("conv_lstm output=4 pad=1 peephole=1", 11 * (W + 4 + ONE) + 20 * ONE, 11 * TRAINED_CONV + 20 * A),
        ("conv_lstm output=4 pad=1 bottleneck=1", 5 * (W + 4 + ONE) + W + 24 * ONE, 5 * TRAINED_CONV + 2 * W + 24 * A),
        ("history history_size=2", 6 * ONE, 6 * A),
        ("implicit filters=5 atoms=2", 2 * 10 + 2 * 10, 2 * 20 + 2 * 10),
        ("empty", 0, 0),
    ],
)
def test_what_each_kind_of_layer_holds(section, infer, train):
    text = cfg(conv(4), section)
    assert layer_floats(estimate(text), 1) == infer
    assert layer_floats(estimate(text, mode="train"), 1) == train


def test_a_whole_network_by_hand():
    text = cfg(conv(6, "batch_normalize=1"), "yolo classes=1 max=10")
    weights, area, images = 3 * 6 * 9 + 6, 6 * 64, 3 * 64
    inference = estimate(text).timeline.phases[Phase.LOAD]
    assert inference.held.requested == 4 * (weights + 4 * area + images)
    assert inference.peak.requested == inference.held.requested + 4 * 3 * 6
    training = estimate(text, mode="train")
    assert requested(training) == 4 * (2 * weights + 8 * 6 + 2 * (6 * area + 2 * images + 60))
    assert max(training.host.requested) == 4 * 2 * (2 * area + images)


def test_the_builds_differ_in_batch_norm_and_workspace():
    text = cfg(conv(4), conv(4, "batch_normalize=1"))
    plain, cpu = estimate(text, {"cudnn": 0}, mode="train"), estimate(text, mode="train", device="cpu")
    assert layer_floats(plain, 1) == TRAINED_CONV + 10 * 4 + 2 * A
    assert layer_floats(cpu, 1) == TRAINED_CONV + W + 4 + 9 * 4 + 2 * A
    assert plain.replay.figures["workspace_bytes"] == cpu.replay.figures["workspace_bytes"] == 4 * 64 * 9 * 4


def test_adam_costs_even_in_inference_and_even_for_shared_weights():
    text = cfg(conv(4), conv(4), conv(4, "share_index=1"))
    assert layer_floats(estimate(text), 2) == ONE
    answer = estimate(text, {"adam": 1, "context": 0})
    assert layer_floats(answer, 2) == ONE + 2 * W + 16
    assert finding(answer, "unused-optimizer").bytes == 4 * (2 * 108 + 4 * W + 3 * 16)
    assert requested(estimate(text, mode="train", optimizer="adam")) == requested(
        estimate(text, {"adam": 1}, mode="train")
    )


def test_frozen_layers_keep_a_gradient_only_where_a_trained_layer_reads_them():
    answer = estimate(cfg(conv(4), conv(4), conv(4), conv(4, "stopbackward=1"), "route layers=1"), mode="train")
    assert [layer_floats(answer, index) for index in (1, 2, 3)] == [W + 4 + 2 * A, W + 4 + A, TRAINED_CONV]


def test_optimized_memory_shares_gradients_and_then_moves_buffers_to_the_host():
    text = cfg(conv(4), conv(4, "batch_normalize=1"), conv(4), "route layers=0")
    answers = [estimate(text, {"optimized_memory": level}, mode="train") for level in range(4)]
    held = [answer.timeline.phases[Phase.LOAD].held.requested // 4 for answer in answers]
    assert [before - after for before, after in pairwise(held)] == [3 * A - 2 * A, 5 * A, A]
    assert max(answers[1].host.requested) < MIB
    assert finding(answers[2], "pinned-host").bytes // GIB == 8


def test_pinned_memory_grows_past_its_first_blocks():
    text = cfg(*[conv(64)] * 40, conv(256), net="batch=1 width=1024 height=1024 channels=3 optimized_memory=2")
    # Three 256 MiB outputs fit in a block and four in each added one; the 1 GiB output is pinned by itself.
    assert finding(estimate(text, mode="train"), "pinned-host").bytes // GIB == 8 + 4 + 1


def test_half_precision_only_adds():
    text = cfg(conv(8), conv(8))
    extra = requested(estimate(text, precision="fp16", batch=3)) - requested(estimate(text, batch=3))
    assert extra == 4 * (216 // 2 + 1 + 576 // 2 + 1) + 2 * 2 * 3 * 8 * 64
    old_card = estimate(text, {"cudnn_half": 1}, batch=3, device="gtx-1060")
    assert requested(old_card) - requested(estimate(text, batch=3)) == 4 * (216 // 2 + 1 + 576 // 2 + 1)


def test_half_staging_grows_after_burn_in_only_with_a_loss_scale():
    def growth(loss_scale):
        phases = estimate(
            cfg(conv(8), conv(8)), {"loss_scale": loss_scale}, mode="train", precision="amp"
        ).timeline.phases
        return phases[Phase.STEADY].peak.requested - phases[Phase.FIRST_RUN].peak.requested

    assert (growth(1), growth(128)) == (0, 2 * 2 * 8 * 64)


@pytest.mark.parametrize(
    ("side", "random", "resized"), [(416, 1, 608), (608, 1, 896), (1504, 1, 2144), (416, 2, 864), (80, 1, 160)]
)
def test_random_resizes_to_its_largest_size_before_the_first_step(side, random, resized):
    answer = estimate(DETECTOR, {"random": random}, mode="train", input=(side, side))
    assert answer.replay.figures["resized_to"] == [resized, resized]
    fixed = estimate(DETECTOR, {"random": 0}, mode="train", input=(resized, resized))
    assert requested(answer) == requested(fixed) + 4
    assert answer.timeline.peak_phase is Phase.FIRST_RUN


def test_convolutions_are_reallocated_only_on_growth():
    answer = estimate(DETECTOR, {"random": 0.25}, mode="train", input=(256, 256))
    fixed = estimate(DETECTOR, {"random": 0}, mode="train", input=(256, 256))
    assert layer_floats(answer, 0) == layer_floats(fixed, 0)
    assert layer_floats(answer, 5) == layer_floats(fixed, 5) * (96 / 256) ** 2
    assert answer.lower_bound


def test_map_keeps_the_last_layer_and_the_input_of_its_copy():
    with_map, without = (
        netfit.estimate("zoo:yolov3-tiny", mode="train", options={"map": on, "cudnn_workspace": 0}) for on in (1, 0)
    )
    assert requested(with_map) - requested(without) == 4_145_232


@pytest.fixture
def hungry_layer(monkeypatch):
    """Layer 1's fastest algorithm needs 1 KiB for each input pixel: 2 MiB once resized, and 0.5 MiB before."""

    def need(run, sized, train, limit=None):
        size = 1024 * sized.input.h * sized.input.w * (sized.layer.position == 1)
        return Bounded.exactly(size if limit is None or size <= limit else 0)

    monkeypatch.setattr(workspace, "cudnn_bytes", need)


@pytest.mark.usefixtures("hungry_layer")
@pytest.mark.parametrize(
    ("memory", "in_use", "falls_back"), [(64, 0, False), (4.5, 0, False), (4, 0, True), (64, 62, True)]
)
def test_a_workspace_over_what_is_free_or_half_the_card_falls_back_at_the_resize(memory, in_use, falls_back):
    card = replace(CUDA, memory=int(memory * MIB), context=0, in_use=in_use * MIB)
    answer = netfit.estimate(model(DETECTOR), mode="train", device=card, options={"subdivisions": 4})
    assert answer.replay.figures["workspace_bytes"] == (0 if falls_back else 2 * MIB)
    found = finding(answer, "workspace-fallback")
    assert bool(found) == falls_back
    assert not found or (found.bytes == 2 * MIB and "layer 1 would" in found.message)


@pytest.mark.usefixtures("hungry_layer")
def test_there_is_no_fallback_without_a_resize():
    card = replace(CUDA, memory=6 * MIB, context=0)
    answer = netfit.estimate(
        model(DETECTOR), mode="train", device=card, input=(96, 128), options={"random": 0, "subdivisions": 8}
    )
    assert answer.replay.figures["workspace_bytes"] == 3 * MIB


@pytest.mark.usefixtures("hungry_layer")
@pytest.mark.parametrize(("given", "left"), [(31 * MIB, 31 * MIB), (32 * MIB, 0)])
def test_a_given_workspace_falls_back_too(given, left):
    card = replace(CUDA, memory=64 * MIB, context=0)
    answer = estimate(DETECTOR, {"cudnn_workspace": given}, mode="train", device=card)
    assert answer.replay.figures["workspace_bytes"] == left
    assert bool(finding(answer, "workspace-fallback")) == (not left)


def test_the_logged_workspace_replaces_the_modelled_one():
    answer = netfit.estimate(model(DETECTOR), options={"cudnn_workspace": "52.4MB"})
    assert requested(answer) - requested(estimate(DETECTOR)) == 52_400_004


def test_batch_is_the_cfgs_in_training_and_the_images_at_once_in_inference():
    def mini_batch(options=None, **settings):
        return estimate(DETECTOR, options, **settings).replay.figures["mini_batch"]

    assert [mini_batch(), mini_batch({"batch": 64}), mini_batch(batch=5)] == [1, 1, 5]
    assert [mini_batch(mode="train"), mini_batch({"batch": 64}, mode="train"), mini_batch(batch=1, mode="train")] == [
        4,
        32,
        1,
    ]
    assert mini_batch({"time_steps": 3}, mode="train") == 12


def test_the_entry_follows_from_the_network():
    texts = DETECTOR, cfg(conv(4), "softmax"), cfg("lstm output=4", net="inputs=9")
    assert [estimate(text).job.settings.options.entry for text in texts] == ["detector", "classifier", "rnn"]


@pytest.mark.parametrize("settings", [{}, {"mode": "train"}, {"mode": "train", "device": "cpu"}])
def test_reported_settings_give_the_same_answer(settings):
    options = {"width": 96, "batch": 6, "adam": 1, "steps": [1, 2]}
    first = netfit.estimate(model(DETECTOR), options=options, **settings)
    assert first.job.settings.input == (3, 32, 96)
    again = netfit.estimate(model(DETECTOR), device=settings.get("device"), **first.settings_dict())
    assert again.to_dict() == first.to_dict()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"subdivision": 2}}, "Did you mean subdivisions?"),
        ({"options": {"width": 96}, "input": (64, 64)}, "contradicts --input"),
        ({"options": {"batch": 2}, "batch": 4, "mode": "train"}, "contradicts --batch"),
        ({"options": {"adam": 1}, "optimizer": "sgd", "mode": "train"}, "contradicts --optimizer"),
        ({"options": {"cudnn_half": 1}, "precision": "fp32"}, "contradicts --precision"),
        ({"options": {"cudnn": 0}, "precision": "fp16"}, "need cuDNN"),
        ({"device": "cpu", "precision": "fp16"}, "need a GPU"),
        ({"options": {"map": 1}}, "only `detector train`"),
        ({"options": {"policy": "a\n[yolo]"}}, "cannot stand in a cfg"),
        ({"input": (1, 3, 8, 8)}, "CxHxW"),
    ],
)
def test_settings_that_cannot_be_are_refused(settings, message):
    with pytest.raises(SettingError) as refusal:
        netfit.estimate(model(DETECTOR), **settings)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "settings", "warning"),
    [
        (cfg(conv(4), conv(4, "stride=2"), "shortcut from=0"), {}, "NDEBUG"),
        (cfg("rnn output=4 hidden=4", net="inputs=4"), {}, "divides by zero"),
        (cfg(conv(4), "lstm output=2"), {"mode": "train", "device": "cpu"}, "crashes in training lstm"),
        (cfg(conv(6), "activation", "yolo classes=1 random=1"), {"mode": "train"}, "cannot resize layer 1"),
        (cfg(conv(6, "antialiasing=1"), "yolo classes=1 random=1"), {"mode": "train"}, "does not resize"),
        (DETECTOR, {"mode": "train", "options": {"resize_step": 5}, "input": (28, 28)}, "set resize_step=4"),
        (DETECTOR, {"mode": "train", "options": {"optimized_memory": 1}}, "Set random=0 with it"),
        (DETECTOR, {"mode": "train", "options": {"subdivisions": 1}, "batch": 1}, "refuses batch=1"),
        (DETECTOR, {"mode": "train", "batch": 7}, "trains on 6 samples"),
        (DETECTOR, {"input": (63, 63)}, "use width=64 and height=64"),
        (DETECTOR, {"input": (40_000, 40_000)}, "32-bit"),
    ],
)
def test_what_darknet_would_crash_on_is_estimated_with_a_warning(text, settings, warning):
    answer = estimate(text, **settings)
    assert requested(answer) > 0
    assert sum(warning in each for each in answer.warnings) == 1


def test_the_walk_from_convolution_outputs_to_what_a_large_yolov3_spp_requests():
    text = netfit.estimate("zoo:yolov3-spp").job.model.network.source.text
    text = text.replace("filters=255", "filters=18").replace("classes=80", "classes=1")
    settings = {"mode": "train", "batch": 64, "input": (1504, 1504)}
    fixed, resized = (estimate(text, {"subdivisions": 64, "random": random}, **settings) for random in (0, 1))
    assert resized.replay.figures["bflops"] == 858.538
    assert "The mini-batch is 1, not 64" in finding(resized, "mini-batch").message

    walk, longer = finding(fixed, "buffer-walk"), finding(resized, "buffer-walk")
    assert walk.steps[0] == ("convolution outputs", 2_009_748_200)
    assert sum(size for _, size in walk.steps) == walk.bytes == 8_450_825_668
    assert longer.steps == [*walk.steps, ("random=1 resizes 1504x1504 to 2144x2144", 8_205_099_844)]
    assert longer.bytes == 16_655_925_512
    assert all(figure in longer.message for figure in ("2.01 GB", "8.45 GB", "16.66 GB"))
    assert finding(resized, "random-resize").bytes == 8_205_099_844
    assert finding(fixed, "random-resize") is None


@pytest.mark.parametrize(
    ("name", "parameters", "peak"),
    [
        ("yolov3", 62_001_757, 494_555_504),
        ("yolov3-spp", 63_052_381, 790_689_136),
        ("yolov3-tiny", 8_858_734, 73_580_264),
    ],
)
def test_the_zoo_gives_darknets_own_figures(name, parameters, peak):
    answer = netfit.estimate(f"zoo:{name}", options={"cudnn_workspace": 0})
    assert (answer.replay.parameters, requested(answer), answer.warnings) == (parameters, peak, [])


def test_a_trace_and_its_settings_pickle():
    answer = estimate(DETECTOR, {"policy": "steps"}, mode="train")
    trace, options = pickle.loads(pickle.dumps((answer.replay.trace, answer.job.settings.options)))
    assert [each.role for each in trace.buffers] == [each.role for each in answer.replay.trace.buffers]
    assert options == answer.job.settings.options
