"""Running a network inside a memory budget."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from netfit import exporting, formats
from netfit.budgeted_run.feeds import checked_feeds, tensor_inputs
from netfit.devices import CPU, CUDA, Device
from netfit.devices.context import Stack, context_cost
from netfit.devices.host import available_memory
from netfit.errors import SettingError, require
from netfit.formats import Lowering, Model, Weights
from netfit.formats.onnx.inputs import Inputs
from netfit.formats.onnx.weights import Weight
from netfit.inference_engine.budget import ShortfallError
from netfit.inference_engine.malloc import trim_on_free
from netfit.inference_engine.planning.plan import ExecutionPlan
from netfit.inference_engine.precision import PRECISIONS
from netfit.inference_engine.program import Progress
from netfit.inference_engine.runner import Runner
from netfit.runtimes import Settings
from netfit.runtimes.netfit_engine import RUNTIME
from netfit.runtimes.netfit_engine.options import EngineOptions, make_request, with_defaults
from netfit.runtimes.options import choice
from netfit.shapes import Shape, parse_count
from netfit.sources import load_model
from netfit.units import parse_size


class Session:
    """A model that is planned and loaded before its first run, and never adds more than `budget` to the process.

    `model` is anything that `netfit.export` takes, or an ONNX file. `budget` covers the weights, the work and one
    run's outputs; with none, it is what the machine has free. On `device="cuda"` it bounds the GPU's memory.
    `precision` is how filters are stored: "fp32", "fp16", or "auto" to time both. `batch` and `input` give the size to
    plan for; if the model leaves its size open and they do too, the first `run` plans.

    Raises `BudgetError`, before any work, if no plan fits; its `least_bytes` would do. Tensors whose sizes depend on
    the data are checked as they arise, and `run` raises it before one of them would pass the budget.

    Several threads may call `run`. They take turns, so the budget holds for any number of them.
    """

    def __init__(
        self,
        model: object,
        *,
        budget: int | float | str | None = None,
        weights: str | os.PathLike[str] | None = None,
        device: str = "cpu",
        precision: str | None = None,
        threads: int | None = None,
        options: Mapping[str, Any] | None = None,
        batch: int | None = None,
        input: object = None,
        random_weights: bool = False,
        decode: bool = False,
    ) -> None:
        settings = _settings(device, precision, threads, options)
        self._budget = None if budget is None else parse_size(budget, "budget")
        self._lowering = exporting.make_request(weights, input, decode=decode, random_weights=random_weights)
        self._source = load_model(model, "infer", RUNTIME.formats)
        for warning in self._source.warnings:
            warnings.warn(warning, stacklevel=2)
        self._model = lower(self._source, self._lowering)
        self._inputs = tensor_inputs(self._model.graph)
        self._context_bytes = _unpaid_context(settings.device)
        room = _free_memory(settings.device) if self._budget is None else self._budget - self._context_bytes
        request, tolerance = make_request(settings, room), settings.options.tolerance
        self._runner = Runner(request, settings.precision or "fp32", tolerance)
        self._lock, self._stand_in = threading.Lock(), ThreadPoolExecutor(1, "netfit-session")
        try:
            sizes = self._inputs.bind(None if batch is None else parse_count(batch, "batch"), self._lowering.input)
        except SettingError:
            if batch is not None or input is not None:
                raise
        else:
            with self._restating():
                self._prepare(self._model, sizes)

    @property
    def plan(self) -> ExecutionPlan:
        """The plan for the latest input size."""
        if self._runner.plan is None:
            raise SettingError("there is no plan yet, since the input's size is open; pass input=, or run once")
        return self._runner.plan

    @property
    def inputs(self) -> dict[str, tuple[int | str, ...] | None]:
        """Each input's shape, with a name for each free axis."""
        return Inputs(self._model.graph).declared

    def run(self, inputs: Mapping[str, Any], *, progress: Progress | None = None) -> dict[str, Any]:
        """Every output by name, in new arrays. A new input size is planned afresh; calls from threads take turns.

        `progress` is called with the share of the run that is done; unless the caller is the main thread, on a thread
        of the session's own.
        """
        if threading.current_thread() is threading.main_thread():
            return self._run(inputs, progress)
        # malloc keeps what each thread frees for that thread, so every caller would add its own temporary arrays.
        return self._stand_in.submit(self._run, inputs, progress).result()

    def _run(self, inputs: Mapping[str, Any], progress: Progress | None) -> dict[str, Any]:
        with self._lock, self._restating():
            feeds = checked_feeds(self._model.graph, inputs)
            sizes = {name: feeds[name].shape for name in self._inputs.declared}
            if not self._runner.is_ready_for(sizes):
                self._prepare(self._model_for(sizes), sizes, feeds)
            if threading.current_thread() is not threading.main_thread() and self.plan.in_onnx_runtime:
                trim_on_free()
            return self._runner.run(feeds, progress)

    @contextlib.contextmanager
    def _restating(self) -> Iterator[None]:
        """The engine's refusals leave out what the CUDA context takes of the budget."""
        try:
            yield
        except ShortfallError as error:
            raise error.restated(self._budget, error.least_bytes + self._context_bytes) from None

    def _prepare(self, model: ir.Model, sizes: Mapping[str, Shape], feeds: Mapping[str, Any] | None = None) -> None:
        self._runner.prepare(model, sizes, feeds)
        self._model, self._inputs = model, tensor_inputs(model.graph)

    def _model_for(self, sizes: Mapping[str, Shape]) -> ir.Model:
        """Another format's graph is made for one size, so a new size converts it again."""
        try:
            self._inputs.bind(None, sizes)
        except SettingError:
            if self._source.format == "onnx":
                raise
            model = lower(self._source, replace(self._lowering, input=sizes))
            Inputs(model.graph).bind(None, sizes)
            if _weight_sizes(model) != _weight_sizes(self._model):
                raise
            return model
        return self._model


