"""A session whose budget covers the whole process, as `netfit run` needs."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil

from netfit import exporting
from netfit.budgeted_run import Session, lower
from netfit.budgeted_run.feeds import tensor_inputs
from netfit.devices.host import available_memory
from netfit.errors import SettingError, require
from netfit.formats import Lowering, Model
from netfit.formats.onnx.input_files import Part, find_parts
from netfit.formats.onnx.inputs import Inputs
from netfit.formats.onnx.weights import Array
from netfit.inference_engine.budget import ShortfallError
from netfit.inference_engine.graph.tensors import Tensor
from netfit.inference_engine.malloc import trim_heap
from netfit.inference_engine.precision import synthetic_input
from netfit.inference_engine.program import Progress
from netfit.measure.processes import high_water_mark
from netfit.runtimes.netfit_engine import RUNTIME
from netfit.sources import load_model
from netfit.units import KIB, MIB, format_shape, parse_size

_DRIFT = 3 * MIB
"""How much more another process may hold before it plans, with an image decoder loaded."""


class ProcessRun(NamedTuple):
    """A planned session with its inputs."""

    session: Session
    feeds: dict[str, Array]
    budget: int | None
    """For the whole process; None if none was given, or if it is the GPU's."""
    held: int = 0
    """What the process held beside the session."""

    def run(self, progress: Progress) -> dict[str, Any]:
        try:
            return self.session.run(self.feeds, progress=progress)
        except ShortfallError as error:
            if self.session.plan.request.device.is_gpu:
                raise
            raise error.restated(self.budget, self.held + error.least_bytes + _DRIFT) from None


def peak_resident() -> int:
    """The most that this process has held so far, by the system's count."""
    if (mark := high_water_mark(psutil.Process())) is not None:
        return mark
    import resource  # Not on Windows, which has the mark.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)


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
) -> ProcessRun:
    """The inputs are read first so that decoding them does not add to the plan."""
    total = None if budget is None else parse_size(budget, "budget")
    model = load_model(source, "infer", RUNTIME.formats)
    parts = _parts(model, exporting.make_request(weights, input, decode=decode, random_weights=random_weights), files)
    sizes = {name: part.shape for name, part in parts.items()}
    given = {"weights": weights, "random_weights": random_weights, "decode": decode, "input": sizes, **settings}
    if str(settings["device"]).strip().lower() == "cuda":
        return ProcessRun(Session(model, budget=total, **given), {n: part.read() for n, part in parts.items()}, None)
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
        return ProcessRun(Session(model, budget=room, **given), feeds, total, held)
    except ShortfallError as error:
        raise error.restated(total, max(held + error.least_bytes, decoding) + _DRIFT) from None


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _parts(model: Model[Any], request: Lowering, files: Sequence[str]) -> dict[str, Part]:
    graph = lower(model, request).graph
    inputs = tensor_inputs(graph)
    if others := Inputs(graph).declared.keys() - inputs.declared.keys():
        raise SettingError(f"{min(others)} is a sequence or an optional, which no file can give; use netfit.Session")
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
