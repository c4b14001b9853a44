"""Lazy weights: a shape and a type until someone asks for the values, which are never kept."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from netfit.errors import FileError
from netfit.formats.model import Lowering, Model, Weights
from netfit.input_guard import note_input
from netfit.text import unreadable

Array: TypeAlias = NDArray[Any]

_PIECE_BYTES = 1 << 22
_RANDOM_BLOCK = 1 << 16


class Weight(ir.LazyTensor):
    """A tensor read or made afresh at each request, whole (`numpy`) or by its first axis (`rows`)."""

    def __init__(
        self,
        shape: Sequence[int],
        elements: Callable[[int, int], Array],
        dtype: ir.DataType = ir.DataType.FLOAT,
        *,
        streams: bool = True,
    ) -> None:
        """`elements(start, stop)` gives that range of the flattened values."""
        super().__init__(lambda: ir.Tensor(self.numpy(), dtype), dtype, ir.Shape(shape))
        self.dims = tuple(int(size) for size in shape)
        self.elements = elements
        self.streams = streams
        """True if a part costs only that part's memory; otherwise the whole is made and then cut."""

    def numpy(self) -> Array:
        return self.elements(0, math.prod(self.dims)).reshape(self.dims)

    def rows(self, start: int, stop: int) -> Array:
        """`numpy()[start:stop]`."""
        row, stop = math.prod(self.dims[1:]), min(stop, self.dims[0])
        return self.elements(start * row, stop * row).reshape(stop - start, *self.dims[1:])

    def reshaped(self, shape: Sequence[int]) -> Weight:
        """The same values in the same order under another shape."""
        if math.prod(shape) != math.prod(self.dims):
            raise ValueError(f"cannot reshape {self.dims} to {shape}")
        return Weight(shape, self.elements, self.dtype, streams=self.streams)

    def pieces(self) -> Iterator[bytes]:
        """The bytes that ONNX stores, a few MiB at a time where the weight streams."""
        count = math.prod(self.dims)
        step = _PIECE_BYTES // math.ceil(self.dtype.itemsize) if self.streams else max(count, 1)
        for start in range(0, count, step):
            yield ir.Tensor(self.elements(start, min(start + step, count)), self.dtype).tobytes()


class WeightFile:
    """A file as it was when first seen. Reading it is refused once it has been cut short or replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from error
        note_input(path)
        self.size = status.st_size
        self._identity = _identity(status)

    def read(self, offset: int, count: int, stored: np.dtype[Any]) -> Array:
        """`count` values of the type `stored`, from the byte `offset` on."""
        values = np.empty(count, stored)
        try:
            with self._absolute.open("rb") as file:
                file.seek(offset)
                whole = file.readinto(values.view(np.uint8).data) == values.nbytes
                same = _identity(os.fstat(file.fileno())) == self._identity
        except OSError as error:
            raise unreadable(self.path, error) from error
        if not (whole and same):
            raise FileError(self.path, "was cut short or replaced after it was opened; open the model again")
        return values

    def region(
        self, offset: int, shape: Sequence[int], dtype: ir.DataType = ir.DataType.FLOAT, *, stored: str | None = None
    ) -> Weight:
        """The tensor at the byte `offset`. `stored` is its NumPy type on disk, such as '<f8', if not `dtype`."""
        wanted = dtype.numpy()
        on_disk = np.dtype(stored or wanted)

        def elements(start: int, stop: int) -> Array:
            return self.read(offset + start * on_disk.itemsize, stop - start, on_disk).astype(wanted, copy=False)

        return Weight(shape, elements, dtype)


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


class HasValues(Protocol):
    def numpy(self) -> Array: ...


def computed(
    shape: Sequence[int], function: Callable[..., Array], *sources: HasValues, dtype: ir.DataType = ir.DataType.FLOAT
) -> Weight:
    """`function(*values of sources)`, which must hold as many values as `shape`. It may have no sources."""

    def elements(start: int, stop: int) -> Array:
        with np.errstate(all="ignore"):
            values = np.asarray(function(*(source.numpy() for source in sources)), dtype.numpy(), order="C")
        return values.reshape(math.prod(shape))[start:stop]

    return Weight(shape, elements, dtype, streams=False)


class Role(Enum):
    """What a random weight is for. Each value is the centre and half-width of a uniform distribution."""

    KERNEL = (0.0, math.sqrt(3))
    """Divided by the root of the fan-in, so that a layer keeps the variance of its input."""
    BIAS = (0.0, 0.1)
    MEAN = (0.0, 0.05)
    SCALE = (1.0, 0.1)
    VARIANCE = (1.0, 0.2)
    SLOPE = (0.2, 0.1)


def random(shape: Sequence[int], role: Role, seed: str, *, fan_in: int | None = None, gain: float = 1.0) -> Weight:
    """Values that depend on `seed` (a weight's name will do). The default fan-in is all axes but the first."""
    centre, width = role.value
    if role is Role.KERNEL:
        width /= math.sqrt(max(math.prod(shape[1:]) if fan_in is None else fan_in, 1))
    key = zlib.crc32(seed.encode("utf-8", "replace"))

    def elements(start: int, stop: int) -> Array:
        # Each block has a generator of its own, so that a part equals the same part of the whole.
        first = start - start % _RANDOM_BLOCK
        values = np.empty(stop - first, np.float32)
        for block in range(first, stop, _RANDOM_BLOCK):
            part = values[block - first : block - first + _RANDOM_BLOCK]
            np.random.default_rng((key, block)).random(out=part, dtype=np.float32)
        values *= 2 * width * gain
        values += (centre - width) * gain
        return values[start - first :]

    return Weight(shape, elements)


def find_weights(model: Model[Any], request: Lowering, suffix: str) -> Path | None:
    """The weights file to use: the one named, or the model's stem with `suffix`. None means random weights."""
    if request.weights is Weights.RANDOM:
        return None
    if isinstance(request.weights, Path):
        if not os.path.isfile(request.weights):
            raise FileError(request.weights, f"no such file; give the path of the network's {suffix} file")
        return request.weights
    way_out = "name the file with --weights, or use --random-weights for an experiment"
    if model.path is None:
        raise FileError(model.name, f"comes without weights; {way_out}")
    wanted = Path(model.path.stem if model.path.suffix.lower() == ".gz" else model.path.name).with_suffix(suffix).name
    try:
        names = [name for name in (wanted, *sorted(os.listdir(model.path.parent))) if name.lower() == wanted.lower()]
    except OSError:
        names = [wanted]
    for name in names:
        if os.path.isfile(model.path.parent / name):
            return model.path.parent / name
    raise FileError(model.path, f"has no {wanted} beside it; {way_out}")
