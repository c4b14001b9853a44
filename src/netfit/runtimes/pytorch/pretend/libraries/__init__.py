"""What libraries above PyTorch need on the pretend device: rules for their GPU kernels, which need not be installed.

Each library is adapted as soon as it has been imported, whether before the device is entered or inside it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from netfit.runtimes.pytorch.pretend.imports import when_imported
from netfit.runtimes.pytorch.pretend.libraries import bitsandbytes, flash_attention, kv_cache, quantizers, triton
from netfit.runtimes.pytorch.pretend.patches import Patches


def _forget_the_card(moe: Any, patches: Patches) -> None:
    """transformers remembers the card's speed to choose a kernel for experts, and must do so for no other card."""
    if remembered := getattr(moe, "_cuda_strategy", None):
        remembered.cache_clear()
        patches.callback(remembered.cache_clear)


_ANYWHERE: dict[str, Callable[..., None]] = {"transformers.cache_utils": kv_cache.adapt}
_ON_A_CARD: dict[str, Callable[..., None]] = {
    "bitsandbytes": bitsandbytes.adapt,
    "transformers.integrations.moe": _forget_the_card,
    "transformers.modeling_flash_attention_utils": flash_attention.adapt_kernels,
    "transformers.modeling_utils": flash_attention.adapt_models,
    "transformers.quantizers.auto": quantizers.adapt_quantizers,
    "transformers.trainer": quantizers.adapt_trainer,
    "triton.runtime.jit": triton.adapt,
}


def adapt_libraries(patches: Patches, *, on_card: bool) -> None:
    """Until `patches` is closed. bitsandbytes is imported with no card in sight, or it would load its own kernels."""
    adapters, own = _ANYWHERE | (_ON_A_CARD if on_card else {}), patches.enter_context(Patches())
    actions = {name: partial(adapt, patches=own) for name, adapt in adapters.items()}
    patches.callback(sys.meta_path.remove, when_imported(actions, untraced={"bitsandbytes"}))
