"""Memory that the engine causes but does not lay out itself: libraries, temporary arrays and Python's objects.

The figures were set so that their sum lies above the resident memory of real processes on Linux x86-64 (glibc 2.36,
CPython 3.11, NumPy 2.4, ONNX Runtime 1.32, torch 2.13), as tests/engine/test_budget.py checks. None was measured on
a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from netfit.formats.onnx.shapes import Info
from netfit.inference_engine.graph import operators as ops
from netfit.inference_engine.graph.operators import Graph, Operator
from netfit.inference_engine.graph.ort_scratch import scratch_bytes
from netfit.inference_engine.graph.tensors import Tensor
from netfit.inference_engine.graph.unplanned import Unplanned
from netfit.inference_engine.planning.request import Kernels, PlanRequest
from netfit.inference_engine.planning.weight_layouts import PIECE_BYTES, SMALL_BYTES, WeightLayout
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
_COPIES = {"Erf": 7, "Copy": 0, "Tril": 2, "Triu": 2, **dict.fromkeys(("Add", "Div", "Mul", "Sub"), 0)}
_LARGE_BLOCK = 8
"""Copies and ONNX Runtime's kernels take this many blocks at a time; less is not worth sharing among threads."""
_PRODUCT_ROWS = 64
"""With fewer, the BLAS spends its time on packing the other factor."""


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
    return request.workers * max((_temporary_bytes(op, request) for op in graph.operators), default=0)


def _temporary_bytes(op: Operator, request: PlanRequest) -> int:
    """For one thread."""
    if isinstance(op, ops.OrtFallback | Unplanned) or _is_compiled(op, request):
        return 0
    if isinstance(op, ops.Attention):
        return 4 * _BLOCK_COPIES * min(query_rows(op, request), op.primary.shape[-2]) * (op.keys + op.primary.shape[-1])
    if isinstance(op, ops.WithEpilogue | ops.OnImage):
        return 4 * _strip_floats(op, request)
    pieces = _pieces(op, request)
    if isinstance(op, ops.Softmax | ops.Reduce):
        return 2 * pieces[1].size // max(op.inputs[0].shape[axis] for axis in op.axes)
    if isinstance(op, ops.Gather | ops.Lookup):  # The rows, twice; the indices, sorted; and a piece of the file.
        return 2 * pieces[0].size + 64 * pieces[-1].elements + 2 * PIECE_BYTES * isinstance(op, ops.Lookup)
    if isinstance(op, ops.Elementwise):
        return _COPIES.get(op.function, _BLOCK_COPIES) * pieces[0].size
    return 2 * pieces[0].size if request.kernels is Kernels.TORCH and isinstance(op, ops.Copy | ops.Product) else 0


def _is_compiled(op: Operator, request: PlanRequest) -> bool:
    looped = isinstance(op, ops.WithEpilogue | ops.Pool | ops.Activation | ops.Attention)
    return request.kernels is Kernels.COMPILED and (looped or (isinstance(op, ops.Softmax) and op.across_channels))


def _strip_floats(op: Operator, request: PlanRequest) -> int:
    _, height, width, channels = op.primary.extent
    rows = min(block_rows(op, request), height)
    if isinstance(op, ops.Convolution) and not op.depthwise:
        return 0
    if isinstance(op, ops.Pool | ops.Convolution):
        return (op.window.span(0, rows) * op.window.span(1, width) + 3 * rows * width) * channels
    return _BLOCK_COPIES * rows * max(width, op.inputs[0].extent.width) * channels


def block_rows(op: Operator, request: PlanRequest) -> int:
    """Rows of one sample that a kernel which goes by strips takes at a time."""
    return max(request.block_elements // max(math.prod(op.primary.extent[2:]), 1), 1)


def band_rows(op: Operator, request: PlanRequest) -> int:
    """Rows of every sample that a kernel which goes by bands takes at a time."""
    height, reads = max(op.primary.extent.height, 1), op.row_cut.reads if op.row_cut else ()
    if isinstance(op, ops.Attention):
        return height
    largest = max([op.primary.elements, *(x.elements for x, read in zip(op.inputs, reads, strict=False) if read)])
    computes = isinstance(op, ops.Elementwise | ops.Softmax | ops.Reduce | ops.Gather | ops.Lookup | ops.Product)
    block = request.block_elements * (1 if computes or request.device.is_gpu else _LARGE_BLOCK)
    rows = max(block * height // max(largest, 1), 1)
    return max(rows, _PRODUCT_ROWS) if isinstance(op, ops.Product) or "MatMul" in op.kind else rows


def query_rows(op: ops.Attention, request: PlanRequest) -> int:
    """Queries of one head that the array kernel takes at a time."""
    return max(2 * request.block_elements // op.keys, 1)


def _pieces(op: Operator, request: PlanRequest) -> list[Tensor]:
    """The outputs and the inputs, cut to one band."""
    axis, rows = op.primary.row_axis, min(band_rows(op, request), op.primary.extent.height)
    if op.row_cut is None or axis is None:
        return [*op.outputs, *op.inputs]
    inputs = (x.cut_to(read.axis, rows) if read else x for x, read in zip(op.inputs, op.row_cut.reads, strict=True))
    return [*(each.cut_to(axis, rows) for each in op.outputs), *inputs]


def ort_bytes(op: ops.OrtFallback, request: PlanRequest) -> int:
    """The scratch of ONNX Runtime's kernel, with copies of a band or of tensors on a GPU."""
    call, pieces = op.call, _pieces(op, request)
    pairs = zip((*call.results, *call.inputs), pieces, strict=True)
    infos = {value: Info(ir.DataType.from_numpy(each.dtype), each.shape) for value, each in pairs}
    infos |= {value: Info(each.dtype, tuple(each.shape.numpy())) for value, each in call.embedded.items()}
    copies = 2 if request.device.is_gpu else int(op.row_cut is not None)
    return op.inner_bytes + scratch_bytes(call.node, infos) + copies * sum(each.size for each in pieces)


def ort_temporaries(graph: Graph, request: PlanRequest) -> int:
    """The most that one node takes in ONNX Runtime, or the unplanned nodes' room."""

    def size(op: Operator) -> int:
        if isinstance(op, Unplanned):
            return max(op.least_bytes, request.reserve)
        return ort_bytes(op, request) if isinstance(op, ops.OrtFallback) else 0

    return max(map(size, graph.operators), default=0)


def reading_temporaries(held: Iterable[WeightLayout], request: PlanRequest) -> int:
    """Pieces on their way from the file, with room to convert them; a constant that has no pieces is made whole."""

    def size(layout: WeightLayout) -> int:
        rows = max(math.prod(layout.tensor.shape[:1]), 1)
        piece = max(each.read_bytes * each.piece_rows // rows for each in (layout, layout.part()))
        return 3 * request.workers * piece + (0 if layout.in_pieces else 4 * layout.tensor.size)

    return max(map(size, held), default=SMALL_BYTES)
