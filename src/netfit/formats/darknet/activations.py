"""Darknet's activation functions as ONNX nodes (activations.h, activations.c)."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from netfit.formats.darknet.nodes import Nodes

_ONLY_IN = {
    "swish": ("convolutional", "shortcut"),
    "mish": ("convolutional", "shortcut"),
    "hard_mish": ("convolutional",),
    "normalize_channels": ("convolutional",),
    "normalize_channels_softmax": ("convolutional",),
    "normalize_channels_softmax_maxval": ("convolutional",),
}
"""In any other kind of layer Darknet gives zeros for these."""

SUM_EPSILON = 1e-4
"""What Darknet adds to a sum before dividing by it."""


def activate(op: Nodes, x: ir.Value, activation: str) -> ir.Value:
    kinds = _ONLY_IN.get(activation)
    op.refuse_if(bool(kinds and op.sized.layer.kind not in kinds), f"Darknet gives zeros for {activation} here")
    return _ACTIVATE[activation](op, x)


def _gelu(op: Nodes, x: ir.Value) -> ir.Value:
    inner = op("Mul", x, op("Add", op("Mul", op("Mul", x, x), 0.035677), 0.797885))
    return op("Mul", op("Mul", x, 0.5), op("Add", op("Tanh", inner), 1.0))


def _stair(op: Nodes, x: ir.Value) -> ir.Value:
    step = op("Floor", op("Mul", x, 0.5))
    return op("Add", step, op("Relu", op("Sub", op("Sub", x, op("Mul", step, 2.0)), 1.0)))


def _bent(op: Nodes, x: ir.Value, low: float, high: float, inside: float, outside: float) -> ir.Value:
    """One slope between `low` and `high`, and another beyond them."""
    return op("Add", op("Mul", x, outside), op("Mul", op("Clip", x, low, high), inside - outside))


def _share_of_channels(op: Nodes, x: ir.Value) -> ir.Value:
    return op("Div", x, op("Add", op("ReduceSum", x, [1]), SUM_EPSILON))


_ACTIVATE: dict[str, Callable[[Nodes, ir.Value], ir.Value]] = {
    "linear": lambda op, x: x,
    "leaky": lambda op, x: op("LeakyRelu", x, alpha=0.1),
    "revleaky": lambda op, x: op("LeakyRelu", x, alpha=0.1),
    "relie": lambda op, x: op("LeakyRelu", x, alpha=0.01),
    "logistic": lambda op, x: op("Sigmoid", x),
    "loggy": lambda op, x: op("Tanh", op("Mul", x, 0.5)),
    "tanh": lambda op, x: op("Tanh", x),
    "relu": lambda op, x: op("Relu", x),
    "relu6": lambda op, x: op("Clip", x, 0.0, 6.0),
    "hardtan": lambda op, x: op("Clip", x, -1.0, 1.0),
    "elu": lambda op, x: op("Elu", x),
    "selu": lambda op, x: op("Selu", x, alpha=1.6732, gamma=1.0507),
    "gelu": _gelu,
    "ramp": lambda op, x: op("Add", op("Relu", x), op("Mul", x, 0.1)),
    "plse": lambda op, x: op("Add", _bent(op, x, -4.0, 4.0, 0.125, 0.01), 0.5),
    "lhtan": lambda op, x: _bent(op, x, 0.0, 1.0, 1.0, 0.001),
    "stair": _stair,
    "swish": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "mish": lambda op, x: op("Mul", x, op("Tanh", op("Softplus", x))),
    "hard_mish": lambda op, x: op("Mul", x, op("HardSigmoid", x, alpha=0.5, beta=1.0)),
    "normalize_channels": lambda op, x: _share_of_channels(op, op("Relu", x)),
    "normalize_channels_softmax": lambda op, x: _share_of_channels(op, op("Exp", x)),
    "normalize_channels_softmax_maxval": lambda op, x: _share_of_channels(
        op, op("Exp", op("Sub", x, op("ReduceMax", x, axes=[1])))
    ),
}
