"""The pinned host memory that optimized_memory moves buffers to (dark_cuda.c `pre_allocate_pinned_memory`)."""

from __future__ import annotations

from netfit.memory import HOST, Category, Trace
from netfit.units import GIB, round_up

_BLOCK = GIB
_FIRST_BLOCKS = 8
_STEP = 512


class PinnedArena:
    """Blocks that are carved up in order and never given back."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.spare_blocks, self.used = _FIRST_BLOCKS - 1, 0
        self._reserve(_FIRST_BLOCKS * _BLOCK)

    def take(self, size: int) -> None:
        """dark_cuda.c `cuda_make_array_pinned_preallocated`."""
        padded = round_up(size + 1, _STEP)
        if padded > _BLOCK // 2:
            self._reserve(size)
        elif self.used + padded < _BLOCK:
            self.used += padded
        elif self.spare_blocks:
            self.spare_blocks, self.used = self.spare_blocks - 1, padded
        else:
            self._reserve(_BLOCK)
            self.used = 0  # Darknet forgets the buffer that opens a new block

    def _reserve(self, size: int) -> None:
        self.trace.alloc(size, Category.ACTIVATIONS, None, "pinned blocks", HOST)
