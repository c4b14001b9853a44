"""A script that quantizes, or asks for kernels whose packages are absent, needs what the same settings do."""

import pytest

from tests.pytorch.language.configs import LLAMA, loaded, most, on_card, saved
from tests.pytorch.networks import sizes

pytest.importorskip("peft")

LOADING = """
import transformers
from transformers import BitsAndBytesConfig
model = transformers.AutoModelForCausalLM.from_pretrained({folder!r}, dtype=torch.bfloat16, device_map="cuda", {more})
tokens = torch.full((1, 32), 5)
"""
FOUR_BITS = "BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4', bnb_4bit_compute_dtype=torch.bfloat16)"


def held(answer):
    live = answer.timeline.live_at(answer.timeline.peak_moment)
    return sum(buffer.size for buffer in live if buffer.category == "weights")


@pytest.mark.parametrize(
    ("stored", "given", "options"),
    [
        (None, FOUR_BITS, {"quantize": "nf4"}),
        (None, "BitsAndBytesConfig(load_in_8bit=True)", {"quantize": "int8"}),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, None, {}),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, None, {}),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, None, {}),
    ],
    ids=["nf4", "int8", "gptq", "awq", "fp8"],
)
def test_quantized_generation_with_flash_attention(script, tmp_path, stored, given, options):
    model = saved(tmp_path, LLAMA | ({"quantization_config": stored} if stored else {}))
    more = "attn_implementation='flash_attention_2'" + (f", quantization_config={given}" if given else "")
    source = LOADING.format(folder=str(tmp_path), more=more) + "model.generate(tokens.cuda(), max_new_tokens=3)"
    answer = script.passes(source, device="rtx-4090")
    as_settings = on_card(model, mode="generate", options={"new_tokens": 3, **options})
    assert held(answer) == pytest.approx(loaded(as_settings), rel=0.01)
    assert most(answer, "kv_cache") == most(as_settings, "kv_cache")
    assert answer.replay.parameters == as_settings.replay.parameters


def test_qlora_through_trainer_with_an_8bit_optimizer(script, tmp_path):
    model = saved(tmp_path, LLAMA)
    source = f"""{LOADING.format(folder=str(tmp_path), more=f"quantization_config={FOUR_BITS}")}
import peft
model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM"))
args = transformers.TrainingArguments("out", optim="adamw_8bit", gradient_checkpointing=True, report_to=[])
transformers.Trainer(model, args, train_dataset=[dict(input_ids=tokens[0], labels=tokens[0])] * 16).train()
"""
    as_settings = on_card(model, mode="train", optimizer="adamw8bit", options={"lora": 64, "quantize": "nf4"})
    state = sum(sizes(script.passes(source, device="rtx-4090"), "optimizer state"))
    assert state == pytest.approx(sum(sizes(as_settings, "optimizer state")), rel=0.01)
