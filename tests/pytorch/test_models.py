"""The forms in which a model is given, and what is refused."""

import copy
import json
import re
import threading

import psutil
import pytest
import torch
from torch import nn

import netfit
from netfit.analysis.job import prepare
from tests.pytorch.networks import Calls, ConvNet, Language, mlp, requested, sizes

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 300}
TINY_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}


def hugging_face(folder, model_type, head, **config):
    pytest.importorskip("transformers")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "architectures": [head], **config}))
    return f"hf:{folder}"


def test_the_module_and_the_process_are_left_as_they_were():
    model = ConvNet().eval()
    model.lock = threading.Lock()
    model.stem.register_forward_hook(lambda *_: model.head(model.blocks[0].norm.train(False).weight) is None or None)
    state, random_state, autocast = copy.deepcopy(model.state_dict()), torch.get_rng_state(), torch.autocast.__init__
    options = {"checkpoint": "blocks.0", "freeze": "stem"}
    netfit.estimate(model, mode="train", batch=2, input=(8, 8), precision="amp", options=options)
    netfit.estimate(model, input=(8, 8), precision="fp16")
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert all(each.grad is None and each.requires_grad for each in model.parameters())
    assert not any(each.training or each._forward_pre_hooks or "forward" in vars(each) for each in model.modules())
    assert torch.equal(random_state, torch.get_rng_state())
    assert torch.autocast.__init__ is autocast
    assert model(torch.ones(1, 3, 8, 8)).shape == (1, 10)


def test_a_loss_may_reach_real_modules():
    model, teacher = mlp(), mlp(depth=1)

    def loss(output):
        return (output - teacher(output.new_ones(1, 256))).sum() + model[0].weight.square().sum()

    answer = netfit.estimate(model, mode="train", options={"loss": loss})
    weights = sum(each.nbytes for each in (*model.parameters(), *teacher.parameters()))
    assert answer.categories["weights"] == weights
    assert all(each.grad is None for each in (*model.parameters(), *teacher.parameters()))


def test_a_factory_allocates_no_weights(tmp_path, monkeypatch):
    source = "import torch\ndef make():\n    n = int(torch.linspace(0, 50000, 3)[-1].item())\n"
    (tmp_path / "large_factory.py").write_text(source + "    return torch.nn.Linear(n, n).cuda()\n")
    monkeypatch.chdir(tmp_path)
    netfit.estimate(mlp(), mode="train")
    before = psutil.Process().memory_info().rss
    answer = netfit.estimate("large_factory:make", mode="train", batch=100_000)
    assert answer.replay.parameters == 50_000 * 50_001
    assert psutil.Process().memory_info().rss - before < 100 << 20


def test_layers_and_settings_in_the_answer():
    answer = netfit.estimate(ConvNet(depth=1), mode="train", batch=2, input=(16, 24))
    described = answer.to_dict()
    stem = next(layer for layer in described["layers"] if layer["name"] == "stem")
    assert (stem["shape"], stem["parameters"], stem["flops"]) == ([2, 16, 16, 24], 448, 2 * 16 * 24 * 16 * 27)
    assert (stem["bytes"]["weights"], stem["bytes"]["optimizer"]) == (448 * 4, 448 * 8)
    assert netfit.estimate(ConvNet(depth=1), **json.loads(json.dumps(answer.settings_dict()))).to_dict() == described


def test_tied_and_unused_parameters():
    model = Language(depth=1)
    model.spare = nn.Linear(10, 10)
    answer = netfit.estimate(model, mode="train")
    assert answer.replay.parameters == sum(each.numel() for each in model.parameters())
    assert next(finding.bytes for finding in answer.findings if finding.id == "unused-parameters") == 440


def test_named_inputs_and_examples_follow_the_batch():
    model = Calls(lambda self, ids, image: self.embed(ids).sum(1) + image.sum(), embed=nn.Embedding(9, 4))
    named = netfit.estimate(model, batch=5, input={"ids": (2, 7), "image": (2, 3)})
    example = {"ids": torch.zeros(2, 7, dtype=torch.long), "image": torch.ones(2, 3)}
    assert sizes(named, "input") == [5 * 7 * 8, 5 * 3 * 4]
    assert requested(netfit.estimate(model, batch=5, options={"example": example})) == requested(named)


