"""A script that uses several cards. Only its first rank runs, on the first card."""

from __future__ import annotations

import os
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from netfit.devices import nccl
from netfit.memory import OUTSIDE, Category
from netfit.runtimes.pytorch.parallel.data_parallel import forward_on_first_card
from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.pretend.imports import when_imported
from netfit.runtimes.pytorch.pretend.patches import always
from netfit.runtimes.pytorch.roles import TensorRole

_FIRST_RANK = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT"), "0"),
    "GROUP_WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",
    "TORCHELASTIC_RUN_ID": "none",
}
"""What torchrun sets. Nothing listens at that address, and nothing is sent to it."""

_APART = "The script runs as {} processes that join no process group. The figures are for the first alone."
_ONE_CARD = "nn.DataParallel at {} is given one card, and so does nothing. Give the number of cards with --set gpus=N."
_FIRST_CARD = "The figures are for the first of nn.DataParallel's {} cards, which holds the most."


class Ranks:
    def __init__(self, pretend: PretendDevice) -> None:
        self.pretend, self.recorder, self.patches = pretend, pretend.recorder, pretend.patches
        self._processes, self._has_communicator = 1, False
        self._groups: Any = None

    def install(self) -> None:
        if dist.is_available():
            from netfit.runtimes.pytorch.parallel.group import PretendGroups

            self._groups = PretendGroups(self.pretend)
            self._groups.install(self.patches)
        self.patches.answer(torch.multiprocessing, {"spawn": self._spawn, "start_processes": self._spawn})
        if self.recorder.device.is_gpu:
            self.patches.answer(nn.DataParallel, {"__init__": self._replicate, "forward": forward_on_first_card})
        launchers = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
        when_imported(
            {
                "deepspeed": self._refuse_deepspeed,
                "torch.distributed.checkpoint": partial(self._do_nothing, ("save", "load")),
                **{f"{each}.strategies.launchers.subprocess_script": self._launch_nothing for each in launchers},
            }
        )

    def start(self, processes: int | None, cards: int) -> None:
        """`processes` is a launcher's, if there is one."""
        self.recorder.cards, self._processes = cards, processes or 1
        if processes:
            sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(processes))
            os.environ.update(_FIRST_RANK | sizes)

    def unknown(self) -> list[str]:
        """Processes that never meet may well share one card."""
        return [_APART.format(self._processes)] if self._processes > 1 and not self._groups.has_started else []

    def _spawn(self, fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *_rest: Any, **_kwargs: Any) -> Any:
        self._processes, self.recorder.cards = max(self._processes, nprocs), max(self.recorder.cards, nprocs)
        fn(0, *args)
        return None if join else SimpleNamespace(join=always(True), pids=list, processes=[])

    def _replicate(self, wrapper: Any, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(wrapper)
        wrapper.module, wrapper.dim = module, args[1] if len(args) > 1 else kwargs.get("dim", 0)
        wrapper.device_ids = list(device_ids or range(self.recorder.cards))
        wrapper.output_device, wrapper.src_device_obj = 0, self.pretend.device
        if (cards := len(wrapper.device_ids)) == 1:
            module.to(self.pretend.device)
        self.recorder.assumptions.note(_FIRST_CARD.format(cards) if cards > 1 else _ONE_CARD)
        if cards > 1 and not self._has_communicator:
            self._has_communicator, size = True, nccl.communicator_cost(self.recorder.device, cards)
            self.recorder.trace.alloc(size, Category.OVERHEAD, None, TensorRole.NCCL, OUTSIDE)

    def _refuse_deepspeed(self, module: Any) -> None:
        def refuse(*_args: Any, **_kwargs: Any) -> None:
            self.recorder.refuse("command: DeepSpeed is not modelled; use FSDP, which shards as ZeRO stage 3 does")

        self.patches.answer(module, dict.fromkeys(("initialize", "init_inference"), refuse))

    def _do_nothing(self, names: tuple[str, ...], module: Any) -> None:
        """A sharded checkpoint is planned among the real ranks. It is written from, and read into, tensors in place."""
        self.patches.answer(module, dict.fromkeys(names, always(None)))

    def _launch_nothing(self, module: Any) -> None:
        """Lightning starts the script again for each further rank, unless it is told that a launcher has."""
        for kind in vars(module).values():
            if isinstance(kind, type) and kind.__module__ == module.__name__ and hasattr(kind, "launch"):
                self.patches.answer(kind, {"launch": self._launch_here})

    def _launch_here(self, launcher: Any, function: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        self._processes = launcher.num_processes * launcher.num_nodes
        return function(*args, **kwargs)
