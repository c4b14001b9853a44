"""A session whose budget covers the whole process, as `netfit run` needs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

from netfit import exporting
from netfit.budgeted_run import Session, lower
from netfit.budgeted_run.files import Part, find_parts
from netfit.devices.host import available_memory
from netfit.errors import BudgetError, SettingError, require
from netfit.formats import Lowering, Model
from netfit.formats.onnx.inputs import Inputs
from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph.tensors import Tensor
from netfit.inference_engine.malloc import trim_heap
from netfit.inference_engine.precision import synthetic_input
from netfit.inference_engine.runner import budget_error
from netfit.runtimes.netfit_engine import RUNTIME
from netfit.sources import load_model
from netfit.units import MIB, format_shape, parse_size

_DRIFT = 3 * MIB
"""How much more another process may hold before it plans, with an image decoder loaded."""


def open_within(
    source: object,
    files: Sequence[str],
    *,
    budget: str | None,
    weights: str | os.PathLike[str] | None,
    random_weights: bool,
    decode: bool,
    input: object,
    **settings: Any,
) -> tuple[Session, dict[str, Array]]:
    """A planned session and its inputs, which are read first so that decoding them does not add to the plan."""
    total = None if budget is None else parse_size(budget, "budget")
    model = load_model(source, "infer", RUNTIME.formats)
    parts = _parts(model, exporting.make_request(weights, input, decode=decode, random_weights=random_weights), files)
    sizes = {name: part.shape for name, part in parts.items()}
    given = {"weights": weights, "random_weights": random_weights, "decode": decode, "input": sizes, **settings}
    if str(settings["device"]).strip().lower() == "cuda":
        return Session(model, budget=total, **given), {name: part.read() for name, part in parts.items()}
    if settings["options"].get("kernels", "").lower() == "torch":
        require("torch", "torch", "running on torch tensors")
    limit, held = total or _resident() + available_memory(), _resident() + sum(part.size for part in parts.values())
    decoding, feeds, room = held + max((part.passing_bytes for part in parts.values()), default=0), {}, 1
    if decoding <= limit:
        feeds = {name: part.read() for name, part in parts.items()}
        trim_heap()
        held = _resident()
        room = max(limit - held, 1)
    try:
        return Session(model, budget=room, **given), feeds
    except BudgetError as error:
        raise budget_error(total, max(held + error.least_bytes, decoding) + _DRIFT) from None


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _parts(model: Model[Any], request: Lowering, files: Sequence[str]) -> dict[str, Part]:
    graph = lower(model, request).graph
    inputs = Inputs(graph)
    try:
        sizes = inputs.bind(None, request.input)
    except SettingError:
        if request.input is not None or not files:
            raise
        sizes = {}
    if files:
        parts = find_parts(files, inputs.declared, sizes)
        for name in (name for name in parts if request.input and parts[name].shape[1:] != sizes[name][1:]):
            raise SettingError(f"input: {name} is {format_shape(parts[name].shape)} in its file; leave --input out")
        return parts
    types = {value.name: value.dtype.numpy() if value.dtype else np.dtype(np.float32) for value in graph.inputs}
    return {name: _random(Tensor(name, shape, types[name])) for name, shape in sizes.items()}


def _random(tensor: Tensor) -> Part:
    return Part(tensor.shape, tensor.dtype, lambda: np.array(synthetic_input(tensor), order="C"))
