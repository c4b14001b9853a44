"""A calibration profile: what was measured on one card, and its file (schemas/profile.json)."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from netfit import limits
from netfit.devices.cudnn.convolution import Convolution, Direction
from netfit.devices.device import Device
from netfit.errors import FileError
from netfit.text import read_text

SCHEMA = 1
MOST_WORKSPACES = 10_000

_REMEDY = "give a file that `netfit calibrate` wrote"


class Context(NamedTuple):
    """What the process held outside PyTorch's allocator after each stage of calibration."""

    idle: int
    cublas: int
    cudnn: int
    networks: int
    workspaces: int


class MeasuredWorkspace(NamedTuple):
    conv: Convolution
    direction: Direction
    size: int


class Check(NamedTuple):
    """A network's process peak, as netfit predicts it with this profile and as it really ran."""

    name: str
    predicted_bytes: int
    low_bytes: int
    high_bytes: int
    measured_bytes: int


@dataclass(frozen=True, eq=False)
class Profile:
    card: str
    memory: int
    compute_capability: tuple[int, int]
    software: Mapping[str, str]
    context: Context
    cublas_workspace: int
    workspaces: tuple[MeasuredWorkspace, ...]
    checks: tuple[Check, ...] = ()
    note: str = ""

    def device(self, name: str) -> Device:
        return Device(name, "cuda", self.memory, self.compute_capability, self.card, profile=self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "note": self.note,
            "card": self.card,
            "memory_bytes": self.memory,
            "compute_capability": list(self.compute_capability),
            "software": dict(self.software),
            "context_bytes": self.context._asdict(),
            "cublas_workspace_bytes": self.cublas_workspace,
            "checks": [check._asdict() for check in self.checks],
            "workspaces": [
                {"direction": direction.value, **_listed(conv._asdict()), "bytes": size}
                for conv, direction, size in self.workspaces
            ],
        }


def read_profile(path: Path) -> Profile:
    try:
        document = json.loads(read_text(path).text)
    except json.JSONDecodeError as error:
        raise FileError(path, f"is not a profile: it is not JSON ({error.msg}); {_REMEDY}", error.lineno) from error
    except (RecursionError, ValueError) as error:
        raise FileError(path, f"is not a profile: it is nested too deeply or has a huge number; {_REMEDY}") from error
    if not isinstance(document, dict) or "schema" not in document:
        raise FileError(path, f"is JSON, but not a profile; {_REMEDY}")
    root = _Field(document, path, "")
    if (schema := root["schema"].integer(1)) > SCHEMA:
        raise FileError(path, f"has schema {schema}, and this netfit reads up to {SCHEMA}; upgrade netfit")
    return Profile(
        card=root["card"].text(),
        memory=root["memory_bytes"].integer(1),
        compute_capability=root["compute_capability"].pair(0),
        software={name: root["software"][name].text() for name in root["software"].names()},
        context=Context(*(root["context_bytes"][stage].integer() for stage in Context._fields)),
        cublas_workspace=root["cublas_workspace_bytes"].integer(),
        workspaces=tuple(map(_workspace, root["workspaces"].items(MOST_WORKSPACES))),
        checks=tuple(map(_check, root["checks"].items(MOST_WORKSPACES))),
        note=root["note"].text(),
    )


def _workspace(entry: _Field) -> MeasuredWorkspace:
    def count(name: str) -> int:
        return entry[name].integer(1, limits.DIMENSION)

    conv = Convolution(
        batch=count("batch"),
        channels=count("channels"),
        height=count("height"),
        width=count("width"),
        filters=count("filters"),
        kernel=entry["kernel"].pair(1),
        stride=entry["stride"].pair(1),
        padding=entry["padding"].pair(0),
        dilation=entry["dilation"].pair(1),
        groups=count("groups"),
        element_size=entry["element_size"].integer(1, 8),
        tensor_cores=entry["tensor_cores"].flag(),
    )
    if entry["direction"].text() not in tuple(Direction):
        entry["direction"].refuse(f"one of {', '.join(Direction)}")
    return MeasuredWorkspace(conv, Direction(entry["direction"].text()), entry["bytes"].integer())


def _check(entry: _Field) -> Check:
    return Check(entry["name"].text(), *(entry[name].integer() for name in Check._fields[1:]))


def _listed(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}


@dataclass(frozen=True, slots=True)
class _Field:
    """A JSON value that knows its place, for messages."""

    value: object
    path: Path
    place: str

    def __getitem__(self, name: str) -> _Field:
        if not isinstance(self.value, dict):
            self.refuse("an object")
        place = f"{self.place}.{name}".lstrip(".")
        if name not in self.value:
            raise FileError(self.path, f"is not a whole profile: {place} is missing; {_REMEDY}")
        return _Field(self.value[name], self.path, place)

    def names(self) -> list[str]:
        return list(self.value) if isinstance(self.value, dict) and len(self.value) <= 100 else self.refuse("versions")

    def items(self, most: int) -> list[_Field]:
        if not isinstance(self.value, list) or len(self.value) > most:
            self.refuse(f"a list of at most {most:,}")
        return [_Field(item, self.path, f"{self.place}[{index}]") for index, item in enumerate(self.value)]

    def pair(self, least: int) -> tuple[int, int]:
        if not isinstance(self.value, list) or len(self.value) != 2:
            self.refuse("a list of two numbers")
        first, second = (item.integer(least, limits.DIMENSION) for item in self.items(2))
        return first, second

    def integer(self, least: int = 0, most: int = limits.SIZE_BYTES) -> int:
        number = int(self.value) if isinstance(self.value, float) and self.value.is_integer() else self.value
        if type(number) is not int or not least <= number <= most:
            self.refuse(f"a whole number from {least} to {most:,}")
        return number

    def text(self) -> str:
        return self.value if isinstance(self.value, str) else self.refuse("text")

    def flag(self) -> bool:
        return self.value if isinstance(self.value, bool) else self.refuse("true or false")

    def refuse(self, wanted: str) -> NoReturn:
        raise FileError(self.path, f"{self.place[:80]} must be {wanted}; correct it, or run `netfit calibrate` again")
