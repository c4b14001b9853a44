"""DDP and FSDP as settings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from torch import nn

import netfit
from netfit.errors import SettingError
from netfit.runtimes.pytorch.parallel.units import shard_units
from tests.pytorch.gloo_ranks import CASES, blocks
from tests.pytorch.networks import Language, estimated_peak, mlp, sizes

WEIGHTS = sum(each.nbytes for each in blocks().parameters())


def on_cards(parallel, gpus, device="a100-40gb", **settings):
    options = {"parallel": parallel, "gpus": gpus, **settings.pop("options", {})}
    return netfit.estimate(blocks(), **{"mode": "train", "batch": 8, **settings}, device=device, options=options)


def held(answer, label):
    return sum(each.size for each in answer.timeline.live_at(len(answer.timeline.requested) - 1) if each.label == label)


def test_within_two_percent_of_two_real_ranks(tmp_path):
    command = [sys.executable, "-m", "tests.pytorch.gloo_ranks"]
    where = {"cwd": Path(__file__).parents[2], "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [subprocess.Popen([*command, rank, tmp_path / "store"], stdout=subprocess.PIPE, **where) for rank in "01"]
    try:
        peaks = [json.loads(each.communicate(timeout=600)[0]) for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    for (parallel, batch), *real in zip(CASES, *peaks, strict=True):
        estimate = estimated_peak(blocks(), mode="train", batch=batch, options={"parallel": parallel})
        assert estimate == pytest.approx(min(real), rel=0.02), (parallel, batch)


def test_ddp_holds_the_gradients_twice_however_many_cards():
    for gpus in (2, 16):
        answer = on_cards("ddp", gpus)
        assert held(answer, "DDP's buckets") == held(answer, "gradients of parameters") == WEIGHTS


@pytest.mark.parametrize("parallel", ["fsdp", "fsdp1"])
def test_fsdp_holds_a_share_of_the_state_and_counts_every_parameter(parallel):
    answer = on_cards(parallel, 4)
    assert held(answer, "parameters") == pytest.approx(WEIGHTS / 4, rel=0.01)
    assert held(answer, "optimizer state") == pytest.approx(2 * WEIGHTS / 4, rel=0.01)
    assert max(sizes(answer, "weights gathered by FSDP")) == pytest.approx(WEIGHTS / 3, rel=0.01)
    assert answer.replay.parameters == WEIGHTS // 4
    assert "rank 0 among 4" in " ".join(answer.replay.warnings)
    assert not dist.is_initialized()


@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "fsdp1"])
def test_with_tied_weights_checkpoints_accumulation_and_amp(parallel):
    options = {"checkpoint": "layers.0,layers.1", "accumulate": 2, "fused": True, "parallel": parallel}
    answer = netfit.estimate(Language(), mode="train", batch=2, precision="amp", device="t4", options=options)
    weights = sum(each.nbytes for each in Language().parameters())
    assert held(answer, "parameters") == pytest.approx(weights / (1 if parallel == "ddp" else 2), rel=0.01)


def test_nccl_is_a_range_outside_the_allocator_and_smaller_without_nvlink():
    def nccl(device):
        [buffer] = [each for each in on_cards("ddp", 4, device).timeline.buffers if each.label == "NCCL's buffers"]
        return buffer

    linked = nccl("a100-40gb")
    assert linked.low < linked.size < linked.high
    assert not linked.pool.requested
    assert nccl("rtx-4090").size < linked.size


def test_a_block_that_shares_a_weight_stays_with_the_root():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 9, bias=False))
    model[3].weight = model[0].weight
    assert shard_units(model) == [model[1]]


def test_fit_adds_cards_last_and_finds_the_fewest():
    def wide():
        return nn.Sequential(*(nn.Linear(16384, 16384, bias=False, device="meta") for _ in range(8)))

    job = {"mode": "train", "batch": 1, "device": "rtx-4090", "options": {"fused": True}}
    fewest = netfit.fit(wide(), vary="gpus=1..4", **job)
    assert (fewest.most, fewest.next_step.estimate.fits()) == (2, False)
    assert "fully_shard(block)" in "\n".join(fewest.choice.instructions)
    assert [(each.knob, each.after) for each in netfit.fit(wide(), **job).choice.changes] == [("gpus", 2)]


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("train", {"gpus": 4}, "say how they share the work"),
        ("train", {"parallel": "tp"}, "tensor parallelism is not among"),
        ("train", {"parallel": "zero3"}, "DeepSpeed is not among"),
        ("train", {"parallel": "fsdp", "gpus": 10**6}, "over the limit"),
        ("infer", {"parallel": "ddp"}, "ddp is for training"),
    ],
)
def test_refusals(mode, options, message):
    with pytest.raises(SettingError, match=message):
        netfit.estimate(mlp(), mode=mode, options=options)
