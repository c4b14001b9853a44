"""Models of the real runtimes. Each is a package with a `RUNTIME`, imported only when it is asked for."""

from __future__ import annotations

import importlib
from typing import Any

from netfit.errors import SettingError, suggestion
from netfit.runtimes.base import RealRun, Runtime
from netfit.runtimes.knobs import Changes, Harm, Knob, Scale, Step
from netfit.runtimes.options import Options, option
from netfit.runtimes.replay import Finding, Layer, Replay
from netfit.runtimes.settings import Settings

__all__ = [
    "NAMES",
    "Changes",
    "Finding",
    "Harm",
    "Knob",
    "Layer",
    "Options",
    "RealRun",
    "Replay",
    "Runtime",
    "Scale",
    "Settings",
    "Step",
    "find_runtime",
    "native_runtime",
    "option",
]

_PACKAGES = {
    "darknet": "darknet",
    "caffe": "caffe",
    "cntk": "cntk",
    "leela-zero": "leela",
    "onnxruntime": "ort",
    "pytorch": "pytorch",
    "netfit": "netfit_engine",
}
NAMES = tuple(_PACKAGES)
_FOR_ONE_FORMAT = {"script": "pytorch.script"}
"""Those that go by another's name, and are chosen by the model."""


def find_runtime(name: str) -> Runtime[Any, Any]:
    package = (_PACKAGES | _FOR_ONE_FORMAT).get(str(name).strip().lower())
    if package is None:
        raise SettingError(f"runtime: {name!r} is not known. {suggestion(str(name), NAMES)}")
    runtime: Runtime[Any, Any] = importlib.import_module(f"{__name__}.{package}").RUNTIME
    return runtime


def native_runtime(model_format: str) -> str:
    """The name of the runtime that a format was made for."""
    return "onnxruntime" if model_format == "onnx" else model_format
