"""Seeded ONNX graphs, and the comparison with ONNX Runtime."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import netfit
from netfit.inference_engine.kernels.compiled import load_loops

COMPILED = pytest.param("compiled", marks=pytest.mark.skipif(not load_loops(), reason="the loops are not built"))
KERNELS = [COMPILED, "numpy", "torch"]


class Net:
    """Builds a graph node by node, from the input 'x'."""

    def __init__(self, shape, seed=0, opset=19):
        self.values = np.random.default_rng(seed)
        self.opset, self.nodes, self.constants = opset, [], []
        self.inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)]

    def constant(self, values, dtype=None):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def weight(self, *shape, scale=1.0, centre=0.0):
        return self.constant(centre + scale * self.values.uniform(-1, 1, shape), np.float32)

    def op(self, kind, *inputs, count=1, **attributes):
        outputs = [f"{kind}{len(self.nodes)}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        return outputs[0] if count == 1 else outputs

    def conv(self, x, channels, filters, kernel=(3, 3), group=1, **attributes):
        scale = (3 / (channels // group * kernel[0] * kernel[1])) ** 0.5
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2 for size in kernel * 2])
        weights = self.weight(filters, channels // group, *kernel, scale=scale), self.weight(filters, scale=0.1)
        return self.op("Conv", x, *weights, group=group, **attributes)

    def batch_norm(self, x, channels):
        centres = (1, 0, 0, 1)
        return self.op("BatchNormalization", x, *(self.weight(channels, scale=0.3, centre=each) for each in centres))

    def save(self, folder, *outputs, name="model.onnx"):
        results = [onnx.ValueInfoProto(name=each) for each in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10), folder / name
        )
        return folder / name


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def reference(path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_close(found, expected, tolerance=1e-4):
    """Within `tolerance` of each output's largest value."""
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert (found[name].shape, found[name].dtype) == (values.shape, values.dtype)
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance * np.abs(values).max(initial=0))


def check(path, x, *, own=True, tolerance=1e-4, **settings):
    """Run twice, so that stale memory would show, and return the plan. With `own`, none may go to ONNX Runtime."""
    feeds = {"x": x}
    on_torch = settings.get("options", {}).get("kernels") == "torch"
    settings["threads"] = 1 if on_torch else settings.get("threads", 2)  # Torch's threads spin on a busy machine.
    session = netfit.Session(path, input={"x": x.shape}, **settings)
    session.run({"x": np.full_like(x, np.nan)} if own else feeds)
    assert_close(session.run(feeds), reference(path, feeds), tolerance)
    assert not own or not any(note.startswith("ONNX Runtime runs") for note in session.plan.notes())
    return session.plan


def least_budget(path, **settings):
    with pytest.raises(netfit.BudgetError) as refusal:
        netfit.Session(path, budget=1, **settings)
    return refusal.value.least_bytes


