"""Reading a saved measurement back."""

from __future__ import annotations

import os
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from netfit.documents import read_document
from netfit.measure.result import Measurement

_field_types = cache(get_type_hints)


def load(path: str | os.PathLike[str]) -> Measurement:
    """A measurement from its JSON file. Keys that a later netfit adds are passed over."""
    measurement: Measurement = _built(Measurement, read_document(Path(path), "measurement", "netfit measure --output"))
    return measurement


def _built(kind: Any, value: Any) -> Any:
    """A valid JSON value as the annotation `kind` describes it. A field whose key is absent keeps its default."""
    if get_origin(kind) is UnionType and value is not None:
        return _built(get_args(kind)[0], value)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: _built(each, value[name]) for name, each in _field_types(kind).items() if name in value})
    return tuple(_built(get_args(kind)[0], item) for item in value) if get_origin(kind) is tuple else value
