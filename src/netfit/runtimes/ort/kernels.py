"""What ONNX Runtime's kernels hold beside their outputs: packed weights and scratch buffers.

`python -m benchmarks.onnxruntime_kernels` measures the CPU's scratch beside these rules.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest

import onnx_ir as ir

from netfit.bounds import Bounded
from netfit.devices import Device, cudnn
from netfit.runtimes.ort.graph import Graph, Op, Tensor
from netfit.runtimes.ort.loading import Form
from netfit.units import round_up

_PANEL = 16  # MLAS packs a matrix in panels of this many columns.
_CONV_SEGMENT = 64 << 10  # MLAS_CONV_WORKING_BUFFER_SIZE_PER_THREAD floats.
_PRODUCTS = {"Gemm", "MatMul", "FusedGemm", "FusedMatMul", "MatMulInteger", "QLinearMatMul", "QGemm"}
_PRODUCTS |= {"MatMulIntegerToFloat", "DynamicQuantizeMatMul", "Attention", "QAttention"}
_PACKING = {*_PRODUCTS, "QLinearConv", "ConvTranspose", "MatMulNBits", "LSTM", "GRU", "DynamicQuantizeLSTM"}


def pack_weights(graph: Graph) -> None:
    """session_state.cc `PrepackConstantInitializedTensors`: node by node, a weight going once all have packed it."""
    for op in graph.ops:
        if op.kind not in _PACKING:
            continue
        matrices = [tensor for tensor in op.inputs[1:4] if tensor.constant and len(tensor.shape) > 1]
        if op.kind in _PRODUCTS:
            matrices = [tensor for tensor in matrices[:1] if len(tensor.shape) == 2]
        for tensor in matrices:
            graph.page_in(tensor)
        packed = {tensor: graph.add_weight(_packed(op, tensor), op.layer, Form.PACKED) for tensor in matrices}
        graph.rewire(op, [packed.get(tensor, tensor) for tensor in op.inputs])
        graph.sweep(matrices)


def _packed(op: Op, weight: Tensor) -> Tensor:
    if op.kind not in _PRODUCTS:
        return weight.like()
    inner, columns = weight.shape[::-1] if op.attributes.get("transB") else weight.shape
    return weight.like((inner, round_up(columns, _PANEL)))


def cpu_scratch(op: Op, threads: int) -> Sequence[int]:
    """The buffers that a CPU kernel takes from the session's allocator and frees before it returns."""
    if op.kind in ("Conv", "FusedConv", "ConvInteger", "QLinearConv"):
        return _convolution(op, threads)
    rule = _CPU_SCRATCH.get(op.kind)
    return rule(op) if rule and op.inputs else ()


def _convolution(op: Op, threads: int) -> Sequence[int]:
    """mlas/lib/convolve.cpp `MlasConvPrepare`; the integer kernels unfold a whole sample."""
    kernel = next((tensor.shape for tensor in op.inputs[1:] if len(tensor.shape) > 2), None)
    if kernel is None:
        return ()
    positions, window = math.prod(op.output.shape[2:]), math.prod(kernel[2:])
    pointwise = window == 1 and op.inputs[0].shape[2:] == op.output.shape[2:]
    if op.kind == "QLinearConv":  # Sums in 32 bits, and a table of pointers in place of the unfolded input.
        return [4 * math.prod(op.output.shape[1:]), 0 if pointwise else 8 * window * positions]
    if pointwise:
        return ()
    if op.kind == "ConvInteger":
        return [kernel[1] * window * positions]
    whole = kernel[0] // max(op.attributes.get("group", 1), 1) > positions
    return [4 * kernel[1] * window * positions if whole else threads * _CONV_SEGMENT]


def _softmax(op: Op) -> Sequence[int]:
    """Along any axis but the last, the input is transposed and the result transposed back."""
    return [op.output.size] * 2 if op.attributes.get("axis", -1) not in (-1, len(op.output.shape) - 1) else ()


def _transposed_convolution(op: Op) -> Sequence[int]:
    return [4 * math.prod(op.inputs[0].shape[2:]) * math.prod(op.inputs[min(1, len(op.inputs) - 1)].shape[1:])]


def _recurrent(op: Op) -> Sequence[int]:
    """The input's product with the weights of every gate, for all steps at once."""
    gates = {"LSTM": 4, "GRU": 3}.get(op.kind, 1)
    return [4 * gates * math.prod(op.inputs[0].shape[:2]) * op.attributes.get("hidden_size", 0)]