def test_lazy_wrapped_and_half_modules():
    assert netfit.estimate(nn.LazyLinear(4), mode="train", input=(6,)).replay.parameters == 28
    assert requested(netfit.estimate(nn.DataParallel(mlp()))) == requested(netfit.estimate(mlp()))
    half = netfit.estimate(mlp().bfloat16())
    assert (half.job.settings.precision, half.categories["weights"]) == ("bf16", 2 * half.replay.parameters)


def test_inference_mode_outside_or_inside_changes_nothing():
    plain = requested(netfit.estimate(ConvNet(), batch=4, device="cpu"))
    with torch.inference_mode():
        assert requested(netfit.estimate(ConvNet(), batch=4, device="cpu")) == plain
    inside = Calls(torch.inference_mode()(lambda self, x: self.body(x)), body=ConvNet())
    assert requested(netfit.estimate(inside, batch=4, device="cpu")) == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize(
    ("forward", "named", "options", "largest"),
    [
        (lambda self, x: self.a(x).nonzero().float(), "selected", {"selected": 0.5}, 50 * 2 * 8),
        (lambda self, x: x[self.a(x) > 0], "selected", {"selected": 1}, 100 * 2 * 8),
        (lambda self, x: self.a(x).masked_select(x > 0), "selected", {"selected": 1}, 400),
        (lambda self, x: self.a(x).unique(), "selected", {"selected": 1}, 800),
        (lambda self, x: x.repeat(9, 1) if self.a(x).sum() > 0 else x, "taken to be", {"item": 1}, 3600),
        (lambda self, x: x.repeat(int(abs(self.a(x)[0].tolist()[0])), 1), "made up", {"item": 3}, 1200),
    ],
)
def test_a_data_dependent_operator_is_named_and_can_be_given_a_size(forward, named, options, largest):
    model = nn.Sequential(Calls(forward, a=nn.Linear(10, 10)))
    (assumed,) = netfit.estimate(model, batch=10).warnings
    assert re.search(rf"{named}.* at test_models.py:\d+", assumed)
    answer = netfit.estimate(model, batch=10, options=options)
    assert max(buffer.size for buffer in answer.timeline.buffers if buffer.category == "activations") == largest
    assert "taken to" in answer.warnings[0]


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (ConvNet, {"input": (5, 8, 8)}, r"in stem \(Conv2d\).*takes 3 channels, not 5"),
        (mlp, {"input": (7,)}, r"in 0 \(Linear\).*--input"),
        (mlp, {"batch": 2**31 - 1, "input": (2**31 - 1, 256)}, "--input"),
        (nn.ReLU, {}, "does not say what it takes"),
        (nn.ReLU, {"input": 4, "mode": "train"}, "no parameter"),
        (mlp, {"options": {"num_classes": 3}}, "builds its own head"),
        (mlp, {"options": {"accumulate": 2}}, "only training"),
        (mlp, {"mode": "train", "options": {"momentum": 0.9}}, "adam takes none"),
        (mlp, {"mode": "train", "optimizer": "rmsprop", "options": {"fused": 1}}, "no fused rmsprop"),
        (mlp, {"mode": "train", "options": {"checkpoint": "3-90"}}, "not a run"),
        (ConvNet, {"mode": "train", "options": {"checkpoint": "block.1"}}, "Did you mean blocks.1"),
        (ConvNet, {"mode": "train", "options": {"freeze": "stems"}}, "Did you mean stem"),
        (mlp, {"mode": "train", "options": {"loss": 3}}, "not a function"),
        (mlp, {"mode": "train", "options": {"loss": "no.such:loss"}}, "loss: no.such:loss could not be imported"),
        (mlp, {"options": {"example": [1, 2]}}, "no tensor"),
        (lambda: "no_such_package.models:make", {}, "could not be imported"),
        (lambda: "builtins:dict", {}, "must return a torch.nn.Module"),
        (lambda: "torch.nn:Linear", {}, "could not be built"),
        (lambda: "hf:", {}, "names no model"),
    ],
)
def test_refusals(model, settings, message):
    with pytest.raises(netfit.NetfitError, match=message):
        netfit.estimate(model(), **settings)


