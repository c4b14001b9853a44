"""Converting a model to an ONNX file."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from netfit import formats
from netfit.errors import SettingError
from netfit.files import check_writable
from netfit.formats import Lowering, Model, Weights
from netfit.formats.onnx import writer
from netfit.formats.onnx.inputs import Dims, Inputs, declared_dims
from netfit.input_guard import guarding_inputs, note_input
from netfit.runtimes import find_runtime
from netfit.shapes import parse_input
from netfit.sources import load_model


class Exported(NamedTuple):
    files: list[Path]
    inputs: dict[str, Dims | None]
    outputs: dict[str, Dims | None]
    warnings: tuple[str, ...]


def export(
    model: object,
    path: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    input: object = None,
    decode: bool = False,
    random_weights: bool = False,
    runtime: str | None = None,
    force: bool = False,
) -> None:
    """Write a Darknet, Caffe, CNTK or Leela Zero `model` to `path` as ONNX, with the batch left free.

    `weights` defaults to the file beside the model under the same stem. `decode` gives a YOLO network's boxes and
    scores in place of its raw heads. `runtime` picks among a zoo name's variants. Past 2 GB the weights go into
    `path` + '.data'. The model's warnings are issued through the `warnings` module.
    """
    request = make_request(weights, input, decode=decode, random_weights=random_weights)
    for warning in convert(model, path, request, runtime=runtime, force=force).warnings:
        warnings.warn(warning, stacklevel=2)


def make_request(
    weights: str | os.PathLike[str] | None, shape: object, *, decode: bool, random_weights: bool
) -> Lowering:
    if weights is not None and random_weights:
        raise SettingError("weights: give either a weights file or random weights, not both")
    chosen = Weights.RANDOM if random_weights else Weights.OWN if weights is None else _path(weights, "weights")
    return Lowering(chosen, None if shape is None else parse_input(shape), decode)


@guarding_inputs("is the model that is being converted, or holds its weights")
def convert(
    source: object,
    path: str | os.PathLike[str],
    request: Lowering,
    *,
    runtime: str | None = None,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Exported:
    """What `export` does, for a request that is already checked. `progress` is told the bytes done and in all."""
    target = check_writable(_path(path, "path"), force=force)
    model = load_model(source, "infer", () if runtime is None else find_runtime(runtime).formats)
    _refuse_needless(model, request)
    note_input(model.path or "")
    lowered = formats.to_onnx(model, request)
    if model.format != "onnx":
        writer.declare_outputs(lowered)
    inputs = Inputs(lowered.graph).declared
    outputs = {str(value.name): declared_dims(value) for value in lowered.graph.outputs}
    return Exported(writer.write(lowered, target, force=force, progress=progress), inputs, outputs, model.warnings)


def _path(value: object, what: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise SettingError(f"{what}: {value!r:.60} is not a file's path")
    return Path(os.path.expanduser(value))


def _refuse_needless(model: Model[Any], request: Lowering) -> None:
    if model.format == "onnx" and (request.weights is Weights.RANDOM or request.input is not None):
        raise SettingError(f"{model.name} is ONNX already, and keeps its own weights and inputs; leave those flags out")
