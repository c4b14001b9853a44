"""Each operator in its less usual forms, against ONNX Runtime."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import netfit
from tests.engine.graphs import KERNELS, Net, assert_close, check, noise, reference

SHAPE = (2, 6, 11, 9)
BROADCASTS = [("Div", (9,)), ("Pow", ()), ("Max", (11, 1)), ("Min", (6, 11, 9)), ("Sub", (6, 1, 1)), ("Add", SHAPE)]
BROADCASTS += [("Mul", (2, 1, 1, 1)), ("Mul", (3, 1, 1, 1, 1))]


def unary(kind, **attributes):
    return lambda net: net.op(kind, "x", **attributes)


def with_constants(kind, *constants, **attributes):
    return lambda net: net.op(
        kind, "x", *(each if each == "" else net.constant(each) for each in constants), **attributes
    )


def transposed(kernel, group=1, **attributes):
    return lambda net: net.op(
        "ConvTranspose", "x", net.weight(6, 5, *kernel), net.weight(5 * group), group=group, **attributes
    )


def flat(net):
    return net.op("Flatten", "x")


def positive(net):
    return net.op("Add", net.op("Abs", "x"), net.constant(0.5, "f"))


OWN = {
    **{kind: unary(kind) for kind in ("Elu", "Exp", "Floor", "HardSigmoid", "HardSwish", "Mish", "Neg", "Selu")},
    **{kind: unary(kind) for kind in ("Softplus", "Softsign")},
    **{
        kind: unary(kind)
        for kind in ["GlobalAveragePool", "GlobalMaxPool", "Transpose", "Softmax", "Sum", "Identity", "Dropout"]
    },
    **{kind: lambda net, kind=kind: net.op(kind, positive(net)) for kind in ("Log", "Sqrt", "Reciprocal")},
    **{
        f"{kind} {shape}": lambda net, kind=kind, shape=shape: net.op(kind, positive(net), net.weight(*shape, centre=2))
        for kind, shape in BROADCASTS
    },
    "average of an image": lambda net: net.op("GlobalAveragePool", net.conv("x", 6, 37)),
    "constant minus": lambda net: net.op("Sub", net.weight(1, 6, 1, 1), "x"),
    "sum of three": lambda net: net.op("Sum", "x", net.op("Relu", "x"), net.weight(9)),
    "steep leaky": unary("LeakyRelu", alpha=1.5),
    "mish spelt out": lambda net: net.op("Mul", net.op("Tanh", net.op("Softplus", "x")), "x"),
    "clip above": with_constants("Clip", "", np.float32(0.3)),
    "lrn": unary("LRN", size=5, alpha=0.5, beta=0.6, bias=2.0),
    "same upper": lambda net: net.conv("x", 6, 4, (4, 2), auto_pad="SAME_UPPER", strides=[2, 3]),
    "same lower": lambda net: net.conv("x", 6, 4, (4, 2), auto_pad="SAME_LOWER", strides=[2, 1]),
    "valid": lambda net: net.conv("x", 6, 4, auto_pad="VALID"),
    "pads past the kernel": lambda net: net.conv("x", 6, 4, (1, 1), pads=[2, 1, 0, 3]),
    "transposed dilated": transposed(
        (3, 2), strides=[2, 3], dilations=[2, 1], pads=[1, 0, 2, 1], output_padding=[1, 0]
    ),
    "transposed with gaps": transposed((1, 2), group=3, strides=[3, 3]),
    "transposed same": transposed((3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    "transposed to a shape": transposed((3, 3), strides=[2, 2], output_shape=[22, 18]),
    "ceil max": unary("MaxPool", kernel_shape=[2, 4], strides=[2, 2], ceil_mode=1),
    "ceil average": unary(
        "AveragePool", kernel_shape=[4, 4], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1
    ),
    "same pool": unary("MaxPool", kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
    "mean": with_constants("ReduceMean", [2, 3], keepdims=0),
    "sum of channels": with_constants("ReduceSum", [1]),
    "gemm": lambda net: net.op("Gemm", flat(net), net.weight(594, 7), net.weight(1, 7), alpha=0.5, beta=2.0),
    "dense": lambda net: net.batch_norm(net.op("Gemm", flat(net), net.weight(300, 594), transB=1), 300),
    "matmul": lambda net: net.op("MatMul", with_constants("Reshape", [2, 66, 9])(net), net.weight(9, 4)),
    "shuffle": lambda net: net.op("Transpose", with_constants("Reshape", [2, 2, 3, 11, 9])(net), perm=[0, 2, 1, 3, 4]),
    "reshape": with_constants("Reshape", [0, 3, 22, -1]),
    "reshape by shape": lambda net: net.op("Reshape", flat(net), net.op("Shape", "x")),
    "slice": with_constants("Slice", [1, -7, 2], [5, 99, -1], [1, 2, 3], [2, 3, 1]),
    "slice of a matrix": lambda net: net.op("Slice", flat(net), *map(net.constant, ([3], [50], [1], [4]))),
    "split": lambda net: net.op("Mul", *net.op("Split", "x", count=2, axis=1, num_outputs=2)),
    "concat of rows": lambda net: net.op("Concat", "x", net.weight(2, 6, 3, 9), "x", axis=2),
    "concat twice": lambda net: net.op("Relu", net.op("Concat", "x", "x", axis=1)),
    "pad": with_constants("Pad", [0, 1, 2, 0, 0, 0, 1, 3], np.float32(2)),
    "resize to sizes": with_constants("Resize", "", "", [2, 6, 5, 20], mode="linear"),
}

IN_ORT = {
    "arctangent": lambda net: net.op("Atan", net.op("Relu", net.op("Atan", "x"))),
    "between images": lambda net: net.conv(net.op("Atan", net.conv("x", 6, 5)), 5, 2),
    "integers": lambda net: net.op("Cast", net.op("ArgMax", "x", axis=1), to=onnx.TensorProto.FLOAT),
    "two results": lambda net: net.op("TopK", "x", net.constant([3]), count=2)[1],
    "lookup": lambda net: net.op("Gather", net.weight(500, 8), net.op("ArgMax", "x")),
    "backwards slice": with_constants("Slice", [-1], [-99], [3], [-1]),
    "one-dimensional": lambda net: net.op("Conv", with_constants("Reshape", [2, 6, 99])(net), net.weight(4, 6, 3)),
    "data-dependent size": lambda net: net.op("Transpose", net.op("NonZero", net.op("Relu", "x"))),
    "sequence": lambda net: net.op("SequenceAt", net.op("SplitToSequence", "x", axis=1), net.constant(2)),
    "bfloat16": lambda net: net.op(
        "Cast", net.op("Cast", "x", to=onnx.TensorProto.BFLOAT16), to=onnx.TensorProto.FLOAT
    ),
}


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("case", OWN)
def test_own_kernels(tmp_path, kernels, case):
    net = Net(SHAPE)
    path = net.save(tmp_path, OWN[case](net))
    for extra in ({}, {"band": 2, "slice": 1, "storage": "streamed"}):
        check(path, noise(*SHAPE), options={"kernels": kernels, **extra})


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("mode", ["linear", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_resize(tmp_path, coordinates, mode):
    net, how = Net(SHAPE), {"mode" if mode == "linear" else "nearest_mode": mode}
    scales = [net.constant([1, 1, *pair], "f") for pair in ((2, 2), (3, 1.5), (0.5, 0.2))]
    results = [
        net.op("Resize", net.op("Neg", "x"), "", each, coordinate_transformation_mode=coordinates, **how)
        for each in scales
    ]
    check(net.save(tmp_path, *results), noise(*SHAPE), options={"band": 6})


def test_old_opsets(tmp_path):
    net = Net(SHAPE, opset=9)
    x = net.op("Upsample", net.op("Clip", "x", min=-1.0, max=0.5), net.constant([1, 1, 2, 3], "f"))
    x = net.op("Pad", net.op("Slice", x, starts=[1], ends=[4], axes=[1]), pads=[0, 0, 1, 1] * 2, value=1.0)
    check(net.save(tmp_path, net.op("Softmax", x), net.op("ReduceMean", x, axes=[-1])), noise(*SHAPE))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("case", IN_ORT)
def test_other_operators_run_in_onnx_runtime(tmp_path, kernels, case):
    net = Net(SHAPE)
    path = net.save(tmp_path, IN_ORT[case](net), net.conv("x", 6, 3))
    check(path, noise(*SHAPE), own=False, options={"kernels": kernels, "band": 2, "slice": 1})
    plan = check(path, noise(*SHAPE), own=False, options={"kernels": kernels, "storage": "streamed"})
    assert "ONNX Runtime runs" in str(plan)
    assert ("The plan does not count all" in str(plan)) == (case == "data-dependent size")


def test_a_branch_sees_the_tensors_around_it(tmp_path):
    net = Net(SHAPE)
    outer = net.op("Relu", "x")
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(kind, [outer], [side])], side, [], [onnx.ValueInfoProto(name=side)]
        )
        for side, kind in (("then", "Neg"), ("else", "Sqrt"))
    }
    condition = net.op("Greater", net.op("ReduceMean", "x", keepdims=0), net.constant(0, "f"))
    path = net.save(tmp_path, net.conv(net.op("If", condition, **branches), 6, 2))
    for shift in (-1, 1):
        check(path, noise(*SHAPE) + shift, own=False)


def test_outputs_that_are_inputs_or_constants(tmp_path):
    net = Net(SHAPE)
    path, feeds = net.save(tmp_path, net.op("Identity", "x"), net.op("Shape", "x")), {"x": noise(*SHAPE)}
    results = netfit.Session(path).run(feeds)
    assert_close(results, reference(path, feeds))
    assert not any(np.shares_memory(result, feeds["x"]) for result in results.values())


def test_a_missing_onnx_runtime_names_the_operator(tmp_path, monkeypatch):
    net = Net(SHAPE)
    path = net.save(tmp_path, net.op("Atan", "x"))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(netfit.MissingExtraError, match=r"the operator Atan .*pip install onnxruntime"):
        netfit.Session(path)


def test_a_failure_in_onnx_runtime_is_a_refusal(tmp_path):
    net = Net(SHAPE)
    path = net.save(tmp_path, net.op("ScatterElements", "x", net.op("Cast", "x", to=onnx.TensorProto.INT64), "x"))
    with pytest.raises(netfit.SettingError, match=r"node ScatterElements1_0 .* failed in ONNX Runtime"):
        netfit.Session(path).run({"x": np.full(SHAPE, 9, "f")})


MALFORMED = {
    "gap": lambda net: net.op("Min", "x", ""),
    "empty filters": lambda net: net.op("Conv", "x", net.weight(4, 6, 1, 0)),
    "fractional axes": with_constants("ReduceMean", [2.0]),
    "too many steps": with_constants("Slice", [0], [3], [1], [1, 1]),
    "text for a number": unary("LeakyRelu", alpha="steep"),
    "filters for other channels": lambda net: net.conv("x", 5, 4),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_node_is_refused(tmp_path, case):
    net = Net(SHAPE)
    path = net.save(tmp_path, MALFORMED[case](net))
    with pytest.raises(netfit.SettingError, match="node"):
        netfit.Session(path).run({"x": noise(*SHAPE)})
