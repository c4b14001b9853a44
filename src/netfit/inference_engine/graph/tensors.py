"""Tensors, and how they lie in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from netfit.shapes import Shape

FLOAT = np.dtype(np.float32)


class Extent(NamedTuple):
    samples: int
    height: int
    width: int
    channels: int


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    name: str
    shape: Shape
    """As ONNX has it."""
    dtype: np.dtype[Any] = FLOAT
    source: ir.TensorProtocol | None = None
    """Where a constant's values come from."""
    plain: bool = False
    """Keeps a tensor of four axes as ONNX has it, for ONNX Runtime to read or write."""

    @property
    def is_image(self) -> bool:
        """An image is NCHW to ONNX and lies channels last. Every other tensor lies as ONNX has it."""
        return len(self.shape) == 4 and self.dtype == FLOAT and not self.plain

    @property
    def extent(self) -> Extent:
        """Its axes in memory. A tensor that is no image counts as one row of pixels."""
        if self.is_image:
            samples, channels, height, width = self.shape
            return Extent(samples, height, width, channels)
        return Extent(1, 1, math.prod(self.shape[:-1]), math.prod(self.shape[-1:]))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * self.dtype.itemsize
