"""A model's shapes at other input sizes, which show what stays true of it when a free dimension changes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from netfit.errors import NetfitError
from netfit.formats.onnx.shapes import Shapes
from netfit.shapes import Shape
from netfit.tiling.analysis import Cuts

_MOST_PARTNERS = 8


class Probe(NamedTuple):
    """The model at one set of sizes."""

    changed: frozenset[str]
    """The free dimensions that differ from the job's."""
    sizes: Mapping[str, int]
    cuts: Cuts


class Product(NamedTuple):
    """A length as a number times some free dimensions."""

    factor: int
    dimensions: tuple[str, ...] = ()


class Probes:
    """`given` is the job's size. `others` are the neighbouring, halved, doubled and extreme ones that it takes."""

    def __init__(self, model: ir.Model, inputs: Mapping[str, Shape], bounds: Mapping[str, Shape]) -> None:
        self._model, self._inputs, self._bounds, self._shapes = model, inputs, bounds, Shapes(model)
        self.declared = self._shapes.inputs.declared
        sizes = self._shapes.inputs.sizes(inputs)
        self.given = Probe(frozenset(), sizes, Cuts(model, self._shapes.resolve(inputs, bounds)))
        self.others: list[Probe] = []
        for name in sizes:
            for group in self._groups(name):
                if name not in self.varied:
                    self.others += self._vary(group)
        nearest_last = sorted(self.others, key=self._distance, reverse=True)
        moved = {name: probe.sizes[name] for probe in nearest_last for name in probe.changed}
        together = self._at(moved) if moved else []
        self.others += together
        self.typical = together[0].cuts if together else None
        """With every free dimension changed a little."""

    @property
    def varied(self) -> set[str]:
        """The free dimensions for which the model takes another size."""
        return {name for probe in self.others for name in probe.changed}

    def lengths(self, value: ir.Value, axis: int) -> list[int] | None:
        """An axis's length at each size, the job's first; None if it is not always known, or the rank changes."""
        shapes = [probe.cuts.shape(value) for probe in (self.given, *self.others)]
        known = [shape for shape in shapes if shape is not None and len(shape) == len(shapes[0] or ())]
        return [shape[axis] for shape in known] if len(known) == len(shapes) else None

    def product(self, value: ir.Value, axis: int) -> Product | None:
        """The product that gives an axis's length at every size, if there is one."""
        lengths = self.lengths(value, axis)
        if lengths is None:
            return None
        for count in range(3):
            for names in itertools.combinations_with_replacement(sorted(self.varied), count):
                units = [math.prod(probe.sizes[name] for name in names) for probe in (self.given, *self.others)]
                factor = max(lengths) // max(*units, 1)
                if [factor * unit for unit in units] == lengths:
                    return Product(factor, names)
        return None

    def _distance(self, probe: Probe) -> tuple[bool, int]:
        """A larger size comes before any smaller one, which might be 1."""
        change = sum(probe.sizes.values()) - sum(self.given.sizes.values())
        return change < 0, abs(change)

    def _groups(self, name: str) -> Iterator[Sequence[str]]:
        """A dimension may be unable to change alone: a mask's length follows that of the tokens, under its own name."""
        sizes = self.given.sizes
        yield [name]
        yield [other for other in sizes if sizes[other] == sizes[name]]
        yield from itertools.islice(([name, other] for other in sizes if other != name), _MOST_PARTNERS)

    def _vary(self, group: Sequence[str]) -> list[Probe]:
        sizes = self.given.sizes
        least = min(sizes[name] for name in group)
        steps = {1, -1, 32, least, -(least // 2), 1 - least, 63 * least}
        changes = ({name: sizes[name] + step for name in group} for step in sorted(steps) if step and least + step > 0)
        return [probe for changed in changes for probe in self._at(changed)]

    def _at(self, changed: Mapping[str, int]) -> list[Probe]:
        """Nothing, if the model does not take these sizes."""
        inputs = {
            name: tuple(changed.get(str(dim), size) for dim, size in zip(self.declared[name] or (), shape, strict=True))
            for name, shape in self._inputs.items()
        }
        with contextlib.suppress(NetfitError):
            cuts = Cuts(self._model, self._shapes.resolve(inputs, self._bounds))
            return [Probe(frozenset(changed), {**self.given.sizes, **changed}, cuts)]
        return []
