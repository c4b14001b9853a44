"""Tensors, and how they lie in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from netfit.shapes import Shape

FLOAT = np.dtype(np.float32)
IMAGE_ROWS = 2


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
    is_image: bool = False
    """An image is NCHW to ONNX and lies channels last. Every other tensor lies as ONNX has it."""
    row_axis: int | None = None
    """The axis along which it may be made a band at a time: an image's rows, or tokens. It is never the last."""

    @property
    def extent(self) -> Extent:
        """Its axes in memory. Those before its rows count as samples, and those between rows and channels as width."""
        shape, rows = self.shape, self.row_axis
        if self.is_image:
            return Extent(shape[0], shape[2], shape[3], shape[1])
        if rows is None:
            return Extent(1, 1, math.prod(shape[:-1]), math.prod(shape[-1:]))
        return Extent(math.prod(shape[:rows]), shape[rows], math.prod(shape[rows + 1 : -1]), shape[-1])

    @property
    def channel_axis(self) -> int:
        return 1 if self.is_image else len(self.shape) - 1

    def laid_out(self, *, image: bool) -> Tensor:
        """Another tensor for the same values."""
        return replace(self, is_image=image, row_axis=IMAGE_ROWS if image else self.row_axis)

    def cut_to(self, axis: int, length: int) -> Tensor:
        """A tensor for a piece of it."""
        return replace(self, shape=(*self.shape[:axis], length, *self.shape[axis + 1 :]))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * self.dtype.itemsize
