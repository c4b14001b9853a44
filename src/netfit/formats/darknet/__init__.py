"""Darknet's .cfg and .weights files. Citations are to src/ in AlexeyAB/darknet at 59596d7."""

from __future__ import annotations

import contextlib
from pathlib import Path

from netfit.errors import NetfitError
from netfit.formats.darknet.network import Network
from netfit.formats.darknet.reader import read_network
from netfit.formats.darknet.shapes import infer_shapes, input_dims
from netfit.formats.model import Model
from netfit.text import TextFile, read_text

__all__ = ["Network", "from_text", "read"]


def read(path: Path) -> Model[Network]:
    return from_text(read_text(path), path.name, path)


def from_text(source: TextFile, name: str, path: Path | None = None) -> Model[Network]:
    network, warnings = read_network(source)
    with contextlib.suppress(NetfitError):  # another input size may suit it
        warnings += infer_shapes(network, input_dims(network, None)).faults.values()
    return Model(name, "darknet", network, path, tuple(warnings))
