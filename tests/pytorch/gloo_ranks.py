"""One of two real ranks on the CPU: `python -m tests.pytorch.gloo_ranks RANK STORE`. It prints each case's peak."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.nn import functional

from tests.pytorch.networks import profiled_peak

WIDTH, RUNS = 256, 4
CASES = [("ddp", 8), ("ddp", 512), ("fsdp", 8), ("fsdp", 512), ("fsdp1", 8)]
"""With the small batch the peak is weights and their copies, and with the large one activations."""


def blocks():
    block = lambda: nn.Sequential(nn.Linear(WIDTH, 3 * WIDTH), nn.GELU(), nn.Linear(3 * WIDTH, WIDTH))  # noqa: E731
    return nn.Sequential(block(), block(), block(), nn.Linear(WIDTH, 11))


def train(parallel, batch):
    model = blocks()
    if parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif parallel == "fsdp1":
        policy = fsdp.wrap.CustomPolicy(set(model).__contains__)
        model = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
        )
    else:
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for unit in (*model, model):
            fsdp.fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    inputs, target = torch.randn(batch, WIDTH), torch.zeros(batch, dtype=torch.long)
    for _ in range(2):
        optimizer.zero_grad()
        output = model(inputs)
        functional.cross_entropy(output, target).backward()
        optimizer.step()
    return model, optimizer


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=int(sys.argv[1]), world_size=2, store=dist.FileStore(sys.argv[2], 2))
    kept = []  # So that no case's tensors are freed during the next.

    def peak(case):
        """Gloo's threads let go of a tensor a little late at times, so this is the least of some runs."""
        return min(profiled_peak(lambda: kept.append(train(*case))) for _ in range(RUNS))

    json.dump(list(map(peak, CASES)), sys.stdout)
    dist.destroy_process_group()
