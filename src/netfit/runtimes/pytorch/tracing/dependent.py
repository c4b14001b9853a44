"""Values that a program reads, and selections whose size follows from values. What is not exact is listed."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netfit.formats.pytorch.weightless import HOST, META, map_tensors
from netfit.runtimes.pytorch.tracing.sites import model_line
from netfit.runtimes.pytorch.tracing.values import Values
from netfit.units import format_names

_PYTORCHS_OWN_TESTS = {
    "Distribution.__init__": True,
    "Distribution._validate_sample": True,
    "_detect_is_causal_mask": False,
    "_no_grad_trunc_normal_": False,
}
"""What functions of PyTorch's are told: arguments are valid, a mask must be kept, no number need be drawn again."""

_TRUE = "A test that depends on the data is taken to be true, at {}."
_FALSE = "A test that depends on the data is taken to be false, at {}."
_NUMBER = "A value that depends on the data is made up, at {}. Other values could send the program another way."
_SELECTED = "How many elements are selected follows from made-up scores, at {}. Real data may keep more or fewer."
_ALL = "A selection that depends on the data is taken to keep every element, at {}."

_LINES_NAMED = 4


class Assumptions:
    """`selected` and `item` are the user's own answers, which take the place of made-up values."""

    def __init__(self, values: Values, selected: float | None = None, item: float | None = None) -> None:
        self.values, self.selected, self.item = values, selected, item
        self.is_listed: Callable[[], bool] = lambda: True
        """Whether what is assumed now is worth telling."""
        self._lines: dict[str, dict[str, None]] = {}

    def sentences(self) -> list[str]:
        return [sentence.format(format_names(lines, _LINES_NAMED)) for sentence, lines in self._lines.items()]

    def note(self, sentence: str) -> None:
        """`{}` in the sentence stands for the lines at which it was assumed."""
        if self.is_listed():
            self._lines.setdefault(sentence, {})[model_line(traceback.walk_stack(None)) or "the step"] = None

    def read(self, tensor: Tensor, *, steers: bool) -> Tensor:
        """Real values for Python to read. `steers` says that even a float may be more than a figure for a log."""
        if self.values.is_exact(tensor):
            return self.values.of(tensor)
        for frame, _ in traceback.walk_stack(None):
            if (answer := _PYTORCHS_OWN_TESTS.get(frame.f_code.co_qualname)) is not None:
                return torch.tensor(answer, device=HOST).expand(tensor.shape)
        if self.item is not None:
            self.note(f"Each value that the model reads from a tensor is taken to be {self.item:g}.")
            return torch.tensor(self.item, device=HOST).to(tensor.dtype).expand(tensor.shape)
        found = self.values.of(tensor)
        if tensor.dtype == torch.bool and tensor.numel() == 1:
            self.note(_TRUE if found else _FALSE)
        elif steers or not tensor.is_floating_point():
            self.note(_NUMBER)
        return found

    def compare(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """`equal` or `allclose`. Tensors whose values are made up are equal only if they are the same memory."""
        left, right = args[:2]
        if all(map(self.values.is_exact, (left, right))):
            return bool(func(*map_tensors(self.values.of, args), **kwargs))
        entry = self.values.ledger.entry
        answer = left.shape == right.shape and (entry(left) is entry(right) if self.item is None else bool(self.item))
        self.note(_TRUE if answer else _FALSE)
        return bool(answer)

    def select(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """A selection's outputs, real if they could be worked out and else meta, and whether they are exact."""
        deciding = [args[1]] if name == "masked_select" else [each for each in args if isinstance(each, Tensor)]
        is_exact = all(map(self.values.is_exact, deciding))
        if name == "repeat_interleave" and not is_exact and kwargs.get("output_size") is not None:
            return _indices(kwargs["output_size"]), False
        if not is_exact and self.selected is not None:
            self.note(f"{name.strip('_2')} is taken to keep {self.selected:.0%} of its elements.")
            return _share_of(name, args, self.selected), False
        if not all(map(self.values.can_give, deciding)):
            self.note(_ALL)
            return _share_of(name, args, 1), False
        if not is_exact:
            self.note(_SELECTED)
        if name == "masked_select" and not self.values.is_exact(args[0]):
            mask = self.values.of(args[1]).expand(np.broadcast_shapes(args[0].shape, args[1].shape))
            return torch.empty(int(mask.count_nonzero()), dtype=args[0].dtype, device=META), False
        real = map_tensors(self.values.of, args)
        try:
            return func(*(map_tensors(Tensor.float, real) if name == "nms" else real), **kwargs), is_exact
        except RuntimeError:
            if is_exact:
                raise
            return _share_of(name, args, 1), False  # Made-up counts may be negative.


def _share_of(name: str, args: Sequence[Any], share: float) -> Any:
    """Meta outputs of a selection that keeps a share of its elements."""
    source = torch.empty_like(args[0], device=META)
    if name == "masked_select":
        source = source.expand(np.broadcast_shapes(source.shape, args[1].shape))
    if name == "unique_dim":
        shape = list(source.shape)
        shape[args[1]] = math.ceil(share * shape[args[1]])
        return source.new_empty(shape), _indices(source.shape[args[1]]), _indices(shape[args[1]])
    kept = math.ceil(share * (len(source) if name == "nms" else source.numel()))
    if name == "nonzero":
        return _indices(kept, source.dim())
    if "unique" in name:
        return source.new_empty(kept), _indices(*source.shape), _indices(kept)
    if name == "bincount":
        return _indices(max(kept, args[2] if len(args) > 2 else 0))
    return source.new_empty(kept) if name == "masked_select" else _indices(kept)


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _indices(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.long, device=META)
