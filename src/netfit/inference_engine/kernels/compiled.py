"""The operators that have a tuned loop, run through the C in loops/, if they were built at install."""

from __future__ import annotations

import ctypes
import importlib.util
from functools import cache
from typing import Any

from netfit.inference_engine.graph.operators import (
    Activation,
    Attention,
    ClampedRelu,
    Convolution,
    Epilogue,
    Normalize,
    Operator,
    Pointwise,
    Pool,
    Reduce,
    Softmax,
    Window,
    WithEpilogue,
)
from netfit.inference_engine.graph.tensors import FLOAT
from netfit.inference_engine.kernels.arrays import Values
from netfit.inference_engine.kernels.compiled_attention import AttentionJob, attention_job
from netfit.inference_engine.kernels.context import Context, Kernel, Operands, Task
from netfit.inference_engine.kernels.views import Band, View
from netfit.inference_engine.planning.request import Algorithm

_Count, _Pointer = ctypes.c_int64, ctypes.c_void_p

_KINDS = {
    Algorithm.WINOGRAD: 0,
    Algorithm.WINOGRAD_STORED: 0,
    Algorithm.IM2COL: 1,
    Algorithm.DIRECT: 2,
    Algorithm.PACKED: 3,
}
_DEPTHWISE, _MAXIMUM, _AVERAGE, _LAYER_NORM, _RMS_NORM, _SOFTMAX = range(4, 10)
_ACTIVATIONS, _ATTENTION = {"Gelu": 10, "GeluTanh": 11, "Swish": 12, "Sigmoid": 13}, 14
_MOST_SHARES = 16
_WINDOW_BLOCK = 1 << 14
"""Values of a pooled result in one thread's block."""

# How the BLAS builds that NumPy links name a CBLAS function, and whether their integers have 64 bits.
_BLAS_NAMES = (("scipy_cblas_{}64_", True), ("cblas_{}64_", True), ("scipy_cblas_{}", False), ("cblas_{}", False))


def _counts(names: str) -> list[tuple[str, Any]]:
    return [(name, _Count) for name in names.split()]


# These five mirror loops/loops.h and loops/workers.c.
class _Image(ctypes.Structure):
    _fields_ = (("data", _Pointer), *_counts("samples height width channels kept pitch"))


class _ClampedRelu(ctypes.Structure):
    _fields_ = (("slope", ctypes.c_float), ("low", ctypes.c_float), ("high", ctypes.c_float), ("used", ctypes.c_int32))


class _Epilogue(ctypes.Structure):
    _fields_ = (
        ("scale", _Pointer),
        ("bias", _Pointer),
        ("residual", _Image),
        ("first", _ClampedRelu),
        ("last", _ClampedRelu),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        ("kind", _Count),
        ("source", _Image),
        ("target", _Image),
        ("epilogue", _Epilogue),
        ("window", _Count * 10),
        *_counts("groups transposed count_padding"),
        ("weights", _Pointer),
        *_counts("half stored top bottom first_filter filters block_units block_filters block_channels"),
        ("parameter", ctypes.c_double),
        ("attention", _Pointer),
    )


class _WorkerPool(ctypes.Structure):
    _fields_ = (
        *_counts("unfinished dismissed"),
        ("job", _Pointer),
        *_counts("blocks shares"),
        ("unclaimed", _Count * _MOST_SHARES),
    )


@cache
def load_loops() -> ctypes.CDLL | None:
    """None if they were not built, do not suit this processor, or cannot reach NumPy's BLAS."""
    specs = [
        importlib.util.find_spec(name) for name in ("netfit.inference_engine._loops", "numpy._core._multiarray_umath")
    ]
    paths = [spec.origin for spec in specs if spec and spec.origin]
    try:
        loops, numpy = map(ctypes.CDLL, paths)
    except (OSError, ValueError):
        return None
    loops.netfit_start.argtypes = loops.netfit_run.argtypes = (_Pointer,) * 3
    loops.netfit_help.argtypes = (_Pointer, _Pointer, _Count)
    for pattern, wide in _BLAS_NAMES:
        found = [getattr(numpy, pattern.format(name), None) for name in ("sgemm", "sgemv")]
        if all(found):
            current = loops.netfit_job_size() == sum(map(ctypes.sizeof, (_Job, AttentionJob, _WorkerPool)))
            return loops if current and loops.netfit_start(*found, wide) else None
    return None


