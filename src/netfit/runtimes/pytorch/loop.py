"""The program whose memory is estimated. A trace runs it on the meta device, and `measure` on a real one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from netfit.errors import SettingError, require
from netfit.formats.pytorch import Network
from netfit.formats.pytorch.internals import is_traced
from netfit.runtimes.pytorch.checkpointing import checkpoint_blocks
from netfit.runtimes.pytorch.feeding import Objective, given, make_feed
from netfit.runtimes.pytorch.language.generating import generate
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.own_optimizer import OTHER, make_optimizer
from netfit.runtimes.pytorch.parallel import spread
from netfit.runtimes.pytorch.pretend.libraries.adamw8bit import AdamW8bit
from netfit.runtimes.pytorch.speed.settings import compiled, cudnn_searching, to_channels_last

OPTIMIZERS = {
    "sgd": "SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSprop",
    "adagrad": "Adagrad",
    "adafactor": "Adafactor",
}
"""Each one's class in `torch.optim`."""

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_LEARNING_RATE = 1e-4


def own_dtype(module: nn.Module) -> torch.dtype:
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)


def converted_dtype(module: nn.Module, settings: PyTorchSettings) -> torch.dtype | None:
    """The type to convert a module to; None if it has that type, so that one of mixed types stays so."""
    wanted = {**DTYPES, "amp": torch.float32}.get(str(settings.precision))
    return None if wanted == own_dtype(module) else wanted


def optimizer_keywords(settings: PyTorchSettings) -> dict[str, Any]:
    options = settings.options
    keywords = {"fused": True} if options.fused else {"foreach": options.foreach}
    return {**keywords, "momentum": options.momentum} if options.momentum else keywords


class Loop:
    """A module already on `device`, with its inputs and optimizer."""

    def __init__(self, network: Network, module: nn.Module, settings: PyTorchSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.module = checkpoint_blocks(module.train(settings.training), settings.options.checkpoint or ())
        for name in settings.options.freeze or ():
            module.get_submodule(name).requires_grad_(False)
        self.feed = make_feed(network, module, settings, own_dtype(module), device)
        if settings.mode == "generate" and settings.options.example is None:
            self.feed.kwargs.pop("decoder_input_ids", None)
        if settings.options.channels_last:
            self.feed = to_channels_last(module, self.feed)
        self.called = spread(module, settings.options.parallel, device)
        """The module, or what wraps it."""
        if settings.options.compile:
            self.called = compiled(self.called)
        self.objective = Objective(settings, own_dtype(module), device)
        self.own_step: Callable[..., Any] | None = given(settings.options.step, "step")
        self.optimizer: torch.optim.Optimizer | None = None
        self.passes: int = settings.options.passes
        self._kept: Any = None

    def make_optimizer(self) -> None:
        if not self.settings.training:
            return
        trained = [each for each in self.module.parameters() if each.requires_grad]
        if not trained:
            raise SettingError(
                "mode: no parameter of the model requires a gradient; unfreeze some, or use --mode infer"
            )
        if self.settings.optimizer == OTHER:
            self.optimizer = make_optimizer(self.settings.options.optimizer_class, trained, _LEARNING_RATE)
        elif self.settings.optimizer in OPTIMIZERS:
            kind = getattr(torch.optim, OPTIMIZERS[self.settings.optimizer])
            self.optimizer = kind(trained, lr=_LEARNING_RATE, **optimizer_keywords(self.settings))
        elif self.settings.optimizer == "adamw8bit":
            kind = AdamW8bit if is_traced(trained[0]) else require("bitsandbytes", "all", "adamw8bit").optim.AdamW8bit
            self.optimizer = kind(trained, lr=_LEARNING_RATE)

    def step(self) -> None:
        """One forward pass, one whole training step or one whole generation."""
        with (
            cudnn_searching(bool(self.settings.options.cudnn_benchmark)),
            torch.set_grad_enabled(self.settings.training or self.settings.options.no_grad is False),
        ):
            if self.own_step:
                args = self.feed.args
                inputs = self.feed.kwargs or (args[0] if len(args) == 1 else args)
                self._keep(self.own_step(self.called, inputs, self.optimizer))
            elif self.settings.training:
                self._train()
            elif self.settings.mode == "generate":
                generate(self.module, self.feed.kwargs, self.settings)
            else:
                with self._precision():
                    self._forward()

    def _train(self) -> None:
        self.called.zero_grad()
        for _ in range(self.passes):
            with self._precision():
                loss = self.objective(self._forward())
            torch.autograd.backward(loss / self.passes if self.passes > 1 else loss)
        if self.optimizer:
            self.optimizer.step()

    def _forward(self) -> Tensor:
        output: Tensor = self.called(*self.feed.args, **self.feed.kwargs)
        self._keep(output)
        return output

    def _keep(self, output: Any) -> None:
        self._kept = output if self.settings.options.keep_output else None

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type) if self.settings.precision == "amp" else nullcontext()
