"""A model as read from its source, and what may be asked of its lowering to ONNX."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Generic, Literal, TypeAlias, TypeVar

from netfit.shapes import InputSpec

Mode: TypeAlias = Literal["infer", "train", "generate"]

Network_co = TypeVar("Network_co", covariant=True)


@dataclass(frozen=True, eq=False)
class Model(Generic[Network_co]):
    """A network that has been read or built, ready to be estimated under any settings."""

    name: str
    format: str
    network: Network_co
    """The format's own description, without weights."""
    path: Path | None = None
    """None for a model that is built in or held in memory."""
    warnings: tuple[str, ...] = ()
    default_mode: Mode = "infer"
    """What the source is for, where it says: a solver file is for training."""


class Weights(Enum):
    """Where weights come from when no file is named."""

    OWN = "own"
    """Inside the model's file, or beside it under the same stem. Refused if there are none."""
    RANDOM = "random"
    """Seeded values scaled so that outputs stay finite, each made only when it is read."""


@dataclass(frozen=True)
class Lowering:
    weights: Path | Weights = Weights.OWN
    input: InputSpec | None = None
    decode: bool = False
    """Give boxes and scores in place of a detector's raw heads."""
