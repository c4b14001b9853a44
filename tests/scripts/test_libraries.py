"""Scripts that use transformers, with a config and no weights."""

import json

import pytest

from netfit.memory import Category
from tests.pytorch.networks import requested

pytest.importorskip("transformers")

LAYERS, WIDTH = 2, 256


@pytest.fixture(scope="module")
def opening(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": 4, "vocab_size": 300, "dtype": "float16", "max_position_embeddings": 9000}
    (folder / "config.json").write_text(json.dumps(config))
    return f"""import transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r}, dtype="auto", device_map="auto")
assert model.device.type == "cuda" and model.dtype == torch.float16
"""


def test_a_long_generation_is_cut_short_and_its_cache_grows_to_the_end(script, opening):
    source = opening + "model.generate(torch.ones(64, 10, dtype=torch.long).cuda(), max_new_tokens={}, do_sample=True)"
    whole, cut = (script(source.format(100), options={"whole_loops": each}) for each in (True, False))
    assert "cut short" in cut.caveats[0]
    assert requested(cut) == pytest.approx(requested(whole), rel=0.005)
    long = script(source.format(4000))
    cache = LAYERS * 2 * 64 * 4009 * WIDTH * 2
    assert cache <= long.timeline.categories_at(long.timeline.requested.index(requested(long)))[Category.KV_CACHE]
    assert requested(long) < 1.35 * cache < long.peak_bytes
    assert len(long.timeline.trace.events) < 60_000


def test_trainer_reaches_its_evaluation_and_uploads_nothing(script, opening):
    pytest.importorskip("accelerate")
    script.passes(f"""{opening}
rows = [{{"input_ids": torch.ones(8, dtype=torch.long), "labels": torch.ones(8, dtype=torch.long)}}] * 10**5
settings = transformers.TrainingArguments("out", num_train_epochs=300, eval_strategy="steps", push_to_hub=True)
trainer = transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows)
trainer.train()
assert any("eval_loss" in each for each in trainer.state.log_history) and trainer.state.global_step < 9
""")


def test_a_triton_kernel_allocates_nothing(script):
    pytest.importorskip("triton")
    answer = script.passes("""
        import triton, triton.language as tl
        @triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
        @triton.jit
        def fill(target, BLOCK: tl.constexpr):
            tl.store(target + tl.arange(0, BLOCK), 1.0)
        fill[(1,)](torch.empty(1 << 20, device="cuda"))
    """)
    assert [buffer.size for buffer in answer.timeline.buffers if buffer.site] == [4 * 99, 4 << 20]
    assert "Triton kernel" in answer.replay.warnings[0]
