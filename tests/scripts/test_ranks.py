"""Scripts on several cards."""

import textwrap

import pytest

import netfit
from netfit.errors import NetfitError
from netfit.sources import load_model
from tests.pytorch.networks import requested

OPENING = """import os, torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(512, 512, bias=False), nn.ReLU()) for _ in range(4)))
def train(model, batch=8):
    optimizer = torch.optim.Adam(model.parameters())
    inputs, target = torch.randn(batch, 512, device="cuda"), torch.zeros(batch, dtype=torch.long, device="cuda")
    for step in range(1000):
        optimizer.zero_grad()
        output = model(inputs)
        nn.functional.cross_entropy(output, target).backward()
        optimizer.step()
"""
JOIN = """dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
"""
WEIGHTS = 4 * 512 * 512 * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def launched(folder):
    return load_model(netfit.Script("torchrun --nproc-per-node {gpus} job{n}.py", cwd=folder))


@pytest.fixture
def torchrun(folder, launched):
    def run(source, gpus=4, opening=OPENING + JOIN):
        number = len(list(folder.iterdir()))
        (folder / f"job{number}.py").write_text(opening + textwrap.dedent(source))
        return netfit.estimate(launched, device="t4", options={"n": number, "gpus": gpus})

    return run


def held(answer, label):
    assert not answer.replay.unknown
    return sum(each.size for each in answer.timeline.live_at(len(answer.timeline.requested) - 1) if each.label == label)


@pytest.mark.parametrize(
    ("parallel", "wrapping"),
    [
        ("ddp", "model = nn.parallel.DistributedDataParallel(model.to(0), device_ids=[0])"),
        ("fsdp", "[fsdp.fully_shard(each) for each in (*model, model)]"),
        (
            "fsdp1",
            "policy = fsdp.wrap.CustomPolicy(set(model).__contains__)\n"
            "model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0)",
        ),
    ],
)
def test_a_script_needs_what_the_same_settings_do(torchrun, parallel, wrapping):
    answer = torchrun(f"model = blocks()\n{wrapping}\ntrain(model)\ndist.destroy_process_group()")
    exec(OPENING, names := {})
    options = {"parallel": parallel, "gpus": 4}
    same = netfit.estimate(names["blocks"](), mode="train", batch=8, device="t4", options=options)
    assert not answer.replay.unknown
    assert requested(answer) == pytest.approx(requested(same), rel=0.002)
    assert answer.replay.parameters == WEIGHTS // 4
    assert "rank 0 among 4" in " ".join(answer.replay.warnings)


def test_counts_sizes_and_objects_travel_between_ranks(torchrun):
    answer = torchrun("""
        assert (dist.get_rank(), dist.get_world_size(), torch.cuda.device_count()) == (0, 4, 4)
        assert dist.get_backend() == "nccl"
        count = torch.tensor([3], device="cuda")
        dist.all_reduce(count)
        assert count.item() == 12
        dist.all_reduce(count, op=dist.ReduceOp.MAX, async_op=True).wait()
        everyone = torch.empty(4, dtype=torch.long, device="cuda")
        dist.all_gather_into_tensor(everyone, count)
        assert everyone.tolist() == [12] * 4
        objects = [None] * 4
        dist.all_gather_object(objects, {"loss": 1.5})
        assert objects == [{"loss": 1.5}] * 4
        dist.broadcast_object_list(objects)
        dist.barrier()
        dist.all_reduce(count, group=dist.new_group([0, 1], backend="nccl"))
        assert count.item() == 24
        assert len(torch.utils.data.DistributedSampler(range(100))) == 25
    """)
    assert not answer.replay.unknown
    assert [each.label for each in answer.timeline.buffers].count("NCCL's buffers") == 2


def test_ddp_with_synchronised_batch_norm_views_of_buckets_and_an_unused_layer(torchrun):
    answer = torchrun("""
        model = nn.SyncBatchNorm.convert_sync_batchnorm(blocks().append(nn.BatchNorm1d(512))).cuda()
        model[0][0].spare = nn.Linear(4, 4, device="cuda")
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=True)
        train(model)
    """)
    gradients = held(answer, "DDP's buckets") + held(answer, "gradients of parameters")
    assert gradients == pytest.approx(WEIGHTS, rel=0.01)


def test_fsdp_from_the_meta_device_with_mixed_precision_clipping_and_a_checkpoint(torchrun):
    answer = torchrun("""
        import torch.distributed.checkpoint as dcp
        with torch.device("meta"):
            model = blocks()
        mesh = dist.device_mesh.init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
        for each in (*model, model):
            fsdp.fully_shard(each, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
        model.to_empty(device="cuda")
        train(model)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        dcp.save(model.state_dict(), checkpoint_id="saved")
    """)
    assert held(answer, "parameters") == WEIGHTS // 2
    assert {each.size for each in answer.timeline.buffers if "gathered" in each.label} == {WEIGHTS // 4 // 2}


def test_tensor_parallelism_holds_a_share_of_each_matrix(torchrun):
    answer = torchrun("""
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        plan = {f"{index}.0": (ColwiseParallel, RowwiseParallel)[index % 2]() for index in range(4)}
        model = parallelize_module(blocks().cuda(), dist.device_mesh.init_device_mesh("cuda", (4,)), plan)
        train(model)
    """)
    assert held(answer, "parameters") == held(answer, "gradients of parameters") == WEIGHTS // 4


def test_a_pipeline_is_refused_even_if_the_script_goes_on(torchrun):
    with pytest.raises(NetfitError, match="pipeline parallelism"):
        torchrun("try:\n    dist.send(torch.ones(9, device='cuda'), 1)\nexcept Exception:\n    pass")


def test_processes_that_never_meet_give_a_lower_bound(torchrun):
    assert "join no process group" in torchrun("train(blocks().cuda())", opening=OPENING).replay.unknown[0]


def test_spawn_runs_the_first_rank(script):
    source = """
        def work(rank, ranks):
            dist.init_process_group("nccl", init_method="file:///nowhere", rank=rank, world_size=ranks)
            global model
            train(fsdp.fully_shard(model := blocks()))
        torch.multiprocessing.spawn(work, (torch.cuda.device_count(),), nprocs=torch.cuda.device_count())
    """
    assert held(script(OPENING + textwrap.dedent(source), options={"gpus": 8}), "parameters") == WEIGHTS // 8


def test_data_parallel_runs_a_share_of_the_batch_and_gathers_all_of_it(script):
    source = OPENING + "train(nn.DataParallel(blocks().cuda()), 1024)"
    one, four = script(source), script(source, options={"gpus": 4})
    assert "--set gpus=N" in " ".join(one.replay.warnings)
    sizes = {each.label: each.size for each in four.timeline.buffers if each.category == "activations"}
    assert (sizes["relu output"], sizes["cat output"]) == (256 * 512 * 4, 1024 * 512 * 4)


@pytest.mark.parametrize("line", ["torch.ones(9).to('cuda:1')", "torch.ones(9, device='cuda:1')"])
def test_one_process_on_two_cards_is_refused(script, line):
    with pytest.raises(NetfitError, match="follows only the first card"):
        script(line, options={"gpus": 2})
