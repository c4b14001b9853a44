"""Really running a model, in a fresh process, to set what it takes beside what netfit predicts."""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from netfit import measure
from netfit.analysis.estimate import Estimate
from netfit.analysis.job import Job, JobSettings, prepare
from netfit.devices.host import available_memory
from netfit.errors import BudgetError, NetfitError, SettingError
from netfit.measure.gpu import open_gpus
from netfit.measure.growth import LEAST_REPEATS
from netfit.measure.result import Measurement, Prediction, Usage
from netfit.measured_run.supervisor import MOST_RUNS, USUAL_RUNS, Supervisor
from netfit.memory import Phase
from netfit.runtimes import Settings, find_runtime
from netfit.runtimes.serving import ServingOptions
from netfit.shapes import parse_count
from netfit.signals import SIGNALLED
from netfit.sources import load_model
from netfit.units import format_size

_MADE_UP = (
    "The inputs were made up, and this model's sizes may depend on their values, so real ones can take much more. Give "
    "an ONNX model's input files after it, or measure your own program with `netfit measure -- COMMAND`."
)


def measure_model(
    model: str | os.PathLike[str], *, runs: int | None = None, **settings: Unpack[JobSettings]
) -> Measurement:
    """Load `model` in a fresh process and run it `runs` times. The settings are `estimate`'s.

    Inputs are made up, unless the option `input_files` gives ONNX Runtime real ones.
    By default it is run until its memory levels off. It is stopped before it exhausts the machine or its cgroup.
    PyTorch runs PyTorch models, and ONNX Runtime all others unless `runtime` is 'netfit'. The device defaults to the
    CPU. The result's `prediction` is the estimate for the same settings. A `budget` or a card gives a `verdict`.
    """
    runs = None if runs is None else parse_count(runs, "runs", LEAST_REPEATS)
    if not isinstance(model, str | os.PathLike):
        raise SettingError("model: an object cannot go to a fresh process; pass package.module:factory, or a path")
    job, asked = _prepare(model, settings)
    notes = [] if asked.device == job.settings.device else [f"It ran on the CPU, in place of {asked.device.name}."]
    estimate = Estimate(job)
    _refuse_too_large(estimate)
    options = job.settings.options.to_dict()
    may_vary = bool(estimate.lower_bound or options.get("bound")) and not options.get("input_files")
    notes += [_MADE_UP] * may_vary
    with tempfile.TemporaryDirectory(prefix="netfit-") as folder:
        if job.runtime.name == "onnxruntime" and job.model.format != "onnx":
            from netfit.exporting import export

            model = Path(folder, "model.onnx")
            shape = job.settings.input if options.get("input_files") else settings.get("input")
            export(replace(job.model, warnings=()), model, input=shape, random_weights=True)
            notes.append("It was converted to ONNX, with random weights.")
        measurement = _run_child(Path(folder), os.fspath(model), estimate, runs)
    return replace(
        measurement,
        budget_bytes=asked.budget if asked.device == job.settings.device or settings.get("budget") else None,
        budget_on_gpu=asked.device.is_gpu and asked.budget is not None,
        subject=job.model.name,
        host_incomplete=measurement.host_incomplete or may_vary,
        prediction=_prediction(estimate),
        notes=(*notes, *estimate.warnings, *estimate.replay.unknown, *measurement.notes),
    )


def _prepare(source: str | os.PathLike[str], given: JobSettings) -> tuple[Job, Settings[Any]]:
    """The job to run, which is on the CPU if there is no GPU, and the settings that were asked for."""
    named = given.get("runtime")
    runtime = None if named is None else find_runtime(named)
    if runtime and not runtime.runs_for_real:
        raise SettingError(
            f"runtime: netfit cannot start {named} itself; measure your own command with `netfit measure -- COMMAND`, "
            "or use onnxruntime or netfit"
        )
    model = load_model(source, "train" if given.get("mode") == "train" else "infer", runtime.formats if runtime else ())
    default = "pytorch" if model.format == "pytorch" else "onnxruntime"
    settings: JobSettings = {**given, "runtime": named or default, "device": given.get("device") or "cpu"}
    job = prepare(model, **settings)
    if job.settings.device.is_gpu:
        with open_gpus() as gpus:
            if not gpus.has_cards:
                settings["device"] = "cpu"
                return prepare(model, **settings), job.settings
    return job, job.settings


def _refuse_too_large(estimate: Estimate) -> None:
    host = estimate.host.peak if estimate.host else None
    need = host if estimate.job.settings.device.is_gpu else estimate.need
    available = available_memory()
    if need and need.low > available:
        raise BudgetError(
            f"{estimate.job.model.name} would need {format_size(need.likely)}, and this machine has "
            f"{format_size(available)} free, so it was not run; try a smaller batch or input",
            need.likely,
        )


def _run_child(folder: Path, source: str, estimate: Estimate, runs: int | None) -> Measurement:
    job = estimate.job
    settings: dict[str, Any] = estimate.settings_dict()
    settings |= {"runtime": job.runtime.name, "device": job.settings.device.name, "budget": job.settings.budget}
    for name, value in job.settings.options.to_dict().items():
        if callable(value) or hasattr(value, "shape"):
            raise SettingError(f"{name}: an object cannot go to a fresh process; use netfit.measure.record() instead")
    script, least = None, runs or USUAL_RUNS
    if job.runtime.name == "onnxruntime":
        from netfit.runtimes.ort.real import OrtRun

        real = job if job.model.format == "onnx" else prepare(source, **settings)
        run = OrtRun(real.model, real.settings, folder)
        # The warm-up must fall within the first third, which is left out when growth is judged.
        script, least = run.script, max(least, 3 * (run.warm_up_runs - 1))
    path, failure, enough = folder / "request.json", folder / "failure.txt", folder / "enough"
    request: dict[str, Any] = {"model": source, "settings": settings, "script": script, "path": sys.path}
    request |= {"most_runs": least if runs else max(MOST_RUNS, 2 * least), "failure": failure, "enough": enough}
    serving = job.settings.options if isinstance(job.settings.options, ServingOptions) else ServingOptions()
    request |= {"concurrency": serving.concurrency or 1, "workers": serving.workers or 1}
    path.write_text(json.dumps(request, default=os.fspath))
    supervisor = Supervisor(least, enough, request["workers"])
    command: list[str | Path] = [sys.executable, "-P", Path(__file__).with_name("child.py"), path]
    # The model's own printing goes to standard error, where it cannot spoil the result.
    measurement = measure.run(command, stdout=2, env=serving.environment, supervise=supervisor.watching)
    if measurement.ending.exit_status == SIGNALLED + signal.SIGINT:
        raise KeyboardInterrupt
    if failure.exists():
        raise NetfitError(json.loads(failure.read_text()))
    return supervisor.concluded(measurement)


def _prediction(estimate: Estimate) -> Prediction:
    uses = (estimate.timeline.phases[phase] for phase in Phase)
    load, first_run, steady = (Usage(use.held.process, use.peak.process) for use in uses)
    return Prediction(
        runtime=estimate.job.runtime.name,
        on_gpu=estimate.job.settings.device.is_gpu,
        settings=estimate.settings_dict(),
        baseline_bytes=estimate.timeline.baseline_bytes,
        load=load,
        first_run=first_run,
        steady=steady,
        low_bytes=estimate.peak.low,
        high_bytes=estimate.peak.high,
    )
