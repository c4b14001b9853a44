"""The pretend device: inside it any code sees one CUDA card, or the CPU alone, and leaves a trace of what it allocates.

A driver is what runs inside: the built-in loop, or a user's script. None of this has been compared with a run on a GPU.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch

from netfit.devices import Device
from netfit.memory import Pool
from netfit.memory.cuda_cache import CudaCacheConfig
from netfit.memory.trace import EmptyCache
from netfit.runtimes.pytorch import resident
from netfit.runtimes.pytorch.kernels.call import KernelTarget
from netfit.runtimes.pytorch.pretend.cuda import PretendCard, hide_cards
from netfit.runtimes.pytorch.pretend.libraries import adapt_libraries
from netfit.runtimes.pytorch.pretend.patches import Patches
from netfit.runtimes.pytorch.pretend.tensors import TracedTensors
from netfit.runtimes.pytorch.tracing import fast_path
from netfit.runtimes.pytorch.tracing.choices import choosing_for, clear_autocast_cache
from netfit.runtimes.pytorch.tracing.placement import DEVICES
from netfit.runtimes.pytorch.tracing.recorder import Recorder
from netfit.runtimes.pytorch.tracing.sites import Sites


class PretendDevice:
    """A context manager. `real_floats` and `sites` are as for `Recorder`."""

    def __init__(
        self,
        card: Device,
        *,
        threads: int = 1,
        allocator: CudaCacheConfig | None = None,
        real_floats: int = 0,
        sites: Sites | None = None,
    ) -> None:
        self.trace = resident.new_trace(card, allocator, with_host=sites is None)
        self.recorder = Recorder(self.trace, KernelTarget(card, threads), real_floats, sites)
        self.tensors = TracedTensors(self.recorder)
        self.device = DEVICES[self.recorder.ledger.home]
        """What the code inside calls it."""
        self.patches = Patches()
        self._card = PretendCard(self.recorder) if card.is_gpu else None

    @property
    def was_sized(self) -> bool:
        """Whether the code asked about the card, so that its trace holds for no other."""
        return bool(self._card and self._card.memory.was_sized)

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """The thread that enters the device is inside it. Another comes in with this."""
        with self.recorder, choosing_for(self.recorder):
            yield

    def use_allocator(self, config: CudaCacheConfig) -> None:
        """Give the whole trace other settings of the caching allocator, which no program's choices depend on."""
        trace, old, new = self.trace, self.trace.pool, Pool(config)
        for buffer in trace.buffers:
            buffer.pool = new if buffer.pool is old else buffer.pool
        trace.pool, trace.events = new, [EmptyCache(new) if type(e) is EmptyCache else e for e in trace.events]

    def __enter__(self) -> Self:
        # Meta kernels would import it in mid-run, which leaves the running frames and their tensors in a cycle.
        importlib.import_module("torch._dynamo")
        with self.patches as patches:
            self.tensors.install(patches)
            if self._card:
                self._card.install(patches)
            else:
                hide_cards(patches)
            for owner, name, stand_in in fast_path.stand_ins(self.recorder):
                patches.wrap(owner, name, stand_in)
            patches.wrap(torch, "clear_autocast_cache", clear_autocast_cache)
            adapt_libraries(patches, on_card=self._card is not None)
            patches.enter_context(self.in_this_thread())
            patches.callback(self.recorder.ledger.close)
            self.patches = patches.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.patches.close()
