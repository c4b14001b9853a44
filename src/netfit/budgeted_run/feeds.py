"""What a caller feeds a session, checked against what the model declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from netfit.errors import SettingError, suggestion
from netfit.formats.onnx.inputs import Inputs
from netfit.formats.onnx.weights import Array
from netfit.units import format_names


def tensor_inputs(graph: ir.Graph) -> Inputs:
    """The inputs that have a shape to plan for: not sequences, and not optionals."""
    inputs = Inputs(graph)
    for value in graph.inputs:
        if isinstance(value.type, ir.SequenceType | ir.OptionalType):
            inputs.declared.pop(str(value.name), None)
    return inputs


def checked_feeds(graph: ir.Graph, given: Mapping[str, Any]) -> dict[str, Any]:
    """An array for each tensor, a list of arrays for each sequence, and None for an optional that is left out."""
    types = {str(value.name): value.type for value in graph.inputs if not value.is_initializer()}
    if not isinstance(given, Mapping):
        raise SettingError(f"run: pass a mapping from names to arrays; the model takes {format_names(types)}")
    for name in given.keys() - types.keys():
        raise SettingError(f"run: the model has no input {name!r}. {suggestion(str(name), types)}")
    if missing := [name for name, kind in types.items() if name not in given and not isinstance(kind, ir.OptionalType)]:
        raise SettingError(f"run: {format_names(missing)} must be given too")
    return {name: _checked(name, given.get(name), kind) for name, kind in types.items()}


def _checked(name: str, value: Any, kind: ir.TypeProtocol | None) -> Any:
    if isinstance(kind, ir.OptionalType):
        return None if value is None else _checked(name, value, kind.elem_type)
    if isinstance(kind, ir.SequenceType):
        if not isinstance(value, list | tuple):
            raise SettingError(f"run: {name} is a sequence; pass a list of arrays")
        return [_checked(name, each, kind.elem_type) for each in value]
    return _array(name, value, ((kind and kind.dtype) or ir.DataType.FLOAT).numpy())


def _array(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Numbers of another type are converted as they are copied in, so the caller's array is never copied whole."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SettingError(f"run: {name} is not an array ({error}); pass a NumPy array") from error
    if not (array.dtype.kind in "OSU" if dtype.hasobject else np.can_cast(array.dtype, dtype, "same_kind")):
        raise SettingError(f"run: {name} holds {array.dtype}, and the model takes {dtype}; convert it")
    return array
