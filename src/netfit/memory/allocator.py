"""What a model of an allocator provides. The plain allocator, which holds just what is asked, needs no model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Protocol


class Allocator(ABC):
    """The state of one allocator during one replay."""

    reserved: int = 0
    """Bytes the allocator holds; at least the live bytes asked of it."""

    @property
    def resident(self) -> int:
        """Bytes of it that the process is charged for; less than `reserved` where pages were never touched."""
        return self.reserved

    @abstractmethod
    def allocate(self, size: int, stream: int = 0) -> Any:
        """Take `size` bytes (more than 0) and return a handle for `release`."""

    @abstractmethod
    def release(self, handle: Any) -> None:
        """Take back what `allocate` gave."""

    def empty_cache(self) -> None:  # noqa: B027
        """Give the system what is held and not in use, if this allocator can."""


class AllocatorConfig(Protocol):
    """An allocator's settings: a frozen dataclass of plain values, so that it can travel with a trace."""

    def create(self) -> Allocator:
        """A new allocator that holds nothing."""
