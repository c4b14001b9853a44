"""Which kernel attention runs in, and what each one allocates."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import netfit
from netfit.devices.lookup import find_device
from netfit.runtimes.pytorch.kernels.call import KernelTarget
from netfit.runtimes.pytorch.kernels.sdpa import CUDNN, EFFICIENT, FLASH, MATH, Attention, choose_backend
from tests.pytorch.networks import Calls, estimated_peak, real_peak, sizes


def heads(count, width=64, length=32, dtype=torch.float16, device="meta"):
    return torch.empty(2, count, length, width, dtype=dtype, device=device, requires_grad=True)


PLAIN = Attention(heads(8), heads(8), heads(8))
GROUPED = Attention(heads(8), heads(2), heads(2), grouped=True)
ONE_KEY_HEAD = Attention(heads(8), heads(1), heads(1))
MASKED = PLAIN._replace(mask=torch.empty(32, 32, dtype=torch.bool))
LEARNED_BIAS = PLAIN._replace(mask=heads(8, 32))
WIDE = Attention(*[heads(8, 208)] * 3)


def chosen(call, card, release=(2, 14)):
    return choose_backend(call, KernelTarget(find_device(card), release=release))


@pytest.mark.parametrize(
    ("call", "card", "release", "backend"),
    [
        (GROUPED, "t4", (2, 14), EFFICIENT),
        (GROUPED, "t4", (2, 13), MATH),
        (GROUPED, "a100-80gb", (2, 6), FLASH),
        (GROUPED._replace(grouped=False), "a100-80gb", (2, 14), MATH),
        (ONE_KEY_HEAD, "a100-80gb", (2, 14), FLASH),
        (ONE_KEY_HEAD, "a100-80gb", (2, 13), MATH),
        (PLAIN, "h100", (2, 8), FLASH),
        (PLAIN, "h100", (2, 9), CUDNN),
        (PLAIN, "h100", (2, 10), FLASH),
        (PLAIN, "h100", (2, 11), CUDNN),
        (PLAIN, "rtx-4090", (2, 14), FLASH),
        (MASKED, "h100", (2, 14), CUDNN),
        (MASKED, "a100-80gb", (2, 14), EFFICIENT),
        (MASKED._replace(mask=MASKED.mask.t()), "a100-80gb", (2, 14), MATH),
        (LEARNED_BIAS, "h100", (2, 14), EFFICIENT),
        (WIDE, "a100-80gb", (2, 14), FLASH),
        (WIDE, "rtx-3060", (2, 14), EFFICIENT),
        (PLAIN._replace(query=heads(8, length=4), causal=True), "a100-80gb", (2, 14), EFFICIENT),
    ],
)
def test_the_choice_follows_release_and_card(call, card, release, backend):
    assert chosen(call, card, release) == backend


def test_a_programs_switches_are_honoured():
    for backend in (FLASH, EFFICIENT, CUDNN, MATH):
        with sdpa_kernel(backend):
            assert chosen(PLAIN, "a100-80gb") == backend
    with sdpa_kernel([EFFICIENT, FLASH, CUDNN], set_priority=True):
        assert chosen(PLAIN, "h100") == EFFICIENT
    with sdpa_kernel(FLASH), pytest.raises(RuntimeError, match="No available kernel"):
        chosen(PLAIN, "t4")


def test_the_cpus_choice_is_pytorchs_own():
    masks = None, torch.zeros(32, 32), torch.zeros(8, 32, 32), torch.zeros(2, 1, 32, 32, requires_grad=True)
    for key_heads, width, mask, dropout, grouped in itertools.product((1, 2, 8), (16, 64), masks, (0, 0.1), (0, 1)):
        tensors = [heads(*each, dtype=torch.float32, device="cpu") for each in ([8], [key_heads], [key_heads, width])]
        own = torch._fused_sdp_choice(*tensors, mask, dropout, enable_gqa=bool(grouped))
        call = Attention(*tensors, mask, dropout, False, bool(grouped))
        assert choose_backend(call, KernelTarget(find_device("cpu"))) == SDPBackend(own)


@pytest.mark.parametrize(("card", "kernel"), [("a100-80gb", "flash"), ("h100", "cudnn")])
def test_grouped_keys_and_values_get_a_gradient_for_each_query_head(card, kernel):
    def forward(self, x):
        x = self.layer(x)
        return functional.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True).sum()

    model = Calls(forward, layer=nn.Linear(64, 64))
    answer = netfit.estimate(model, mode="train", device=card, precision="fp16", input=(8, 100, 64))
    assert sizes(answer, f"scaled_dot_product_{kernel}_attention output")[0] == 8 * 100 * 64 * 2
    assert sizes(answer, "key and value gradients by query head")[:2] == [8 * 100 * 64 * 2] * 2


def causal(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)


def padding(x, left=0):
    return (torch.arange(x.shape[1], device=x.device) < left).expand(x.shape[:2])


def attending(masks, heads=4, **keywords):
    layer = nn.MultiheadAttention(64, heads, batch_first=True)
    return Calls(lambda self, x: self.layer(x, x, x, **masks(x), **keywords)[0], layer=layer)


def encoding(masks, nested=True, **keywords):
    layer = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 4, 1024, batch_first=True, **keywords), 2, None, nested
    )
    return Calls(lambda self, x: self.layer(x, **masks(x)), layer=layer)


IN_EVAL = {
    "no mask": attending(lambda _: {}),
    "no weights": attending(lambda _: {}, need_weights=False),
    "causal": attending(lambda x: {"attn_mask": causal(x)}, need_weights=False),
    "padding": attending(lambda x: {"key_padding_mask": padding(x)}),
    "both": attending(lambda x: {"attn_mask": causal(x), "key_padding_mask": padding(x)}, need_weights=False),
    "float mask": attending(lambda x: {"attn_mask": causal(x).float()}, need_weights=False),
    "one head": attending(lambda x: {"attn_mask": causal(x)}, heads=1, need_weights=False),
    "encoder": encoding(lambda _: {}),
    "causal encoder": encoding(lambda x: {"mask": causal(x)}, nested=False, norm_first=True),
    "padded encoder": encoding(lambda x: {"src_key_padding_mask": padding(x)}),
    "encoder padded on the left": encoding(lambda x: {"src_key_padding_mask": padding(x, 3)}),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", IN_EVAL)
@pytest.mark.parametrize("length", [64, 512])
def test_attention_in_eval_takes_what_a_real_run_does(name, length):
    settings = {"batch": 8, "input": (length, 64)}
    assert estimated_peak(IN_EVAL[name], **settings) == pytest.approx(real_peak(IN_EVAL[name], **settings), rel=0.02)


@pytest.mark.parametrize(
    ("name", "builds"), [("encoder", 0), ("padded encoder", 0), ("causal encoder", 1), ("causal", 1)]
)
def test_in_eval_a_gpu_builds_the_scores_only_under_a_mask(name, builds):
    answer = netfit.estimate(IN_EVAL[name], device="a100-80gb", batch=2, input=(512, 64))
    assert set(sizes(answer, "attention matrix")) == ({2 * 4 * 512 * 512 * 4} if builds else set())
