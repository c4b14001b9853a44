"""Applies DDP or FSDP to a module, in whatever process group there is."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from netfit.runtimes.pytorch.parallel.units import shard_units


def wrapped(module: nn.Module, parallel: str, device: torch.device) -> nn.Module:
    if parallel == "ddp":
        return nn.parallel.DistributedDataParallel(module, device_ids=[0] if device.type == "cuda" else None)
    units = shard_units(module)
    if parallel == "fsdp1":
        units += _adapters(module)
        policy = fsdp.wrap.CustomPolicy(set(units).__contains__)
        return fsdp.FullyShardedDataParallel(module, auto_wrap_policy=policy, device_id=device, use_orig_params=True)
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*units, module):
        fsdp.fully_shard(unit, mesh=mesh)
    return module


def _adapters(module: nn.Module) -> list[nn.Module]:
    """FSDP 1 flattens weights of one type only, so peft makes a unit of each adapter (`fsdp_auto_wrap_policy`)."""
    if not hasattr(module, "peft_config"):
        return []
    leaves = (each for each in module.modules() if next(each.children(), None) is None)
    return [each for each in leaves if any(weight.requires_grad for weight in each.parameters())]
