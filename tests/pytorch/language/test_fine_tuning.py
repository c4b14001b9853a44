"""LoRA, checkpointing, attention and the optimizers with less state."""

import pytest

import netfit
from netfit.runtimes.pytorch import loop_driver
from tests.pytorch.language.configs import LINEAR_WEIGHTS, LLAMA, OTHER_WEIGHTS, T5, most, on_card, saved
from tests.pytorch.networks import estimated_peak, mlp, real_peak, requested, sizes

pytest.importorskip("peft")


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (LLAMA, {"options": {"lora": 8, "lora_dropout": 0.1}}),
        (LLAMA, {"options": {"lora": 4, "lora_targets": "q_proj,v_proj", "checkpoint": "all"}}),
        (LLAMA, {"optimizer": "adafactor", "options": {"checkpoint": "all", "attention": "eager"}}),
        (T5, {"options": {"lora": 8}}),
    ],
    ids=["lora", "lora and checkpointing", "adafactor", "encoder-decoder"],
)
def test_real_training_needs_what_was_estimated(tmp_path, config, settings):
    model, settings = saved(tmp_path, config), {"mode": "train", "batch": 4, "input": 64, **settings}
    assert estimated_peak(model, **settings) == pytest.approx(real_peak(model, **settings), rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "amp", "optimizer": "adafactor", "options": {"accumulate": 3}},
        {"optimizer": "adamw8bit", "options": {"lora": 8, "quantize": "nf4", "checkpoint": "all", "keep_output": 0}},
    ],
    ids=["plain", "accumulated", "qlora"],
)
def test_a_second_step_written_from_the_first_is_the_one_that_would_be_traced(tmp_path, monkeypatch, settings):
    def allocations():
        timeline = on_card(saved(tmp_path, LLAMA), mode="train", **settings).timeline
        return [(each.size, each.layer, timeline.requested[each.start]) for each in timeline.buffers]

    written = allocations()
    monkeypatch.setattr(loop_driver, "steps_repeat", lambda *_: False)
    assert written == allocations()


def test_logits_are_named_when_they_fill_the_peak(tmp_path):
    answer = on_card(saved(tmp_path, LLAMA, vocab_size=50_000), mode="train", input=512, options={"lora": 8})
    finding = next(each for each in answer.findings if each.id == "logits")
    assert finding.bytes == pytest.approx(512 * 50_000 * (2 + 3 * 4), rel=0.01)
    assert "50,000 words" in finding.message
    assert "use_liger_kernel" in finding.advice


def test_adapters_are_float32_and_alone_in_being_trained(tmp_path):
    answer = on_card(saved(tmp_path, LLAMA), mode="train", options={"lora": 8, "lora_targets": ["q_proj"]})
    adapters = 2 * 2 * 8 * 64
    assert sum(sizes(answer, "parameters")) == 2 * (LINEAR_WEIGHTS + OTHER_WEIGHTS) + 4 * adapters
    assert sum(sizes(answer, "optimizer state")) == 2 * 4 * adapters


def test_a_classifier_trains_its_head_beside_the_adapters(tmp_path):
    options = {"lora": 8, "lora_targets": ["q_proj"], "num_classes": 3}
    answer = on_card(saved(tmp_path, LLAMA, pad_token_id=None), mode="train", batch=2, options=options)
    assert sum(sizes(answer, "optimizer state")) == 2 * (4 * 2 * 2 * 8 * 64 + 2 * 3 * 64)


def test_8bit_adamw_keeps_two_bytes_for_each_weight_of_a_large_parameter(tmp_path):
    answer = on_card(saved(tmp_path, LLAMA), mode="train", optimizer="adamw8bit")
    small = 5 * 64 + 4 * 32 * 64
    large = LINEAR_WEIGHTS + OTHER_WEIGHTS - small
    assert most(answer, "optimizer") == 2 * large + 8 * large // 256 + 8 * small


def test_an_older_card_is_told_that_bf16_costs_it_the_fused_kernel(tmp_path):
    model = saved(tmp_path, LLAMA, num_key_value_heads=4)
    bf16, fp16 = (on_card(model, device="t4", input=2048, precision=each) for each in ("bf16", "fp16"))
    assert requested(bf16) > 4 * requested(fp16)
    assert [any("--precision fp16" in each for each in answer.caveats) for answer in (bf16, fp16)] == [True, False]


def test_attention_is_named_and_only_eager_keeps_the_matrix(tmp_path):
    model = saved(tmp_path, LLAMA)
    answers = {
        name: on_card(model, mode="train", input=1024, options={"attention": name})
        for name in (None, "eager", "flash_attention_2")
    }
    assert answers[None].settings_dict()["options"]["attention"] == "sdpa"
    assert requested(answers["eager"]) - requested(answers[None]) > 2 * 4 * 1024 * 1024 * 6
    assert requested(answers["flash_attention_2"]) == pytest.approx(requested(answers[None]), rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"lora": 8, "lora_targets": "query"}}, "peft cannot adapt query"),
        ({"options": {"lora_dropout": 0.1}}, "needs a rank"),
        ({"options": {"attention": "flash_attention_2"}, "device": "t4"}, "needs an Ampere card"),
        ({"options": {"attention": "flash_attention_2"}, "precision": "fp32"}, "works in 16 bits"),
        ({"optimizer": "adamw8bit", "device": "cpu"}, "on a CUDA card alone"),
        ({"options": {"quantize": "nf4"}}, "cannot be trained; add --set lora=16"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(netfit.NetfitError, match=message):
        on_card(saved(tmp_path, LLAMA), mode="train", **settings)


@pytest.mark.parametrize(
    ("options", "message"), [({"lora": 8}, "only an hf: model"), ({"checkpoint": "all"}, "name the")]
)
def test_other_modules_are_told_what_is_for_transformers(options, message):
    with pytest.raises(netfit.NetfitError, match=message):
        netfit.estimate(mlp(), mode="train", options=options)
