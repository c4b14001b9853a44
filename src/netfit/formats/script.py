"""A user's own program, as the command that starts it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from netfit.errors import SettingError
from netfit.formats.model import Model

_PLACEHOLDER = re.compile(r"(?<![$%{])\{([A-Za-z_]\w*)\}")
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.S)
_PYTHON_SWITCHES = re.compile(r"-[uBOqsb]+")
_LAUNCHER_MODULES = {
    "torch.distributed.run": ["torchrun"],
    "torch.distributed.launch": ["torchrun"],
    "accelerate.commands.launch": ["accelerate", "launch"],
}
_LAUNCHER_SWITCHES = {"standalone", "use_env", "multi_gpu", "cpu", "debug", "quiet", "q", "use_deepspeed", "use_fsdp"}
_EXAMPLE = "write it like -- python train.py --batch-size 64"


class Launch(NamedTuple):
    """What a command comes to."""

    python: str
    kind: str
    """'file', 'module' or 'code'."""
    target: str
    arguments: tuple[str, ...]
    environment: Mapping[str, str]
    """Beside this process's own."""
    processes: int | None = None
    """How many ranks a launcher such as torchrun would start; None without one."""


@dataclass(frozen=True, eq=False)
class Script:
    """A command that runs a Python program, such as `["python", "train.py", "--batch-size", "{batch}"]`.

    Pass it to `estimate` or `fit` in place of a model. A name in braces is a placeholder, for `fit` to vary. The
    program starts in `cwd`, with `env` added to the environment. It is your own code, and runs with your rights.
    """

    command: Sequence[str | os.PathLike[str]] | str
    cwd: str | os.PathLike[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def words(self) -> list[str]:
        try:
            return shlex.split(self.command) if isinstance(self.command, str) else list(map(str, self.command))
        except (ValueError, TypeError) as error:
            raise SettingError(f"command: {error}; {_EXAMPLE}") from None

    @property
    def folder(self) -> Path:
        return Path(self.cwd or ".").expanduser().absolute()

    @property
    def placeholders(self) -> list[str]:
        """Code given with -c has braces of its own, and so no placeholders."""
        return list(dict.fromkeys(name for word in self._open_words() for name in _PLACEHOLDER.findall(word)))

    def filled(self, values: Mapping[str, object]) -> list[str]:
        """The command with values in place of its placeholders."""
        open_words = self._open_words()
        return [
            _PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), word) if word in open_words else word
            for word in self.words
        ]

    def launch(self, values: Mapping[str, object]) -> Launch:
        if not self.folder.is_dir():
            raise SettingError(f"cwd: {self.folder} is not a folder; give the one that the command is run in")
        words, environment = self.filled(values), dict(self.env)
        while words and (words[0] == "env" or _ASSIGNMENT.fullmatch(words[0])):
            name, equals, value = words.pop(0).partition("=")
            environment |= {name: value} if equals else {}
        launch = _parse(words, environment, self.folder)
        if launch.kind == "file" and not (self.folder / launch.target).is_file():
            raise SettingError(f"command: there is no {launch.target} in {self.folder}; check the name and the folder")
        return launch

    def _open_words(self) -> list[str]:
        words = self.words
        return [word for before, word in zip(["", *words], words, strict=False) if before != "-c" or " " not in word]


def as_model(script: Script) -> Model[Script]:
    return Model(shlex.join(script.words).replace("'{", "{").replace("}'", "}"), "script", script)


def _parse(words: list[str], environment: dict[str, str], folder: Path) -> Launch:
    if not words:
        raise SettingError(f"command: it is empty; {_EXAMPLE}")
    program, rest = Path(words[0]).name, words[1:]
    if program == "torchrun" or (program == "accelerate" and rest[:1] == ["launch"]):
        return _launched(rest[program == "accelerate" :], environment)
    if program == "deepspeed":
        raise SettingError("command: DeepSpeed is not modelled; estimate the script under torchrun, with DDP or FSDP")
    if program.endswith(".py"):
        return Launch(_interpreter("python", folder), "file", words[0], tuple(rest), environment)
    if not _PYTHON.fullmatch(program):
        raise SettingError(
            f"command: netfit cannot look inside {words[0]}; give the python, torchrun or accelerate launch command "
            f"that it runs, or measure it for real with `netfit measure`"
        )
    while rest and (_PYTHON_SWITCHES.fullmatch(rest[0]) or rest[0][:2] in ("-W", "-X")):
        rest = rest[2 if rest[0] in ("-W", "-X") else 1 :]
    if rest[:1] == ["-m"] and rest[1:2] and rest[1] in _LAUNCHER_MODULES:
        launch = _parse([*_LAUNCHER_MODULES[rest[1]], *rest[2:]], environment, folder)
        return launch._replace(python=_interpreter(words[0], folder))
    kind = {"-m": "module", "-c": "code"}.get(rest[0] if rest else "", "file")
    rest = rest[kind != "file" :]
    if not rest or rest[0].startswith("-"):
        raise SettingError(f"command: {shlex.join(words)} names no program that netfit can run; {_EXAMPLE}")
    return Launch(_interpreter(words[0], folder), kind, rest[0], tuple(rest[1:]), environment)


def _launched(words: list[str], environment: dict[str, str]) -> Launch:
    """From what follows `torchrun` or `accelerate launch`."""
    flags: dict[str, str] = {}
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        name = name.replace("-", "_")
        is_switch = equals or name in (*_LAUNCHER_SWITCHES, "m", "module") or not words
        flags[name] = value if is_switch else words.pop(0)
    if not words:
        raise SettingError("command: the launcher is given no script; write it like -- torchrun train.py")
    for name in flags.keys() & {"config_file", "use_deepspeed", "use_fsdp"}:
        raise SettingError(f"command: accelerate's --{name} is not read; use torchrun, and set up the script itself")
    counts = [flags.get(name, "1") for name in ("nproc_per_node", "nnodes", "num_processes")]
    if not all(re.fullmatch("[1-9][0-9]{0,4}", count) for count in counts):
        raise SettingError("command: give the number of processes as a number, such as --nproc-per-node 8")
    if "mixed_precision" in flags:
        environment["ACCELERATE_MIXED_PRECISION"] = flags["mixed_precision"]
    kind = "module" if flags.keys() & {"m", "module"} else "file"
    processes = int(counts[0]) * int(counts[1]) * int(counts[2])
    return Launch(_interpreter("python", Path()), kind, words[0], tuple(words[1:]), environment, processes)


def _interpreter(word: str, folder: Path) -> str:
    """A plain `python` is the one that runs netfit, if that has PyTorch."""
    if word in ("python", "python3") and find_spec("torch"):
        return sys.executable
    if found := shutil.which(str(folder / word) if os.sep in word else word):
        return found
    raise SettingError(f"command: {word} was not found; give the path of the Python that has PyTorch")
