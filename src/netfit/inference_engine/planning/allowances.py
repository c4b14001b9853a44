"""Memory that the engine causes but does not lay out itself: libraries, temporary arrays and Python's objects.

The figures were set so that their sum lies above the resident memory of real processes on Linux x86-64 (glibc 2.36,
CPython 3.11, NumPy 2.4, ONNX Runtime 1.32, torch 2.13), as tests/engine/test_budget.py checks. None was measured on
a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.operators import Graph, Operator
from netfit.inference_engine.graph.unplanned import Unplanned
from netfit.inference_engine.planning.request import Kernels, PlanRequest
from netfit.inference_engine.planning.weight_layouts import SMALL_BYTES, WeightLayout
from netfit.units import KIB, MIB

_ENGINE = 11 * MIB
"""ONNX's schemas, the shape rules, and the pages of NumPy and the BLAS that a first run touches."""
_RECORD, _OPERATOR = 6 * KIB, 12 * KIB
"""For a node or an initializer of the model, and for an operator with its part of the planner's tables."""
_THREAD = 2 * MIB
"""Its stack, and the panels into which the BLAS packs."""
_ONNXRUNTIME, _ORT_SESSION = 40 * MIB, 128 * KIB
"""The library, and a session for each of its threads."""
OPEN_SESSIONS = 48
"""The most that unplanned nodes keep at once."""
_UNTRIMMED = 2 * MIB
"""What unplanned nodes may have freed before the heap is trimmed."""
_TORCH = 48 * MIB
"""On a CPU, the pages that its kernels touch; on a GPU, cuBLAS's workspace and the caching allocator's rounding."""
_BLOCK_COPIES = 4
"""An array kernel has at most this many arrays of a block's size at once."""


def host_overhead(graph: Graph, request: PlanRequest) -> int:
    in_ort = [op for op in graph.operators if isinstance(op, ops.OrtFallback)]
    size = _ENGINE + _RECORD * graph.records + _OPERATOR * len(graph.operators) + _THREAD * request.threads
    unplanned = sum(len(op.nodes) for op in graph.operators if isinstance(op, Unplanned))
    if in_ort or unplanned:
        sessions = len({op.call.signature for op in in_ort}) + min(unplanned, OPEN_SESSIONS)
        size += _ONNXRUNTIME + _ORT_SESSION * request.threads * sessions
        size += 4 * sum(tensor.nbytes for op in in_ort for tensor in op.call.embedded.values())
    if unplanned:
        size += _RECORD * unplanned + _UNTRIMMED
    return size


def device_overhead(request: PlanRequest) -> int:
    return _TORCH if request.kernels is Kernels.TORCH else 0


def epilogue_bytes(op: Operator) -> int:
    """Its scale and bias."""
    return 8 * op.primary.extent.channels if isinstance(op, ops.WithEpilogue) and op.epilogue.affines else 0


def kernel_temporaries(graph: Graph, request: PlanRequest) -> int:
    return 4 * request.workers * max((_temporary_floats(op, request) for op in graph.operators), default=0)


def _temporary_floats(op: Operator, request: PlanRequest) -> int:
    if isinstance(op, ops.OrtFallback | Unplanned):
        return 0
    samples, height, width, channels = op.primary.extent
    rows = min(block_rows(op, request), height)
    if isinstance(op, ops.Softmax | ops.Reduce):
        return 2 * op.inputs[0].elements // max(op.inputs[0].shape[axis] for axis in op.axes)
    if isinstance(op, ops.Feed | ops.Fetch) and request.kernels is Kernels.TORCH:
        return 2 * samples * rows * width * channels
    if isinstance(op, ops.Pool | ops.Pointwise) or (isinstance(op, ops.Convolution) and op.depthwise):
        if request.kernels is Kernels.COMPILED:
            return 0
        window = ops.Window() if isinstance(op, ops.Pointwise) else op.window
        return (window.span(0, rows) * window.span(1, width) + 3 * rows * width) * channels
    if isinstance(op, ops.Elementwise | ops.Resize | ops.ResponseNorm):
        return _BLOCK_COPIES * rows * max(width, op.inputs[0].extent.width) * channels
    return 0


def block_rows(op: Operator, request: PlanRequest) -> int:
    """Rows of one sample that an array kernel takes at a time."""
    return max(request.block_elements // max(math.prod(op.primary.extent[2:]), 1), 1)


def ort_temporaries(graph: Graph, request: PlanRequest) -> int:
    """Scratch in ONNX Runtime's kernels, with the host's copies of tensors on a GPU, or the unplanned nodes' room."""

    def size(op: Operator) -> int:
        if isinstance(op, Unplanned):
            return max(op.least_bytes, request.reserve)
        copies = sum(tensor.size for tensor in (*op.inputs, *op.outputs)) if request.device.is_gpu else 0
        return op.scratch_bytes + 2 * copies if isinstance(op, ops.OrtFallback) else 0

    return max(map(size, graph.operators), default=0)


def reading_temporaries(held: Iterable[WeightLayout], request: PlanRequest) -> int:
    """Pieces on their way from the file, with room to convert them; a constant that has no pieces is made whole."""

    def size(layout: WeightLayout) -> int:
        piece = layout.tensor.size * layout.piece_rows // max(math.prod(layout.tensor.shape[:1]), 1)
        return 3 * request.workers * piece + (0 if layout.in_pieces else 4 * layout.tensor.size)

    return max(map(size, held), default=SMALL_BYTES)
