"""`netfit run`."""

from __future__ import annotations

import sys
import time
import warnings
from pathlib import Path
from typing import Any

import click

from netfit.cli.options import FILE, force_flag, input_flag, json_flag, set_flag
from netfit.cli.output import print_json, print_warnings
from netfit.errors import BudgetError
from netfit.files import check_writable
from netfit.report.escape import printable
from netfit.units import format_shape, format_size


@click.command("run", short_help="Run a model inside a memory budget.")
@click.argument("model")
@click.argument("files", nargs=-1, metavar="[[NAME=]FILE]...")
@click.option("-o", "--output", type=FILE, metavar="FILE", help="The .npz file to write the outputs to.")
@click.option("--budget", metavar="SIZE", help="For the whole process, or for the GPU. Default: what is free.")
@click.option("--weights", type=FILE, metavar="FILE", help="Default: the file beside the model under the same stem.")
@click.option("--random-weights", is_flag=True, help="Seeded random weights, for experiments.")
@input_flag
@click.option("--decode", is_flag=True, help="Give a YOLO network's boxes and scores in place of its raw heads.")
@click.option("--device", default="cpu", metavar="NAME", help="cpu (the default) or cuda.")
@click.option("--precision", metavar="NAME", help="How filters are stored: fp32 (the default), fp16 or auto.")
@click.option("--threads", metavar="N", help="The most to use. Default: the physical cores.")
@set_flag
@json_flag
@force_flag
def command(model: str, files: tuple[str, ...], output: Path | None, as_json: bool, force: bool, **given: Any) -> None:
    """Run MODEL on .npy, .npz or image files, inside a memory budget.

    \b
    netfit run yolov3.onnx photo.jpg --budget 256MiB -o outputs.npz
    netfit run zoo:yolov3-tiny --random-weights --budget 160MiB

    Images are resized to the model's input and scaled to 0..1, in RGB order. Several files for one input make a
    batch. With no file, the input is random.
    """
    from rich.console import Console
    from rich.progress import Progress

    from netfit.budgeted_run.files import write_outputs
    from netfit.budgeted_run.process import open_within, peak_resident

    if output:
        check_writable(output, force=force)
    earlier_peak = peak_resident()
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Planning and loading", total=None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            job = open_within(model, files, **given)
        bar.update(task, description="Running", total=1)
        start = time.perf_counter()
        results = job.run(lambda share: bar.update(task, completed=share))
        seconds = time.perf_counter() - start
    print_warnings(str(each.message) for each in caught)
    if output:
        write_outputs(output, results, force=force)
    shapes = {name: list(getattr(result, "shape", ())) for name, result in results.items()}
    peak, plan = peak_resident(), job.session.plan
    if as_json:
        figures = {"seconds": seconds, "measured_peak_bytes": peak}
        print_json({"schema": 1, **figures, "outputs": shapes, "plan": plan.to_dict()})
    else:
        kept = f" and wrote {output}." if output else "; -o keeps the outputs."
        click.echo(printable(f"Ran in {seconds:.3g} s{kept}"))
        for name, shape in shapes.items():
            click.echo(printable(f"  {name}: {format_shape(shape)}"))
        click.echo(f"The process peaked at {format_size(peak)} of resident memory.")
        if job.budget:
            click.echo("The plan has what Python, its libraries and the inputs leave of --budget.")
        click.echo(printable(str(plan), keep_lines=True))
    if job.budget and peak > max(job.budget, earlier_peak):
        raise BudgetError(
            f"budget: the process peaked at {format_size(peak)}, past {format_size(job.budget)}, so a library took "
            "more than the plan allows for it; the outputs are right, but give a smaller budget to stay under a limit",
            peak,
        )
