"""Numbers in a Python layer's param_str, which is YAML, JSON or a Python dict. It is searched, never evaluated."""

from __future__ import annotations

import re

from netfit.formats.caffe.network import LayerSpec


def argument(layer: LayerSpec, name: str) -> int | None:
    """The positive whole number given for `name`, if there is one."""
    found = _pattern(name).search(layer.block("python_param").get("param_str", ""))
    return int(found[2]) if found else None


def with_argument(text: str, name: str, value: int) -> str:
    """A param_str with another number for `name`."""
    return _pattern(name).sub(rf"\g<1>{value}", text, count=1)


def _pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf"""(\b{name}["']?\s*+[:=]\s*+["']?)([1-9][0-9]{{0,8}})(?![\w.])""")
