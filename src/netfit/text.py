"""Text files as people save them: any common encoding or line end, gzipped or not."""

from __future__ import annotations

import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from netfit import limits
from netfit.errors import FileError
from netfit.units import format_size

GZIP_MAGIC = b"\x1f\x8b"
LINE_END = r"\r{0,2}\n|\r"
"""LF, CRLF, CR, and the CR CR LF that comes of converting CRLF text a second time."""

_LINE = re.compile(rf"[^\r\n]*+(?:{LINE_END})|[^\r\n]+")


@dataclass(frozen=True)
class TextFile:
    """Decoded text with its line ends as saved, and what is needed to save an edit the same way."""

    name: str
    """How messages refer to it."""
    text: str
    encoding: str = "utf-8"
    mark: bytes = b""
    gzipped: bool = False

    def lines(self) -> list[str]:
        """Lines with their ends, split at `LINE_END` only."""
        return _LINE.findall(self.text)

    @property
    def newline(self) -> str:
        """The file's own line end, for lines that an edit adds."""
        found = re.search(LINE_END, self.text)
        return found[0] if found else "\n"

    def oddities(self) -> list[str]:
        """Ways of saving that a C program reading bytes and LF-ended lines would choke on."""
        found = ["gzip compression"] if self.gzipped else []
        if self.encoding.startswith(("utf-16", "utf-32")):
            found.append(f"{self.encoding[:6].upper()} encoding")
        elif self.mark:
            found.append("a byte-order mark")
        if re.search(r"\r[ \t]*+\S", self.text):
            found.append("CR line ends")
        return found

    def encode(self, text: str, target: Path) -> bytes:
        """`text` saved the way this file was, but left unpacked unless the name of `target` says gzip."""
        content = self.mark + text.encode(self.encoding, "surrogateescape")
        return gzip.compress(content, mtime=0) if self.gzipped and target.suffix.lower() == ".gz" else content


def with_lf(text: str) -> str:
    """Each `LINE_END` as LF."""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for streaming, through gzip if its content says so. Read failures become refusals."""
    try:
        with path.open("rb") as file:
            if file.peek(2)[:2] == GZIP_MAGIC:
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield cast(IO[bytes], unpacked)
            else:
                yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FileError(path, f"the gzip data is cut short or damaged ({error}); download it again") from error
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: OSError) -> FileError:
    return FileError(path, f"cannot be read ({error.strerror or error}); check the path and its permissions")


def find_encoding(head: bytes) -> tuple[str, bytes]:
    """The Unicode encoding that a file's first bytes show, with its byte order, and its byte-order mark."""
    mark = head[: len("".encode(json.detect_encoding(head)))]
    return json.detect_encoding(head[len(mark) :]).removesuffix("-sig"), mark


def read_text(path: Path, limit: int = limits.TEXT_BYTES) -> TextFile:
    """Read a whole text file. Bytes of a legacy encoding become lone surrogates, which are written back unchanged."""
    with open_bytes(path) as file:
        content = file.read(limit + 1)
        gzipped = isinstance(file, gzip.GzipFile)
    if len(content) > limit:
        raise FileError(
            path, f"holds over {format_size(limit)} of text, past the limit; check that it is the right file"
        )
    encoding, mark = find_encoding(content)
    try:
        return TextFile(str(path), content[len(mark) :].decode(encoding, "surrogateescape"), encoding, mark, gzipped)
    except UnicodeDecodeError as error:
        raise FileError(path, f"is not valid {encoding.upper()} at byte {error.start}; save it as UTF-8") from error
