"""The batch and the input size, as the knobs and scales that several runtimes offer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any

from netfit.runtimes.knobs import Changes, Harm, Knob, Scale, Step, smaller_data
from netfit.shapes import InputSpec, Shape
from netfit.units import format_shape

MOST_BATCH, MOST_TOKENS = 1 << 16, 1 << 17
TOKEN_STEP, PIXEL_STEP = 8, 32
"""Sizes are tried in these steps. Most image networks halve their input five times."""


def batch_scale(batch: int, least: int = 1, changes: Callable[[int], Changes] = lambda size: {"batch": size}) -> Scale:
    """Every batch from `least` up."""
    return Scale("batch", range(min(least, batch), max(MOST_BATCH, batch) + 1), changes, batch, int)


def input_scale(present: InputSpec | None, shapes: Sequence[Shape]) -> Scale:
    """`shapes` hold the present one, smallest first."""
    return Scale("input", shapes, lambda shape: {"input": shape}, present)


def batch_knob(scale: Scale, also: Iterable[int] = (), cost: str = "{runs} runs for each batch") -> Knob:
    """An inference batch run in parts: a half, a quarter and so on, and the sizes in `also`."""
    batch = scale.value
    sizes = sorted({batch >> shift for shift in range(batch.bit_length())}.union(also) - {batch}, reverse=True)
    steps = [smaller_step(scale, size, Harm.TIME, cost.format(size=size, runs=-(-batch // size))) for size in sizes]
    return Knob("batch", batch, steps, ordered=True)


def input_knob(scale: Scale, most: int | None = None, cost: str = "a smaller input", *, ordered: bool = True) -> Knob:
    """The shapes below the present one, or `most` of them evenly spaced. `cost` may name the `{shape}`."""
    smaller = list(takewhile(lambda shape: shape != scale.value, scale.values))[::-1]
    steps = [
        smaller_step(scale, shape, Harm.RESOLUTION, cost.format(shape=format_shape(shape)))
        for shape in smaller[:: -(-len(smaller) // most) or 1 if most else 1]
    ]
    return Knob("input", scale.value, steps, ordered)


def smaller_step(scale: Scale, value: Any, harm: Harm, cost: str) -> Step:
    """The step from a scale's present value down to `value`."""
    units = sorted(map(scale.units, (value, scale.value)))
    return Step(value, scale.changes(value), harm, cost, leaves=smaller_data(units[0] / max(units[1], 1)))


def scaled(shape: Shape, axes: Sequence[int], longest: int, step: int) -> Shape:
    """With the longest of `axes` made `longest`, and the others in proportion, to the nearest `step`."""
    present = max(shape[axis] for axis in axes)
    sizes = {axis: max(round(shape[axis] * longest / present / step), 1) * step for axis in axes if longest != present}
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))
