"""CNTK's container (CNTKv2LibraryDll/proto/CNTK.proto and Serialization.cpp), read without its arrays' values."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from netfit import limits
from netfit.errors import FileError
from netfit.formats.wire import FIXED32, FIXED64, LENGTH, VARINT, Field, WireFile, open_wire, signed
from netfit.shapes import Shape
from netfit.text import GZIP_MAGIC

_LARGE_MAGIC = b"ktnc"
_LEGACY_MAGIC = "BCN".encode("utf-16-le")
_TEXT_BYTES = 4096
"""Longer strings are cut; none that describes the graph comes near it."""
_VALUES = 60 * limits.LAYERS
"""Values in one file. A convolution with its kernel takes about forty."""

# By NDArrayView.data_type. Halves are stored as floats, and 16-bit integers as varints.
_STORED = {1: "<f4", 2: "<f8", 4: "<f4", 5: "<i1", 6: "<i2"}
_FIXED_WIDTH = (4, 5, 6)


class Axis(NamedTuple):
    number: int
    """A static axis, counted from the fastest; negative from the slowest. Huge for the axes known by name."""
    name: str = ""


@dataclass(slots=True)
class Array:
    """Where a tensor's values lie in the file."""

    shape: Shape
    stored: str
    """Their NumPy type."""
    offset: int | None = None
    """None unless they are dense and of a fixed width."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * int(self.stored[2:])


def read_dictionary(path: Path) -> dict[str, Any]:
    """The file as dicts, lists, scalars, shapes (tuples), `Axis` and `Array`."""
    with open_wire(path) as wire:
        head = wire.read(0, min(8, wire.size))
        if head.startswith(GZIP_MAGIC):
            raise FileError(path, "is a gzipped CNTK model, whose weights cannot be skipped; unpack it with gunzip")
        if head.startswith(_LEGACY_MAGIC):
            raise FileError(
                path,
                "is in CNTK's legacy v1 format, which netfit does not read; save it in the v2 format with "
                "`cntk.load_model('old.model').save('new.model')` and pass that",
            )
        if not head.startswith(_LARGE_MAGIC):
            return _Decoder(wire, values_inside=True).dictionary(wire.fields(), 0)
        return _read_large(wire)


def _read_large(wire: WireFile) -> dict[str, Any]:
    """Over 2 GB: a length, a dictionary without values, then the arrays in their order of appearance."""
    offset = 8 + int.from_bytes(wire.read(4, 8), "little")
    if offset > wire.size:
        raise wire.damaged(wire.size)
    decoder = _Decoder(wire, values_inside=False)
    content = decoder.dictionary(wire.fields(8, offset), 0)
    for array in decoder.arrays:
        array.offset = offset
        offset += array.size
    if offset != wire.size:
        raise FileError(
            wire.name,
            f"is {'cut short' if offset > wire.size else 'too long'}: its weights end at byte {offset:,} "
            f"and the file at {wire.size:,}; download or save it again",
        )
    return content


class _Decoder:
    def __init__(self, wire: WireFile, *, values_inside: bool) -> None:
        self.arrays: list[Array] = []
        self._wire, self._values_inside, self._values_left = wire, values_inside, _VALUES

    def dictionary(self, fields: Iterator[Field], depth: int) -> dict[str, Any]:
        content = {}
        for entry in self._repeated(fields, 2):
            parts = self._message(entry)
            if 1 in parts and 2 in parts:
                content[self._text(parts[1])] = self._value(parts[2], depth + 1)
        return content

    def _value(self, field: Field, depth: int) -> Any:
        self._values_left -= 1
        if depth > limits.NESTING or self._values_left < 0:
            raise self._past_limit(f"{limits.NESTING} levels or {_VALUES:,} values")
        parts = self._message(field)
        payload = parts[max(parts)] if parts else field
        if not parts or payload.number < 3:
            return None
        if payload.wire_type != LENGTH:
            return self._scalar(payload)
        match payload.number:
            case 8:
                return self._text(payload)
            case 9:
                return self._shape(payload)
            case 10:
                parts = self._message(payload)
                return Axis(_integer(parts, 1), self._text(parts[2]) if 2 in parts else "")
            case 11:
                return [self._value(item, depth + 1) for item in self._repeated(self._wire.inside(payload), 1)]
            case 12:
                return self.dictionary(self._wire.inside(payload), depth)
            case 13:
                return self._array(payload)
        return None

    def _scalar(self, field: Field) -> int | float:
        if field.wire_type == VARINT:
            return signed(field.value)
        code = {FIXED32: "<f", FIXED64: "<d"}[field.wire_type]
        return float(struct.unpack(code, self._wire.read(field.start, field.end))[0])

    def _text(self, field: Field) -> str:
        return self._wire.read(field.start, min(field.end, field.start + _TEXT_BYTES)).decode("utf-8", "replace")

    def _shape(self, field: Field) -> Shape:
        if field.value <= 12 * limits.RANK:
            shape = tuple(size for part in self._wire.inside(field) for size in self._wire.integers(part))
            if len(shape) <= limits.RANK and all(abs(size) <= limits.DIMENSION for size in shape):
                return shape
        raise self._past_limit(f"{limits.RANK} axes of {limits.DIMENSION:,} in one shape")

    def _array(self, field: Field) -> Array:
        parts = self._message(field)
        shape = self._shape(parts[3]) if 3 in parts else ()
        if _integer(parts, 1) not in _STORED or min(shape, default=0) < 0:
            raise self._wire.damaged(field.tag)
        array = Array(shape, _STORED[_integer(parts, 1)])
        self.arrays.append(array)
        if self._values_inside and not _integer(parts, 2):
            for number in parts.keys() & _FIXED_WIDTH:
                packed = self._message(parts[number]).get(1)
                if packed and packed.end - packed.start == array.size:
                    array.offset = packed.start
            if array.offset is None and array.size and array.stored != "<i2":
                raise self._wire.damaged(field.tag)
        return array

    def _message(self, field: Field) -> dict[int, Field]:
        """A message with few fields, by number."""
        fields = list(islice(self._wire.inside(field), 17))
        if len(fields) > 16:
            raise self._wire.damaged(field.tag)
        return {part.number: part for part in fields}

    def _repeated(self, fields: Iterator[Field], number: int) -> list[Field]:
        """Counted before any is decoded, so that too many are refused at once."""
        found = list(islice(fields, limits.LAYERS + 1))
        if len(found) > limits.LAYERS:
            raise self._past_limit(f"{limits.LAYERS:,} functions or variables")
        return [field for field in found if field.number == number]

    def _past_limit(self, limit: str) -> FileError:
        return FileError(self._wire.name, f"is past netfit's limit of {limit}; check that it is the right file")


def _integer(parts: dict[int, Field], number: int) -> int:
    """proto3 leaves out a zero."""
    return signed(parts[number].value) if number in parts else 0
