"""The .cfg syntax: sections of key=value lines, read as Darknet reads them (parser.c `read_cfg`, option_list.c)."""

from __future__ import annotations

import difflib
import functools
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from netfit import limits
from netfit.errors import FileError, located, suggestion
from netfit.text import TextFile, with_lf

_MOST_WARNINGS = 20
_MOST_LINES = 10 * limits.LAYERS
_MOST_KEYS = 1000
"""Different keys in one section, and entries in one list."""

_LOOKALIKES = {"\u00a0": " ", "\u202f": " ", "\u3000": " ", "\u200b": "", "\ufeff": "", "\u2212": "-", "\u2013": "-"}
_HEADER = re.compile(r"\[([^\[\]]+)\](.*)")
_INTEGER = re.compile(r"[+-]?[0-9]+")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_QUOTED = re.compile(r"""^(\w+=)(["'])([^"'\n]*)\2""", re.MULTILINE)
_VALUE = re.compile(r"[^=]*=\s*((?:[^#;\r\n]*[^#;\s])?)")


@dataclass
class WarningLog:
    """The warnings about one file."""

    name: str
    warnings: list[str] = field(default_factory=list)
    said: set[str] = field(default_factory=set)

    def warn(self, text: str, line: int | None = None) -> None:
        """Say each thing once, at its first line."""
        if text in self.said or len(self.warnings) > _MOST_WARNINGS:
            return
        self.said.add(text)
        full = len(self.warnings) == _MOST_WARNINGS
        self.warnings.append(located(self.name, "further warnings are left out" if full else text, line))


@dataclass(slots=True)
class Section:
    """A header and its lines. Each getter gives what Darknet would read, and warns where that may surprise."""

    name: str
    """As written, without its brackets."""
    line: int
    notes: WarningLog
    values: dict[str, str] = field(default_factory=dict)
    """By key in lower case, with every space removed."""
    lines: dict[str, int] = field(default_factory=dict)

    def error(self, problem: str, key: str = "") -> FileError:
        return FileError(self.notes.name, problem, self.lines.get(key, self.line))

    def warn(self, text: str, key: str = "") -> None:
        self.notes.warn(text, self.lines.get(key, self.line))

    def integer(self, key: str, default: int, least: int = -limits.DIMENSION) -> int:
        """The leading digits, as C's `atoi` takes them."""
        text = self.values.get(key)
        if text is None:
            return default
        value = int(text) if len(text) < 10 and text.isascii() and text.isdigit() else self._atoi(key, text)
        if value < least:
            raise self.error(f"{self.quoted(key)} is not allowed; give a whole number, {least} or more", key)
        return value

    def switch(self, key: str) -> bool:
        return key in self.values and self.integer(key, 0) != 0

    def number(self, key: str, default: float) -> float:
        """The leading number, as C's `atof` takes it."""
        return self._atof(key, self.values[key]) if key in self.values else default

    def integers(self, key: str, *, comments: bool) -> tuple[int, ...]:
        """A list. Unless Darknet looks for `comments` in it, a comma in a trailing comment adds an entry."""
        entries = self._entries(key, comments=comments)
        if len(entries) > len(self._entries(key, comments=True)):
            self.warn(f"{self.quoted(key)}: Darknet counts the commas in the comment too; move it to its own line", key)
        return tuple(self._atoi(key, entry) for entry in entries)

    def numbers(self, key: str) -> tuple[float, ...]:
        return tuple(self._atof(key, entry) for entry in self._entries(key, comments=True) if entry)

    def word(self, key: str, default: str, known: Collection[str], otherwise: str | None = None) -> str:
        """One of `known`. Any other is refused, unless Darknet falls back on `otherwise`."""
        text = self.values.get(key, default)
        if text in known:
            return text
        if text.lower() in known:
            self.warn(f"{self.quoted(key)} is taken as {text.lower()}, but Darknet knows it only in lower case", key)
            return text.lower()
        commented = re.search("[#;]", text)
        advice = "Move the comment to its own line." if commented else suggestion(text, known)
        if otherwise is None:
            raise self.error(f"{self.quoted(key)} is not known to Darknet. {advice}", key)
        self.warn(f"{self.quoted(key)} is not known to Darknet, which uses {otherwise} instead. {advice}", key)
        return otherwise

    def check_spelling(self, keys: tuple[str, ...]) -> None:
        """Warn of a key that Darknet ignores and that looks like an absent one of `keys`."""
        absent = tuple([key for key in keys if key not in self.values])
        for key in self.values if absent else ():
            if key not in keys and not key.startswith("stride_") and (meant := _nearest(key[:40], absent)):
                self.warn(f"Darknet ignores the key {key:.40}; did you mean {meant}?", key)

    def quoted(self, key: str) -> str:
        return f"{key:.40}={self.values[key]:.40}"

    def _entries(self, key: str, *, comments: bool) -> list[str]:
        text = self.values.get(key, "")
        text = text.partition("#")[0] if comments else text
        if text.count(",") >= _MOST_KEYS:
            raise self.error(f"{key} lists over {_MOST_KEYS} entries, past the limit; shorten it", key)
        return text.split(",") if text else []

    def _atoi(self, key: str, text: str) -> int:
        digits = self._leading(_INTEGER, key, text)
        if len(digits) > 20 or abs(int(digits)) > limits.DIMENSION:
            raise self.error(f"{self.quoted(key)} is past the limit of {limits.DIMENSION}; give less", key)
        return int(digits)

    def _atof(self, key: str, text: str) -> float:
        value = float(self._leading(_NUMBER, key, text))
        if not math.isfinite(value) or abs(value) > limits.DIMENSION:
            raise self.error(f"{self.quoted(key)} is past the limit of {limits.DIMENSION}; give less", key)
        return value

    def _leading(self, pattern: re.Pattern[str], key: str, text: str) -> str:
        found = pattern.match(text)
        read, rest = (found[0], text[found.end() :]) if found else ("0", "")
        if not found or not re.fullmatch(r"(\.0*)?([#;].*)?", rest):
            advice = "use a point for decimals, and no comma" if rest.startswith(",") else "write a plain number"
            what = f"{text:.40}" if text else "an empty entry"
            self.warn(f"{self.quoted(key)}: Darknet reads {what} as {read:.20}; {advice}", key)
        return read


