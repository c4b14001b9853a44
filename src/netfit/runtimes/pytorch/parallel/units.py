"""The blocks of a module that FSDP gathers one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import nn


def shard_units(module: nn.Module) -> list[nn.Module]:
    """The blocks whose weights are gathered together: those that a Transformers model names, or else a list's items."""
    kinds = {kind for each in module.modules() for kind in getattr(each, "_no_split_modules", None) or ()}
    found = list(_outermost(module, kinds)) or list(_listed(module))
    uses = Counter(each for _, each in module.named_parameters(remove_duplicate=False))
    # A weight that two blocks share can only belong to the root.
    return [unit for unit in found if (own := list(unit.parameters())) and all(uses[each] == 1 for each in own)]


def _outermost(module: nn.Module, kinds: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if type(child).__name__ in kinds else _outermost(child, kinds)


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
        yield from [child] if is_item else _listed(child)
