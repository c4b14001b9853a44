"""The `netfit` command. Each subcommand is a module with a `command`, imported only when it is asked for."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from netfit import __version__, signals
from netfit.errors import BudgetError, NetfitError
from netfit.input_guard import guarding_inputs, note_input
from netfit.report.escape import printable

DOES_NOT_FIT, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141

_COMMANDS = ("estimate", "compare", "fit", "measure", "export", "run", "calibrate", "devices", "zoo")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _failures_as_exit_codes():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _failures_as_exit_codes(), guarding_inputs():
            # What follows `--` is a user's own command, which reads its files where netfit cannot see.
            for word in ctx.args[ctx.args.index("--") :] if "--" in ctx.args else ():
                note_input(word)
                note_input(word.partition("=")[2])
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()


@contextlib.contextmanager
def _failures_as_exit_codes() -> Iterator[None]:
    """The one place where errors become messages and exit codes."""
    try:
        yield
    except click.ClickException as error:  # Click prints it, and some of its messages quote a user's words raw.
        is_help = isinstance(error, click.exceptions.NoArgsIsHelpError)
        vars(error)["message"] = printable(error.message, keep_lines=is_help)
        raise
    except NetfitError as error:
        _stop(str(error), DOES_NOT_FIT if isinstance(error, BudgetError) else BAD_INPUT)
    except KeyboardInterrupt:
        _stop("interrupted", INTERRUPTED)
    except MemoryError:
        _stop("this machine ran out of memory; close other programs, or try a smaller batch or input", DOES_NOT_FIT)
    except BrokenPipeError:
        _discard_output()
        sys.exit(PIPE_CLOSED)
    except OSError as error:
        _discard_output()
        _stop(f"{error.filename or 'output'}: {error.strerror or error}", BAD_INPUT)


def _stop(message: str, code: int) -> None:
    click.echo(f"netfit: {printable(message, keep_lines=True)}", err=True)
    sys.exit(code)


def _discard_output() -> None:
    """Keep Python's own flush at exit from failing again on the same stream."""
    with contextlib.suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 80})
@click.version_option(__version__, prog_name="netfit")
def cli() -> None:
    """How much memory will a neural network need, why, and how can it fit?

    \b
    netfit estimate zoo:yolov3 --mode train --device rtx-3060
    netfit fit zoo:yolov3 --mode train --device rtx-3060 --vary input

    Exit codes: 0 done, 1 does not fit, 2 bad input or usage.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with signals.handling(signals.TERMINATIONS, signals.exit_once):
        cli(prog_name="netfit")
