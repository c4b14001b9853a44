"""`netfit estimate`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

import netfit
from netfit.cli import BAD_INPUT, DOES_NOT_FIT, options, output, scripts


@click.command("estimate", cls=scripts.TakesCommand)
@click.argument("model", required=False, metavar=scripts.MODEL_OR_COMMAND, shell_complete=options.complete_model)
@options.files_argument
@options.runtime_flag
@options.settings_flags
@scripts.seconds_flag
@options.optimistic_flag
@click.option("--layers", is_flag=True, help="Add the table of layers.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the table of layers alone, as CSV.")
@options.json_flag
@options.html_flag
@options.force_flag
def command(
    model: str | None,
    files: tuple[str, ...],
    optimistic: bool,
    layers: bool,
    as_csv: bool,
    as_json: bool,
    html: Path | None,
    force: bool,
    **settings: Any,
) -> None:
    """Say how much memory MODEL or a PyTorch script needs, why, and whether it fits.

    \b
    netfit estimate --device t4 -- python train.py --batch-size 64
    netfit estimate zoo:yolov3 --mode train --batch 8 --device rtx-3060
    netfit estimate model.onnx --input 3x512x512 --budget 2GiB
    netfit estimate model.onnx inputs.npz --set concurrency=4

    MODEL is a file, zoo:NAME, torchvision:NAME, timm:NAME, hf:REPO or file.py:factory. The exit code is 1 if
    it does not fit the card, or if the top of its range is not inside --budget; and 2 if the script fails. For ONNX
    Runtime, FILEs are real inputs, as `netfit run` takes them.
    """
    from netfit.analysis.verdict import Verdict

    options.add_input_files(settings, files)
    source = scripts.model_or_script(model, settings)
    output.check_outputs(as_json=as_json, as_csv=as_csv, html=html, force=force)
    result = netfit.estimate(source, **settings)
    output.print_warnings(result.warnings)
    output.save_page(result, html, force=force)
    if as_csv:
        from netfit.report.tables import layers_csv

        click.echo(layers_csv(result), nl=False)
    else:
        output.print_result(result, as_json=as_json)
    if layers and not (as_csv or as_json):
        from netfit.report.terminal import layer_table

        click.echo(f"\n{layer_table(result)}")
    if result.replay.failure and result.verdict is not Verdict.DOES_NOT_FIT:
        sys.exit(BAD_INPUT)
    guarded = settings["budget"] is not None
    if result.verdict is Verdict.DOES_NOT_FIT or (guarded and not result.fits(optimistic=optimistic)):
        sys.exit(DOES_NOT_FIT)
