"""An ONNX Runtime session as a user's own script would run it.

It is what `netfit measure MODEL` measures, so it imports NumPy and ONNX Runtime and next to nothing else.
"""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np

from netfit.errors import FileError, require

_ERRORS_ONLY = 3
_PREAMBLE = re.compile(r"\A\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")
_LONGEST_CAUSE = 500
_GIVE_INPUTS = "if it needs real inputs, give their files after the model"


class Script(TypedDict):
    """What to run, in terms that JSON holds."""

    path: str
    lines: list[str]
    """Python that makes `session`: the very lines that `fit` prints, in which a user's text is only ever a literal."""
    dtypes: dict[str, str]
    shapes: list[dict[str, Sequence[int]]]
    """The inputs of each run. The last then repeat."""
    arrays: dict[str, str]
    """For each input a .npy file with its real values, which have the first run's shapes. Without, they are made up."""


class PlainSession:
    def __init__(self, script: Script) -> None:
        self._ort = require("onnxruntime", "onnxruntime", "running a model in ONNX Runtime")
        self.script, self._queue = script, list(script["shapes"])
        self._feed: dict[str, Any] = {}
        self._scope: dict[str, Any] = {}

    def load(self) -> None:
        self._ort.set_default_logger_severity(_ERRORS_ONLY)
        with self._refusing("load"):
            exec("\n".join(self.script["lines"]), self._scope)

    def another_request(self) -> PlainSession:
        """One that shares the loaded session, and has inputs of its own."""
        other = PlainSession(self.script)
        other._scope = self._scope
        return other

    def step(self) -> None:
        given = self._queue.pop(0) if len(self._queue) > 1 else self._queue[0]
        shapes = {name: tuple(shape) for name, shape in given.items()}
        with self._refusing("run"):
            if shapes != {name: array.shape for name, array in self._feed.items()}:
                self._feed = {}
                self._feed = self._inputs(shapes, real=given == self.script["shapes"][0])
            self._scope["session"].run(None, self._feed)

    def _inputs(self, shapes: dict[str, tuple[int, ...]], *, real: bool) -> dict[str, Any]:
        if real and self.script["arrays"]:
            return {name: np.load(path, allow_pickle=False) for name, path in self.script["arrays"].items()}
        return {name: _made_up(shape, self.script["dtypes"][name]) for name, shape in shapes.items()}

    @contextlib.contextmanager
    def _refusing(self, action: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Its exceptions share no base class of their own.
            cause = textwrap.shorten(_PREAMBLE.sub("", str(error)), _LONGEST_CAUSE, placeholder=" ...")
            on_inputs = "check the input files" if self.script["arrays"] else _GIVE_INPUTS
            advice = "check it with onnx.checker" if action == "load" else on_inputs
            raise FileError(self.script["path"], f"ONNX Runtime could not {action} it ({cause}); {advice}") from error


def _made_up(shape: tuple[int, ...], dtype: str) -> Any:
    """Ones for integers, which suit token numbers and masks alike, and floats spread over 0 to 1.

    numpy.random is not used, since importing it takes several MiB.
    """
    values = np.full(shape, "a" if np.dtype(dtype).kind in "OSU" else 1, dtype)
    if values.dtype == np.float32:
        flat = values.reshape(-1)
        pattern = np.arange(1, 1010) ** 2 * 0.6180339887 % 1
        for start in range(0, flat.size, len(pattern)):
            flat[start : start + len(pattern)] = pattern[: flat.size - start]
    return values
