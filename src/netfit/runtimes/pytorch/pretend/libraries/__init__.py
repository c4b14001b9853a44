"""What libraries above PyTorch need on the pretend device: rules for their GPU kernels, which need not be installed.

Each library is adapted as soon as it has been imported, whether before the device is entered or inside it.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

from netfit.formats.pytorch.internals import without_modes
from netfit.runtimes.pytorch.pretend.libraries import bitsandbytes, flash_attention, kv_cache
from netfit.runtimes.pytorch.pretend.patches import Patches

Adapter: TypeAlias = Callable[[Any, Patches], None]
"""Takes a module that has just been imported."""


def _forget_the_card(moe: Any, patches: Patches) -> None:
    """transformers remembers the card's speed to choose a kernel for experts, and must do so for no other card."""
    if remembered := getattr(moe, "_cuda_strategy", None):
        remembered.cache_clear()
        patches.callback(remembered.cache_clear)


_ANYWHERE: dict[str, Adapter] = {"transformers.cache_utils": kv_cache.adapt}
_ON_A_CARD: dict[str, Adapter] = {
    "bitsandbytes": bitsandbytes.adapt,
    "transformers.integrations.moe": _forget_the_card,
    "transformers.modeling_flash_attention_utils": flash_attention.adapt_kernels,
    "transformers.modeling_utils": flash_attention.adapt_models,
}


def adapt_libraries(patches: Patches, *, on_card: bool) -> None:
    """Until `patches` is closed."""
    adapters, own = _ANYWHERE | (_ON_A_CARD if on_card else {}), patches.enter_context(Patches())
    for name, adapt in adapters.items():
        if name in sys.modules:
            adapt(sys.modules[name], own)
    watch = _ImportWatch({name: adapt for name, adapt in adapters.items() if name not in sys.modules}, own)
    sys.meta_path.insert(0, watch)
    patches.callback(sys.meta_path.remove, watch)


class _ImportWatch:
    """A finder that leaves the finding to the others, and adapts a module once its code has run."""

    def __init__(self, adapters: Mapping[str, Adapter], patches: Patches) -> None:
        self.adapters, self.patches = adapters, patches
        self._finding: set[str] = set()

    def find_spec(self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.adapters or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with without_modes():  # It must not find a card, or it would load its own kernels.
                    execute(module)
                self.adapters[name](module, self.patches)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
