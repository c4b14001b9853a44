"""Which line of whose code is running."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType

import torch

_NETFIT = f"{Path(__file__).parents[3]}{os.sep}"
_STANDARD = f"{sysconfig.get_path('stdlib')}{os.sep}"
_PACKAGES = tuple(f"{folder}{os.sep}" for folder in (*site.getsitepackages(), site.getusersitepackages()))
_PYTORCH = f"{Path(torch.__file__).parent}{os.sep}"


def is_netfits(file: str) -> bool:
    return file.startswith(_NETFIT)


@cache
def is_users(file: str) -> bool:
    """Whether a file is neither installed nor part of Python."""
    return not file.startswith((_NETFIT, _STANDARD, "<", *_PACKAGES)) or file == "<string>"


@cache
def is_models(file: str) -> bool:
    """Whether a file is the user's, or of a library above PyTorch."""
    return is_users(file) or (file.startswith(_PACKAGES) and not file.startswith((_NETFIT, _PYTORCH)))


def is_called_by_user() -> bool:
    """Whether the nearest caller outside netfit is the user's own code."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return is_users(next((file for file in files if not is_netfits(file)), "<none>"))


def model_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of some frames that is in the model's own code, as `file:line`."""
    own = (each for each in frames if is_models(each[0].f_code.co_filename))
    return next((f"{Path(frame.f_code.co_filename).name}:{line}" for frame, line in own), None)


class Sites:
    """Names lines of the user's files, relative to the folder that the program starts in."""

    def __init__(self) -> None:
        self.folder = Path.cwd()
        self._names: dict[tuple[str, int], str] = {}

    def current(self) -> str | None:
        """The innermost line of the user's that is running."""
        frame: FrameType | None = sys._getframe(1)
        while frame and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return self.name(frame.f_code.co_filename, frame.f_lineno) if frame else None

    def name(self, file: str, line: int) -> str:
        if (file, line) not in self._names:
            path = self.folder / file
            shown = path.relative_to(self.folder) if path.is_relative_to(self.folder) else path.name
            self._names[file, line] = f"{shown}:{line}"
        return self._names[file, line]
