"""The `tiling` option and knob: a session on the model as `fit --write` rewrites it."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netfit.errors import SettingError
from netfit.formats import Model
from netfit.formats.onnx import writer
from netfit.runtimes import Harm, Knob, Step
from netfit.runtimes.knobs import thinned
from netfit.runtimes.onnx_source import Frozen
from netfit.runtimes.ort.options import OrtSettings
from netfit.runtimes.ort.session import input_sequence
from netfit.units import KIB, MIB, format_names, format_shape, format_size, round_up

if TYPE_CHECKING:
    from netfit.tiling.loops import Tiled, Tiler

NAME = "tiling"
FILE = "tiled.onnx"
"""What the instructions call the written model."""

_FIRST_OPSET = 11
"""The first with Range and sequences."""
_MOST_STEPS, _FIRST_GAP, _GAP_GROWTH = 12, 0.1, 1.7
"""Steps lie closest together near the floor, where each byte saved costs most time."""
_WORTH_NAMING = 0.1
"""A tensor below this share of the weights is not what keeps a model from fitting."""
_SLOWDOWN_OF_A_SWITCH = 0.2
"""A session option is one step of harm. Tiling counts as one when it adds this share to the time."""


def tiled_model(model: Model[Any], settings: OrtSettings) -> Model[Any]:
    """What the session loads."""
    return _tiling(model, settings)[0] if settings.options.tiling else model


def knobs(model: Model[Any], settings: OrtSettings) -> list[Knob]:
    """Limits from most of what the tensors take now down to the least that is worth having."""
    if _refusal(model):
        return []
    partitioner, present = _tiler(model, *_job(model, settings)).partitioner, settings.options.tiling
    limits, limit, gap = [], partitioner.floor, partitioner.floor * _FIRST_GAP
    while 0 < limit < min(partitioner.peak, present or math.inf):
        limits.append(round_up(limit, MIB if limit > 16 * MIB else KIB))
        limit, gap = limit + math.ceil(gap), gap * _GAP_GROWTH
    steps, slowdown, seen = [], 0.0, [partitioner.partition(present or partitioner.peak).loops]
    for each in thinned(limits[::-1], _MOST_STEPS):
        partition = partitioner.partition(each)
        if partition.loops not in seen:
            seen.append(partition.loops)
            slowdown = max(slowdown, partition.slowdown)
            cost = f"a rewritten model, with about {max(slowdown, 0.01):.0%} more work"
            steps.append(Step(_spelt(each), {NAME: each}, Harm.TIME, cost, slowdown / _SLOWDOWN_OF_A_SWITCH))
    return [Knob(NAME, _spelt(present) if present else "off", steps, ordered=True)]


def remarks(model: Model[Any], settings: OrtSettings, *, fits: bool) -> Iterator[str]:
    """What the written model is like, or what keeps any from fitting."""
    if refusal := _refusal(model):
        yield from [f"Tiling was not tried: {refusal}."] * (not fits)
        return
    tiled = _tiling(model, settings)[1] if settings.options.tiling else None
    if tiled and fits:
        yield _described(tiled)
    if tiled and fits and tiled.fixed:
        sizes = format_names(f"{name}={size}" for name, size in tiled.fixed.items())
        yield f"It takes only {sizes}, since its loops could not be shown right at other sizes."
    if not fits:
        yield from _in_the_way(model, settings)


def write(model: Model[Any], settings: OrtSettings, target: Path, *, force: bool) -> list[Path]:
    """The model that was estimated. One of another format was estimated without its weights, and is not written."""
    if model.format != "onnx":
        return []
    from netfit.tiling.loops import has_external_weights

    network = tiled_model(model, settings).network
    return writer.write(network.clone(), target, force=force, beside=has_external_weights(network))


def _in_the_way(model: Model[Any], settings: OrtSettings) -> Iterator[str]:
    """The largest tensor that stays whole, and the weights if they take more."""
    obstacle = _tiler(model, *_job(model, settings)).obstacle()
    sizes = {value.name: tensor.nbytes for value, tensor in input_sequence(model, settings)[0][0].weights.items()}
    total, largest = sum(sizes.values()), max(sizes, key=sizes.__getitem__, default=None)
    if total > (obstacle.size if obstacle else 0):
        yield (
            f"Tiling cannot shrink the weights, which take {format_size(total)}; "
            f"the largest is `{largest}` ({format_size(sizes[largest])})."
        )
    if obstacle and obstacle.size > total * _WORTH_NAMING:
        yield (
            f"Tiling goes no further than the tensor `{obstacle.name}` ({format_shape(obstacle.shape)}, "
            f"{format_size(obstacle.size)}): {obstacle.reason}."
        )


def _refusal(model: Model[Any]) -> str:
    if model.format != "onnx":
        return f"{model.name} is not an ONNX file; convert it with `netfit export` first"
    if (opset := model.network.opset_imports.get("", 0)) < _FIRST_OPSET:
        return f"{model.name} has opset {opset}, and loops need {_FIRST_OPSET}; raise it with onnx.version_converter"
    return ""


def _job(model: Model[Any], settings: OrtSettings) -> tuple[Frozen, Frozen]:
    """The largest of the session's inputs, and the bounds."""
    sequence = (inputs for _, inputs in input_sequence(model, settings))
    return max(sequence, key=lambda inputs: sum(math.prod(shape) for _, shape in inputs)), settings.options.bounds


def _tiling(model: Model[Any], settings: OrtSettings) -> tuple[Model[Any], Tiled]:
    if refusal := _refusal(model):
        raise SettingError(f"{NAME}: {refusal}")
    return _tiled(model, *_job(model, settings), settings.options.tiling)


@functools.lru_cache(maxsize=16)
def _tiled(model: Model[Any], inputs: Frozen, bounds: Frozen, limit: int) -> tuple[Model[Any], Tiled]:
    tiled = _tiler(model, inputs, bounds).tile(limit)
    return replace(model, network=tiled.model) if tiled.loops else model, tiled


@functools.lru_cache(maxsize=8)
def _tiler(model: Model[Any], inputs: Frozen, bounds: Frozen) -> Tiler:
    from netfit.tiling.loops import Tiler

    return Tiler(model.network, dict(inputs), dict(bounds))


def _spelt(limit: int) -> str:
    """As `--set` takes it back, to the byte."""
    unit, name = next(each for each in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if limit % each[0] == 0)
    return f"{limit // unit}{name}"


def _described(tiled: Tiled) -> str:
    counts, trips = Counter(loop.along for loop in tiled.loops), {}
    for loop in sorted(tiled.loops, key=lambda loop: loop.trips):
        trips[loop.along] = loop.trips
    parts = [
        f"a loop over {along} ({trips[along]} pieces)"
        if count == 1
        else f"{count} loops over {along} (up to {trips[along]} pieces)"
        for along, count in counts.items()
    ]
    return f"The tiled model has {format_names(parts)}." if parts else "The model needs no loop at this size."
