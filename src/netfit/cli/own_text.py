"""The one case in which a command may replace a file that it reads."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from netfit.formats.detect import detect
from netfit.input_guard import guarding_inputs, identify

_EDITED_FORMATS = ("darknet", "caffe")


def editing_own_text(model: str | None, target: Path | None) -> AbstractContextManager[None]:
    """A block in which `fit --write` may replace MODEL, if `target` is MODEL and that is a cfg or a prototxt."""
    in_place = model and target and target.is_file() and identify(target) == identify(os.path.expanduser(model))
    return guarding_inputs() if in_place and target and detect(target) in _EDITED_FORMATS else nullcontext()
