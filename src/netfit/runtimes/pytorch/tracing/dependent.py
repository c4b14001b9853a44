"""Operators whose result depends on values that a trace does not have: assumed as the options say, or refused."""

from __future__ import annotations

import contextlib
import math
import os
import traceback
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from netfit.errors import SettingError
from netfit.formats.pytorch.weightless import HOST, META
from netfit.runtimes.pytorch.tracing.values import Values

SELECTIONS = frozenset(
    {"nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "bincount", "repeat_interleave", "nms"}
)
"""The size of their output is a share of their input's."""

READS = frozenset({"_local_scalar_dense", "equal", "allclose"})
"""They hand a value to Python."""

_PYTORCHS_OWN_TESTS = {
    "Distribution.__init__": True,
    "Distribution._validate_sample": True,
    "_detect_is_causal_mask": False,
}
"""What functions of PyTorch's are told: that arguments are valid, and that a mask must be kept."""

_NOT_THE_MODELS = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[3]}{os.sep}",
    contextlib.__file__,
)


class Assumptions:
    def __init__(self, selected: float | None, item: float | None) -> None:
        self.selected, self.item = selected, item
        self.made: dict[str, None] = {}
        """A sentence for each assumption that was used."""

    def read(self, tensor: Tensor, what: str, layer: str | None) -> Tensor:
        """Values for Python to read. Outside the model they are for a log, such as `loss.item()`, so any will do."""
        for frame, _ in traceback.walk_stack(None):
            if (answer := _PYTORCHS_OWN_TESTS.get(frame.f_code.co_qualname)) is not None:
                return torch.tensor(answer, device=HOST).expand(tensor.shape)
        if layer is not None and self.item is None:
            raise SettingError(
                f"{_place(layer)} reads a tensor's value ({what}), which depends on the data. If it follows from the "
                "inputs alone, pass real ones as the option `example`; or say what is read, with --set item=1 "
                "(0 is false)"
            )
        if layer is not None:
            self.made[f"Each value that the model reads from a tensor is taken to be {self.item:g}."] = None
        value = 1.0 if self.item is None else self.item
        return torch.tensor(value, device=HOST).to(tensor.dtype).expand(tensor.shape)

    def count(self, most: int, what: str, layer: str | None) -> int:
        """How many of `most` elements a selection keeps."""
        if self.selected is None:
            raise SettingError(
                f"{_place(layer or 'the step')} calls {what}, whose output size depends on the data. If it follows "
                "from the inputs alone, pass real ones as the option `example`; or give the share of elements that "
                "it keeps, with --set selected=1 for the most"
            )
        self.made[f"{what} is taken to keep {self.selected:.0%} of its elements."] = None
        return math.ceil(self.selected * most)

    def selection(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], layer: str | None) -> Any:
        """Meta outputs for one of `SELECTIONS`."""
        source = args[0]
        if name == "repeat_interleave" and kwargs.get("output_size") is not None:
            return _indices(kwargs["output_size"])
        if name == "masked_select":
            source = torch.where(args[1], source, source)
        if name == "unique_dim":
            shape = list(source.shape)
            shape[args[1]] = self.count(shape[args[1]], "unique", layer)
            return source.new_empty(shape), _indices(source.shape[args[1]]), _indices(shape[args[1]])
        kept = self.count(len(source) if name == "nms" else source.numel(), name.strip("_2"), layer)
        if name == "nonzero":
            return _indices(kept, source.dim())
        if "unique" in name:
            return source.new_empty(kept), _indices(*source.shape), _indices(kept)
        if name == "bincount":
            return _indices(max(kept, args[2] if len(args) > 2 else 0))
        return source.new_empty(kept) if name == "masked_select" else _indices(kept)

    def without_masks(self, indices: Sequence[Any], values: Values, layer: str | None) -> list[Tensor | None]:
        """The indices of `tensor[...]`, with each mask turned into the positions that it selects."""
        plain: list[Tensor | None] = []
        for index in indices:
            if not is_mask(index):
                plain.append(index)
            elif values.knows(index):
                plain += [_indices(int(values.of(index).count_nonzero()))] * index.dim()
            else:
                plain += [_indices(self.count(index.numel(), "indexing by a mask", layer))] * index.dim()
        return plain


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _indices(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.long, device=META)


def model_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of some frames that is in the model's own code, as `file:line`."""
    own = (each for each in frames if not each[0].f_code.co_filename.startswith(_NOT_THE_MODELS))
    return next((f"{Path(frame.f_code.co_filename).name}:{line}" for frame, line in own), None)


def _place(layer: str) -> str:
    line = model_line(traceback.walk_stack(None))
    return f"{line}: {layer}" if line else layer