def lower(model: Model[Any], request: Lowering) -> ir.Model:
    """The model as ONNX."""
    if model.format == "onnx" and request.weights is Weights.RANDOM:
        raise SettingError(f"weights: {model.name} is an ONNX model, which brings its own; leave random weights out")
    return formats.to_onnx(model, request)


def _weight_sizes(model: ir.Model) -> list[int]:
    """The size of each weight but the small, which may be a grid or a shape."""
    return [each.const_value.size for each in model.graph.initializers.values() if isinstance(each.const_value, Weight)]


def _settings(
    device: str, precision: str | None, threads: int | None, options: Mapping[str, Any] | None
) -> Settings[EngineOptions]:
    if not isinstance(options, Mapping | None):
        raise SettingError(f"options: {options!r} is not a mapping of names to values")
    given = {**(options or {}), **({} if threads is None else {"threads": threads})}
    chosen = _gpu() if choice("cpu", "cuda")(device, "device") == "cuda" else CPU
    settings = Settings(
        chosen,
        EngineOptions.parse(given, RUNTIME.name),
        precision=None if precision is None else choice(*PRECISIONS)(precision, "precision"),
    )
    return with_defaults(settings)


def _gpu() -> Device:
    if not require("torch", "torch", "running on a GPU").cuda.is_available():
        raise SettingError("device: torch finds no CUDA GPU here; use the cpu, or install a CUDA build of torch")
    return CUDA


def _unpaid_context(device: Device) -> int:
    """The CUDA context counts against the budget unless the process already has one."""
    if not device.is_gpu or require("torch", "torch", "running on a GPU").cuda.is_initialized():
        return 0
    return context_cost(device, Stack.PYTORCH).high


def _free_memory(device: Device) -> int:
    if device.is_gpu:
        return int(require("torch", "torch", "running on a GPU").cuda.mem_get_info()[0])
    return available_memory()
