"""Every refusal netfit makes. A message says where, what, and what to do next."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from os import PathLike
from types import ModuleType

_LONGEST_LIST, _SAMPLE = 50, 12


class NetfitError(Exception):
    """Base of every refusal."""


class FileError(NetfitError):
    """A file cannot be read, understood or written."""

    def __init__(self, where: str | PathLike[str], problem: str, line: int | None = None) -> None:
        super().__init__(where, problem, line)
        self.where, self.problem, self.line = str(where), problem, line

    def __str__(self) -> str:
        return located(self.where, self.problem, self.line)


class SettingError(NetfitError):
    """A keyword, flag or option has a value that cannot be used."""


class BudgetError(NetfitError):
    """The work cannot be done inside the budget; `least_bytes` would do."""

    def __init__(self, message: str, least_bytes: int) -> None:
        super().__init__(message, least_bytes)
        self.least_bytes = least_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class MissingExtraError(NetfitError):
    """An optional dependency is needed and not installed."""


def located(where: str | PathLike[str], text: str, line: int | None = None) -> str:
    """Put 'file:line: ' before an error or a warning."""
    return f"{where}: {text}" if line is None else f"{where}:{line}: {text}"


def suggestion(word: str, known: Iterable[str], listed: int | None = None) -> str:
    """A sentence offering the nearest of `known`, or else the choices."""
    names = list(known)
    return nearest(word, names) or _choices(names, listed)


def every_choice(word: str, known: Iterable[str]) -> str:
    """The nearest of `known`, if one is near, and then all of them."""
    names = list(known)
    return f"{nearest(word, names)} {_choices(names, len(names))}".lstrip()


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest of `known`; empty if none is near."""
    names = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:100], names, n=1)
    return f"Did you mean {names[close[0]]}?" if close else ""


def _choices(known: Iterable[str], listed: int | None) -> str:
    """By default all of a list that a person would read, and a sample of a longer one, such as a model's tensors."""
    names = list(dict.fromkeys(known))
    listed = listed or (len(names) if len(names) <= _LONGEST_LIST else _SAMPLE)
    more = f" and {len(names) - listed} more" if len(names) > listed else ""
    return f"Choose from {', '.join(names[:listed])}{more}." if names else "There are none to choose from."


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or refuse with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name or module}, which is not installed; "
            f"run `pip install {(error.name or module).partition('.')[0]}`, "
            f'or `pip install ".[{extra}]"` in a checkout of netfit'
        ) from error
