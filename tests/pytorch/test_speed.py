"""`channels_last`, `cudnn_benchmark` and `compile`."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import netfit
from netfit.errors import SettingError
from netfit.memory.trace import EmptyCache
from tests.pytorch.networks import Calls, ConvNet, estimated_peak, mlp, real_peak, requested, saved, sizes

SEARCH = "cuDNN benchmark's workspace"
IMAGES = {"mode": "train", "batch": 16, "input": (64, 64)}


def _total(output):
    return output.sum()


def gated(width=64):
    """Much elementwise work between products."""

    def forward(self, x):
        for _ in range(2):
            x = x + self.down(nn.functional.silu(self.gate(self.norm(x))).square() * 2 + 1)
        return x

    return Calls(forward, gate=nn.Linear(width, 4 * width), norm=nn.LayerNorm(width), down=nn.Linear(4 * width, width))


def test_channels_last_on_the_cpu_beside_a_real_run():
    settings = {**IMAGES, "batch": 4, "options": {"channels_last": True}}
    assert estimated_peak(ConvNet(), **settings) == pytest.approx(real_peak(ConvNet(), **settings), rel=0.02)


def test_channels_last_spares_cudnn_its_copies():
    planar, last = (
        netfit.estimate(ConvNet(), **IMAGES, precision="amp", device="t4", options={"channels_last": each})
        for each in (False, True)
    )
    assert max(sizes(planar, "cuDNN workspace")) > max(sizes(last, "cuDNN workspace")) == 0


def test_a_search_raises_the_first_peak_once_for_each_shape_and_not_the_need():
    plain, searching = (
        netfit.estimate(ConvNet(64), **IMAGES, device="t4", options={"cudnn_benchmark": each}) for each in (False, True)
    )
    assert not sizes(plain, SEARCH)
    # The stem forward and for its filters; the eight like convolutions forward, for their inputs and for their filters.
    emptied = [event for event in searching.timeline.trace.events if isinstance(event, EmptyCache)]
    assert len(sizes(searching, SEARCH)) == len(emptied) == 5
    assert requested(searching) > requested(plain)
    assert searching.need.likely == pytest.approx(plain.need.likely, rel=0.02)
    assert not torch.backends.cudnn.benchmark


def test_compiled_code_saves_what_the_real_compiler_does():
    model, kept = gated(), {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    real = torch.compile(model, backend="aot_eager_decomp_partition")
    real(inputs := torch.randn(512, 64))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = real(inputs)
    for each in model.parameters():
        kept.pop(each.data_ptr(), None)
    eager, compiled = (
        netfit.estimate(gated(), mode="train", batch=512, device="cpu", options={"compile": each, "loss": _total})
        for each in (False, True)
    )
    assert saved(compiled) == pytest.approx(sum(kept.values()) + output.nbytes, rel=0.01)
    assert saved(compiled) < 0.8 * saved(eager)
    assert "PyTorch's partitioner" in " ".join(compiled.replay.warnings)


def test_a_chain_of_elementwise_operators_takes_one_buffer_and_doubt_is_a_range():
    def forward(self, x):
        shared = self.first(x).sin()
        return self.second(shared.cos().exp() + 1) + self.second(shared.tanh())

    model = Calls(forward, first=nn.Linear(64, 256), second=nn.Linear(256, 8))
    answer = netfit.estimate(model, batch=100, device="t4", options={"compile": True})
    wide = [(each.size, each.high) for each in answer.timeline.buffers if each.high == 100 * 256 * 4]
    assert sorted(wide) == [(0, 102_400)] * 2 + [(102_400, 102_400)] * 6  # Over two calls.


def test_checkpoints_still_save_memory_when_compiled():
    def kept(**options):
        model = nn.Sequential(*(gated() for _ in range(3)))
        return saved(netfit.estimate(model, mode="train", batch=512, options={"compile": True, **options}))

    assert kept(checkpoint="0,1,2") < kept() / 4


def test_what_cannot_be_compiled_is_said_to_be_eager():
    model = Calls(
        lambda self, x: checkpoint(self.rest, self.first(x), use_reentrant=True), first=mlp(9, 1, 256), rest=mlp()
    )
    eager, compiled = (netfit.estimate(model, mode="train", options={"compile": each}) for each in (False, True))
    assert requested(compiled) == requested(eager)
    assert "traced as eager code" in " ".join(compiled.replay.warnings)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "fsdp1"])
def test_compiled_on_several_cards(parallel):
    def kept(compile):
        options = {"compile": compile, "parallel": parallel}
        return requested(netfit.estimate(nn.Sequential(gated(), gated()), mode="train", batch=8192, options=options))

    assert 0.5 < kept(True) / kept(False) < 0.9


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("cpu", {"cudnn_benchmark": True}, "cuDNN runs on a GPU"),
        ("t4", {"channels_last": True, "parallel": "fsdp"}, "only contiguous weights"),
    ],
)
def test_refusals(device, options, message):
    with pytest.raises(SettingError, match=message):
        netfit.estimate(ConvNet(), mode="train", device=device, options=options)


def test_compiled_dropout_saves_its_mask_of_bytes():
    def kept(share):
        model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(share), nn.Linear(256, 8))
        return saved(netfit.estimate(model, mode="train", batch=100, device="cpu", options={"compile": True}))

    assert kept(0.5) - kept(0) == 100 * 256


def test_a_compiled_loss_keeps_one_copy_of_the_scores_and_makes_one_gradient():
    def forward(self, x):
        return {"loss": nn.functional.cross_entropy(self.head(x), x[:, 0].long())}

    model, scores = Calls(forward, head=nn.Linear(4, 4096)), 1024 * 4096 * 4
    answer = netfit.estimate(model, mode="train", batch=1024, device="cpu", options={"compile": True})
    assert scores < requested(answer) < 2.1 * scores


def test_a_compiled_block_inside_a_checkpoint_inside_fsdp():
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)

    model = Calls(forward, blocks=nn.ModuleList(gated() for _ in range(3)), head=nn.Linear(64, 8))
    eager, compiled = (
        netfit.estimate(model, mode="train", batch=8192, options={"compile": each, "parallel": "fsdp"})
        for each in (False, True)
    )
    assert "eager" not in " ".join(compiled.replay.warnings)
    assert sizes(compiled, "gradients of parameters") == sizes(eager, "gradients of parameters")
    assert requested(compiled) < requested(eager)