def _attention(op: Op) -> Sequence[int]:
    """Queries, keys and values split into heads, a mask of flags as floats, and a score for each pair of tokens."""
    query = op.inputs[0].shape
    if len(query) < 3:
        return ()
    heads = query[1] if len(query) == 4 else op.attributes.get("num_heads", op.attributes.get("q_num_heads", 1))
    keys = max(
        tensor.shape[-2] for tensor in (*op.inputs, *op.outputs) if len(tensor.shape) > 2 and not tensor.constant
    )
    masks = [4 * tensor.size for tensor in op.inputs if tensor.dtype == ir.DataType.BOOL]
    return [3 * op.output.size * (len(query) == 3), *masks, 4 * query[0] * heads * query[-2] * keys]


def _where(op: Op) -> Sequence[int]:
    """cpu/tensor/where_op.cc selects from each side into a tensor of its own, and then merges the two."""
    condition, *sides = op.inputs
    # An operand's shape may be unknown or only a bound, so the two need not broadcast.
    axes = (zip_longest(condition.shape[::-1], side.shape[::-1], fillvalue=1) for side in sides)
    return [min(op.output.like(tuple(map(max, pairs))).size, op.output.size) for pairs in axes]


def _pairwise(op: Op) -> Sequence[int]:
    """Three or more operands are combined two at a time, and only the last result goes to the output."""
    return [op.output.size] * (len(op.inputs) > 2)


def _response_norm(op: Op) -> Sequence[int]:
    """The scales, and one sample's squares with a window's worth of padding."""
    channels, plane = sum(op.output.shape[1:2]), op.output.shape[2:]
    return [op.output.size, 4 * (channels + op.attributes.get("size", 1) - 1) * math.prod(plane)]


_CPU_SCRATCH: dict[str, Callable[[Op], Sequence[int]]] = {
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "ConvTranspose": _transposed_convolution,
    "LRN": _response_norm,
    "Where": _where,
    "ScatterElements": lambda op: [8 * math.prod(op.inputs[1].shape)],
    **dict.fromkeys(("Max", "Mean", "Min", "Sum"), _pairwise),
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), lambda op: [op.output.size] * 2),
    "DynamicQuantizeMatMul": lambda op: [math.prod(op.inputs[0].shape)],
    "Einsum": lambda op: [tensor.size for tensor in (*op.inputs, op.output)],
    **dict.fromkeys(("BiasGelu", "HardSwish", "Mish"), lambda op: [op.output.size]),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    **dict.fromkeys(("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention"), _attention),
}


def cuda_scratch(op: Op, device: Device, search: str) -> Bounded:
    """cuDNN's workspace for a convolution, taken from the arena at each run. Not measured on a GPU.

    With cuDNN 9, providers/cuda/nn/conv.cc `UpdateState` maps EXHAUSTIVE and HEURISTIC to cuDNN's heuristics, and
    DEFAULT to its fallback engines, which are taken to need none. `CreateCudnnFeExecutionPlan` sets no limit on it:
    only conv_8.h, for cuDNN 8, reads cudnn_conv_use_max_workspace.
    """
    if op.kind not in ("Conv", "FusedConv", "ConvTranspose") or len(op.inputs) < 2:
        return Bounded.exactly(0)
    transposed = op.kind == "ConvTranspose"
    image, kernel = (op.output if transposed else op.inputs[0]).shape, op.inputs[1].shape
    if len(image) < 3 or len(kernel) != len(image) or not all((*image, *kernel)):
        return Bounded.exactly(0)

    def pair(values: Sequence[int], default: int) -> tuple[int, int]:
        height, width = (default, default, *values[: len(image) - 2])[-2:]
        return height, width

    convolution = cudnn.Convolution(
        image[0] * math.prod(image[2:-2]),
        image[1],
        *pair(image[2:], 1),
        kernel[0],
        kernel=pair(kernel[2:], 1),
        stride=pair(op.attributes.get("strides", ()), 1),
        padding=pair(op.attributes.get("pads", [size // 2 for size in kernel[2:]] * ("auto_pad" in op.attributes)), 0),
        dilation=pair(op.attributes.get("dilations", ()), 1),
        groups=max(op.attributes.get("group", 1), 1),
        element_size=max(op.output.size // max(math.prod(op.output.shape), 1), 2),
        tensor_cores=True,
    )
    direction = cudnn.Direction.BACKWARD_DATA if transposed else cudnn.Direction.FORWARD
    size = cudnn.workspace(convolution, direction, device)
    return Bounded(0, 0, size.likely) if search == "DEFAULT" else size
