"""Keeping a command from writing over a file that it reads, under whatever name or link.

Reads are seen through Python's audit events (PEP 578), so a model's own code and every reader are covered alike. The
hook that receives them cannot be removed, so it is added only once some file may be replaced.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from netfit.errors import FileError

Identity: TypeAlias = tuple[int, int]
"""A file's device and inode."""


@dataclass
class _Guard:
    problem: str
    inputs: set[Identity] = field(default_factory=set)
    outputs: dict[Identity, Path] = field(default_factory=dict)

    def check(self, identity: Identity) -> None:
        if identity in self.inputs and identity in self.outputs:
            raise FileError(self.outputs[identity], f"{self.problem}; choose another name for the output")


_guard: ContextVar[_Guard | None] = ContextVar("guard", default=None)


@contextlib.contextmanager
def guarding_inputs(problem: str = "is one of this command's inputs") -> Iterator[None]:
    """Within the block, a file that is both read and to be replaced is refused as soon as both are known.

    An inner block starts afresh, which lets it replace what was read outside it.
    """
    token = _guard.set(_Guard(problem))
    try:
        yield
    finally:
        _guard.reset(token)


def note_input(path: str | bytes | os.PathLike[str]) -> None:
    """Count a file as read. Needed only where it is opened later, or by another program."""
    if (guard := _guard.get()) and (identity := identify(path)):
        guard.inputs.add(identity)
        guard.check(identity)


def note_output(path: Path) -> None:
    """Count a file as one that may be replaced, and watch what is read from now on."""
    if guard := _guard.get():
        _watch_reads()
        if identity := identify(path):
            guard.outputs[identity] = path
            guard.check(identity)


def identify(path: str | bytes | os.PathLike[str]) -> Identity | None:
    """What every name of a file has in common; None if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@functools.cache
def _watch_reads() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and not arguments[2] & (os.O_WRONLY | os.O_CREAT):
            note_input(arguments[0])
        elif event == "exec":  # A module's source is not opened if its bytecode is cached.
            note_input(getattr(arguments[0], "co_filename", ""))

    sys.addaudithook(hook)
