"""The values that a user names for `--vary` or `--sweep`: 'batch=1..256', 'batch=1,2,4,8'."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from netfit.errors import SettingError
from netfit.runtimes import Knob, Scale
from netfit.shapes import parse_count
from netfit.units import format_value

FORMS = "write it like batch=1..64, batch=1,2,4,8 or input=320..608"


@dataclass(frozen=True)
class ValueRange:
    """Whole numbers, which stand for a setting's values; a shape goes by its longest side."""

    flag: str
    """What to call it in a message."""
    spans: Sequence[tuple[int, int]]
    """Each from its first number to its last, rising."""

    @classmethod
    def parse(cls, text: str, flag: str, least: int = 1) -> ValueRange:
        """From 'LOW..HIGH', or numbers between commas."""
        if not re.fullmatch(r"\d+\s*\.\.\s*\d+|\d+(\s*,\s*\d+)*", text):
            raise SettingError(f"{flag}: {text!r} is not a range or a list; {FORMS}")
        numbers = sorted({parse_count(number, flag, least) for number in re.findall(r"\d+", text)})
        return cls(flag, [(numbers[0], numbers[-1])] if ".." in text else [(number, number) for number in numbers])

    def of_scale(self, scale: Scale) -> Scale:
        """The scale with only its legal values in this range."""
        self._check_numeric(scale.name, scale.values[:1])
        falls = magnitude(scale.values[0]) > magnitude(scale.values[-1])
        rising = scale.values[::-1] if falls else scale.values
        found = []
        for low, high in self.spans:
            first = bisect.bisect_left(rising, low, key=magnitude)
            found.append(rising[first : bisect.bisect_right(rising, high, key=magnitude)])
            if not found[-1]:
                nearest = " or ".join(map(format_value, rising[max(first - 1, 0) : first + 1]))
                named = low if low == high else f"{low}..{high}"
                raise SettingError(f"{self.flag}: {named} gives no legal {scale.name} here; the nearest is {nearest}")
        values = found[0] if len(found) == 1 else [value for span in found for value in span]
        return replace(scale, values=values[::-1] if falls else values)

    def of_knob(self, knob: Knob) -> Knob:
        """The knob with only its steps in this range, each as harmful as it was."""
        self._check_numeric(knob.name, [step.value for step in knob.steps])
        steps = [
            replace(step, size=place if step.size is None else step.size)
            for place, step in enumerate(knob.steps, 1)
            if any(low <= magnitude(step.value) <= high for low, high in self.spans)
        ]
        return replace(knob, steps=steps)

    def _check_numeric(self, name: str, values: Sequence[Any]) -> None:
        if not all(isinstance(value, int | tuple) for value in values):
            raise SettingError(f"{self.flag}: {name} is not a number, so it takes no range; write {name} alone")


def parse_vary(given: object) -> dict[str, ValueRange | None]:
    """Each name to vary, with its range if it has one. `given` is None, a list, or text with commas."""
    items = () if given is None else given if isinstance(given, list | tuple) else [given]
    parts = (part.partition("=") for item in items for part in re.split(r",(?!\s*\d)", str(item)) if part.strip())
    return {name.strip(): ValueRange.parse(text.strip(), "vary", 0) if equals else None for name, equals, text in parts}


def magnitude(value: Any) -> int:
    """A number, or the longest side of a shape."""
    return int(max(value[-2:]) if isinstance(value, tuple) else value)