@pytest.mark.parametrize(
    ("model_type", "head", "config", "scores"),
    [
        ("llama", "LlamaForCausalLM", TINY, 2 * 16 * 300),
        ("bert", "BertForSequenceClassification", TINY, 2 * 2),
        ("bert", "BertForTokenClassification", TINY, 2 * 16 * 2),
        ("t5", "T5WithLMHeadModel", {**TINY_T5, "vocab_size": 300}, 2 * 16 * 300),
    ],
)
def test_a_config_gives_its_head_and_loss(tmp_path, model_type, head, config, scores):
    answer = netfit.estimate(hugging_face(tmp_path, model_type, head, **config), mode="train", batch=2, input=(16,))
    assert sizes(answer, "log_softmax output")[0] == 4 * scores


def test_a_sequence_past_the_table_of_positions_is_refused(tmp_path):
    model = hugging_face(tmp_path, "gpt2", "GPT2LMHeadModel", n_embd=32, n_layer=1, n_head=2, n_positions=64)
    assert netfit.estimate(model).job.settings.input == (64,)
    with pytest.raises(netfit.NetfitError, match="64 rows"):
        netfit.estimate(model, input=(65,))


def test_a_configs_kernels_are_not_fetched_and_its_quantization_is_named(tmp_path):
    plain = netfit.estimate(hugging_face(tmp_path, "llama", "LlamaForCausalLM", **TINY, dtype="bfloat16"))
    extras = {"attn_implementation": "flash_attention_2", "quantization_config": {"quant_method": "aqlm", "bits": 4}}
    answer = netfit.estimate(hugging_face(tmp_path, "llama", "LlamaForCausalLM", **TINY, **extras))
    assert requested(answer) == requested(plain)
    assert "quantized" in answer.warnings[0]


def test_the_lines_for_a_head_with_its_own_loss_run(tmp_path):
    job = prepare(hugging_face(tmp_path, "llama", "LlamaForCausalLM", **TINY), mode="train", batch=2, device="cpu")
    lines = job.runtime.instructions(job.model, job.settings, job.changed({"batch": 1, "accumulate": 2}).settings)
    model, tokens = job.model.network.build(None), torch.ones(1, 4, dtype=torch.long)
    optimizer, loader = torch.optim.Adam(model.parameters()), [{"input_ids": tokens, "labels": tokens}] * 4
    exec("\n".join(lines), {"model": model, "optimizer": optimizer, "loader": loader})
    assert optimizer.state[model.lm_head.weight]["step"] == 2


def test_a_head_that_transformers_lacks_is_named(tmp_path):
    model = hugging_face(tmp_path, "bert", "OwnRanker", auto_map={"AutoModel": "own.OwnRanker"}, **TINY)
    assert netfit.estimate(model).warnings == [f"transformers has no OwnRanker, so {model} is built as BertModel."]


def test_a_mixture_of_experts(tmp_path):
    model = hugging_face(tmp_path, "mixtral", "MixtralForCausalLM", **TINY, num_key_value_heads=2)
    answer = netfit.estimate(model, mode="train", input=(16,))
    assert sum(sizes(answer, "gradients of parameters")) == 2 * 4 * answer.replay.parameters


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_reads_however_it_was_saved(tmp_path, encoding):
    model, path = hugging_face(tmp_path, "llama", "LlamaForCausalLM", **TINY), tmp_path / "config.json"
    plain = requested(netfit.estimate(model))
    path.write_text(path.read_text(), encoding)
    assert requested(netfit.estimate(model)) == requested(netfit.estimate(f"hf:{path}")) == plain


def test_broken_configs(tmp_path):
    model = hugging_face(tmp_path, "qwen2", "Qwen2ForCausalLM", num_hidden_layers=10**10)
    with pytest.raises(netfit.NetfitError, match="past the limit of 100000 layers"):
        netfit.estimate(model)
    for text in ("", "[]", "{}", "<html>", '{"model_type": "bert", "hidden_size": -1}'):
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(netfit.NetfitError, match=r"no usable config|could not be built|not a JSON object"):
            netfit.estimate(model)


def test_a_configs_own_code_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    model = hugging_face(tmp_path, "custom", "Custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(netfit.NetfitError, match="needs its own code"):
        netfit.estimate(model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_libraries(library):
    pytest.importorskip(library)
    assert netfit.estimate(f"{library}:resnet18", options={"num_classes": 10}).replay.parameters == 11_181_642
    with pytest.raises(netfit.NetfitError, match="Did you mean resnet18"):
        netfit.estimate(f"{library}:resnet_18")
