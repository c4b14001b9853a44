"""A calibration profile: what was measured on one card, and its file (schemas/profile.json)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from netfit.devices.convolution import Convolution, Direction
from netfit.documents import read_document

SCHEMA = 1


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
    """What `netfit calibrate` measured on one card. Sizes are in bytes."""

    card: str
    memory: int
    compute_capability: tuple[int, int]
    software: Mapping[str, str]
    context: Context
    cublas_workspace: int
    workspaces: tuple[MeasuredWorkspace, ...]
    checks: tuple[Check, ...] = ()
    note: str = ""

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
                {"direction": direction.value, **_pairs_as(list, conv._asdict()), "bytes": size}
                for conv, direction, size in self.workspaces
            ],
        }


def read_profile(path: Path) -> Profile:
    saved = read_document(path, "profile", "netfit calibrate")
    return Profile(
        card=saved["card"],
        memory=saved["memory_bytes"],
        compute_capability=tuple(saved["compute_capability"]),
        software=saved["software"],
        context=Context(*map(saved["context_bytes"].get, Context._fields)),
        cublas_workspace=saved["cublas_workspace_bytes"],
        workspaces=tuple(map(_workspace, saved["workspaces"])),
        checks=tuple(Check(*map(check.get, Check._fields)) for check in saved["checks"]),
        note=saved["note"],
    )


def _workspace(saved: Mapping[str, Any]) -> MeasuredWorkspace:
    conv = Convolution(*map(_pairs_as(tuple, saved).__getitem__, Convolution._fields))
    return MeasuredWorkspace(conv, Direction(saved["direction"]), saved["bytes"])


def _pairs_as(kind: type, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: kind(value) if isinstance(value, tuple | list) else value for name, value in fields.items()}