class Loops:
    def __init__(self, library: ctypes.CDLL, context: Context) -> None:
        self._library, self._pool, self._shared = library, context.pool, _WorkerPool()
        self._shared.shares = min(len(context.scratch), _MOST_SHARES)
        self._scratch = [_address(worker) for worker in context.scratch]

    def kernel(self, op: Operator, operands: Operands) -> Kernel | None:
        """None if no loop covers the operator."""
        if isinstance(op, Attention):
            return self._attention(op, operands)
        if (kind := _kind(op)) is None:
            return None
        job, everything = _job(op, kind, operands), range(op.primary.extent.channels)

        def kernel(task: Task, _kept_alive: Operands = operands) -> None:
            filters = task.filters or everything
            job.top, job.bottom, job.first_filter, job.filters = task.top, task.bottom, filters.start, len(filters)
            self._run(job)

        return kernel

    def _attention(self, op: Attention, operands: Operands) -> Kernel:
        def run(band: Band | None, *arrays: Values) -> None:
            described = attention_job(op, arrays, band.top if band else 0)
            self._run(_Job(_ATTENTION, block_units=1, attention=ctypes.addressof(described)))

        return operands.by_bands(op, run, shared=False)

    def _run(self, job: _Job) -> None:
        if not self._pool.is_spinning:
            self._shared.dismissed = 0
            self._pool.spin(self._help, self._dismiss)
        self._library.netfit_run(ctypes.addressof(self._shared), ctypes.addressof(job), self._scratch[0])

    def _help(self, worker: int) -> None:
        self._library.netfit_help(ctypes.addressof(self._shared), self._scratch[worker], worker)

    def _dismiss(self) -> None:
        self._shared.dismissed = 1


def _address(array: Values | None) -> int | None:
    return None if array is None else int(array.__array_interface__["data"][0])


def _image(view: View) -> _Image:
    return _Image(_address(view.array), *view.tensor.extent, view.kept, view.array.strides[2] // 4)


def _clamped_relu(relu: ClampedRelu | None) -> _ClampedRelu:
    return _ClampedRelu(*(relu or ClampedRelu()), relu is not None)


def _is_global_average(op: Operator) -> bool:
    images = all(tensor.is_image and tensor.size and tensor.dtype == FLOAT for tensor in (*op.inputs, *op.outputs))
    return isinstance(op, Reduce) and (op.mode, op.axes) == ("mean", (2, 3)) and images


def _window(op: Operator) -> Window:
    if isinstance(op, Reduce):
        return Window((op.inputs[0].extent.height, op.inputs[0].extent.width))
    return op.window if isinstance(op, Convolution | Pool) else Window()


def _kind(op: Operator) -> int | None:
    """A bare epilogue is a 1x1 maximum. A convolution's method, if it has one, has the last word."""
    if isinstance(op, Normalize):
        return _LAYER_NORM if op.centred else _RMS_NORM
    if isinstance(op, Activation):
        return _ACTIVATIONS[op.function]
    if isinstance(op, Softmax) and op.across_channels:
        return _SOFTMAX
    if (isinstance(op, Pool) and op.mode == "average") or _is_global_average(op):
        return _AVERAGE
    return _DEPTHWISE if isinstance(op, Convolution) else _MAXIMUM if isinstance(op, Pool | Pointwise) else None


def _job(op: Operator, kind: int, operands: Operands) -> _Job:
    epilogue = op.epilogue if isinstance(op, WithEpilogue) else Epilogue()
    residual = _image(operands.inputs[-1]) if epilogue.residual else _Image()
    job = _Job(kind, _image(operands.inputs[0]), _image(operands.outputs[0]), groups=1)
    job.epilogue = _Epilogue(
        _address(operands.scale),
        _address(operands.bias),
        residual,
        _clamped_relu(epilogue.first),
        _clamped_relu(epilogue.last),
    )
    job.window[:] = [size for pair in _window(op) for size in pair]
    job.block_units = max(_WINDOW_BLOCK // (job.target.width * job.target.channels), 1)
    job.count_padding = isinstance(op, Pool) and op.count_padding
    job.parameter = op.epsilon if isinstance(op, Normalize) else sum(op.parameters) if isinstance(op, Activation) else 0
    if isinstance(op, Convolution):
        job.groups, job.transposed = op.groups, op.transposed
        job.weights, job.half = _address(operands.inputs[1].array), operands.context.request.half
    if method := operands.method:
        job.kind, job.stored = _KINDS[method.algorithm], method.algorithm is Algorithm.WINOGRAD_STORED
        job.block_units, job.block_filters, job.block_channels = method.units, method.filters, method.channels
    return job
