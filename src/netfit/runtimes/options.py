"""A runtime's own options, and parsers that take a value as Python gives it or as `--set` does."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Self, TypeAlias

from netfit.errors import SettingError, every_choice, suggestion
from netfit.shapes import parse_count
from netfit.units import parse_size

Parser: TypeAlias = Callable[[Any, str], Any]
"""Takes a value and the option's name; returns the checked value or raises `SettingError`."""


def option(parse: Parser, help: str, default: Any = None, *, name: str | None = None) -> Any:
    """Declare a field of an `Options` class. A default of None means unset, or that `Runtime.resolve` works it out.

    `name` is what users call it, where that is not the field's own name.
    """
    return field(default=default, metadata={"parse": parse, "help": help, "name": name})


@dataclass(frozen=True)
class Options:
    """Base of each runtime's options: a frozen dataclass whose fields are declared with `option`."""

    @classmethod
    def help(cls) -> dict[str, str]:
        """Each option's name, and a sentence on what it does."""
        return {name: each.metadata["help"] for name, each in _declared(cls).items()}

    @classmethod
    def parse(cls, given: Mapping[str, Any], runtime: str) -> Self:
        """Check a user's values, as Python or `--set` gives them."""
        declared, values = _declared(cls), {}
        for name, value in given.items():
            if name not in declared:
                raise SettingError(f"{runtime} has no option {name!r}. {every_choice(str(name), declared)}")
            if value is not None:
                values[name] = declared[name].metadata["parse"](value, name)
        return cls().changed(values)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some options replaced, each by the name that users know."""
        declared = _declared(type(self))
        return replace(self, **{declared[name].name: value for name, value in changes.items()})

    def to_dict(self) -> dict[str, Any]:
        """The options that are set, as `parse` takes them back."""
        values = ((name, getattr(self, each.name)) for name, each in _declared(type(self)).items())
        return {name: value for name, value in values if value is not None}


def _declared(options: type[Options]) -> dict[str, Field[Any]]:
    return {each.metadata["name"] or each.name: each for each in fields(options) if each.metadata}


def flag(value: Any, name: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise SettingError(f"{name}: {value!r} is not a switch; write 1 or 0")
    return word in ("1", "true", "yes", "on")


def size(value: Any, name: str) -> int:
    return parse_size(value, name, allow_zero=True)


def count(least: int = 1) -> Parser:
    return lambda value, name: parse_count(value, name, least)


def number(least: float = -math.inf, most: float = math.inf) -> Parser:
    def parse(value: Any, name: str) -> float:
        try:
            parsed = float(value)
        except (TypeError, ValueError, OverflowError):
            parsed = math.nan
        if not math.isfinite(parsed):
            raise SettingError(f"{name}: {value!r} is not a number")
        if not least <= parsed <= most:
            raise SettingError(f"{name}: {value} must be between {least:g} and {most:g}")
        return parsed

    return parse


def choice(*words: str) -> Parser:
    """One of `words`, in any letter case."""
    known = {word.lower(): word for word in words}

    def parse(value: Any, name: str) -> str:
        word = str(value).strip().lower()
        if word not in known:
            raise SettingError(f"{name}: {value!r} is not allowed here. {suggestion(word, words)}")
        return known[word]

    return parse
