"""Quantized weights, from the settings and from a config."""

import pytest
import torch

import netfit
from netfit.devices.lookup import find_device
from netfit.formats.pytorch.quantization import INT8, NF4, Quantization
from netfit.formats.pytorch.weightless import META
from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.pretend.libraries.adamw8bit import AdamW8bit
from netfit.runtimes.pytorch.pretend.libraries.quantized_layers import Packing, QuantizedLinear
from tests.pytorch.language.configs import LINEAR_WEIGHTS, LLAMA, MIXTRAL, OTHER_WEIGHTS, loaded, on_card, saved
from tests.pytorch.networks import sizes

LAYERS, ROWS, COLUMNS = 14, 2 * (2 * 64 + 2 * 32 + 2 * 128 + 64), 2 * (6 * 64 + 128)
UNQUANTIZED = 2 * OTHER_WEIGHTS + 2 * 4 * 8
"""Bytes, with the two float32 tables of rotary frequencies."""


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (None, {"quantize": "nf4"}, LINEAR_WEIGHTS * (1 / 2 + 4 / 64) + 64 * LAYERS),
        (None, {"quantize": "nf4", "double_quant": 1}, LINEAR_WEIGHTS * (1 / 2 + 1 / 64) + (64 + 1032) * LAYERS),
        (None, {"quantize": "int8"}, LINEAR_WEIGHTS + 4 * ROWS),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, {}, LINEAR_WEIGHTS + 4 * ROWS),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, {}, LINEAR_WEIGHTS * (1 / 2 + 2.5 / 32)),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, {}, LINEAR_WEIGHTS + 3 * ROWS + 4 * COLUMNS),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, {}, LINEAR_WEIGHTS * (1 + 4 / 1024)),
    ],
    ids=["nf4", "double", "int8", "stored int8", "awq", "gptq", "fp8"],
)
def test_weights_and_their_scales(tmp_path, stored, options, expected):
    answer = on_card(
        saved(tmp_path, LLAMA, quantization_config=stored), precision=None if stored else "bf16", options=options
    )
    assert loaded(answer) == expected + UNQUANTIZED
    assert answer.replay.parameters == LINEAR_WEIGHTS + OTHER_WEIGHTS


def test_an_older_card_expands_fp8_and_is_told_so(tmp_path):
    answer = on_card(saved(tmp_path, LLAMA, quantization_config={"quant_method": "fp8"}), device="rtx-3090")
    assert loaded(answer) == 2 * LINEAR_WEIGHTS + UNQUANTIZED
    assert any("expands FP8" in each and "they take 201 KiB" in each for each in answer.caveats)


def test_mxfp4_packs_the_experts_alone(tmp_path):
    config = {**MIXTRAL, "model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "head_dim": 16}
    plain = on_card(saved(tmp_path, config, dtype="bfloat16"), mode="generate")
    packed = on_card(saved(tmp_path, config, quantization_config={"quant_method": "mxfp4"}), mode="generate")
    assert loaded(plain) - loaded(packed) == 2 * 4 * 3 * 64 * 128 * (2 - 1 / 2 - 1 / 32)
    assert sizes(packed, "unpacked weights") == []


def test_experts_are_quantized_unless_that_is_declined_and_the_answer_says_what_it_takes(tmp_path):
    model = saved(tmp_path, MIXTRAL, dtype="bfloat16")
    whole, part = (on_card(model, options={"quantize": "nf4", "quantize_experts": each}) for each in (None, False))
    assert loaded(part) - loaded(whole) == 2 * 4 * 3 * 64 * 128 * (2 - 1 / 2 - 4 / 64) - 4 * 64
    assert 2 * 4 * 2 * 128 * 64 in sizes(whole, "unpacked weights")
    assert any("transformers 5 leaves them alone, which takes 276 KiB more" in each for each in whole.caveats)


@pytest.mark.parametrize(
    ("stored", "settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, {"options": {"quantize": "nf4"}}, "already quantized, with gptq"),
        ({"quant_method": "awq"}, {"mode": "train"}, "awq weights are integers"),
        ({"quant_method": "fp8"}, {"mode": "train", "options": {"lora": 8}}, "cannot train fp8"),
        ({"quant_method": "gptq", "bits": 0}, {}, "has bits 0"),
        (None, {"options": {"double_quant": True}}, "only quantize=nf4"),
        (None, {"device": "cpu", "options": {"quantize": "int8"}}, "on a CUDA card alone"),
    ],
)
def test_refusals(tmp_path, stored, settings, message):
    with pytest.raises(netfit.NetfitError, match=message):
        on_card(saved(tmp_path, LLAMA, quantization_config=stored), **settings)


def held_and_peak(make, work):
    """Bytes on the pretend card once something is made, and the most while it works."""
    with PretendDevice(find_device("rtx-4090")):
        made = make()
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work(made)
        return held, torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("rows", [1, 4096])
@pytest.mark.parametrize("scheme", [NF4, Quantization("nf4", 4, 64, double=True), INT8], ids=["nf4", "double", "int8"])
def test_the_layers_allocate_as_those_of_bitsandbytes_do(scheme, rows):
    bnb = pytest.importorskip("bitsandbytes")

    def theirs():
        if scheme is INT8:
            return bnb.nn.Linear8bitLt(2048, 4096, False, False, threshold=6.0).half().cuda()
        return bnb.nn.Linear4bit(2048, 4096, False, torch.float16, scheme.double, "nf4").half().cuda()

    def ours():
        layer = QuantizedLinear(Packing(scheme, torch.Size([4096, 2048]), torch.float16), None)
        assert layer.weight.device == META
        return layer.to_empty(device="cuda")

    def train(layer):
        layer(torch.zeros(rows, 2048, dtype=torch.float16, device="cuda", requires_grad=True)).sum().backward()

    assert held_and_peak(ours, train) == pytest.approx(held_and_peak(theirs, train), rel=0.01)


def test_8bit_adamw_allocates_as_that_of_bitsandbytes_does():
    bnb = pytest.importorskip("bitsandbytes")

    def stepping(kind):
        def step(layer):
            layer(torch.zeros(1, 1024, device="cuda")).sum().backward()
            kind(layer.parameters(), lr=0.1).step()

        return held_and_peak(lambda: torch.nn.Linear(1024, 2048).cuda(), step)

    assert stepping(AdamW8bit) == pytest.approx(stepping(bnb.optim.AdamW8bit), rel=0.001)
