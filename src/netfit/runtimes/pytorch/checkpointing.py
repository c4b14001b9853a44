"""Applying a checkpoint plan to a module."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from netfit.errors import SettingError, suggestion
from netfit.formats.pytorch.internals import submodules
from netfit.runtimes.pytorch.language.options import EVERY_BLOCK

Module = TypeVar("Module", bound=nn.Module)

_RUN = re.compile(r"(?:(.+)\.)?(\d{1,9})-(\d{1,9})", re.ASCII)


def checkpoint_blocks(module: Module, blocks: Iterable[str]) -> Module:
    """Make `blocks` of `module` recompute their activations in the backward pass, in place, and return `module`.

    A block is a name from `named_modules`, such as `layer1.0`, or a run of an `nn.Sequential`'s children by position,
    such as `features.0-4`. Outputs, gradients, batch norm's running statistics and `state_dict` stay as they were.
    `all` is every block of a Transformers model, through its own `gradient_checkpointing_enable`.
    A Transformers model stops filling its key-value cache, which a recomputed block would add to twice.
    """
    names = (blocks,) if isinstance(blocks, str) else tuple(blocks)
    found = check_blocks(module, names)
    if names and not found:
        model: Any = module
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    for owner, run in found:
        if run is not None:
            if not isinstance(owner.forward, _InRuns):
                owner.forward = _InRuns(owner)
            owner.forward.runs[run.start] = run.stop
        elif not isinstance(owner.forward, _Recomputed):
            owner.forward = _Recomputed(owner)
    for each in module.modules() if names else ():
        config = getattr(each, "config", None)
        if config is not None and getattr(config, "use_cache", False):
            config.use_cache = False
    return module


def check_blocks(module: nn.Module, names: tuple[str, ...]) -> list[tuple[nn.Module, range | None]]:
    """What `find_block` gives for each name; nothing for `all`."""
    if names != EVERY_BLOCK or names[0] in submodules(module):
        return [find_block(module, name) for name in names]
    if not getattr(module, "supports_gradient_checkpointing", False):
        raise SettingError(
            "checkpoint: `all` is for a Transformers model that has gradient checkpointing; "
            "name the blocks, or let `netfit fit` choose them"
        )
    return []


def find_block(module: nn.Module, name: str) -> tuple[nn.Module, range | None]:
    """The submodule that a block's name refers to, with the positions of its children if it is a run of them."""
    run = _RUN.fullmatch(name)
    path = (run[1] or "") if run else name
    try:
        owner = module.get_submodule(path)
    except AttributeError:
        known = [each for each, _ in module.named_modules() if each]
        raise SettingError(f"checkpoint: the model has no block {name!r}. {suggestion(path, known)}") from None
    if not run:
        if type(owner).forward is nn.Module.forward:
            raise SettingError(f"checkpoint: {name} is never called itself; name the blocks inside it")
        return owner, None
    if not runs_in_order(owner) or not int(run[2]) <= int(run[3]) < len(submodules(owner)):
        raise SettingError(
            f"checkpoint: {name} is not a run of an nn.Sequential's children; write it like features.0-4"
        )
    return owner, range(int(run[2]), int(run[3]) + 1)


def runs_in_order(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


class _Recomputed:
    """Stands in for a module's `forward`. A class, so that the module can still be copied and saved."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.own_forward = module, vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.own_forward or partial(type(self.module).forward, self.module)
        return _recomputing([self.module], partial(forward, **kwargs), args)


class _InRuns:
    """Stands in for the `forward` of an `nn.Sequential`, some runs of whose children are recomputed."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.runs: dict[int, int] = {}

    def __call__(self, value: Any) -> Any:
        children: list[Any] = list(submodules(self.module).values())
        position = 0
        while position < len(children):
            run = children[position : self.runs.get(position, position)]
            value = _recomputing(run, partial(_chain, run), [value]) if run else children[position](value)
            position += len(run) or 1
        return value


def _chain(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _recomputing(modules: Sequence[nn.Module], forward: Any, args: Sequence[Any]) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args)
    # A caller may go on appending to a list that it passed, as DenseNet does.
    args = [list(each) if type(each) is list else each for each in args]
    return checkpoint(
        forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _statistics_kept(modules))
    )


@contextmanager
def _statistics_kept(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Keep batch norm from counting a batch again when it is recomputed."""
    norms = {each for module in modules for each in module.modules() if isinstance(each, _BatchNorm)}
    before = [(norm, norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, None
    try:
        yield
    finally:
        for norm, momentum, count in before:
            norm.momentum, norm.num_batches_tracked = momentum, count
