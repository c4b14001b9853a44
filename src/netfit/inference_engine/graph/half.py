"""Models in float16 are computed in float32, as ONNX Runtime does on a CPU."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from netfit.formats.onnx.weights import Weight
from netfit.inference_engine.graph.operators import Elementwise, same_slices
from netfit.inference_engine.graph.tensors import FLOAT, Tensor

HALF = np.dtype(np.float16)


def widened(tensor: Tensor) -> Tensor:
    """In float32 if it is in float16."""
    return _converted(tensor, FLOAT) if tensor.dtype == HALF else tensor


def narrowed(tensor: Tensor) -> Tensor:
    """A widened tensor as the model declares it, and in ONNX's order."""
    return replace(_converted(tensor, HALF), name=f"{tensor.name}/half", is_image=False)


def conversion(source: Tensor, target: Tensor) -> Elementwise:
    """The operator that copies one into the other."""
    return Elementwise(source.name, "Cast", (source,), (target,), cuts=same_slices(source, 1), function="Copy")


def _converted(tensor: Tensor, dtype: np.dtype[np.floating]) -> Tensor:
    stored = source = tensor.source
    if isinstance(stored, Weight):
        elements, kind = stored.elements, ir.DataType.from_numpy(dtype)
        source = Weight(
            stored.dims, lambda start, stop: elements(start, stop).astype(dtype), kind, streams=stored.streams
        )
    elif stored is not None:
        source = ir.Tensor(stored.numpy().astype(dtype))
    return replace(tensor, dtype=dtype, source=source)
