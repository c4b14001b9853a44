"""What `torch.cuda` says of the card's memory, answered from the trace so far."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from netfit.devices.context import Stack, context_cost
from netfit.memory import Buffer
from netfit.memory.cuda_cache import CachedBlock, CudaCacheConfig
from netfit.memory.trace import Alloc, EmptyCache
from netfit.runtimes.pytorch.tracing.recorder import Recorder
from netfit.units import GIB, format_size

UNNAMED_CARD_BYTES = 80 * GIB
"""What a program is told that the card holds, when no particular card is meant."""


class CardMemory:
    """Plays the trace through the caching allocator, as far as it has got each time that the program asks."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.trace, self.card = recorder, recorder.trace, recorder.device
        self.was_sized = False
        """Whether the program has asked how much the card holds, and so may run otherwise on another."""
        config = self.trace.pool.allocator
        assert isinstance(config, CudaCacheConfig)
        self._cache = config.create()
        self._blocks: dict[Buffer, CachedBlock] = {}
        self._played = self._peak_allocated = 0

    def functions(self) -> dict[str, Callable[..., Any]]:
        def figure(key: str) -> Callable[..., int]:
            return lambda *_args, **_kwargs: self.stats()[key]

        resets = ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached")
        return {
            "memory_allocated": figure("allocated_bytes.all.current"),
            "max_memory_allocated": figure("allocated_bytes.all.peak"),
            "memory_reserved": figure("reserved_bytes.all.current"),
            "max_memory_reserved": figure("reserved_bytes.all.peak"),
            "memory_cached": figure("reserved_bytes.all.current"),
            "max_memory_cached": figure("reserved_bytes.all.peak"),
            "memory_stats": self.stats,
            "memory_summary": self.summary,
            "mem_get_info": self.free_and_total,
            "get_memory_info": self.free_and_total,
            "empty_cache": self.empty_cache,
            **dict.fromkeys(resets, self.reset_peaks),
        }

    @property
    def total(self) -> int:
        self.was_sized = True
        return self.card.memory or UNNAMED_CARD_BYTES

    def stats(self, *_args: Any, **_kwargs: Any) -> dict[str, int]:
        cache = self._caught_up()
        figures: dict[str, int] = defaultdict(int)
        for kind in ("allocated", "active"):
            figures[f"{kind}_bytes.all.current"] = cache.allocated
            figures[f"{kind}_bytes.all.peak"] = self._peak_allocated
        figures["reserved_bytes.all.current"], figures["reserved_bytes.all.peak"] = cache.reserved, cache.peak_reserved
        return figures

    def summary(self, *_args: Any, **_kwargs: Any) -> str:
        cache = self._caught_up()
        return f"{format_size(cache.allocated)} allocated, {format_size(cache.reserved)} reserved"

    def free_and_total(self, *_args: Any, **_kwargs: Any) -> tuple[int, int]:
        taken = self.card.in_use + context_cost(self.card, Stack.PYTORCH).likely + self._caught_up().reserved
        return max(self.total - taken, 0), self.total

    def empty_cache(self) -> None:
        self.recorder.ledger.settle()
        self.trace.empty_cache()

    def reset_peaks(self, *_args: Any, **_kwargs: Any) -> None:
        cache = self._caught_up()
        self._peak_allocated, cache.peak_reserved = cache.allocated, cache.reserved

    def _caught_up(self) -> Any:
        self.recorder.ledger.settle()
        events = self.trace.events[self._played :]
        self._played += len(events)
        for event in events:
            if isinstance(event, EmptyCache):
                self._cache.empty_cache()
            elif isinstance(event, Alloc):
                if event.buffer.size and event.buffer.pool == self.trace.pool:
                    self._blocks[event.buffer] = self._cache.allocate(event.buffer.size, event.buffer.stream)
                    self._peak_allocated = max(self._peak_allocated, self._cache.allocated)
            elif block := self._blocks.pop(event.buffer, None):
                self._cache.release(block)
        return self._cache
