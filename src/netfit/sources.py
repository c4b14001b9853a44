"""From whatever a user passes as the model to a `Model`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from netfit import formats, zoo
from netfit.errors import SettingError, require
from netfit.formats import Mode, Model
from netfit.formats.script import Script, as_model

_PYTORCH_SOURCE = re.compile(r"(torchvision|timm|hf):.*|([A-Za-z_][\w.]*|.+\.py):[A-Za-z_][\w.]*(\(.*)?", re.S)
"""A Windows path has a slash after its drive, so `m:factory` is a module. A file that exists wins over either."""


def load_model(source: object, mode: Mode = "infer", prefer: Sequence[str] = ()) -> Model[Any]:
    """Read a path, `zoo:NAME` or any of the PyTorch forms. `prefer` picks among a zoo name's formats."""
    if isinstance(source, Model):
        return source
    if isinstance(source, Script):
        return as_model(source)
    if isinstance(source, str) and source.startswith("zoo:"):
        return zoo.build(source.removeprefix("zoo:"), mode, prefer)
    if _is_pytorch(source):
        require("torch", "torch", "a PyTorch model")
        from netfit.formats import pytorch

        return pytorch.load(source)
    if isinstance(source, str | os.PathLike) and os.fspath(source):
        return formats.read(Path(os.path.expanduser(source)))
    given = repr(source) if isinstance(source, str) else f"an object of type {type(source).__name__}"
    raise SettingError(
        f"model: {given} is not a model; pass a path, zoo:NAME, torchvision:NAME, timm:NAME, hf:REPO, "
        "file.py:factory, package.module:factory or a torch.nn.Module"
    )


def _is_pytorch(source: object) -> bool:
    if isinstance(source, str):
        return bool(_PYTORCH_SOURCE.fullmatch(source)) and not os.path.exists(source)
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module)
