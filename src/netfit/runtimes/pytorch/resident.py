"""What a PyTorch process holds beyond its tensors.

The host's figures are the resident size of PyTorch 2.13.0+cpu and 2.14.1+cu130 processes, on Linux with glibc 2.36 and
one thread of an AMD EPYC. `benchmarks.pytorch_cpu` compares them with real runs of other networks.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from netfit.bounds import Bounded
from netfit.devices import Device
from netfit.memory import HOST, HOST_OUTSIDE, MAIN, OUTSIDE, Category, Pool, Trace
from netfit.memory.cuda_cache import CUDA_CACHE, CudaCacheConfig
from netfit.memory.heap import MeanHeap, PinOdds
from netfit.units import MIB

# The interpreter and torch. The likely figure includes torch._dynamo, which optimizers and model libraries import.
_CPU_BUILD = Bounded(292, 219, 340) * MIB
_CUDA_BUILD = Bounded(664, 511, 720) * MIB

# Pages of the libraries' code that are read in when a kind of work is first done, and its lasting buffers.
_CODE = {
    "the first operators": Bounded(6, 4, 10) * MIB,
    "oneDNN": Bounded(7, 5, 12) * MIB,
    "the backward pass": Bounded(8, 4, 14) * MIB,
    "the optimizer": Bounded(2, 1, 4) * MIB,
}

_HEAP = Pool(MeanHeap(PinOdds(1 / 8, 1 / 8)))
"""The odds were fitted to the resident peaks of torchvision's networks, in inference and in training."""


def new_trace(device: Device, allocator: CudaCacheConfig | None = None, *, with_host: bool = True) -> Trace:
    trace = Trace(_HEAP if not device.is_gpu else Pool(allocator) if allocator else CUDA_CACHE)
    if device.is_gpu:
        trace.add_baseline(0, "CUDA context")
        if with_host:
            trace.add_baseline(_CUDA_BUILD, "Python and PyTorch", HOST_OUTSIDE)
    else:
        trace.add_baseline(_CUDA_BUILD if torch.version.cuda else _CPU_BUILD, "Python and PyTorch")
    return trace


def weights_pool(device: Device) -> Pool | None:
    """On the CPU weights are allocated one after another and never freed, so they leave no holes."""
    return None if device.is_gpu else MAIN


@contextmanager
def moving_to(device: Device, module: nn.Module, trace: Trace) -> Iterator[None]:
    """A module is built on the host, and stays there until it has been copied to a GPU."""
    tensors = [each for each in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(each)]
    size = sum(each.nbytes for each in tensors)
    built = trace.alloc(size, Category.WEIGHTS, None, "weights as built", HOST) if device.is_gpu else None
    yield
    if built:
        trace.free(built)


class CodePages:
    """Adds the cost of each kind of work on the CPU, the first time that it is done."""

    def __init__(self, trace: Trace, device: Device) -> None:
        self.trace = trace
        self._unread = {} if device.is_gpu else dict(_CODE)

    def read_for(self, operator: str, category: Category) -> None:
        if not self._unread:
            return
        kinds = {Category.GRADIENTS: "the backward pass", Category.OPTIMIZER: "the optimizer"}
        kind = "oneDNN" if operator == "convolution" else kinds.get(category, "the first operators")
        if size := self._unread.pop(kind, None):
            self.trace.alloc(size, Category.OVERHEAD, None, f"code of {kind}", OUTSIDE)
