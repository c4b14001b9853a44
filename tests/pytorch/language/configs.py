"""Small configs of real architectures."""

import json

import pytest

import netfit

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SMALL}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], **SMALL, "sliding_window": 24}
GEMMA = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], **SMALL, "sliding_window": 24, "head_dim": 16}
MIXTRAL = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], **SMALL, "num_local_experts": 4}
T5 = {
    "model_type": "t5",
    "architectures": ["T5ForConditionalGeneration"],
    "d_model": 64,
    "d_kv": 16,
    "d_ff": 128,
    "num_layers": 2,
    "num_heads": 4,
    "vocab_size": 512,
    "decoder_start_token_id": 0,
}

LINEAR_WEIGHTS = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128)
"""Of LLAMA's blocks."""
OTHER_WEIGHTS = 2 * 512 * 64 + 5 * 64


def saved(folder, config, **changes):
    """The model's name for netfit."""
    pytest.importorskip("transformers")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return f"hf:{folder}"


def on_card(model, **settings):
    return netfit.estimate(model, **{"device": "rtx-4090", "precision": "bf16", "input": 32, **settings})


def loaded(answer):
    """Bytes of the weights on the card once they are loaded."""
    timeline = answer.timeline
    live = timeline.live_at(timeline.phases["load"].end_moment)
    return sum(buffer.size for buffer in live if buffer.category == "weights")


def most(answer, category):
    """The most bytes of a category that are alive at once."""
    live = highest = 0
    for _, buffer, change in answer.timeline.changes():
        live += change * (buffer.category == category)
        highest = max(highest, live)
    return highest
