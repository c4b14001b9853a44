"""netfit measure"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from netfit import signals
from netfit.cli import DOES_NOT_FIT, options, output, scripts
from netfit.errors import SettingError
from netfit.files import check_all_writable, write_files
from netfit.units import parse_size

if TYPE_CHECKING:
    from netfit.measure import Measurement


@click.command("measure", cls=scripts.TakesCommand)
@click.argument("model", required=False, metavar=scripts.MODEL_OR_COMMAND)
@options.files_argument
@click.option("--pid", metavar="N", help="Measure a running process, until it ends or Ctrl-C.")
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    metavar="N",
    help="Follow --pid, or what COMMAND leaves running, for only this long.",
)
@click.option("--from", "saved", type=options.FILE, metavar="FILE", help="Show a saved measurement again.")
@click.option("--runs", metavar="N", help="How often MODEL is run, at least 6. Default: 8, or until it is level.")
@click.option("--runtime", metavar="NAME", help="onnxruntime, pytorch or netfit. Default: the first that can run it.")
@options.settings_flags
@options.json_flag
@click.option("-o", "--output", "save", type=options.FILE, metavar="FILE", help="Also save the JSON.")
@options.html_flag
@options.force_flag
def command(
    files: tuple[str, ...], as_json: bool, save: Path | None, html: Path | None, force: bool, **what: Any
) -> None:
    """Measure what a command, a process or a model really uses.

    \b
    netfit measure --html run.html -- python train.py
    netfit measure --pid 4242 --seconds 60 --budget 512MiB
    netfit measure zoo:squeezenet-1.1 --batch 8
    netfit measure model.onnx inputs.npz --set concurrency=4

    MODEL is loaded and run in a fresh process, on the CPU unless --device says otherwise, and shown beside its
    estimate. Its inputs are the FILEs, as for `netfit run`, or else made up.

    The exit status is COMMAND's. With --budget it is 1 if the peak passes that, and 0 only if it is known to fit.
    """
    if files and not (":" in what["model"] or (Path(what["model"]).suffix and os.path.isfile(what["model"]))):
        raise SettingError(f"{what['model']} is not a model's file. A command to measure goes after `--`.")
    options.add_input_files(what, files)
    check_all_writable({"--output": save, "--html": html}, force=force)
    measurement = _measure(as_json=as_json, **what)
    try:
        writers = ((save, measurement.to_json), (html, measurement.to_html))
        # A closed terminal hangs up twice, and the second must not cost the samples.
        with signals.handling(signals.TERMINATIONS, lambda number: None):
            write_files({path: text().encode() for path, text in writers if path}, force=force)
    finally:
        output.print_result(measurement, as_json=as_json)
    if status := _exit_status(measurement, what):
        sys.exit(status)


def _exit_status(measurement: Measurement, what: dict[str, Any]) -> int:
    own = 0 if what["saved"] else measurement.ending.exit_status or 0
    if what["saved"] and not what["budget"]:
        return 0
    killed = what["model"] and (measurement.stopped or measurement.ending.out_of_memory is not False)
    if killed or measurement.verdict == "does not fit":
        return DOES_NOT_FIT
    return own or (DOES_NOT_FIT if what["budget"] and measurement.verdict != "fits" else 0)


def _measure(
    model: str | None,
    words: list[str],
    pid: int | None,
    saved: Path | None,
    seconds: float | None,
    as_json: bool,
    **settings: Any,
) -> Measurement:
    settings = {name: value for name, value in settings.items() if value}
    if sum(map(bool, (model, words, pid, saved))) != 1:
        raise SettingError("measure takes one of MODEL, `-- COMMAND`, `--pid N` and `--from FILE`")
    if seconds is not None and not (pid or words):
        raise SettingError("--seconds is for --pid or a command; leave it out")
    if model:
        from netfit.measured_run import measure_model

        return measure_model(model, **settings)
    budget = parse_size(settings.pop("budget"), "budget") if "budget" in settings else None
    device = settings.pop("device", "cpu") if budget else "cpu"
    if settings:
        flag = next(iter(settings)).replace("options", "set").replace("_", "-")
        raise SettingError(f"--{flag} is for measuring a MODEL; leave it out")
    if device not in ("cpu", "cuda"):
        raise SettingError("--device: without a MODEL it says which memory --budget is for; give cpu or cuda")
    measurement = _watch(words, pid, saved, seconds, as_json=as_json)
    return measurement.against(budget, gpu=device == "cuda") if budget else measurement


def _watch(
    words: list[str], pid: int | None, saved: Path | None, seconds: float | None, *, as_json: bool
) -> Measurement:
    from netfit import measure
    from netfit.measure.running import find_process

    if saved:
        return measure.load(saved)
    if pid:
        if seconds is None:
            output.print_note(f"Measuring {find_process(pid)[1]} until it ends; Ctrl-C stops and reports.")
        return measure.attach(pid, seconds=seconds)
    # With --json, the command's own output moves to standard error and leaves the JSON whole.
    return measure.run(words, stdout=2 if as_json else None, seconds=seconds, notify=output.print_note)
