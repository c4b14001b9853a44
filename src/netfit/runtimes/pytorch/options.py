"""PyTorch's options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from netfit.errors import SettingError
from netfit.memory.cuda_settings import parse_cache_config
from netfit.runtimes import Settings, option
from netfit.runtimes.options import count, flag, number
from netfit.runtimes.pytorch.language.options import LanguageOptions, names
from netfit.runtimes.pytorch.parallel.options import ParallelOptions
from netfit.runtimes.pytorch.speed.options import SpeedOptions
from netfit.runtimes.serving import ServingOptions


def _allocator(value: Any, name: str) -> str:
    parse_cache_config(str(value), name)
    return "".join(str(value).split())


def _function(value: Any, name: str) -> Any:
    if not callable(value) and not isinstance(value, str):
        raise SettingError(f"{name}: {value!r:.60} is not a function; pass one, or name it as file.py:name")
    return value


def _data(value: Any, _name: str) -> Any:
    """It may be a function or a name, so `example_data` checks it."""
    return value


@dataclass(frozen=True)
class PyTorchOptions(SpeedOptions, ParallelOptions, LanguageOptions, ServingOptions):
    """What `options=` and `--set` take for a PyTorch module."""

    num_classes: int | None = option(count(), "Size of the head, for a torchvision, timm or hf model.")
    threads: int | None = option(count(), "Threads on the CPU. Default: this machine's cores.")
    keep_output: bool | None = option(flag, "The last step's output is held during the next. Default: in training.")
    no_grad: bool | None = option(flag, "Inference runs under torch.no_grad(). Default: it does.")
    accumulate: int | None = option(count(), "Batches whose gradients are summed for each update.")
    momentum: float | None = option(number(0, 1), "Momentum of SGD or RMSprop.")
    foreach: bool | None = option(flag, "The optimizer updates all parameters at once. Default: on a GPU.")
    fused: bool | None = option(flag, "The optimizer runs as one kernel, with no temporary tensors.")
    checkpoint: tuple[str, ...] | None = option(names, "Blocks to recompute, such as layer1.0,features.0-4; or all.")
    freeze: tuple[str, ...] | None = option(names, "Submodules whose parameters are not trained.")
    allocator: str | None = option(_allocator, "The text of PYTORCH_ALLOC_CONF, such as expandable_segments:True.")
    example: Any = option(_data, "Real inputs: a tensor, a tuple of arguments or a dict of keywords.")
    target: Any = option(_data, "What the loss compares the output with.")
    loss: Any = option(_function, "loss(output, target) or loss(output). Default: the head's own, or cross-entropy.")
    optimizer_class: Any = option(_data, "Any optimizer's class or factory. --optimizer takes one too.")
    step: Any = option(_function, "step(model, inputs, optimizer), in place of netfit's whole step.")
    selected: float | None = option(number(0, 1), "Share of elements that a data-dependent selection keeps.")
    item: float | None = option(number(), "What a value read from a tensor is taken to be.")

    @property
    def passes(self) -> int:
        """Forward and backward passes for each update."""
        return self.accumulate or 1


PyTorchSettings: TypeAlias = Settings[PyTorchOptions]
