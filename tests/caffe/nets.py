"""Small nets that between them use every layer type, and a writer for their weights.

`python -m benchmarks.caffe_real` runs them in the real Caffe, and keeps what it finds in measured.json.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import onnxruntime

import netfit
from netfit.formats import caffe
from netfit.formats.caffe.graph import infer_shapes, sources_of
from netfit.formats.caffe.inputs import size_inputs
from netfit.formats.caffe.wiring import wire
from netfit.text import TextFile

MEASURED = Path(__file__).with_name("measured.json")


def measured():
    return json.loads(MEASURED.read_text())


def layer(kind, bottoms, tops, rest="", name=None):
    blobs = [f'bottom: "{each}"' for each in bottoms.split()] + [f'top: "{each}"' for each in tops.split()]
    name = name or "_".join([kind.lower(), *(tops or bottoms).split()])
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(blobs)} {rest} }}\n'


def source(name, *dims):
    return layer("Input", "", name, f"input_param {{ shape {{ {' '.join(f'dim: {dim}' for dim in dims)} }} }}")


def conv(bottom, top, fields="num_output: 4 kernel_size: 3", rest="", kind="Convolution"):
    return layer(kind, bottom, top, f"convolution_param {{ {fields} }} {rest}")


def dense(bottom, top, outputs=5, fields="", rest=""):
    return layer("InnerProduct", bottom, top, f"inner_product_param {{ num_output: {outputs} {fields} }} {rest}")


def pool(fields, tops="y"):
    return layer("Pooling", "x", tops, f"pooling_param {{ {fields} }}")


def one(kind, fields="", block=None, tops="y", bottoms="x"):
    return layer(kind, bottoms, tops, f"{block or kind.lower()}_param {{ {fields} }}" if fields else "")


FROZEN = "param { lr_mult: 0 }"
SHARED = 'param { name: "w" } param { name: "b" }'
GATES = dense("x", "g", 4)

# Each reads x, 2x4x7x6, and makes y.
BODIES = {
    "convolution": conv("x", "y", "num_output: 6 kernel_h: 3 kernel_w: 2 pad: 1 stride: 2 stride: 1 group: 2"),
    "pointwise": conv("x", "y", "num_output: 3 kernel_size: 1 bias_term: false"),
    "dilated": conv("x", "y", "num_output: 2 kernel_size: 3 dilation: 2 pad: 1"),
    "frozen convolution": conv("x", "y", rest=FROZEN * 2),
    "convolution of two": one("TanH", tops="t") + conv("x t", "a b") + one("Eltwise", bottoms="a b"),
    "convolution in 3d": one("Reshape", "shape { dim: 0 dim: 1 dim: 4 dim: 7 dim: 6 }", tops="v") + conv("v", "y"),
    "deconvolution": conv("x", "y", "num_output: 2 kernel_size: 4 stride: 2 pad: 1 group: 2", kind="Deconvolution"),
    "pointwise deconvolution": conv("x", "y", "num_output: 2 kernel_size: 1", FROZEN, kind="Deconvolution"),
    "shared weights": conv("x", "a", rest=SHARED) + conv("a", "y", rest=SHARED),
    "im2col": one("Im2col", "kernel_size: 2 stride: 3 pad: 1", "convolution"),
    "max pooling": pool("kernel_size: 3 stride: 2 pad: 1"),
    "average pooling": pool("pool: AVE kernel_size: 3 stride: 2"),
    "padded average": pool("pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    "dropped window": pool("pool: AVE kernel_size: 2 stride: 2 pad: 1"),
    "oversized window": pool("pool: AVE kernel_size: 7 stride: 2"),
    "global pooling": pool("global_pooling: true"),
    "pooling mask": pool("kernel_size: 2", tops="y mask"),
    "pyramid": one("SPP", "pyramid_height: 2"),
    "average pyramid": one("SPP", "pyramid_height: 2 pool: AVE"),
    "flat pyramid": one("SPP", "pyramid_height: 1"),
    "lrn": one("LRN", "local_size: 3 alpha: 0.5 k: 2"),
    "lrn within": one("LRN", "local_size: 3 alpha: 0.5 k: 2 norm_region: WITHIN_CHANNEL"),
    "batch norm": one("BatchNorm"),
    "batch statistics": one("BatchNorm", "use_global_stats: false", "batch_norm"),
    "in place": one("TanH")
    + "".join(one(kind, bottoms="y") for kind in ("BatchNorm", "PReLU", "Bias", "ReLU", "Dropout"))
    + one("Scale", "bias_term: true", bottoms="y"),
    "mvn": one("MVN"),
    "mvn of means": one("MVN", "normalize_variance: false across_channels: true"),
    "scale": one("Scale", "bias_term: true axis: 2"),
    "frozen scale": layer("Scale", "x", "y", f"{FROZEN} scale_param {{ bias_term: true }}"),
    "scalar scale": one("Scale", "num_axes: 0"),
    "whole scale": one("Scale", "num_axes: -1"),
    "scale by a bottom": GATES + one("Scale", "axis: 0", bottoms="x g"),
    "scale by its like": one("TanH", tops="t") + one("Scale", "axis: 0", bottoms="x t"),
    "bias": one("Bias", "num_axes: 2"),
    "bias by a bottom": GATES + one("Bias", "axis: 0", bottoms="x g"),
    "prelu": one("PReLU"),
    "shared prelu": one("PReLU", "channel_shared: true"),
    "leaky relu": one("ReLU", "negative_slope: 0.1"),
    "elu": one("ELU", "alpha: 0.5"),
    "bnll": one("BNLL"),
    "sigmoid": one("Sigmoid"),
    "logarithm": one("AbsVal", tops="a") + one("Log", "base: 2 scale: 3 shift: 1", bottoms="a"),
    "exponential": one("Exp", "base: 2 scale: 0.5 shift: 1"),
    "power": one("Power", "power: 3 scale: 0.5 shift: 1"),
    "softmax": one("Softmax", "axis: -2"),
    "dropout": one("Dropout"),
    "inner product": dense("x", "y", fields="transpose: true axis: 2"),
    "frozen inner product": dense("x", "y", rest=FROZEN),
    "eltwise": "".join(
        one("Eltwise", fields, tops=top, bottoms=bottoms)
        for fields, bottoms, top in [("operation: PROD", "x x", "a"), ("operation: MAX", "x a", "b")]
    )
    + one("Eltwise", "coeff: 1 coeff: -2 coeff: 0.5", bottoms="x a b"),
    "slice and concat": one("Slice", "slice_point: 1", tops="a b") + one("Concat", bottoms="b a"),
    "single slice and concat": one("Slice", tops="a") + one("Concat", bottoms="a"),
    "silence": one("Slice", "axis: 3", tops="y b") + layer("Silence", "b", ""),
    "split": one("Split", tops="a b") + one("Concat", "axis: 2", bottoms="a b"),
    "crop": conv("x", "c") + one("Crop", "offset: 1 offset: 2", bottoms="x c"),
    "flatten": one("Flatten", "end_axis: 2"),
    "reshape": one("Reshape", "axis: 1 num_axes: 2 shape { dim: -1 dim: 2 }"),
    "reshape then flatten": one("Reshape", "shape { dim: 0 dim: 2 dim: -1 }", tops="r") + one("Flatten", bottoms="r"),
    "tile": one("Tile", "tiles: 2 axis: 3"),
    "mean": one("Reduction", "operation: MEAN axis: 2 coeff: 3"),
    "sum": one("Reduction", "axis: 2"),
    "sum of squares": one("Reduction", "operation: SUMSQ axis: 3"),
    "sum of magnitudes": one("Reduction", "operation: ASUM axis: 3"),
    "parameter": one("Parameter", "shape { dim: 4 }", tops="p", bottoms="") + one("Bias", bottoms="x p"),
    "stopped gradient": layer("Eltwise", "x x", "y", "propagate_down: false propagate_down: true"),
    "second loss": layer("TanH", "x", "t", "loss_weight: 0.5") + one("ReLU", bottoms="t"),
}

_IDS = source("ids", 2)
_THRESHOLD = one("Threshold", "threshold: 0.2", tops="t")
FORWARD_ONLY = {
    "threshold": one("Threshold", "threshold: 0.2"),
    "argmax": one("ArgMax", "out_max_val: true top_k: 3"),
    "argmax on an axis": one("ArgMax", "axis: 1"),
    "largest on an axis": one("ArgMax", "axis: 2 out_max_val: true"),
    "argmax among equals": _THRESHOLD + one("ArgMax", "axis: 1 top_k: 2", bottoms="t"),
    "first argmax among equals": _THRESHOLD + one("ArgMax", "axis: 1", bottoms="t"),
}
INDEXED = {
    "embed": _IDS
    + one("Embed", "input_dim: 3 num_output: 4", tops="e", bottoms="ids")
    + one("Bias", "axis: 0", bottoms="x e"),
    "batch reindex": _IDS + one("BatchReindex", bottoms="x ids"),
    "filter": _IDS + one("Filter", bottoms="x ids"),
}
DEPLOYS = {
    name: source("x", 2, 4, 7, 6) + body
    for name, body in (BODIES | FORWARD_ONLY | INDEXED).items()
    if name not in ("pooling mask", "filter", "second loss", "parameter")
}

_LABEL = source("label", 2)
_CLASSIFY = dense("y", "scores") + _LABEL + layer("SoftmaxWithLoss", "scores label", "loss")
_STEM = source("image", 2, 3, 9, 8) + conv("image", "x")
_FORCED = "force_backward: true\n" + source("x", 2, 4, 7, 6)
_SCORES = _STEM + dense("x", "scores") + _LABEL
_TARGET = source("target", 2, 5)


def _recurrent(kind, bottoms="", tops="", extra="", steps=3):
    fields = f"num_output: 4 expose_hidden: {bool(tops)}"
    return (
        source("words", steps, 2, 6)
        + source("cont", steps, 2)
        + extra
        + dense("words", "x", fields="axis: 2")
        + one(kind, fields, "recurrent", f"y {tops}", f"x cont {bottoms}")
        + layer("Reduction", "y", "loss", "loss_weight: 1")
    )


NETS = {
    **{name: _STEM + body + _CLASSIFY for name, body in (BODIES | INDEXED).items()},
    **{f"{name}, forced": _FORCED + body for name, body in BODIES.items()},
    **{f"{name}, first": source("x", 2, 4, 7, 6) + body + _CLASSIFY for name, body in (BODIES | FORWARD_ONLY).items()},
    "forced backward": "force_backward: true\n" + _STEM + conv("x", "y", rest=FROZEN * 2),
    "declared statistics": source("x", 2, 4, 7, 6) + layer("BatchNorm", "x", "y", FROZEN * 3) + _CLASSIFY,
    "lstm feeding a classifier": _recurrent("LSTM").replace("loss_weight: 1", "")
    + source("label", 3)
    + _CLASSIFY.replace(_LABEL, "").replace('top: "loss"', 'top: "cost"'),
    "no loss": _STEM,
    "side branch": _STEM + conv("x", "side") + one("ReLU") + _CLASSIFY,
    "unnamed loss": _SCORES + layer("SoftmaxWithLoss", "scores label", ""),
    "weightless loss": _SCORES + layer("SoftmaxWithLoss", "scores label", "loss", "loss_weight: 0"),
    "loss read again": _SCORES
    + layer("SoftmaxWithLoss", "scores label", "x2", "loss_weight: 2")
    + one("TanH", bottoms="x2"),
    "dense labels": _STEM + source("label", 2, 1, 7, 6) + layer("SoftmaxWithLoss", "x label", "loss"),
    "accuracy": _SCORES + layer("Accuracy", "scores label", "all each") + layer("HingeLoss", "scores label", "loss"),
    "multinomial": _SCORES + one("Softmax", bottoms="scores") + layer("MultinomialLogisticLoss", "y label", "loss"),
    "infogain": _SCORES + source("matrix", 1, 1, 5, 5) + layer("InfogainLoss", "scores label matrix", "loss"),
    "euclidean": _SCORES + _TARGET + layer("EuclideanLoss", "scores target", "loss"),
    "cross entropy": _SCORES + _TARGET + layer("SigmoidCrossEntropyLoss", "scores target", "loss"),
    "weighted cross entropy": _SCORES
    + _TARGET
    + layer("SigmoidCrossEntropyLoss", "scores target", "loss", "loss_weight: 2"),
    "contrastive": _SCORES + dense("x", "other") + layer("ContrastiveLoss", "scores other label", "loss"),
    "dummy data": layer(
        "DummyData",
        "",
        "y label",
        'dummy_data_param { shape { dim: [2, 9] } shape { dim: 2 } data_filler { type: "gaussian" } data_filler { } }',
    )
    + _CLASSIFY.replace(_LABEL, ""),
    "lstm": _recurrent("LSTM"),
    "lstm of one step": _recurrent("LSTM", steps=1),
    "lstm with a static input": _recurrent("LSTM", "static", extra=source("static", 2, 7)),
    "lstm with exposed states": _recurrent("LSTM", "h0 c0", "hT cT", source("h0 c0", 1, 2, 4)),
    "rnn": _recurrent("RNN"),
    "rnn with a static input": _recurrent("RNN", "static", extra=source("static", 2, 7)),
}

_PHASED = (
    source("image", 4, 3, 9, 8).replace(" input_param", " include { phase: TRAIN } input_param")
    + source("image", 6, 3, 9, 8).replace(" input_param", " include { phase: TEST } input_param")
    + conv("image", "x", rest="param { decay_mult: 1 } param { decay_mult: 0 }")
    + one("BatchNorm")
    + layer("Reduction", "y", "loss", "loss_weight: 1")
)
SOLVERS = {
    name: f'base_lr: 0 lr_policy: "fixed" {fields}\nnet_param {{\n{_PHASED}}}\n'
    for name, fields in {
        **{kind: f'type: "{kind}"' for kind in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")},
        "old type": "solver_type: ADAM",
        "L1": 'regularization_type: "L1" weight_decay: 0.1',
        "L1 with Adam": 'type: "Adam" regularization_type: "L1" weight_decay: 0.1',
        "accumulating": "iter_size: 3",
        "test net": "test_iter: 1 test_interval: 1",
        "two late test nets": "test_iter: 1 test_iter: 2 test_interval: 1 test_initialization: false",
    }.items()
}


def read(text):
    return caffe.from_text(TextFile("net.prototxt", text), "net")


def nodes_of(text):
    layers = wire(read(text).network.instance(training=False))
    return infer_shapes(layers, size_inputs(sources_of(layers), None, None))


def values(seed, shape):
    """The same on every version of NumPy."""
    return np.sin(zlib.crc32(seed.encode()) % 997 + np.arange(np.prod(shape, dtype=int)) ** 2 * 0.7).reshape(shape)


def feeds(text):
    inputs = {top: node.tops[0] for node in nodes_of(text) if node.layer.kind == "Input" for top in node.layer.tops}
    return {name: np.float32([1, 0] if name == "ids" else values(name, shape)) for name, shape in inputs.items()}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def blob(array):
    return field(7, field(1, b"".join(map(varint, array.shape)))) + field(5, array.astype("<f4").tobytes())


def stored_layer(name, blobs):
    return field(100, field(1, name.encode()) + b"".join(field(7, each) for each in blobs))


def weights(node):
    arrays = [values(f"{node.layer.name}{slot}", shape) for slot, shape in enumerate(node.params)]
    return [np.abs(array) + 0.1 for array in arrays] if node.layer.kind == "BatchNorm" else arrays


def caffemodel(text):
    return b"".join(stored_layer(node.layer.name, map(blob, weights(node))) for node in nodes_of(text))


def fingerprint(array):
    """The shape, and a few weighted means that a change in any value would move."""
    return [list(array.shape), [float(f"{np.mean(array * values(seed, array.shape)):.7g}") for seed in "abc"]]


def requested(estimate):
    """Bytes of blobs after loading, and at the peak."""
    phases = estimate.to_dict()["phases"]
    return [phases["load"]["held"]["requested"], max(phase["peak"]["requested"] for phase in phases.values())]


def run_exported(text, folder, stored=None, inputs=None):
    """Export with `stored` as the weights file, and run the result in ONNX Runtime."""
    (folder / "net.prototxt").write_text(text)
    (folder / "net.caffemodel").write_bytes(caffemodel(text) if stored is None else stored)
    netfit.export(folder / "net.prototxt", folder / "net.onnx", force=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(folder / "net.onnx", options).run(None, inputs or feeds(text))
