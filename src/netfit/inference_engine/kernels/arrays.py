"""The two array libraries that kernels run on, and the little in which they differ."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from netfit.errors import require
from netfit.formats.onnx.weights import Array
from netfit.inference_engine.malloc import trim_heap
from netfit.shapes import Shape

Values: TypeAlias = Any
"""A NumPy array or a torch tensor."""


class NumpyArrays:
    xp: Any = np
    """Kernels keep to the functions that both libraries spell alike."""

    def allocate(self, size: int) -> Values:
        """Bytes mapped straight from the system, which gets them back at once; malloc might keep them."""
        private: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        try:
            pages = mmap.mmap(-1, max(size, 1), **private)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot map {size} bytes") from error
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        buffer = np.frombuffer(pages, np.uint8)
        buffer[:: mmap.PAGESIZE] = 0  # Claim every page now, so that the first run takes no more.
        return buffer

    def view(self, buffer: Values, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Values:
        return buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(self._type(dtype)).reshape(shape)

    def _type(self, dtype: np.dtype[Any]) -> Any:
        return dtype

    def from_host(self, array: Array) -> Values:
        return array

    def to_host(self, values: Values) -> Array:
        return np.asarray(values)

    def multiply_into(self, out: Values, left: Values, right: Values) -> None:
        """A matrix product."""
        np.matmul(left, right, out=out)

    def give_back(self) -> None:
        """Return to the system what has been freed."""
        trim_heap()

    def running(self, threads: int) -> contextlib.AbstractContextManager[object]:
        """The library's settings for the length of a run."""
        return contextlib.nullcontext()


class TorchArrays(NumpyArrays):
    """The tests run this on torch's CPU tensors. It has not been run on a GPU."""

    def __init__(self, device: str) -> None:
        self.xp = require("torch", "torch", "running on torch tensors")
        self._device = self.xp.device(device)

    def allocate(self, size: int) -> Values:
        if self._device.type == "cpu":
            return self.xp.from_numpy(super().allocate(size))
        return self.xp.empty(size, dtype=self.xp.uint8, device=self._device)

    def _type(self, dtype: np.dtype[Any]) -> Any:
        return self.xp.from_numpy(np.empty(0, dtype)).dtype

    def from_host(self, array: Array) -> Values:
        return self.xp.from_numpy(np.array(array, order="C")).to(self._device)

    def to_host(self, values: Values) -> Array:
        return np.asarray(values.cpu().numpy())

    def multiply_into(self, out: Values, left: Values, right: Values) -> None:
        """Torch cannot write a batched product into a band."""
        out[...] = left @ right

    def give_back(self) -> None:
        super().give_back()
        if self._device.type == "cuda":
            self.xp.cuda.empty_cache()

    @contextlib.contextmanager
    def running(self, threads: int) -> Iterator[None]:
        """cuDNN neither tries every algorithm, which takes unbounded workspace, nor rounds to TF32."""
        before = self.xp.get_num_threads()
        self.xp.set_num_threads(threads)
        try:
            with self.xp.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
                yield
        finally:
            self.xp.set_num_threads(before)


class Scratch:
    """Hands out one thread's share of the workspace, piece by piece."""

    def __init__(self, worker: Values) -> None:
        self._worker, self._used = worker, 0

    def take(self, *shape: int) -> Values:
        start, self._used = self._used, self._used + math.prod(shape)
        return self._worker[start : self._used].reshape(shape)
