"""The primitives that the layers of cntk.layers expand to. A value is the index of its node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from netfit.formats.cntk.dictionary import Axis
from netfit.formats.cntk.geometry import WHOLE
from netfit.formats.cntk.network import CONSTANT, INPUT, PARAMETER, BlockFunction, Dynamic, Network, Node, Tensor
from netfit.formats.cntk.rules import Minibatch, output
from netfit.shapes import Shape

Kernel = int | tuple[int, int]
"""A side, or a height and a width."""


class Layers:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._tensors: list[Tensor] = []

    def network(self, source: str, result: int) -> Network:
        return Network(source, tuple(self._nodes), (("output", result),))

    def add(self, name: str, op: str, *inputs: int, **attributes: Any) -> int:
        node = Node(name, op, inputs, attributes)
        return self._append(node, output(node, [self._tensors[index] for index in inputs], Minibatch()))

    def image(self, side: int) -> int:
        tensor = Tensor((side, side, 3), Dynamic.BATCH)
        return self._append(Node("image", INPUT, saved=tensor), tensor)

    def biased(self, name: str, x: int, filters: int, size: Kernel, stride: int = 1, *, pad: bool = True) -> int:
        """Convolution, bias and ReLU."""
        x = self._convolution(name, x, filters, size, stride, pad)
        return self.relu(f"{name}.relu", self.add(f"{name}.bias", "Plus", x, self._leaf(f"{name}.b", (1, 1, filters))))

    def normalised(
        self, name: str, x: int, filters: int, size: Kernel, stride: int = 1, *, pad: bool = True, relu: bool = True
    ) -> int:
        """Convolution, batch normalisation and ReLU."""
        x = self._convolution(name, x, filters, size, stride, pad)
        learned = [self._leaf(f"{name}.{part}", (filters,)) for part in ("scale", "shift")]
        counted = [self._leaf(f"{name}.{part}", (filters,), CONSTANT) for part in ("mean", "variance")]
        count = self._leaf(f"{name}.count", (), CONSTANT, 0.0)
        x = self.add(f"{name}.norm", "BatchNormalization", x, *learned, *counted, count, spatial=1, epsilon=1e-5)
        return self.relu(f"{name}.relu", x) if relu else x

    def dense(self, name: str, x: int, outputs: int) -> int:
        x = self.add(name, "Times", self._leaf(f"{name}.W", (outputs, *self._tensors[x].shape)), x, outputRank=1)
        return self.add(f"{name}.bias", "Plus", x, self._leaf(f"{name}.b", (outputs,)))

    def relu(self, name: str, x: int) -> int:
        return self.add(name, "ReLU", x)

    def dropout(self, name: str, x: int) -> int:
        return self.add(name, "Dropout", x, dropoutRate=0.5)

    def splice(self, name: str, *parts: int) -> int:
        return self.add(name, "Splice", *parts, axis=Axis(2))

    def pool(self, name: str, x: int, size: int, stride: int, *, pad: bool = False, average: bool = False) -> int:
        window = {"poolingWindowShape": (size, size), "strides": (stride, stride), "autoPadding": [pad, pad]}
        return self.add(name, "Pooling", x, poolingType=int(average), **window)

    def global_pool(self, name: str, x: int) -> int:
        return self.add(name, "Pooling", x, poolingType=1, poolingWindowShape=WHOLE)

    def local_response(self, name: str, x: int) -> int:
        """CNTK has no primitive for it: the squares are summed by a convolution along the channels."""
        radius, bias, alpha, beta = 2, 1.0, 1e-4, 0.75
        size = 2 * radius + 1
        y = self.add(f"{name}.square", "ElementTimes", x, x)
        y = self.add(f"{name}.volume", "Reshape", y, newShape=(-1, 1), beginAxis=Axis(2), endAxis=Axis(3))
        window = self._leaf(f"{name}.window", (1, 1, size, 1), CONSTANT, alpha / size)
        y = self.add(f"{name}.sum", "Convolution", window, y, autoPadding=[True])
        y = self.add(f"{name}.image", "Reshape", y, newShape=(-1,), beginAxis=Axis(2), endAxis=Axis(4))
        y = self.add(f"{name}.shift", "Plus", self._leaf(f"{name}.bias", (), CONSTANT, bias), y)
        y = self.add(f"{name}.log", "Log", y)
        y = self.add(f"{name}.power", "ElementTimes", self._leaf(f"{name}.beta", (), CONSTANT, beta), y)
        y = self.add(f"{name}.inverse", "Reciprocal", self.add(f"{name}.exp", "Exp", y))
        y = self.add(name, "ElementTimes", x, y)
        terms = {"depthRadius": radius, "bias": bias, "alpha": alpha, "beta": beta}
        self._nodes[y] = replace(self._nodes[y], block=BlockFunction("LocalResponseNormalization", (x,), terms))
        return y

    def _convolution(self, name: str, x: int, filters: int, size: Kernel, stride: int, pad: bool) -> int:
        height, width = (size, size) if isinstance(size, int) else size
        channels = self._tensors[x].shape[-1]
        kernel = self._leaf(f"{name}.W", (width, height, channels, filters))
        strides = (stride, stride, channels)
        return self.add(name, "Convolution", kernel, x, strides=strides, autoPadding=[pad, pad, False])

    def _leaf(self, name: str, shape: Shape, op: str = PARAMETER, value: float | None = None) -> int:
        return self._append(Node(name, op, saved=Tensor(shape), values=value), Tensor(shape))

    def _append(self, node: Node, tensor: Tensor) -> int:
        self._nodes.append(node)
        self._tensors.append(tensor)
        return len(self._nodes) - 1
