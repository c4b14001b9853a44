"""`netfit compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import netfit
from netfit.cli import options, output


@click.command("compare")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...", shell_complete=options.complete_model)
@click.option(
    "--runtime",
    multiple=True,
    metavar="NAME",
    shell_complete=options.complete_runtime,
    help="Repeat it, or use commas, to compare runtimes.",
)
@options.comparison_flags
@options.json_flag
@options.html_flag
@options.force_flag
def command(models: tuple[str, ...], as_json: bool, html: Path | None, force: bool, **settings: Any) -> None:
    """Set models, runtimes or cards side by side.

    \b
    netfit compare zoo:squeezenet-1.0 zoo:caffenet --device cuda --batch 10
    netfit compare zoo:inception-v3 --runtime cntk,onnxruntime
    netfit compare zoo:yolov3 --mode train --batch 8 --device t4,rtx-3060
    """
    output.check_outputs(as_json=as_json, html=html, force=force)
    result = netfit.compare(models, **settings)
    output.print_warnings(warning for estimate in result.estimates for warning in estimate.warnings)
    output.save_page(result, html, force=force)
    output.print_result(result, as_json=as_json)
