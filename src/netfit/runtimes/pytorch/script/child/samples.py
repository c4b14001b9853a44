"""Spares a script the decoding of thousands of images that all have one shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from netfit.formats.pytorch.internals import tree_leaves, tree_map_only
from netfit.units import KIB

_TO_TRUST = 16
"""So many samples of one shape are read before any is reused."""
_EVERY = 32
"""After that one in so many is still read, and another shape ends the reuse."""
_LARGE = 16 * KIB


def can_reuse(dataset: Any) -> bool:
    """Whether its samples are fetched one by one."""
    is_batched = hasattr(dataset, "__getitems__") and type(dataset) is not Subset
    return not is_batched and not isinstance(dataset, IterableDataset)


class ReusedSamples:
    """A dataset, as a data loader sees it. `traced` takes the values from a tensor."""

    def __init__(self, dataset: Any, traced: Callable[[Tensor], Tensor]) -> None:
        self._dataset, self._traced = dataset, traced
        self._shapes: set[tuple[Any, ...]] = set()
        self._sample: Any = None
        self._count = 0

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        self._count += 1
        if self._sample is not None and self._count % _EVERY:
            return tree_map_only(Tensor, Tensor.detach, self._sample)
        sample = self._dataset[index]
        if len(self._shapes) < 2:
            leaves = tree_leaves(sample)
            self._shapes.add(tuple(getattr(each, "shape", type(each)) for each in leaves))
            is_plain = all(isinstance(each, Tensor | int | float) for each in leaves)
            is_trusted = (
                self._count >= _TO_TRUST and len(self._shapes) == 1 and is_plain and any(map(_is_image, leaves))
            )
            self._sample = tree_map_only(Tensor, self._without_values, sample) if is_trusted else None
        return sample

    def _without_values(self, tensor: Tensor) -> Tensor:
        return self._traced(tensor) if _is_image(tensor) and type(tensor) is Tensor else tensor


def _is_image(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.nbytes >= _LARGE
