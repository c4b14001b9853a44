"""`netfit fit`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

import netfit
from netfit.cli import DOES_NOT_FIT, options, output, scripts
from netfit.cli.own_text import editing_own_text
from netfit.errors import SettingError
from netfit.files import check_all_writable
from netfit.units import format_names


@click.command("fit", cls=scripts.TakesCommand)
@click.argument("model", required=False, metavar=scripts.MODEL_OR_COMMAND, shell_complete=options.complete_model)
@options.files_argument
@options.runtime_flag
@options.settings_flags
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME[=A..B]",
    help="One scale, such as batch or input: the most that fits. Other knobs, or several: turn only those.",
)
@scripts.seconds_flag
@options.optimistic_flag
@click.option("--write", type=options.FILE, metavar="FILE", help="Save the cfg, prototxt or tiled ONNX model.")
@click.option("--sweep", metavar="NAME=A..B", help="List memory over a range, such as batch=1..64, and do not search.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the sweep as CSV.")
@options.json_flag
@options.html_flag
@options.force_flag
def command(
    model: str | None,
    files: tuple[str, ...],
    vary: tuple[str, ...],
    optimistic: bool,
    write: Path | None,
    sweep: str | None,
    as_csv: bool,
    as_json: bool,
    html: Path | None,
    force: bool,
    **settings: Any,
) -> None:
    """Find the settings with which MODEL fits a card or a budget.

    \b
    netfit fit --device t4 --vary n=1..256 -- python train.py --batch {n}
    netfit fit zoo:yolov3 --mode train --batch 64 --device rtx-3060
    netfit fit zoo:yolov3 --budget 2GiB --vary input --write fitted.cfg
    netfit fit model.onnx --budget 512MiB --write small.onnx
    netfit fit zoo:caffenet --sweep batch=1..64

    With no --vary it gives the least harmful change, and alternatives. The exit code is 1 if nothing fits.
    """
    options.add_input_files(settings, files)
    source = scripts.model_or_script(model, settings)
    output.check_outputs(as_json=as_json, as_csv=as_csv, html=html, force=force)
    if sweep is not None:
        if vary or write:
            raise SettingError("--sweep lists and does not search; leave out --vary and --write, or --sweep")
        _sweep(source, sweep, settings, as_csv=as_csv, as_json=as_json, html=html, force=force)
        return
    if as_csv:
        raise SettingError("--csv is for a sweep; add one such as --sweep batch=1..64, or use --json")
    with editing_own_text(model or "", write):
        check_all_writable({"--write": write, "--html": html}, force=force)

    result = netfit.fit(source, vary=vary, optimistic=optimistic, **settings)
    output.print_warnings(result.best.warnings)
    try:
        output.save_page(result, html, force=force)
        if write:
            with editing_own_text(model or "", write):
                _write(result, write, force=force)
    finally:
        output.print_result(result, as_json=as_json)
    if not result.fits:
        sys.exit(DOES_NOT_FIT)


def _write(result: netfit.Fit, path: Path, *, force: bool) -> None:
    if not result.fits:
        output.print_warnings([f"{path} was not written, because nothing fits"])
    elif written := result.write(path, force=force):
        output.print_note(f"Wrote {format_names(map(str, written))}")
        others = [change.knob for change in result.choice.changes if change.knob != "tiling"]
        if others and result.best.job.model.format == "onnx":
            output.print_warnings(
                [f"{path} cannot hold the change of {format_names(others)}; use the lines given, or --vary tiling"]
            )
    else:
        output.print_warnings(
            [f"{path} was not written: this runtime keeps its settings in no file; use the lines given"]
        )


def _sweep(
    model: object, over: str, settings: dict[str, Any], *, as_csv: bool, as_json: bool, html: Path | None, force: bool
) -> None:
    from netfit.report.tables import sweep_csv

    result = netfit.sweep(model, over, **settings)
    output.print_warnings(result.original.warnings)
    output.save_page(result, html, force=force)
    if as_csv:
        click.echo(sweep_csv(result), nl=False)
    else:
        output.print_result(result, as_json=as_json)
