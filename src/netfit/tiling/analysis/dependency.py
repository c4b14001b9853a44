"""What a piece of a result reads of a source."""

from __future__ import annotations

import math
from typing import NamedTuple


class Dependency(NamedTuple):
    """Index i of a result reads the source's `axis` from `(i * stride - before) // up` to `(i * stride + after) // up`.

    Indices outside the source are padding. `Dependency(axis)` is the same slice of both.
    """

    axis: int
    stride: int = 1
    up: int = 1
    before: int = 0
    after: int = 0
    exact: bool = True
    """Whether the two lengths are in the ratio of `stride` to `up` and pieces share nothing: a slice with no halo."""

    @classmethod
    def scaled(cls, axis: int, source: int, result: int) -> Dependency:
        """Every `result` indices of the result are made of `source` indices of the source, as in a reshape."""
        common = math.gcd(source, result)
        return cls(axis, source // common, result // common, 0, source // common - 1)

    @classmethod
    def window(cls, axis: int, stride: int, up: int, before: int, after: int) -> Dependency:
        """A slice with a halo, in its lowest terms."""
        common = math.gcd(stride, up)
        return cls(axis, stride // common, up // common, -(-before // common), after // common, exact=False)

    def first(self, index: int) -> int:
        """The first index of the source that the result needs from `index` on."""
        return (index * self.stride - self.before) // self.up

    def stop(self, count: int) -> int:
        """How much of the source must be there to make the first `count` indices of the result."""
        return ((count - 1) * self.stride + self.after) // self.up + 1

    def then(self, further: Dependency) -> Dependency:
        """What the result reads of an earlier tensor, of which the source reads `further`."""
        if further[1:] == _SAME:
            return self if self.axis == further.axis else self._replace(axis=further.axis)
        stride, up = self.stride * further.stride, self.up * further.up
        if self.exact and further.exact:
            return Dependency.scaled(further.axis, stride, up)
        before = (self.before + self.up - 1) * further.stride + further.before * self.up
        return Dependency.window(
            further.axis, stride, up, before, self.after * further.stride + further.after * self.up
        )

    def union(self, other: Dependency) -> Dependency | None:
        """What serves two readers of one source; None if they move along other axes or at other rates."""
        if self == other:
            return self
        if self[:3] != other[:3]:
            return None
        return self._replace(before=max(self.before, other.before), after=max(self.after, other.after), exact=False)


_SAME = Dependency(0)[1:]


class SizeOperand(NamedTuple):
    """Where a node is told the length of the axis that is cut, which is another for a piece."""

    position: int
    """Among the node's inputs."""
    entry: int


class Cut(NamedTuple):
    """How a node makes a slice, along one axis, of each result that is used."""

    reads: tuple[Dependency | None, ...]
    """For each input, in order; None if a piece needs all of it, or if it is left out."""
    size_operand: SizeOperand | None = None
    positional: bool = False
    """Whether a piece must know where it lies, as causal attention must.

    If not, the node as it is, run on slices that start at a multiple of `stride`, makes a slice of its result. That is
    right wherever it reads nothing beyond the slices' inner ends.
    """