@functools.lru_cache(maxsize=512)
def _nearest(key: str, known: tuple[str, ...]) -> str | None:
    alike = [other for other in known if other[0] == key[:1] and abs(len(other) - len(key)) <= 2]
    return next(iter(difflib.get_close_matches(key, alike, n=1, cutoff=0.8)), None) if alike else None


def split_sections(source: TextFile, notes: WarningLog) -> list[Section]:
    lines = _bare_text(source, notes).split("\n")
    sections: list[Section] = []
    section = Section("", 0, notes)
    for number, line in enumerate(lines, 1):
        if not line or line[0] in "#;":
            continue
        if line[0] == "[":
            section = _header(line, number, notes)
            sections.append(section)
            continue
        key, _, value = line.partition("=")
        if value and sections and key.islower() and key not in section.values and len(section.values) < _MOST_KEYS:
            section.values[key], section.lines[key] = value, number
        elif not sections:
            raise FileError(notes.name, f"{line!r:.40} stands before the first section; start with [net]", number)
        elif not value and number == len(lines):
            raise FileError(notes.name, f"ends in the middle of {line!r:.40}; it is cut short, so get it again", number)
        else:
            _odd_line(section, key, value, number)
    return sections


def _bare_text(source: TextFile, notes: WarningLog) -> str:
    """The text with LF line ends and, as in utils.c `strip`, without spaces or tabs."""
    text = with_lf(source.text).rstrip("\x1a")
    if "\0" in text:
        raise FileError(notes.name, "holds zero bytes, so it is damaged or not a cfg; get it again")
    for oddity in source.oddities():
        notes.warn(f"Darknet cannot read a cfg saved with {oddity}; save it as plain UTF-8 with LF or CRLF line ends")
    for odd, plain in () if text.isascii() else _LOOKALIKES.items():
        if odd in text and re.search(f"(?m)^[^#;\n]*{odd}", text):
            notes.warn(f"Darknet does not understand the character U+{ord(odd):04X}; retype the lines that hold it")
        text = text.replace(odd, plain)
    text = text.replace(" ", "").replace("\t", "")
    for start, what, most in (("\n[", "layers", limits.LAYERS), ("\n", "lines", _MOST_LINES)):
        if text.count(start) > most:
            raise FileError(notes.name, f"has over {most} {what}, past the limit; check that it is the right file")
    if '="' in text or "='" in text:
        text, quoted = _QUOTED.subn(r"\1\3", text)
        if quoted:
            notes.warn("Darknet does not understand quotes around a value; remove them")
    return text


def _header(line: str, number: int, notes: WarningLog) -> Section:
    found = _HEADER.fullmatch(line)
    if not found or found[2][:1] not in ("", "#", ";"):
        problem = f"{line!r:.40} is cut short or mistyped; a section's name stands alone, like [convolutional]"
        raise FileError(notes.name, problem, number)
    if found[2]:
        notes.warn("Darknet does not know a section with a comment after its name; move it to its own line", number)
    return Section(found[1], number, notes)


def _odd_line(section: Section, key: str, value: str, number: int) -> None:
    """A line that is not a new key in lower case with a value."""
    lower, notes = key.lower(), section.notes
    if len(section.values) >= _MOST_KEYS:
        raise section.error(f"[{section.name:.40}] has over {_MOST_KEYS} keys, past the limit; remove some")
    if not value or not key:
        notes.warn(f"Darknet ignores {key or value!r:.40}, which is not key=value", number)
    elif lower not in section.values:
        section.values[lower], section.lines[lower] = value, number
        if key != lower and key not in ("B1", "B2", "workspace_size_limit_MB"):
            notes.warn(f"{key:.40} is taken as {lower:.40}, but Darknet would ignore it as written", number)
    elif value != section.values[lower]:
        notes.warn(f"{key:.40} is given twice; Darknet uses the first, {section.quoted(lower)}", number)


def with_values(source: TextFile, edits: Mapping[int, Mapping[str, str]]) -> str:
    """The text with keys set in the sections at the given positions. All else stays as it is."""
    lines = source.lines()
    sections = split_sections(source, WarningLog(source.name))
    for position, values in edits.items():
        section = sections[position]
        for key, value in values.items():
            if number := section.lines.get(key.lower()):
                line = lines[number - 1]
                old = _VALUE.match(line)
                assert old, "a line with a value has an equals sign"
                lines[number - 1] = line[: old.start(1)] + value + line[old.end(1) :]
            else:
                number = max(section.lines.values(), default=section.line)
                ended = lines[number - 1].endswith(("\r", "\n"))
                lines[number - 1] += f"{key}={value}{source.newline}" if ended else f"{source.newline}{key}={value}"
    return "".join(lines)
