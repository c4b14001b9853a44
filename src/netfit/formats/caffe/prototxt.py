"""Protobuf's text format, read into a tree that remembers where each value stands."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from netfit import limits
from netfit.errors import FileError, located
from netfit.text import TextFile, with_lf

_MOST_FIELDS = 6 * limits.LAYERS
_MOST_LIST_ITEMS = limits.LAYERS
_MOST_WARNINGS = 20

_GAP = r"\s*+(?:#[^\r\n]*+\s*+)*+"
STRING = r""""(?:[^"\\\r\n]++|\\[^\r\n])*+"|'(?:[^'\\\r\n]++|\\[^\r\n])*+'"""
_VALUE = rf"(?P<value>[-+\w.]++|(?:{STRING})(?:\s*+(?:{STRING})){{0,999}}+)|(?P<open>[{{<])"
_FIELD = re.compile(
    rf"{_GAP}(?:[;,]{_GAP})?+(?:(?P<name>[A-Za-z_]\w*+){_GAP}(?P<colon>[:=]{_GAP})?+(?:{_VALUE}|(?P<list>\[))?)?"
)
_ITEM = re.compile(rf"{_GAP}(?P<comma>,{_GAP})?+(?:{_VALUE})?")
_LAYER_OPENING = re.compile(r"layers?[\s:]*+[{<]")
_COMMENTS_AND_STRINGS = re.compile(rf"(?:(?:#[^\r\n]*+|{STRING})\s*+)++")
_CLOSERS = {"{": "}", "<": ">"}


@dataclass(eq=False)
class Document:
    """A file being read: it turns offsets into line numbers and gathers warnings."""

    file: TextFile
    warnings: dict[str, str] = field(default_factory=dict)

    def line(self, offset: int) -> int:
        return with_lf(self.file.text[:offset]).count("\n") + 1

    def error(self, offset: int, problem: str) -> FileError:
        return FileError(self.file.name, problem, self.line(offset))

    def warn(self, offset: int, text: str) -> None:
        """Note something once, at its first place."""
        if text not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
            self.warnings[text] = located(self.file.name, text, self.line(offset))


@dataclass(slots=True, eq=False)
class Field:
    value: Any
    """A `Message`, or the text at `[start, end)` until the schema gives it its type."""
    start: int
    end: int


@dataclass(slots=True, eq=False)
class Message:
    """One block in braces, or the whole file."""

    document: Document
    start: int
    """Just inside its opening brace; 0 for the whole file."""
    fields: dict[str, list[Field]] = field(default_factory=dict)
    unknown_fields: tuple[str, ...] = ()
    """Names of fields, here or in the blocks inside, whose meaning is not known."""

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def get(self, name: str, default: Any = None) -> Any:
        found = self.fields.get(name)
        return found[0].value if found else default

    def all(self, name: str) -> list[Any]:
        return [each.value for each in self.fields.get(name, ())]

    def child(self, name: str) -> Message:
        """The block called `name`, or an empty one."""
        found = self.fields.get(name)
        return found[0].value if found else Message(self.document, self.start)

    def error(self, problem: str, name: str = "") -> FileError:
        """A refusal at the field `name`, or at the block's opening."""
        return self.document.error(self.fields[name][0].start if name in self.fields else self.start, problem)


def parse(file: TextFile) -> Message:
    # Counting is far quicker than parsing, and comments and strings need only be set aside if there are too many.
    if _excess(file.text) and (excess := _excess(_COMMENTS_AND_STRINGS.sub(" ", file.text))):
        raise FileError(file.name, f"has over {excess}, past the limit; check that it is the right file")
    return _Parser(Document(file)).block("", 0)


def _excess(text: str) -> str:
    if text.count("layer") > limits.LAYERS and len(_LAYER_OPENING.findall(text)) > limits.LAYERS:
        return f"{limits.LAYERS:,} layers"
    return f"{_MOST_FIELDS:,} fields" if sum(map(text.count, ":={<")) > _MOST_FIELDS else ""


