"""Where a config comes from, and the heads, types and images that follow from it."""

import json
from unittest import mock

import pytest

import netfit
from tests.pytorch.language.configs import LLAMA, SMALL, most, on_card, saved
from tests.pytorch.networks import requested, sizes

hub = pytest.importorskip("huggingface_hub")

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 56, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
QWEN_TEXT = {**SMALL, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}


def seeing(kind, head, tower, text, **more):
    ids = {"image_token_id": 500, "image_token_index": 500}
    config = {"model_type": kind, "architectures": [f"{head}ForConditionalGeneration"], **ids, **more}
    return config | {"vision_config": tower, "text_config": text}


CLIP, TEXT = {**TOWER, "model_type": "clip_vision_model"}, {**SMALL, "model_type": "llama"}
LLAVA = seeing("llava", "Llava", CLIP, TEXT)


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    """A Hub in a dictionary, from `name@revision/file` to a config or an error."""
    files = {}

    def download(repository, file, revision):
        found = files.get(f"{repository}@{revision or 'main'}/{file}", hub.errors.EntryNotFoundError("none"))
        if isinstance(found, Exception):
            raise found
        (tmp_path / file).write_text(json.dumps(found))
        return tmp_path / file

    monkeypatch.setattr(hub, "hf_hub_download", download)
    return files


def test_a_revision_can_be_named(repositories):
    repositories |= {"a/b@main/config.json": LLAMA, "a/b@v2/config.json": LLAMA | {"num_hidden_layers": 1}}
    assert on_card("hf:a/b@v2").replay.parameters < on_card("hf:a/b").replay.parameters


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "a/b is gated; accept its terms .* `hf auth login`"),
        ("RepositoryNotFoundError", "neither a folder nor a repository"),
        ("RevisionNotFoundError", "has no revision 'v2'"),
        ("LocalEntryNotFoundError", "the Hub cannot be reached"),
        ("RemoteEntryNotFoundError", "has no config.json"),
    ],
)
def test_what_the_hub_refuses_is_explained(repositories, error, message):
    response = {} if error.startswith("Local") else {"response": mock.MagicMock(headers={})}
    repositories["a/b@v2/config.json"] = getattr(hub.errors, error)("refused", **response)
    with pytest.raises(netfit.NetfitError, match=message):
        on_card("hf:a/b@v2")


def test_an_adapter_is_followed_to_its_base_model(repositories):
    pytest.importorskip("peft")
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "a/base", "r": 4, "target_modules": ["v_proj"]}
    repositories |= {"a/base@main/config.json": LLAMA, "a/tuned@main/adapter_config.json": adapter}
    tuned = on_card("hf:a/tuned", mode="train")
    assert requested(tuned) == requested(
        on_card("hf:a/base", mode="train", options={"lora": 4, "lora_targets": "v_proj"})
    )
    assert "adapters for a/base" in tuned.warnings[0]


def test_num_classes_gives_a_classifiers_head(tmp_path):
    bert, settings = {"model_type": "bert", **SMALL}, {"mode": "train", "batch": 4, "options": {"num_classes": 2}}
    masked = on_card(saved(tmp_path, bert, architectures=["BertForMaskedLM"]), **settings)
    classifier = on_card(saved(tmp_path, bert, architectures=["BertForSequenceClassification"]), **settings)
    assert requested(masked) == requested(classifier)


def test_the_type_may_be_in_the_text_config(tmp_path):
    model = saved(tmp_path, LLAVA, text_config=TEXT | {"dtype": "bfloat16"})
    assert netfit.estimate(model).job.settings.precision == "bf16"


@pytest.mark.parametrize(
    ("config", "tokens"),
    [
        (LLAVA, 16),
        (seeing("llava_next", "LlavaNext", CLIP, TEXT, image_grid_pinpoints=[[56, 112], [112, 112]]), 36),
        (seeing("gemma3", "Gemma3", TOWER, {**SMALL, "head_dim": 16}, mm_tokens_per_image=4), 4),
        (seeing("qwen2_5_vl", "Qwen2_5_VL", QWEN_TOWER, QWEN_TEXT), 256),
        (seeing("idefics3", "Idefics3", TOWER, TEXT, scale_factor=2, pad_token_id=0), 4),
        (seeing("mistral3", "Mistral3", {**TOWER, "model_type": "pixtral"}, {**SMALL, "model_type": "mistral"}), 4),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else "",
)
def test_each_sample_has_an_image(tmp_path, config, tokens):
    model = saved(tmp_path, config)
    answer = on_card(model, mode="train", batch=2, input=None)
    assert answer.job.settings.input == (tokens + 129,)
    assert any(f"takes {tokens} of its sample's tokens" in each for each in answer.caveats)
    text_only = on_card(model, mode="train", batch=2, options={"images": 0})
    assert sum(sizes(answer, "gradients of parameters")) > sum(sizes(text_only, "gradients of parameters"))
    assert most(on_card(model, mode="generate", input=None, options={"images": 2}), "kv_cache")


def test_an_input_too_short_for_its_image_is_said_to_be_text(tmp_path):
    model = saved(tmp_path, LLAVA)
    assert any("No image is counted" in each for each in on_card(model, input=8).caveats)
    with pytest.raises(netfit.NetfitError, match="images take 17 of its tokens"):
        on_card(model, input=8, options={"images": 1})
