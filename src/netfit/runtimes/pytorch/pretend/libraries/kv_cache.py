"""Counts what transformers' caches allocate under a category of its own."""

from __future__ import annotations

from typing import Any

import torch

from netfit.formats.pytorch.internals import device_interceptor
from netfit.memory import Category
from netfit.runtimes.pytorch.pretend.patches import Patches
from netfit.runtimes.pytorch.tracing.state import allocating

_ALLOCATING = ("update", "early_initialization", "reorder_cache", "batch_")
"""How the names of `Cache`'s methods that make its tensors begin."""


def adapt(cache_utils: Any, patches: Patches) -> None:
    for name in [name for name in vars(cache_utils.Cache) if name.startswith(_ALLOCATING)]:
        if callable(getattr(cache_utils.Cache, name)):
            patches.wrap(cache_utils.Cache, name, _as_cache)


def _as_cache(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With gradients on, attention keeps the same tensors for the backward pass, so they are activations."""
    with allocating(device_interceptor(), Category.ACTIVATIONS if torch.is_grad_enabled() else Category.KV_CACHE):
        return original(*args, **kwargs)
