"""The tensors of an ONNX file: checked against their declared sizes, and left where they are if large."""

from __future__ import annotations

import math
import os
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from netfit import limits
from netfit.errors import FileError
from netfit.formats.detect import refuse_wrong_weights
from netfit.formats.onnx.skeleton import ENCODED_AT, INLINE_BYTES, RAW_AT
from netfit.formats.onnx.weights import Array, WeightFile, computed

EXTERNAL = "external"
"""The key in a tensor's `meta` that is true if its values lie in a file beside the model."""

_BYTE = np.dtype(np.uint8)


class TensorReader:
    def __init__(self, file: WeightFile) -> None:
        self._file = file
        self._beside: dict[str, WeightFile] = {}

    def read(self, proto: onnx.TensorProto) -> ir.TensorProtocol:
        dtype, shape = self._declared(proto)
        entries = {entry.key: entry.value for entry in proto.external_data}
        tensor: ir.TensorProtocol
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            file = self._external_file(proto, entries.get("location", ""))
            start = self._number(proto, entries.get("offset", "0"))
            end = start + (self._number(proto, entries.get("length", "0")) or byte_size(dtype, shape))
            tensor = self._region(proto, file, start, end)
            tensor.meta[EXTERNAL] = True
        elif RAW_AT in entries:
            tensor = self._region(proto, self._file, *self._span(proto, entries[RAW_AT]))
        elif ENCODED_AT in entries:
            start, end = self._span(proto, entries[ENCODED_AT])
            tensor = computed(shape, lambda: self._decode(self._file.read(start, end - start, _BYTE)), dtype=dtype)
        else:
            tensor = ir.Tensor(self._values(proto), dtype) if dtype != ir.DataType.STRING else ir.tensor(proto)
        tensor.name = proto.name
        return tensor

    def _declared(self, proto: onnx.TensorProto) -> tuple[ir.DataType, tuple[int, ...]]:
        if not proto.data_type or proto.data_type not in set(ir.DataType):
            raise self._damaged(proto, f"has the unknown element type {proto.data_type}")
        shape = tuple(proto.dims)
        if len(shape) > limits.RANK:
            raise self._damaged(proto, f"has {len(shape)} axes, past the limit of {limits.RANK}")
        possible = all(0 <= size <= limits.DIMENSION for size in shape)
        if not possible or math.prod(size or 1 for size in shape) > limits.SIZE_BYTES >> 4:
            raise self._damaged(proto, "has an impossible shape")
        return ir.DataType(proto.data_type), shape

    def _region(self, proto: onnx.TensorProto, file: WeightFile, start: int, end: int) -> ir.TensorProtocol:
        dtype, shape = ir.DataType(proto.data_type), tuple(proto.dims)
        if dtype == ir.DataType.STRING or end - start != byte_size(dtype, shape):
            raise self._damaged(proto, f"holds {end - start:,} bytes, which do not match its shape")
        if end > file.size:
            refuse_wrong_weights(file.path)
            raise FileError(file.path, f"is cut short: it ends before the tensor {proto.name!r}; download it again")
        if dtype.bitwidth % 8 == 0:
            weight = file.region(start, shape, dtype)
        else:
            packed = file.region(start, (end - start,), ir.DataType.UINT8)
            weight = computed(shape, lambda raw: ir.PackedTensor(raw, dtype, shape=shape).numpy(), packed, dtype=dtype)
        return weight if end - start > INLINE_BYTES else ir.Tensor(weight.numpy(), weight.dtype)

    def _decode(self, message: Array) -> Array:
        try:
            return self._values(onnx.TensorProto.FromString(message.tobytes()))
        except DecodeError:
            raise FileError(self._file.path, "has a damaged tensor; download or export it again") from None

    def _values(self, proto: onnx.TensorProto) -> Array:
        try:
            return ir.serde.TensorProtoTensor(proto).numpy().reshape(tuple(proto.dims))
        except (ValueError, TypeError, AssertionError):
            raise self._damaged(proto, "holds values that do not match its shape and type") from None

    def _external_file(self, proto: onnx.TensorProto, location: str) -> WeightFile:
        if location in self._beside:
            return self._beside[location]
        model, where = self._file.path, f"keeps the tensor {proto.name!r} in {location!r}"
        if not isinstance(location, str) or not location or "\0" in location:
            raise self._damaged(proto, "is external but names no file")
        path = model.parent / location
        if os.path.islink(path) and not os.path.exists(path):
            raise FileError(model, f"{where}, a link to a file that does not exist; get that file")
        # A download cache links both files into one other folder, so the model's real folder serves too.
        folders = (os.path.realpath(model.parent), os.path.dirname(os.path.realpath(model)))
        inside = any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders)
        if PureWindowsPath(location).anchor or ".." in PureWindowsPath(location).parts or not inside:
            raise FileError(model, f"{where}, outside the model's folder; save the model again with its data beside it")
        if not os.path.isfile(path):
            raise FileError(model, f"{where}, which is missing; put that file beside the model")
        self._beside[location] = WeightFile(path)
        return self._beside[location]

    def _span(self, proto: onnx.TensorProto, text: str) -> tuple[int, int]:
        start, _, end = str(text).partition(":")
        span = self._number(proto, start), self._number(proto, end)
        if not span[0] <= span[1] <= self._file.size:
            raise self._damaged(proto, "lies outside the file")
        return span

    def _number(self, proto: onnx.TensorProto, text: str) -> int:
        if not (text.isascii() and text.isdigit() and len(text) < 20):
            raise self._damaged(proto, f"has {text!r:.40} for a position in its data")
        return int(text)

    def _damaged(self, proto: onnx.TensorProto, problem: str) -> FileError:
        return FileError(self._file.path, f"the tensor {proto.name!r} {problem}; download or export the model again")


def byte_size(dtype: ir.DataType, shape: tuple[int, ...]) -> int:
    """A string counts as the 32 bytes of its record in C++."""
    return -(-math.prod(shape) * (256 if dtype == ir.DataType.STRING else dtype.bitwidth) // 8)
