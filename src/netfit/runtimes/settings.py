"""How a model is run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from netfit.devices import Device
from netfit.formats import Mode
from netfit.shapes import InputSpec

PRECISIONS = ("fp32", "fp16", "bf16", "amp", "auto")
KEYWORDS = ("batch", "input", "precision", "optimizer")
"""The settings that are keywords of their own; every other name is one of the runtime's options."""

Options_co = TypeVar("Options_co", covariant=True)


@dataclass(frozen=True)
class Settings(Generic[Options_co]):
    """None, here or in an option, means the model's or the runtime's default, until `Runtime.resolve` fills it in."""

    device: Device
    options: Options_co
    mode: Mode = "infer"
    batch: int | None = None
    input: InputSpec | None = None
    precision: str | None = None
    optimizer: str | None = None
    budget: int | None = None
    """Bytes that the process may use, if known: the user's budget, or what the card has left."""

    @property
    def training(self) -> bool:
        return self.mode == "train"

    def changed(self, changes: Mapping[str, Any]) -> Settings[Options_co]:
        """A copy with keywords and options replaced, each by its name."""
        keywords = {name: value for name, value in changes.items() if name in KEYWORDS}
        options = {name: value for name, value in changes.items() if name not in KEYWORDS}
        present: Any = self.options
        return replace(self, **keywords, options=present.changed(options))
