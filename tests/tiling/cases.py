"""Graphs of one operator, and the axes along which each must have a cut."""

import re

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from netfit.formats.onnx.shapes import Shapes
from netfit.tiling.analysis import Cuts

_IMAGE = "float[2,4,24,20] x"
_TOKENS = "float[2,12,8] x"
_HEADS = "float[2,4,12,8] x, float[2,2,12,8] k, float[2,2,12,8] v"

# Inputs; the node; the axes. A list in square brackets among a node's inputs is a constant.
CASES = [
    (f"{_TOKENS}, float[12,1] b", "Add(x, b)", "012"),
    (f"{_TOKENS}, float[8] g", "LayerNormalization(x, g)", "01"),
    (_TOKENS, "Softmax<axis=1>(x)", "02"),
    (_TOKENS, "ReduceMean<keepdims=0>(x, [1])", "01"),
    (_TOKENS, "ReduceSum(x)", ""),
    (_TOKENS, "CumSum(x, [-1])", "01"),
    (_TOKENS, "ArgMax<axis=1>(x)", "02"),
    (_TOKENS, "Transpose<perm=[2,0,1]>(x)", "012"),
    (_TOKENS, "Reshape(x, [2,12,2,4])", "012"),
    (_TOKENS, "Reshape(x, [-1,8])", "01"),
    (_TOKENS, "Reshape(x, [0,8,12])", "0"),
    (_TOKENS, "Flatten<axis=2>(x)", "01"),
    (_TOKENS, "Unsqueeze(x, [1])", "023"),
    (_TOKENS, "Slice(x, [2], [-3], [1], [2])", "012"),
    (_TOKENS, "Slice(x, [-1], [-99], [1], [-1])", "02"),
    (_TOKENS, "Gather<axis=1>(x, [3,1,2])", "012"),
    (_TOKENS, "Concat<axis=1>(x, x)", "02"),
    (_TOKENS, "Tile(x, [1,2,1])", "02"),
    (_TOKENS, "Trilu(x)", "012"),
    ("float[12,1] x", "Expand(x, [2,12,8])", "012"),
    (f"{_TOKENS}, float[8,6] w", "MatMul(x, w)", "012"),
    ("float[8,12] x, float[6,8] w, float[6] b", "Gemm<transA=1, transB=1>(x, w, b)", "01"),
    (f"{_TOKENS}, float[2,6,8] k", 'Einsum<equation="...qd,...kd->...qk">(x, k)', "012"),
    (f"{_HEADS}, float[12,12] m", "Attention(x, k, v, m)", "012"),
    (_HEADS, "Attention<is_causal=1>(x, k, v)", "012"),
    (f"{_IMAGE}, float[3,4,3,3] w", "Conv<pads=[1,1,1,1]>(x, w)", "023"),
    (f"{_IMAGE}, float[3,4,3,5] w", "Conv<pads=[0,3,2,1], strides=[2,3], dilations=[2,1]>(x, w)", "023"),
    (f"{_IMAGE}, float[3,4,4,3] w", 'Conv<auto_pad="SAME_LOWER", strides=[3,2]>(x, w)', "023"),
    (f"{_IMAGE}, float[4,3,4,3] w", "ConvTranspose<pads=[1,0,1,1], strides=[2,2]>(x, w)", "023"),
    (_IMAGE, "MaxPool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1>(x)", "0123"),
    (_IMAGE, "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "0123"),
    (_IMAGE, "GlobalAveragePool(x)", "01"),
    (_IMAGE, 'Pad<mode="reflect">(x, [0,0,2,1,0,0,3,0])', "0123"),
    (_IMAGE, "Pad(x, [0,0,2,-1,0,0,0,3])", "0123"),
    (_IMAGE, 'Resize<mode="linear">(x, , [1.0,1.0,2.0,0.5])', "0123"),
    (_IMAGE, 'Resize<mode="cubic">(x, , , [2,4,96,30])', "012"),
    (_IMAGE, 'Resize<mode="nearest">(x, , [1.0,1.0,3.0,2.0])', "0123"),
    (_IMAGE, "DepthToSpace<blocksize=2>(x)", "023"),
    (_IMAGE, "SpaceToDepth<blocksize=2>(x)", "023"),
    (f"{_IMAGE}, float[4] g", "InstanceNormalization(x, g, g)", "01"),
]
IDS = [f"{index}-{re.match(r'[A-Za-z]+', node)[0]}" for index, (_, node, _) in enumerate(CASES)]


def graph(inputs, body, opset=23, outputs="y", weights=()):
    """A model in ONNX's text form. A body without `=` outside its attributes is one node."""
    constants = []

    def constant(match):
        kind = "float" if "." in match[1] else "int64"
        constants.append(f"{kind}[{match[1].count(',') + 1}] c{len(constants)} = {{{match[1]}}}")
        return f"c{len(constants) - 1}"

    body = re.sub(r"(?<=[ (])\[([-\d., ]+)\]", constant, body if " = " in body else f"y = {body}")
    stored = f"<{', '.join(constants)}>" if constants else ""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g ({inputs}) => ({outputs}) {stored} {{ {body} }}'
    )
    model.graph.initializer.extend(weights)
    return onnx.shape_inference.infer_shapes(model)


def cuts_of(proto, **sizes):
    model = ir.from_proto(proto)
    shapes = Shapes(model)
    return Cuts(model, shapes.resolve(shapes.bind(None, {name: (size,) for name, size in sizes.items()})))


def random_feeds(proto, seed=0, **sizes):
    random = np.random.default_rng(seed)
    feeds = {}
    for value in proto.graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in kind.shape.dim]
        whole = kind.elem_type == onnx.TensorProto.INT64
        feeds[value.name] = random.integers(0, 2, shape) if whole else random.standard_normal(shape, np.float32)
    return feeds


def session(proto):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)
