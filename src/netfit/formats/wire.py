"""Walking a protobuf file field by field, seeking past whatever is not wanted."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from netfit.errors import FileError
from netfit.text import unreadable

VARINT, FIXED64, LENGTH, FIXED32 = 0, 1, 2, 5


class Field(NamedTuple):
    number: int
    wire_type: int
    value: int
    """A varint's value; for the other types, the payload's length."""
    tag: int
    """The offset at which the field begins."""
    start: int
    """The payload is the bytes `[start, end)`."""
    end: int


class WireFile:
    """A protobuf file that is read a window at a time, so memory does not grow with its size."""

    _WINDOW = 1 << 14

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        self.size = file.seek(0, os.SEEK_END)
        self._file = file
        self._window, self._window_start = b"", 0

    def read(self, start: int, end: int) -> bytes:
        offset = start - self._window_start
        if offset >= 0 and end - self._window_start <= len(self._window):
            return self._window[offset : end - self._window_start]
        self._file.seek(start)
        if end - start > self._WINDOW:
            content = self._file.read(end - start)
        else:
            self._window, self._window_start = self._file.read(self._WINDOW), start
            content = self._window[: end - start]
        if len(content) < end - start:
            raise self.damaged(start)
        return content

    def fields(self, start: int = 0, end: int | None = None) -> Iterator[Field]:
        """The fields of the message in `[start, end)`; by default the whole file."""
        end = self.size if end is None else end
        while start < end:
            head = self.read(start, min(start + 20, end))
            try:
                key, used = decode_varint(head, 0)
                value, after = decode_varint(head, used) if key & 7 in (VARINT, LENGTH) else (0, used)
            except ValueError:
                raise self.damaged(start) from None
            number, wire_type = key >> 3, key & 7
            if wire_type == VARINT:
                payload, stop = start + used, start + after
            else:
                value = {FIXED64: 8, FIXED32: 4}.get(wire_type, value)
                payload, stop = start + after, start + after + value
            if not number or wire_type not in (VARINT, FIXED64, LENGTH, FIXED32):
                raise self.damaged(start)
            if stop > end:
                raise self.damaged(start, needs=stop)
            yield Field(number, wire_type, value, start, payload, stop)
            start = stop

    def inside(self, field: Field) -> Iterator[Field]:
        """The fields of a nested message."""
        if field.wire_type != LENGTH:
            raise self.damaged(field.tag)
        return self.fields(field.start, field.end)

    def text(self, field: Field) -> str:
        return self.read(field.start, field.end).decode("utf-8", "backslashreplace")

    def integers(self, field: Field) -> list[int]:
        """The values of a repeated varint field, packed or not, as signed 64-bit numbers."""
        content, position, values = self.read(field.start, field.end), 0, []
        while position < len(content):
            try:
                value, position = decode_varint(content, position)
            except ValueError:
                raise self.damaged(field.tag) from None
            values.append(signed(value))
        return values

    def damaged(self, offset: int, needs: int = 0) -> FileError:
        short = f": it has {self.size:,} bytes and needs {needs:,} or more" if needs > self.size else ""
        return FileError(self.name, f"is cut short or damaged at byte {offset:,}{short}; download or save it again")


@contextlib.contextmanager
def open_wire(path: Path) -> Iterator[WireFile]:
    try:
        with path.open("rb") as file:
            yield WireFile(file, str(path))
    except OSError as error:
        raise unreadable(path, error) from error


def decode_varint(content: bytes, position: int) -> tuple[int, int]:
    """The varint at `position` and the position after it. Raises ValueError if it does not end."""
    value = shift = 0
    for byte in content[position : position + 10]:
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            return value & (1 << 64) - 1, position
        shift += 7
    raise ValueError("unfinished varint")


def signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value
