"""A tensor's memory as kernels see it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from netfit.inference_engine.graph.tensors import Tensor
from netfit.inference_engine.kernels.arrays import Values


class Strip(NamedTuple):
    """Rows of one sample that are unbroken in every view concerned."""

    sample: int
    top: int
    bottom: int


class Band(NamedTuple):
    """Rows of every sample."""

    top: int
    bottom: int


@dataclass(frozen=True)
class View:
    tensor: Tensor
    array: Values
    """Samples, kept rows, columns and channels. Row y lies at y % kept."""

    @property
    def kept(self) -> int:
        return int(self.array.shape[1])

    @cached_property
    def logical(self) -> Values:
        """With ONNX's axes. Only for a tensor that is kept whole."""
        return channels_first(self.array) if self.tensor.is_image else self.array.reshape(self.tensor.shape)

    @cached_property
    def is_ring(self) -> bool:
        return self.kept < self.tensor.extent.height

    def band(self, axis: int | None, band: Band | None) -> Values:
        """With ONNX's axes, and cut along one of them; whole if either is None. It must not wrap around a ring."""
        if axis is None or band is None or not self.is_ring:
            return along(self.logical, axis, band)
        first, shape = band.top % self.kept, self.tensor.shape
        rows = self.array[:, first : first + band.bottom - band.top]
        return channels_first(rows) if self.tensor.is_image else rows.reshape(*shape[:axis], -1, *shape[axis + 1 :])

    def with_rows_of(self, other: Tensor) -> View:
        """The same memory, with its rows along the axis that `other`'s are. If that is another, it is kept whole."""
        if self.tensor.row_axis == other.row_axis:
            return self
        tensor = replace(self.tensor, row_axis=other.row_axis)
        return View(tensor, self.array.reshape(tensor.extent))

    def rows(self, strip: Strip) -> Values:
        first = strip.top % self.kept
        return self.array[strip.sample, first : first + strip.bottom - strip.top]

    def copy_padded(self, out: Values, sample: int, corner: tuple[int, int], channel: int, fill: float) -> None:
        """Fill `out` from the row and column `corner` on, which may lie outside; what is outside becomes `fill`."""
        (top, left), (rows, columns, channels) = corner, out.shape
        _, height, width, _ = self.tensor.extent
        first, stop = max(left, 0), min(left + columns, width)
        if top < 0 or top + rows > height or stop - first < columns:
            out[...] = fill
        for low, high in unbroken(max(top, 0), min(top + rows, height), rows, [self]) if first < stop else ():
            inside = self.rows(Strip(sample, low, high))[:, first:stop, channel : channel + channels]
            out[low - top : high - top, first - left : stop - left] = inside


def along(values: Values, axis: int | None, band: Band | None) -> Values:
    """A band of an array; all of it if either is None."""
    return values if axis is None or band is None else values[(*[slice(None)] * axis, slice(*band))]


def channels_first(values: Values) -> Values:
    return values.swapaxes(-1, -2).swapaxes(-2, -3)


def channels_last(values: Values) -> Values:
    return values.swapaxes(-3, -2).swapaxes(-2, -1)


def strips(views: Sequence[View], top: int, bottom: int, most_rows: int) -> list[Strip]:
    """The rows of every sample of the first view, cut where any view's ring wraps."""
    pieces = list(unbroken(top, bottom, most_rows, views))
    return [Strip(sample, *piece) for sample in range(views[0].array.shape[0]) for piece in pieces]


def unbroken(top: int, bottom: int, most_rows: int, views: Sequence[View]) -> Iterator[Band]:
    """The rows in bands, cut where any view's ring wraps."""
    if top >= bottom:
        return
    wraps = {row for x in views if x.is_ring for row in range(top - top % x.kept + x.kept, bottom, x.kept)}
    for low, high in pairwise(sorted({top, bottom, *wraps})):
        yield from map(Band._make, pairwise([*range(low, high, most_rows), high]))