def detector(folder, width=16):
    """A small residual network with a free batch and size, whose first layers hold most of the memory."""
    net = Net(["batch", 3, "height", "width"])
    x, channels = net.op("Relu", net.conv("x", 3, width)), width
    for _ in range(3):
        x, channels = net.conv(x, channels, 2 * channels, strides=[2, 2]), 2 * channels
        x = net.op("LeakyRelu", net.batch_norm(x, channels), alpha=0.1)
        inner = net.op("Relu", net.conv(x, channels, channels // 2, (1, 1)))
        x = net.op("Add", x, net.op("Relu", net.conv(inner, channels // 2, channels)))
    return net.save(folder, net.conv(x, channels, 10, (1, 1)))


class RandomGraph:
    """Layers of odd sizes, each on one of the latest tensors; whatever nothing reads is an output."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        pick = self.random.randint
        self.shape = (self.random.choice([1, 1, 2, 3]), pick(1, 12), pick(9, 61), pick(5, 37))
        self.net = Net(self.shape, seed)
        self.tensors = [("x", *self.shape[1:])]
        layers = [self.conv] * 3 + [self.same, self.pool, self.residual, self.branches, self.up_and_down, self.apart]
        for _ in range(pick(3, 8)):
            self.tensors.append(self.random.choice(layers)(*self.random.choice(self.tensors[-2:] + self.tensors[-1:])))

    def save(self, folder):
        read = {name for node in self.net.nodes for name in node.input}
        kept = [name for name, *_ in self.tensors[1:] if name not in read or self.random.random() < 0.1]
        return self.net.save(folder, *dict.fromkeys(kept))

    def activation(self, x, channels):
        net, kind = self.net, self.random.choice(["", "Relu", "LeakyRelu", "Clip", "Tanh", "Swish", "PRelu"])
        x = net.batch_norm(x, channels) if self.random.random() < 0.4 else x
        if kind == "Swish":
            return net.op("Mul", x, net.op("Sigmoid", x))
        extra = {
            "Clip": lambda: [net.constant(each, "f") for each in (-0.5, 2)],
            "PRelu": lambda: [net.weight(channels, 1, 1)],
        }
        return net.op(kind, x, *extra.get(kind, list)()) if kind else x

    def window(self, height, width, most_pad=3):
        pick = self.random.randint
        kernel, strides, dilations = ([pick(1, most) for _ in "yx"] for most in (4, 3, 2))
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        pads = [pick(0, min(size - 1, most_pad)) for size in kernel * 2]
        sizes = [(size + pads[i] + pads[i + 2] - spans[i]) // strides[i] + 1 for i, size in enumerate((height, width))]
        if min(sizes) < 1 or spans[0] > height or spans[1] > width:
            return (1, 1), {}, (height, width)
        return tuple(kernel), {"strides": strides, "dilations": dilations, "pads": pads}, sizes

    def conv(self, x, channels, height, width):
        group = self.random.choice([1, 1, *(each for each in (2, 3, channels) if channels % each == 0)])
        filters = group * self.random.choice([1, 3, 8, 19, 40] if group < 4 else [1, 1, 2])
        kernel, attributes, sizes = self.window(height, width)
        if self.random.random() < 0.4 and min(height, width) > 2:
            pads = [self.random.randint(0, 2) for _ in range(4)]
            kernel, attributes, sizes = (
                (3, 3),
                {"pads": pads},
                (height + sum(pads[::2]) - 2, width + sum(pads[1::2]) - 2),
            )
        return (
            self.activation(self.net.conv(x, channels, filters, kernel, group, **attributes), filters),
            filters,
            *sizes,
        )

    def same(self, x, channels, height, width):
        filters = self.random.randint(1, 40)
        return self.activation(self.net.conv(x, channels, filters), filters), filters, height, width

    def pool(self, x, channels, height, width):
        kernel, attributes, sizes = self.window(height, width, most_pad=1)
        extra = self.random.choice([{}, {"count_include_pad": 0}, {"count_include_pad": 1}])
        return (
            self.net.op("AveragePool" if extra else "MaxPool", x, kernel_shape=kernel, **attributes, **extra),
            channels,
            *sizes,
        )

    def residual(self, x, channels, height, width):
        inner, filters, *_ = self.same(x, channels, height, width)
        inner = self.activation(self.net.conv(inner, filters, channels, self.random.choice([(1, 1), (3, 3)])), channels)
        return (
            self.activation(self.net.op("Add", *self.random.sample([x, inner], 2)), channels),
            channels,
            height,
            width,
        )

    def branches(self, x, channels, height, width):
        makers = [self.same, self.residual, self.apart, lambda *tensor: tensor]
        parts = [self.random.choice(makers)(x, channels, height, width) for _ in range(self.random.randint(2, 3))]
        total = sum(part[1] for part in parts)
        return self.activation(self.net.op("Concat", *(part[0] for part in parts), axis=1), total), total, height, width

    def up_and_down(self, x, channels, height, width):
        """One level of a U-Net."""
        net, pick = self.net, self.random.randint
        low = net.conv(x, channels, 6, strides=[2, 2])
        if self.random.random() < 0.5:
            size, group = pick(2, 4), pick(1, 3)
            pads = [(size - 2) // 2] * 2 + [(size - 1) // 2] * 2
            up = net.op(
                "ConvTranspose", low, net.weight(6, 6 // group, size, size), strides=[2, 2], pads=pads, group=group
            )
        else:
            up = net.op(
                "Resize", low, "", net.constant([1, 1, 2, 2], "f"), mode=self.random.choice(["nearest", "linear"])
            )
        cropped = net.op("Slice", up, *map(net.constant, ([0, 0], [height, width], [2, 3])))
        return net.op("Concat", x, cropped, axis=1), channels + 6, height, width

    def apart(self, x, channels, height, width):
        """Layers that keep the shape and have no filters."""
        net, kind = self.net, self.random.choice(["LRN", "Softmax", "gate", "activation"])
        if kind == "gate":
            x = net.op("Mul", x, net.op("Sigmoid", net.op("GlobalAveragePool", x)))
        elif kind == "activation":
            x = net.op("Relu", net.batch_norm(x, channels))
        else:
            x = net.op(kind, x, **({"size": 3, "alpha": 0.3} if kind == "LRN" else {"axis": 1}))
        return x, channels, height, width
