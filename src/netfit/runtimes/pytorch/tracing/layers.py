"""Which submodule is running, forward or backward, and what each one did."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor, nn

from netfit.formats.pytorch.internals import (
    current_node,
    next_node_number,
    node_number,
    submodules,
    version_of,
)
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.recording import Visit


class LayerWatch:
    """Follows the calls of modules. A layer is a position in `visits`."""

    def __init__(self) -> None:
        self.visits: list[Visit] = []
        self.running: list[int] = []
        self.in_first_pass = True
        self.roots = 0
        """How many modules have been added with their submodules."""
        self.sharded: set[int | None] = set()
        """Layers whose parameters FSDP has taken, so that they cannot be counted again."""
        self._modules: list[weakref.ref[nn.Module]] = []
        self._layers: dict[int, int] = {}
        self._versions: list[list[int] | None] = []
        self._first_nodes = [0]
        self._node_layers: list[int | None] = [None]
        self._bare: dict[tuple[type, int | None], int] = {}
        self._measured: set[int] = set()

    def add(self, root: nn.Module, prefix: str = "") -> None:
        """Number a module and its submodules, but for those that have their numbers."""
        self.roots += 1
        for name, module in root.named_modules(prefix=prefix):
            if self.layer_of(module) is None:
                self._layers[id(module)] = len(self.visits)
                self._modules.append(weakref.ref(module))
                self.visits.append(Visit(name, type(module).__name__, not submodules(module)))

    def hook(self, root: nn.Module) -> None:
        """Follow one module, which must be ours to change."""
        self.add(root)
        for module in root.modules():
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave, always_call=True)

    @contextmanager
    def hooking_all(self) -> Iterator[None]:
        """Follow every module of the process."""
        hooks = nn.modules.module
        before = hooks.register_module_forward_pre_hook(self._enter)
        with before, hooks.register_module_forward_hook(self._leave, always_call=True):
            yield

    def layer_of(self, module: object) -> int | None:
        layer = self._layers.get(id(module))
        return layer if layer is not None and self._modules[layer]() is module else None

    def alive(self) -> Iterator[tuple[int, nn.Module]]:
        return ((layer, module) for layer, each in enumerate(self._modules) if (module := each()) is not None)

    @property
    def running_module(self) -> nn.Module | None:
        return self._modules[self.running[-1]]() if self.running else None

    def owner(self, node: Any) -> int | None:
        """The innermost running layer, or else the one in which the autograd `node` was made."""
        if self.running:
            return self.running[-1]
        return None if node is None else self._node_layers[bisect_right(self._first_nodes, node_number(node)) - 1]

    def innermost(self, frames: Iterable[tuple[FrameType, int]]) -> Visit | None:
        """The submodule of the first of some frames that is in a method of one."""
        layers = (self.layer_of(frame.f_locals.get("self")) for frame, _ in frames)
        return next((self.visits[layer] for layer in layers if layer is not None), None)

    def count_flops(self, flops: int) -> None:
        if self.running and self._versions[-1] is not None:
            self.visits[self.running[-1]].flops += flops

    def _meet(self, module: nn.Module) -> None:
        """A module without weights that is made anew for each call, as losses often are, keeps its first number."""
        kind = type(module), self.running[-1] if self.running else None
        is_bare = next(module.parameters(), None) is None
        if is_bare and kind in self._bare and self._bare[kind] not in self.running:
            layer = self._layers[id(module)] = self._bare[kind]
            self._modules[layer] = weakref.ref(module)
            return
        self.add(module, type(module).__name__ if self.roots or is_bare else "")
        if is_bare:
            self._bare[kind], self.roots = self._layers[id(module)], self.roots - 1

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self.layer_of(module) is None:
            self._meet(module)
        layer = self._layers[id(module)]
        self.running.append(layer)
        self._note_nodes()
        is_first_pass = self.in_first_pass and self.running[0] not in self._measured and current_node() is None
        self._versions.append(_versions(args) if is_first_pass else None)
        if is_first_pass and self.visits[layer].order is None:
            self.visits[layer].order = len(self._first_nodes)

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if module is not self.running_module:  # An earlier hook has raised an error, so `_enter` did not run.
            return
        layer, versions = self.running.pop(), self._versions.pop()
        self._note_nodes()
        if versions is not None:
            visit = self.visits[layer]
            visit.changes_input |= versions != _versions(args)
            for tensor in tensors_in(output)[:1]:
                visit.shape, visit.output_bytes = tuple(tensor.shape), tensor.nbytes
            if not self.running:
                self._measured.add(layer)

    def _note_nodes(self) -> None:
        self._first_nodes.append(next_node_number())
        self._node_layers.append(self.running[-1] if self.running else None)


def _versions(args: tuple[Any, ...]) -> list[int]:
    return [version_of(each) for each in args if isinstance(each, Tensor) and not each.is_inference()]
