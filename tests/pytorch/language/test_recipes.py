"""What `fit` offers for a language model."""

import pytest
import torch

import netfit
from netfit.runtimes import Harm
from netfit.units import MIB
from tests.pytorch.language.configs import LLAMA, on_card, saved

pytest.importorskip("peft")

WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 16}
"""With two blocks, 260 MiB of weights."""
JOB = {"device": "rtx-4090", "precision": "bf16", "mode": "train", "optimizer": "adamw", "input": 16}


@pytest.mark.parametrize(
    ("budget", "recipe"),
    [(1300, {}), (1100, {"optimizer": "adamw8bit"}), (500, {"lora": 16}), (260, {"lora": 16, "quantize": "nf4"})],
    ids=["adamw", "8-bit", "lora", "qlora"],
)
def test_the_recipe_changes_no_more_than_it_must(tmp_path, budget, recipe):
    options = {"context": 0, "fused": budget > 1200}
    answer = netfit.fit(saved(tmp_path, LLAMA, **WIDE), **JOB, budget=budget * MIB, options=options)
    assert answer.fits
    assert {each.knob: each.after for each in answer.choice.changes if each.harm >= Harm.RECIPE} == recipe


def test_the_lines_run_and_make_the_job_that_was_estimated(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    job = {**JOB, "device": "cpu", "batch": 4, "input": 512, "options": {"attention": "eager"}}
    before = netfit.estimate(saved(tmp_path, LLAMA), **job).job
    options = {"batch": 1, "accumulate": 4, "attention": "sdpa", "checkpoint": ("all",), "lora": 4}
    after = before.changed(options)
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tmp_path)).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch}
    exec("\n".join(before.runtime.instructions(before.model, before.settings, after.settings)), names)
    model, args = names["model"], names["args"]
    assert model.num_parameters() == netfit.estimate(f"hf:{tmp_path}", options={"lora": 4}).replay.parameters
    assert (model.config._attn_implementation, model.dtype) == ("sdpa", torch.bfloat16)
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (1, 4)
    assert args.gradient_checkpointing


def test_gaps_in_the_cache_are_closed_before_anything_is_given_up(tmp_path):
    model = saved(tmp_path, LLAMA, vocab_size=150_000)
    job = {**JOB, "batch": 4, "input": 512, "options": {"context": 0, "keep_output": False, "fused": True}}
    expandable = {**job, "options": {**job["options"], "allocator": "expandable_segments:True"}}
    needs = [netfit.estimate(model, **each).need.high for each in (job, expandable)]
    assert needs[1] < needs[0]
    answer = netfit.fit(model, **job, budget=needs[1])
    assert [each.knob for each in answer.choice.changes] == ["allocator"]
    assert "expandable_segments:True" in answer.choice.instructions[1]


@pytest.mark.parametrize("scale", ["input", "new_tokens"])
def test_the_longest_context(tmp_path, scale):
    model = saved(tmp_path, LLAMA, max_position_embeddings=4096, dtype="bfloat16", num_hidden_layers=1)
    job = {"device": "rtx-4090", "mode": "generate", "batch": 256, "input": 64, "options": {"context": 0}}
    tight = netfit.fit(model, **job, budget=200 * MIB, vary=scale)
    assert tight.fits
    assert not tight.next_step.estimate.fits()
    assert netfit.fit(model, **job, vary=scale).most == ((4096 - 128,) if scale == "input" else 4096 - 64)


def test_generation_is_offered_quantized_weights(tmp_path):
    model = saved(tmp_path, LLAMA, **WIDE, dtype="bfloat16")
    budget = on_card(model, mode="generate", options={"quantize": "int8"}).need.high
    answer = netfit.fit(model, device="rtx-4090", mode="generate", input=32, budget=budget)
    assert answer.best.job.settings.options.quantize == "int8"
    assert "quantization = BitsAndBytesConfig(load_in_8bit=True)" in answer.choice.instructions
