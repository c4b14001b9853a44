"""Flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

import netfit
from netfit.errors import SettingError

Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(path_type=Path, readable=False)


def _pairs(items: tuple[str, ...], flag: str, example: str) -> dict[str, str]:
    pairs = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals):
            raise SettingError(f"{flag} {item}: write it like {example}")
        pairs[name] = value
    return pairs


def _input(_context: click.Context, _flag: click.Parameter, items: tuple[str, ...]) -> object:
    if len(items) == 1 and "=" not in items[0]:
        return items[0]
    return _pairs(items, "--input", "608x608, or NAME=1x3x224x224 for each of several inputs") or None


def _set(_context: click.Context, _flag: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    return _pairs(items, "--set", "KEY=VALUE")


def _offering(words: Callable[[], Iterable[str]], *, files: bool = False) -> Callable[..., list[CompletionItem]]:
    """Shell completion from `words`, and from file names where a file will do and no word matches."""

    def complete(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
        matches = [CompletionItem(word) for word in dict.fromkeys(words()) if word.startswith(typed)]
        return [CompletionItem(typed, type="file")] if files and not matches else matches

    return complete


def _zoo_names() -> Iterable[str]:
    return (f"zoo:{entry.name}" for entry in netfit.zoo.entries())


def _device_names() -> Iterable[str]:
    return ["cpu", "cuda", "opencl", "local", *(card.name for card in netfit.devices.cards())]


def _runtime_names() -> Iterable[str]:
    from netfit.runtimes import NAMES

    return NAMES


def complete_model(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return _offering(_zoo_names if typed.startswith("zoo") else tuple, files=True)(context, parameter, typed)


complete_runtime = _offering(_runtime_names)

input_flag = click.option(
    "--input",
    multiple=True,
    callback=_input,
    metavar="SHAPE",
    help="HxW, a shape without the batch (3x224x224, 128), or NAME=FULL_SHAPE for each input.",
)
set_flag = click.option(
    "--set",
    "options",
    multiple=True,
    callback=_set,
    metavar="KEY=VALUE",
    help="One of the runtime's own options, or context=SIZE. Repeat for more.",
)
files_argument = click.argument("files", nargs=-1, metavar="")
runtime_flag = click.option(
    "--runtime",
    metavar="NAME",
    shell_complete=complete_runtime,
    help="darknet, caffe, cntk, leela-zero, onnxruntime, pytorch or netfit. Default: the format's own.",
)
optimistic_flag = click.option(
    "--optimistic", is_flag=True, help="Judge by the likely figure, not the top of the range."
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
html_flag = click.option("--html", type=FILE, metavar="FILE", help="Also write a report: one file that works offline.")
force_flag = click.option("--force", is_flag=True, help="Replace files that already exist.")

_DEVICES = "cpu, cuda, opencl, a card from `netfit devices`, local, or a profile file."
_device_flag = partial(click.option, "--device", metavar="NAME", shell_complete=_offering(_device_names, files=True))

_SETTINGS = (
    click.option("--mode", metavar="MODE", help="infer (the default, but for a solver file), train or generate."),
    click.option("--batch", metavar="N", help="Samples in a batch. Default: the file's, or 1."),
    input_flag,
    click.option("--precision", metavar="NAME", help="fp32, fp16, bf16, amp or auto."),
    click.option("--optimizer", metavar="NAME", help="Such as sgd or adam; none for forward and backward alone."),
    set_flag,
    click.option("--budget", metavar="SIZE", help="Memory to fit in: 8GiB and 8g are binary, 8GB is decimal."),
    click.option("--in-use", metavar="SIZE", help="Memory to leave for the desktop and other processes."),
)


def settings_flags(command: Command) -> Command:
    """The flags for every keyword of `netfit.estimate` but `runtime`, passed under the keywords' names."""
    return _with_flags(command, _device_flag(help=_DEVICES))


def add_input_files(settings: dict[str, Any], files: tuple[str, ...]) -> None:
    """Files after the model are the runtime's option `input_files`."""
    if files:
        settings["options"] = {**(settings["options"] or {}), "input_files": files}


def comparison_flags(command: Command) -> Command:
    """`settings_flags`, with a --device that may be repeated."""
    return _with_flags(command, _device_flag(multiple=True, help=f"{_DEVICES} Repeat it, or use commas, for several."))


def _with_flags(command: Command, device_flag: Callable[[Command], Command]) -> Command:
    for flag in reversed(_SETTINGS):
        command = flag(command)
    return device_flag(command)
