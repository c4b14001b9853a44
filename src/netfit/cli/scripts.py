"""Commands that take a user's own command after `--`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import click

import netfit
from netfit.errors import SettingError

MODEL_OR_COMMAND = "[MODEL [[NAME=]FILE]... | -- COMMAND...]"

seconds_flag = click.option("--seconds", metavar="N", help="How long one run of COMMAND may take. Default: 300.")


class TakesCommand(click.Command):
    """Keeps what follows `--` apart from MODEL, as `words`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.params["words"] = args[split + 1 :]
        try:
            return super().parse_args(ctx, args[:split])
        except click.UsageError as error:
            is_stray = isinstance(error, click.NoSuchOption) or "extra argument" in error.message
            if "--" in args or not is_stray:
                raise
            raise click.UsageError(f"{error.format_message()} A command of your own goes after `--`.", ctx) from error


def model_or_script(model: str | None, settings: dict[str, Any]) -> Any:
    """What to estimate. `words` and `seconds` are taken out of the flags in `settings`."""
    words: Sequence[str] = settings.pop("words")
    seconds = settings.pop("seconds")
    if model is None and len(words) == 1 and not words[0].endswith(".py") and " " not in words[0]:
        model, words = words[0], ()  # A model whose name begins with a dash.
    if model in ("python", "python3", "torchrun", "accelerate") and not os.path.isfile(model):
        raise SettingError(f"put `--` before a command of your own, as in: --device t4 -- {model} train.py")
    if model is not None and words:
        raise SettingError(f"give either {model} or a command after `--`, and not both")
    if model is None and not words:
        raise click.UsageError("Missing argument 'MODEL'. Give a model, or a command after `--`.")
    if seconds is not None:
        if not words:
            raise SettingError("--seconds limits a script; leave it out, or give a command after `--`")
        settings["options"]["seconds"] = seconds
    return netfit.Script(words[0] if len(words) == 1 else words) if words else model
