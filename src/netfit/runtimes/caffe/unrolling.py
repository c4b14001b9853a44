"""The net that an LSTM or an RNN layer builds inside itself, with a copy of its step for each time step.

Follows recurrent_layer.cpp LayerSetUp, and FillUnrolledNet in lstm_layer.cpp and rnn_layer.cpp.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netfit.formats import caffe
from netfit.formats.caffe.graph import Node, infer_shapes
from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.prototxt import layer_text
from netfit.formats.caffe.wiring import wire
from netfit.text import TextFile


class Unrolled(NamedTuple):
    nodes: list[Node]
    """The last is a loss that only makes every layer need backward; it is never run."""
    inputs: list[str]
    """The blobs that stand for the layer's bottoms, less any exposed states."""
    states: list[tuple[str, str]]
    """Each state's blob before the first step and after the last."""


def unroll(node: Node) -> Unrolled:
    steps, streams, hidden = node.tops[0] or ()
    states = [("h_0", f"h_{steps}"), *([("c_0", "c_T")] if node.layer.kind == "LSTM" else [])]
    inputs = ["x", "cont", "x_static"][: len(node.bottoms) - len(node.tops) + 1]
    sizes = dict(zip(inputs, node.bottoms, strict=False)) | {first: (1, streams, hidden) for first, _ in states}
    return Unrolled(infer_shapes(_layers(node.layer.kind, steps, hidden, tuple(sizes)), sizes), inputs, states)


@functools.lru_cache(maxsize=8)
def _layers(kind: str, steps: int, hidden: int, inputs: tuple[str, ...]) -> Sequence[LayerSpec]:
    text = "".join(_text(kind, steps, hidden, inputs))
    return wire(caffe.from_text(TextFile(f"unrolled {kind}", text), kind).network.instance(training=False))


def _text(kind: str, steps: int, hidden: int, inputs: tuple[str, ...]) -> Iterator[str]:
    gates, times = 4 * hidden if kind == "LSTM" else hidden, range(1, steps + 1)
    static = ["static"] if "x_static" in inputs else []
    yield _layer("Input", [], inputs)
    yield _layer("Slice", ["cont"], [f"cont_{t}" for t in times], "slice_param { axis: 0 }")
    yield _product("x", "Wx", gates, ["W_x", "b_x"], "propagate_down: true")
    if static:
        yield _product("x_static", "flat", gates, ["W_static"], "propagate_down: true", axis=1)
        yield _layer("Reshape", ["flat"], static, f"reshape_param {{ shape {{ dim: 1 dim: -1 dim: {gates} }} }}")
    yield _layer("Slice", ["Wx"], [f"Wx_{t}" for t in times], "slice_param { axis: 0 }")
    for t in times:
        yield _layer("Scale", [f"h_{t - 1}", f"cont_{t}"], [f"kept_{t}"], "scale_param { axis: 0 }")
        yield _product(f"kept_{t}", f"Wh_{t}", gates, ["W_h"])
        yield _layer("Eltwise", [f"Wh_{t}", f"Wx_{t}", *static], [f"sum_{t}"])
        if kind == "LSTM":
            yield _layer("LSTMUnit", [f"c_{t - 1}", f"sum_{t}", f"cont_{t}"], [f"c_{t}", f"h_{t}"])
        else:
            yield _layer("TanH", [f"sum_{t}"], [f"h_{t}"])
            yield _product(f"h_{t}", f"Wo_{t}", hidden, ["W_o", "b_o"])
            yield _layer("TanH", [f"Wo_{t}"], [f"o_{t}"])
    if kind == "LSTM":
        yield _layer("Split", [f"c_{steps}"], ["c_T"])
    yield _layer(
        "Concat", [f"{'h' if kind == 'LSTM' else 'o'}_{t}" for t in times], ["out"], "concat_param { axis: 0 }"
    )
    yield _layer("Reduction", ["out"], ["loss"], "loss_weight: 1")


def _layer(kind: str, bottoms: Sequence[str], tops: Sequence[str], *lines: str) -> str:
    return layer_text(tops[0], kind, bottoms, tops, *lines)


def _product(bottom: str, top: str, outputs: int, params: list[str], *lines: str, axis: int = 2) -> str:
    names = (f'param {{ name: "{name}" }}' for name in params)
    block = f"inner_product_param {{ num_output: {outputs} axis: {axis} bias_term: {len(params) - 1} }}"
    return _layer("InnerProduct", [bottom], [top], *names, block, *lines)
