"""Tensor shapes, and the forms in which a user gives a network's input."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from netfit import limits
from netfit.errors import SettingError

Shape: TypeAlias = tuple[int, ...]

InputSpec: TypeAlias = Shape | Mapping[str, Shape]
"""`(H, W)`; a shape without the batch, such as `(3, H, W)` or `(tokens,)`; or `{name: full shape}`."""


def parse_count(value: object, what: str, least: int = 1) -> int:
    """A whole number from a number or text."""
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d{1,30}\s*", value, re.ASCII):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SettingError(f"{what}: {value!r} is not a whole number")
    if not least <= int(value) <= limits.DIMENSION:
        raise SettingError(f"{what}: {value} must be between {least} and {limits.DIMENSION}")
    return int(value)


def parse_shape(value: object, what: str = "input") -> Shape:
    """A shape from a sequence, a number, or text such as '3x224x224'."""
    if isinstance(value, str):
        parts: Iterable[object] = re.split(r"[xX\u00d7,*]", value.strip().strip("()[]").rstrip(","))
    else:
        parts = value if isinstance(value, Iterable) else [value]
    try:
        shape = tuple(parse_count(part, what) for part in parts)
    except SettingError:
        shape = ()
    if len(shape) > limits.RANK:
        raise SettingError(f"{what}: {len(shape)} axes are past the limit of {limits.RANK}; give fewer")
    if not shape:
        raise SettingError(
            f"{what}: {value!r} is not a shape; write it like 608x608 or 3x224x224, "
            f"with sizes from 1 to {limits.DIMENSION}"
        )
    return shape


def parse_input(value: object) -> InputSpec:
    """Check the `input` setting. In a mapping, `()` is a scalar input."""
    if isinstance(value, Mapping):
        return {
            str(name): () if isinstance(shape, tuple | list) and not shape else parse_shape(shape, f"input {name}")
            for name, shape in value.items()
        }
    return parse_shape(value)
