"""Really running a job, for `netfit measure`. The CUDA path has not been run on a GPU."""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from netfit.errors import FileError, SettingError, require
from netfit.formats import Model
from netfit.formats.onnx.weights import Array
from netfit.runtimes import RealRun
from netfit.runtimes.ort.options import OrtSettings, session_lines
from netfit.runtimes.ort.session import input_sequence
from netfit.shapes import Shape

ort = require("onnxruntime", "onnxruntime", "running a model in ONNX Runtime")

_ERRORS_ONLY = 3
_PREAMBLE = re.compile(r"\A\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")
_LONGEST_CAUSE = 500
_OWN_SCRIPT = "if it needs real inputs, measure your own script with `netfit measure -- COMMAND`"


class OrtRun(RealRun):
    """A session on an ONNX file, fed made-up inputs. `settings` are resolved."""

    def __init__(self, model: Model[ir.Model], settings: OrtSettings) -> None:
        self._path, self._settings = str(model.path), settings
        sequence = input_sequence(model, settings)
        if settings.precision != sequence[0][0].precision:
            raise SettingError(f"precision: {model.name} is {sequence[0][0].precision}; convert it, or leave this out")
        if settings.device.is_gpu and "CUDAExecutionProvider" not in ort.get_available_providers():
            raise SettingError(
                "device: this ONNX Runtime has no CUDA provider; install onnxruntime-gpu, or use the cpu"
            )
        self._types = {value.name: value.dtype or ir.DataType.FLOAT for value in model.network.graph.inputs}
        # As an estimate has it: the first input three times and each further one twice. The last then repeats.
        self._queue = [sequence[0][1], *(inputs for _, inputs in sequence for _ in range(2))]
        self.warm_up_runs = len(self._queue)
        self._feed: dict[str, Array] = {}
        self._scope: dict[str, Any] = {}
        self._random = np.random.default_rng(0)

    def load(self) -> None:
        """By the very lines that `fit` prints, in which a user's text is only ever a literal."""
        ort.set_default_logger_severity(_ERRORS_ONLY)
        with self._refusing("load"):
            exec("\n".join(session_lines(self._settings, self._path)), self._scope)

    def step(self) -> None:
        shapes = dict(self._queue.pop(0) if len(self._queue) > 1 else self._queue[0])
        if shapes != {name: array.shape for name, array in self._feed.items()}:
            self._feed = {}
            self._feed = {name: self._made_up(shape, self._types[name]) for name, shape in shapes.items()}
        with self._refusing("run"):
            self._scope["session"].run(None, self._feed)

    def _made_up(self, shape: Shape, dtype: ir.DataType) -> Array:
        """Ones for integers, which suit token numbers and masks alike."""
        if dtype == ir.DataType.FLOAT:
            return self._random.random(shape, np.float32)
        return np.full(shape, "a" if dtype == ir.DataType.STRING else 1, dtype.numpy())

    @contextlib.contextmanager
    def _refusing(self, action: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Its exceptions share no base class of their own.
            cause = textwrap.shorten(_PREAMBLE.sub("", str(error)), _LONGEST_CAUSE, placeholder=" ...")
            advice = "check it with onnx.checker" if action == "load" else _OWN_SCRIPT
            raise FileError(self._path, f"ONNX Runtime could not {action} it ({cause}); {advice}") from error
