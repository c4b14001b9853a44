"""A .caffemodel, indexed without reading its values. Field numbers are those of proto/caffe.proto."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from netfit import limits
from netfit.errors import FileError, suggestion
from netfit.formats.caffe.graph import Node
from netfit.formats.detect import refuse_wrong_weights
from netfit.formats.onnx.weights import Array, Weight, WeightFile, computed
from netfit.formats.wire import LENGTH, VARINT, Field, WireFile, open_wire
from netfit.shapes import Shape
from netfit.units import format_shape

# For NetParameter's `layer` and its V1 `layers`: the numbers of a layer's name and of its blobs.
_LAYER_FIELDS = {100: (1, 7), 2: (4, 6)}
_V0_LAYER, _V0_FIELDS = 1, (1, 50)
_SHAPE, _LEGACY_AXES = 7, (1, 2, 3, 4)
_VALUE_TYPES: dict[int, np.dtype[Any]] = {5: np.dtype("<f4"), 8: np.dtype("<f8")}
_NAME_BYTES = 1 << 12
_MOST_BLOBS = 64
_OPENING_TAGS = b"\x0a\x12\x1a\x20\x28\x32\x38\x42\xa2"
"""The first bytes of NetParameter's fields."""


def read_weights(path: Path, nodes: Sequence[Node]) -> dict[tuple[int, int], Weight]:
    """Each parameter by its node's index and its slot.

    Follows net.cpp CopyTrainedLayersFrom: layers are matched by name, and stored layers that the net lacks are passed
    over. Caffe would leave a layer that is not stored at its random start; here that is refused.
    """
    file = WeightFile(path)
    refuse_wrong_weights(path)
    weights: dict[tuple[int, int], Weight] = {}
    shared: dict[str, Weight] = {}
    with open_wire(path) as wire:
        stored = _index(wire, nodes)
        for index, node in enumerate(nodes):
            name, blobs = node.layer.name, stored.get(node.layer.name, [])
            if blobs and len(blobs) != len(node.params):
                raise _mismatch(wire, name, f"has {len(blobs)} blobs, but the net needs {len(node.params)}")
            for slot, blob in enumerate(blobs):
                weight = _weight(wire, file, name, blob, node.params[slot])
                weights[index, slot] = shared[node.layer.param(slot).name] = weight
        for index, node in enumerate(nodes):
            for slot, shape in enumerate(node.params):
                key = node.layer.param(slot).name
                found = shared.get(key) if key else weights.get((index, slot))
                if found is None or prod(found.dims) != prod(shape):
                    raise _absent(wire, node.layer.name, stored)
                weights[index, slot] = found.reshaped(shape)
    return weights


def _index(wire: WireFile, nodes: Sequence[Node]) -> dict[str, list[Field]]:
    head = wire.read(0, min(wire.size, 4))
    if head == b"\x89HDF":
        raise FileError(wire.name, "is an HDF5 snapshot; load it in Caffe and save it as a .caffemodel")
    if head[0] not in _OPENING_TAGS:
        raise FileError(wire.name, "is not a .caffemodel; pass the one that was trained with this net")
    stored: dict[str, list[Field]] = {}
    try:
        for count, field in enumerate(wire.fields()):
            if count > 2 * limits.LAYERS:
                raise wire.damaged(field.tag)
            if field.number in _LAYER_FIELDS:
                stored |= _layer(wire, field, *_LAYER_FIELDS[field.number])
    except FileError as error:
        names = [node.layer.name for node in nodes if node.params]
        missing = next((name for name in names if name not in stored), None)
        last = next(reversed(stored), "")
        place = f"before the end of layer {missing!r:.80}" if missing else f"after layer {last!r:.80}"
        raise FileError(wire.name, f"{place}, it {error.problem}") from None
    return stored


def _layer(wire: WireFile, layer: Field, name_number: int, blob_number: int) -> dict[str, list[Field]]:
    """Where one layer's blobs are, under its name; nothing if it has none."""
    name, blobs = "", []
    for field in wire.inside(layer):
        if field.number == name_number and field.wire_type == LENGTH:
            name = wire.text(field._replace(end=min(field.end, field.start + _NAME_BYTES)))
        elif field.number == blob_number:
            blobs.append(field)
            if len(blobs) > _MOST_BLOBS:
                raise wire.damaged(field.tag)
        elif field.number == _V0_LAYER:
            return _layer(wire, field, *_V0_FIELDS)
    return {name: blobs} if blobs else {}


def _weight(wire: WireFile, file: WeightFile, name: str, blob: Field, wanted: Shape) -> Weight:
    dims: list[int] = []
    legacy: dict[int, int] = {}
    count, runs, last = 0, 0, blob
    for field in wire.inside(blob):
        if field.number == _SHAPE:
            dims = _dims(wire, field)
        elif field.number in _LEGACY_AXES and field.wire_type == VARINT:
            legacy[field.number] = field.value
        elif field.number in _VALUE_TYPES:
            values, spare = divmod(field.end - field.start, _VALUE_TYPES[field.number].itemsize)
            if spare or field.wire_type == VARINT:
                raise _mismatch(wire, name, "is damaged")
            count, runs, last = count + values, runs + 1, field
    shape = [legacy.get(axis, 0) for axis in _LEGACY_AXES] if legacy else dims
    if _without_leading_ones(shape) != _without_leading_ones(wanted):  # blob.cpp ShapeEquals
        raise _mismatch(wire, name, f"has a {format_shape(shape)} blob where the net needs {format_shape(wanted)}")
    if count != prod(wanted):
        raise _mismatch(wire, name, f"has {count:,} values for a blob of {prod(wanted):,}")
    if runs == 1:
        return file.region(last.start, wanted, stored=_VALUE_TYPES[last.number].str)
    return computed(wanted, lambda: np.concatenate(list(_scattered(file, blob))))


def _dims(wire: WireFile, shape: Field) -> list[int]:
    if shape.end - shape.start > 16 * limits.RANK:
        raise wire.damaged(shape.tag)
    return [size for field in wire.inside(shape) for size in wire.integers(field)]


def _scattered(file: WeightFile, blob: Field) -> Iterator[Array]:
    """Values that their writer did not pack into one run."""
    with open_wire(file.path) as wire:
        for field in wire.inside(blob):
            if field.number in _VALUE_TYPES:
                yield np.frombuffer(wire.read(field.start, field.end), _VALUE_TYPES[field.number])


def _without_leading_ones(shape: Sequence[int]) -> Shape:
    return tuple(shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :])


def _mismatch(wire: WireFile, name: str, problem: str) -> FileError:
    return FileError(wire.name, f"layer {name!r:.80} {problem}; check that these weights are for this net and input")


def _absent(wire: WireFile, name: str, stored: dict[str, list[Field]]) -> FileError:
    offer = suggestion(name, list(stored)[:1000])
    hint = f". {offer}" if offer.startswith("Did") else ""
    return FileError(wire.name, f"has no weights for layer {name!r:.80}; it is cut short, or for another net{hint}")