def layer_text(name: str, kind: str, bottoms: Iterable[str], tops: Iterable[str], *lines: str) -> str:
    """A layer's block, for nets that netfit generates."""
    blobs = [*(f'bottom: "{blob}"' for blob in bottoms), *(f'top: "{blob}"' for blob in tops)]
    return "\n  ".join(["layer {", f'name: "{name}"', f'type: "{kind}"', *blobs, *lines]) + "\n}\n"


class _Parser:
    def __init__(self, document: Document) -> None:
        self.document, self.text = document, document.file.text
        self.position = self.list_items = 0

    def block(self, closer: str, depth: int) -> Message:
        """The fields from here to `closer`, or to the end of the file if there is none."""
        if depth > limits.NESTING:
            raise self._error(f"blocks are nested over {limits.NESTING} deep, past the limit; check the braces")
        message = Message(self.document, self.position)
        while (found := self._next(_FIELD))["name"]:
            name = found["name"]
            if found["colon"] is None and not found["open"]:
                if self.position == len(self.text):
                    raise self._stray(message if closer else None, closer)
                raise self.document.error(found.start("name"), f"expected ':' or '{{' after {name:.40}")
            if found["colon"] and found["colon"][0] == "=":
                self.document.warn(found.start("colon"), "'=' is read as ':', but Caffe would refuse it")
            values = message.fields.setdefault(name, [])
            if found["list"]:
                self._list(values, depth)
            else:
                values.append(self._value(found, depth))
        if self.text[self.position : self.position + 1] != closer:
            raise self._stray(message, closer)
        self.position += 1
        return message

    def _list(self, values: list[Field], depth: int) -> None:
        while (found := self._next(_ITEM))["value"] or found["open"]:
            self.list_items += 1
            if self.list_items > _MOST_LIST_ITEMS:
                raise self._error(f"lists hold over {_MOST_LIST_ITEMS:,} items, past the limit; shorten them")
            values.append(self._value(found, depth))
        if not self.text.startswith("]", self.position):
            raise self._error("a list is not closed; add the missing ']'")
        self.position += 1

    def _value(self, found: re.Match[str], depth: int) -> Field:
        if found["value"]:
            return Field(found["value"], found.start("value"), self.position)
        if not found["open"]:
            raise self._stray(None, "")
        return Field(self.block(_CLOSERS[found["open"]], depth + 1), found.start("open"), self.position)

    def _next(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self.text, self.position)
        assert found is not None  # every part of the patterns is optional
        self.position = found.end()
        return found

    def _stray(self, block: Message | None, closer: str) -> FileError:
        """Why reading stopped, inside `block` or where a value should be."""
        rest = self.text[self.position : self.position + 20]
        if not rest:
            opened = f": the block opened on line {self.document.line(block.start)} is never closed" if block else ""
            self.position = len(self.text.rstrip())
            return self._error(f"the file is cut short{opened}; add what is missing, or download it again")
        if rest[0] in "\"'":
            return self._error("a quotation is stray or not closed on its line; check the quotes")
        if rest[0] in "\u201c\u201d\u2018\u2019":
            return self._error("curly quotes stand where plain ones belong; retype them")
        if rest[0] == "$":
            return self._error(f"{rest.split()[0]!r} is a template's variable; put its value in its place")
        if rest[0].isdigit() and self.text[self.position - 1 : self.position] == ",":
            return self._error("a comma stands in a number; write decimals with a point, and lists in [brackets]")
        if block and not closer and rest[0] == "}":
            return self._error("this '}' closes nothing; check the braces above it")
        wanted = "a field name" if block else "a value"
        return self._error(f"expected {wanted} but found {rest.splitlines()[0]!r}; comments start with #")

    def _error(self, problem: str) -> FileError:
        return self.document.error(self.position, problem)
