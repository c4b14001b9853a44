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
from netfit.inference_engine.planning.holdings import SMALL_BYTES, Holding
from netfit.inference_engine.planning.request import Kernels, Request
from netfit.units import KIB, MIB

_ENGINE = 11 * MIB
"""ONNX's schemas, the shape rules, and the pages of NumPy and the BLAS that a first run touches."""
_RECORD, _OPERATOR = 6 * KIB, 12 * KIB
"""For a node or an initializer of the model, and for an operator with its part of the planner's tables."""
_THREAD = 2 * MIB
"""Its stack, and the panels into which the BLAS packs."""
_ONNXRUNTIME, _FOREIGN_SESSION = 40 * MIB, 512 * KIB
_TORCH = 48 * MIB
"""On a CPU, the pages that its kernels touch; on a GPU, cuBLAS's workspace and the caching allocator's rounding."""
_BLOCK_COPIES = 4
"""An array kernel has at most this many arrays of a block's size at once."""


def host_overhead(graph: Graph, request: Request) -> int:
    foreign = [op for op in graph.operators if isinstance(op, ops.Foreign)]
    size = _ENGINE + _RECORD * graph.records + _OPERATOR * len(graph.operators) + _THREAD * request.threads
    if foreign:
        sessions = {op.signature for op in foreign}
        size += _ONNXRUNTIME + _FOREIGN_SESSION * len(sessions) + _OPERATOR * sum(len(op.nodes) for op in foreign)
        size += 4 * sum(tensor.nbytes for op in foreign for tensor in op.embedded.values())
    return size


def device_overhead(request: Request) -> int:
    return _TORCH if request.kernels is Kernels.TORCH else 0


def finish_bytes(op: Operator) -> int:
    """Its scale and bias."""
    return 8 * op.subject.extent.channels if isinstance(op, ops.Finishing) and op.finish.affines else 0


def kernel_temporaries(graph: Graph, request: Request) -> int:
    return 4 * request.lanes * max((_temporary_floats(op, request) for op in graph.operators), default=0)


def _temporary_floats(op: Operator, request: Request) -> int:
    if isinstance(op, ops.Foreign):
        return 0
    samples, height, width, channels = op.subject.extent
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


def block_rows(op: Operator, request: Request) -> int:
    """Rows of one sample that an array kernel takes at a time."""
    return max(request.block_elements // max(math.prod(op.subject.extent[2:]), 1), 1)


def foreign_temporaries(graph: Graph, request: Request) -> int:
    """Scratch in ONNX Runtime's kernels: as much as they read and make, or twice that if they run outside the arena."""

    def size(op: ops.Foreign) -> int:
        read = sum(tensor.size for tensor in op.inputs[op.kind == "Gather" and not request.device.is_gpu :])
        return (op.inner_bytes + read) * (2 if op.fetched or request.device.is_gpu else 1)

    return max((size(op) for op in graph.operators if isinstance(op, ops.Foreign)), default=0)


def reading_temporaries(held: Iterable[Holding], request: Request) -> int:
    """Pieces on their way from the file, with room to convert them; a constant that has no pieces is made whole."""

    def size(holding: Holding) -> int:
        piece = holding.tensor.size * holding.piece_rows // max(math.prod(holding.tensor.shape[:1]), 1)
        return 3 * request.lanes * piece + (0 if holding.in_pieces else 4 * holding.tensor.size)

    return max(map(size, held), default=SMALL_BYTES)
