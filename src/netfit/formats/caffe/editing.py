"""Changing values in a prototxt and leaving every other character as it is."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from netfit.formats.caffe.prototxt import Document, Message
from netfit.text import LINE_END

_NEXT_LINE = re.compile(rf"[ \t]*+({LINE_END})[ \t]*+")


class Edit(NamedTuple):
    block: Message
    field: str
    text: str
    """The field's new value, as it is to be written."""
    occurrence: int = 0


def nested_edit(outer: Message, block: str, field: str, text: str) -> Edit:
    """Set a field of one of `outer`'s blocks, adding the block if it is absent."""
    return Edit(outer.child(block), field, text) if block in outer else Edit(outer, block, f"{{ {field}: {text} }}")


def quoted(text: str) -> str:
    """`text` as a string in a prototxt, in ASCII, which every file's encoding can hold."""
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in os.fsencode(text))
    return f'"{"".join(plain)}"'


def edited(document: Document, edits: Iterable[Edit], target: Path) -> bytes:
    """The file with those of `edits` that belong to it, saved the way it was."""
    text, pieces, position = document.file.text, [], 0
    for start, end, new in sorted({_splice(edit) for edit in edits if edit.block.document is document}):
        pieces += [text[position:start], new]
        position = end
    return document.file.encode("".join([*pieces, text[position:]]), target)


def _splice(edit: Edit) -> tuple[int, int, str]:
    if present := edit.block.fields.get(edit.field, [])[edit.occurrence :]:
        return present[0].start, present[0].end, edit.text
    file, start, line = edit.block.document.file, edit.block.start, f"{edit.field}: {edit.text}"
    if not start:
        end = len(file.text)
        return end, end, line + file.newline if file.text.endswith(("\n", "\r")) else file.newline + line
    indent = _NEXT_LINE.match(file.text, start)
    return start, start, indent[0] + line if indent else f" {line} "
