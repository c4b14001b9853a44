"""`torch.distributed` on the pretend device: every process group is a fake one, in which this process is rank 0."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.distributed.fsdp import FullyShardedDataParallel

from netfit.errors import SettingError
from netfit.formats.pytorch import distributed_internals as internals
from netfit.formats.pytorch.weightless import HOST, META
from netfit.memory import Category
from netfit.memory.trace import LIVE
from netfit.runtimes.pytorch.parallel import sync_batch_norm
from netfit.runtimes.pytorch.parallel.collectives import OBJECT_COLLECTIVES, Collectives
from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.pretend.patches import Patches, always
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.tracing.state import count_before_sharding

_NCCL_VERSION = 2, 27, 3
"""As in the wheels of PyTorch 2.8. Programs only print it, or test that it is recent."""

_ONE_RANK = "The figures are for one {}: that of rank 0 among {}, with its own batch."
_NCCL = " NCCL's own memory depends on the links between the cards, and is a range."
_HELD_BACK = (
    "FSDP 1 frees memory across streams, which the allocator reuses only once the card has caught up. A real run may "
    "so reserve more than is shown while there is room."
)


class PretendGroups:
    def __init__(self, pretend: PretendDevice) -> None:
        self.recorder, self.device = pretend.recorder, pretend.device
        self._backend = "nccl" if self.recorder.device.is_gpu else "gloo"
        self.has_started = False

    def install(self, patches: Patches) -> None:
        for module in (dist, distributed_c10d, device_mesh):
            for name, stand_in in (("init_process_group", self._start), ("new_group", _new_group)):
                if hasattr(module, name):
                    patches.wrap(module, name, stand_in)
            patches.answer(module, OBJECT_COLLECTIVES)
        patches.answer(dist, {"get_backend": lambda *_, **__: dist.Backend(self._backend)})
        patches.answer(
            dist, {"is_nccl_available": always(self.recorder.device.is_gpu), "monitored_barrier": always(None)}
        )
        patches.answer(torch.cuda.nccl, {"version": always(_NCCL_VERSION)})
        patches.wrap(*internals.VERIFY_PARAMETERS, always(None))
        patches.wrap(*internals.LOG_TIMES, always(None))
        patches.wrap(*internals.COMPUTE_DEVICE, always(self.device))
        patches.wrap(*internals.ACCELERATOR, always(torch.device(self.device.type)))
        patches.replace(*internals.FAKE_KEYWORDS, _on_the_host(getattr(*internals.FAKE_KEYWORDS)))
        patches.replace(*internals.SHAPE_FROM_SPEC, _shape_from_spec)
        patches.wrap(*internals.MAKE_BUCKETS, self._make_buckets)
        patches.wrap(*internals.REBUILD_BUCKETS, self._make_buckets)
        patches.wrap(*internals.MAKE_WRAPPER, _make_wrapper, static=True)
        patches.wrap(FullyShardedDataParallel, "__init__", self._flatten)
        patches.wrap(FullyShardedDataParallel, "optim_state_dict", self._gather_state, static=True)
        patches.replace(sys, "excepthook", sys.excepthook)  # Starting a group replaces it.

    def _start(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """No store is opened, and no address."""
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        self.has_started = True
        self.recorder.stand_ins |= Collectives(self.recorder).stand_ins()
        self.recorder.stand_ins["aten"] = partial(sync_batch_norm.stand_in, self.recorder)
        ranks = given.get("world_size", -1)
        if ranks < 0 and "WORLD_SIZE" not in os.environ:
            self.recorder.refuse("command: the script joins a process group; start it with torchrun --nproc-per-node N")
        ranks = int(os.environ["WORLD_SIZE"]) if ranks < 0 else ranks
        self._backend = "gloo" if given.get("backend") == "gloo" else self._backend
        original(internals.FAKE_BACKEND, rank=0, world_size=ranks, store=internals.HashStore())
        if ranks > 1:
            on_gpu = self.recorder.device.is_gpu
            self.recorder.assumptions.note(_ONE_RANK.format("card" if on_gpu else "process", ranks) + _NCCL * on_gpu)

    def _make_buckets(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """DDP's C++ asks for them on the device of the parameters, which to it is the meta device."""
        buffers = self.recorder.trace.buffers
        first = len(buffers)
        with self.recorder.placement.sending_to(self.recorder.ledger.home):
            result = original(*args, **kwargs)
        for buffer in buffers[first:]:
            if buffer.end == LIVE and buffer.category is not Category.OVERHEAD:
                buffer.category, buffer.role, buffer.label = (
                    Category.GRADIENTS,
                    TensorRole.BUCKET,
                    TensorRole.BUCKET.value,
                )
        return result

    def _flatten(self, original: Callable[..., None], wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        count_before_sharding(self.recorder, module)
        if self.recorder.device.is_gpu:
            self.recorder.assumptions.note(_HELD_BACK)
        original(wrapper, module, *args, **kwargs)

    def _gather_state(self, _original: Any, model: Any, optim: Any, *_args: Any, **_kwargs: Any) -> Any:
        """FSDP 1's ranks hold the state of different parameters, so rank 0's cannot stand for theirs.

        It gathers one kind of state of one unit at a time (`_allgather_orig_param_states` in _optim_utils.py).
        """
        units = FullyShardedDataParallel.fsdp_modules(model)
        sizes = [each.nbytes * (unit.world_size + 1) for unit in units for each in unit.params if each.requires_grad]
        if sizes:
            self.recorder.scratch(max(sizes), "optimizer state gathered for saving")
        return optim.state_dict()


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    return original(**{name: given[name] for name in given.keys() & {"ranks", "use_local_synchronization"}})


def _shape_from_spec(spec: Any) -> torch.Tensor:
    """A fake tensor on a card would start CUDA."""
    return torch.empty_strided(
        spec.tensor_meta.shape, spec.tensor_meta.stride, dtype=spec.tensor_meta.dtype, device=HOST
    )


def _on_the_host(keywords_of: Callable[[Any], dict[str, Any]]) -> Callable[[Any], dict[str, Any]]:
    return lambda call: {name: HOST if name == "device" else each for name, each in keywords_of(call).items()}


def _make_wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A tensor that wraps another, as DTensor does, must not really be on a device that this machine lacks."""
    is_on_card = torch.device(kwargs.get("device") or META).type == "cuda"
    return original(*args, **kwargs | ({"device": META} if is_on_card else {}))


@contextmanager
def default_group(pretend: PretendDevice, ranks: int) -> Iterator[None]:
    if dist.is_initialized():
        raise SettingError("parallel: this process is in a process group already; estimate before init_process_group")
    with Patches() as patches:
        PretendGroups(pretend).install(patches)
        dist.init_process_group(rank=0, world_size=ranks)
        patches.callback(dist.destroy_process_group)
        yield
