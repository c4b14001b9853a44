"""Model formats. Each is a package with `read(path)` and, in its `lower` module, `lower(model, request)`."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netfit.errors import SettingError
from netfit.formats.detect import detect
from netfit.formats.model import Lowering, Mode, Model, Weights

if TYPE_CHECKING:
    import onnx_ir

__all__ = ["Lowering", "Mode", "Model", "Weights", "read", "to_onnx"]

_PACKAGES = {"darknet": "darknet", "caffe": "caffe", "leela-zero": "leela", "cntk": "cntk", "onnx": "onnx"}


def read(path: Path) -> Model[Any]:
    """Read a model file of any format, leaving its weights on disk."""
    model: Model[Any] = importlib.import_module(f"{__name__}.{_PACKAGES[detect(path)]}").read(path)
    return model


def to_onnx(model: Model[Any], request: Lowering) -> onnx_ir.Model:
    """The model as an ONNX graph with a free batch, whose weights are read or made only when asked for."""
    if model.format not in _PACKAGES:
        raise SettingError(
            f"{model.name}: netfit does not convert PyTorch models; use torch.onnx.export, then pass that"
        )
    lower = importlib.import_module(f"{__name__}.{_PACKAGES[model.format]}.lower").lower
    lowered: onnx_ir.Model = lower(model, request)
    return lowered
