"""`--mode generate`."""

import pytest

import netfit
from netfit.runtimes.pytorch.language import generating
from tests.pytorch.language.configs import GEMMA, LLAMA, MISTRAL, T5, most, on_card, saved
from tests.pytorch.networks import estimated_peak, mlp, real_peak, requested


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LLAMA, {}),
        (LLAMA, {"new_tokens": 3}),
        (LLAMA, {"cache": "static"}),
        (LLAMA, {"beams": 3, "attention": "eager"}),
        (MISTRAL, {}),
        (GEMMA, {}),
        (T5, {"beams": 2}),
    ],
    ids=["dynamic", "short", "static", "beams", "sliding window", "hybrid", "encoder-decoder"],
)
def test_a_real_generation_needs_what_was_estimated(tmp_path, config, options):
    settings = {"mode": "generate", "batch": 32, "input": 4, "options": {"new_tokens": 36, **options}}
    model = saved(tmp_path, config)
    assert estimated_peak(model, **settings) == pytest.approx(real_peak(model, **settings), rel=0.02)


def test_the_cache_is_a_category_and_grows_to_the_last_token(tmp_path):
    answer = on_card(saved(tmp_path, LLAMA), mode="generate", batch=3, options={"new_tokens": 2000})
    tensor = 3 * 2 * 16 * 2  # Bytes for each token in one layer's keys.
    assert most(answer, "kv_cache") == 4 * tensor * 2031 + tensor * 2030  # One is there twice as it grows.
    assert answer.timeline.phases["steady"].held == answer.timeline.phases["first_run"].held
    assert answer.warnings == []


def test_few_steps_are_traced_and_they_show_what_all_of_them_would(tmp_path, monkeypatch):
    wide = {"hidden_size": 1024, "num_key_value_heads": 4, "num_hidden_layers": 1}
    settings = {"mode": "generate", "batch": 64, "input": 64, "options": {"new_tokens": 96}}
    few = on_card(saved(tmp_path, LLAMA, **wide), **settings)
    monkeypatch.setattr(generating, "_MOST_TRACED", 96)
    every = on_card(saved(tmp_path, LLAMA, **wide), **settings)
    assert len(few.replay.trace.events) < len(every.replay.trace.events) / 8
    assert requested(few) == pytest.approx(requested(every), rel=0.001)
    assert max(few.timeline.reserved) == pytest.approx(max(every.timeline.reserved), rel=0.1)
    assert max(few.timeline.reserved) > 1.5 * requested(few)


def test_a_growing_cache_is_blamed_for_the_gaps_that_it_leaves(tmp_path):
    model = saved(tmp_path, LLAMA, hidden_size=1024, num_key_value_heads=4)
    answer = on_card(model, mode="generate", batch=128, device="t4", precision="fp16", options={"new_tokens": 2000})
    assert answer.fits()
    assert answer.findings[0].id == "growing-cache"
    assert "show this card full" in answer.findings[0].message


def test_expandable_segments_spare_a_growing_cache_its_fragments(tmp_path):
    model = saved(tmp_path, LLAMA, hidden_size=1024, num_key_value_heads=4)
    options = {"new_tokens": 400, "allocator": "expandable_segments:True"}
    answer = on_card(model, mode="generate", batch=64, options=options)
    assert max(answer.timeline.reserved) < 1.5 * requested(answer)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"architectures": ["LlamaModel"]}, {"mode": "generate"}, "cannot generate"),
        ({}, {"options": {"new_tokens": 5}}, "only --mode generate"),
        ({}, {"mode": "generate", "options": {"beams": 10**6}}, "past the limit"),
        ({}, {"mode": "generate", "options": {"checkpoint": "all"}}, "only training"),
        ({}, {"options": {"allocator": "expandable_segments:yes"}}, "True or False"),
    ],
)
def test_refusals(tmp_path, changes, settings, message):
    with pytest.raises(netfit.NetfitError, match=message):
        on_card(saved(tmp_path, LLAMA, **changes), **settings)


@pytest.mark.parametrize("model", ["zoo:yolov3-tiny", mlp()], ids=["darknet", "module"])
def test_other_models_do_not_generate(model):
    with pytest.raises(netfit.NetfitError, match="generate is for hf: models"):
        netfit.estimate(model, mode="generate")
