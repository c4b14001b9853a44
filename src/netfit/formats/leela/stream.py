"""A weights file as a stream of small pieces, so that memory does not grow with it."""

from __future__ import annotations

import codecs
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from netfit import limits
from netfit.errors import FileError
from netfit.text import TextFile, find_encoding, open_bytes
from netfit.units import KIB, MIB, format_size

_CHUNK = 256 * KIB
_LONGEST_NUMBER = 400
_MOST_LINES = 8 * limits.LAYERS
"""Four for each layer, and a blank one after each."""
_SAMPLE = 32 * MIB
"""This much text shows how far a gzip file expands."""


class WeightsText:
    """Iterating gives `(line number, piece of that line)`. No number is split between pieces."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        """Decompressed bytes read so far."""
        self.lines = 0
        """Lines begun so far."""
        self.oddities: list[str] = []
        """What Leela Zero would choke on in the way it was saved."""

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        line, unfinished = 1, b""
        for chunk in self._chunks():
            *ended, last = (unfinished + chunk).split(b"\n")
            yield from enumerate(ended, line)
            line += len(ended)
            if chunk:
                self.lines = line if last else line - 1
            cut = max(last.rfind(b" "), last.rfind(b"\t")) + 1
            yield line, last[:cut]
            unfinished = last[cut:]
            if len(unfinished) > _LONGEST_NUMBER:
                raise not_a_number(self.path, unfinished, line)
            if line > _MOST_LINES:
                raise FileError(self.path, f"has over {_MOST_LINES:,} lines, past the limit; check that it is right")
        yield line, unfinished

    def _chunks(self) -> Iterator[bytes]:
        """The text as ASCII with LF line ends."""
        with open_bytes(self.path) as file:
            chunk = file.read(_CHUNK)
            encoding, mark = find_encoding(chunk)
            opening = chunk[len(mark) : 256].decode(encoding, "replace")
            self.oddities = TextFile(str(self.path), opening, encoding, mark).oddities()
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
            self.size, chunk = len(mark), chunk[len(mark) :]
            while chunk:
                self.size += len(chunk)
                self._check_size(file)
                yield decoder.decode(chunk).encode("ascii", "replace")
                chunk = file.read(_CHUNK)
            yield decoder.decode(b"", final=True).encode("ascii", "replace")

    def _check_size(self, file: IO[bytes]) -> None:
        """Refuse as soon as it is plain that the text will pass the limit."""
        whole = self.path.stat().st_size
        if isinstance(file, gzip.GzipFile) and file.fileobj and self.size > _SAMPLE:
            whole = whole * self.size // file.fileobj.tell()
        if max(whole, self.size) > limits.WEIGHTS_TEXT_BYTES:
            limit = format_size(limits.WEIGHTS_TEXT_BYTES)
            raise FileError(self.path, f"holds over {limit} of text, past the limit; check that it is the right file")


def not_a_number(path: Path, word: bytes, line: int) -> FileError:
    way_out = "write decimal points, with spaces between values" if b"," in word else "download or save the file again"
    return FileError(path, f"{word[:24].decode()!r} is not a finite number; {way_out}", line)
