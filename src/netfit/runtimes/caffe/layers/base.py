"""What every layer touches, and the simple variations on it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress
from math import prod
from typing import ClassVar, NamedTuple

from netfit.formats.caffe.graph import Node
from netfit.memory import Category
from netfit.runtimes.caffe.blobs import ELEMENT_BYTES, Blob, Memory, SyncedMemory


class Context(NamedTuple):
    """What all the layers of one net share."""

    memory: Memory
    training: bool
    prefetch: int | None = None
    """Batches that each data layer holds, in place of the file's figure."""
    groups_without_cudnn: bool = False
    """Convolutions with groups have engine: CAFFE, whatever the file says."""


class Layer:
    """Forward touches bottoms, parameters and tops; backward, the gradients of those that need one."""

    host_only: ClassVar[bool] = False
    """It has no GPU code, so its blobs are copied to the host."""
    always_propagates: ClassVar[bool] = False
    """Backward writes the first bottom's gradient whether or not that is needed."""
    never_forced: ClassVar[int | None] = None
    """The bottom that force_backward leaves alone (AllowForceBackward)."""

    def __init__(self, context: Context, node: Node, index: int | None, bottoms: list[Blob], tops: list[Blob]) -> None:
        self.context, self.memory = context, context.memory
        self.node, self.spec, self.index = node, node.layer, index
        self.bottoms, self.tops = bottoms, tops
        self.shape = node.bottoms[0] if node.bottoms else ()
        self.count = prod(self.shape)
        self.params = [self.blob(prod(shape), "weights", Category.WEIGHTS) for shape in node.params]
        self.kept: list[SyncedMemory] = []
        """Buffers of its own that every forward pass touches."""
        self.trained = [self.spec.param(slot).lr_mult != 0 for slot in range(len(self.params))]
        self.propagate = [False] * len(bottoms)
        weights = self.spec.loss_weights or ((1.0,) if self.spec.kind.endswith("Loss") else ())
        self.losses = [top for top, weight in zip(tops, weights, strict=False) if weight]

    @property
    def in_place(self) -> bool:
        return self.bottoms[0] is self.tops[0]

    def blob(self, count: int, label: str, category: Category = Category.WORKSPACE) -> Blob:
        return Blob(self.memory, count, category, self.index, label)

    def buffer(self, count: int, label: str, category: Category = Category.WORKSPACE) -> SyncedMemory:
        return SyncedMemory(self.memory, ELEMENT_BYTES * count, category, self.index, label)

    def saved(self, count: int, label: str) -> SyncedMemory:
        """Values of the forward pass that are kept for the backward pass."""
        return self.buffer(count, label, Category.ACTIVATIONS)

    def ones(self, count: int) -> SyncedMemory:
        """A vector of ones, which Caffe fills on the host at load and sums or broadcasts with."""
        buffer = self.buffer(count, "vector of ones")
        buffer.touch_host()
        return buffer

    def take_cudnn(self, block: str, handles: int = 1) -> bool:
        """Use cuDNN if the build has it and the layer does not ask for Caffe's engine (layer_factory.cpp)."""
        if self.memory.cudnn and self.spec.block(block).get("engine") != "CAFFE":
            self.memory.add_handles(handles, self.index)
            return True
        return False

    def use(self, buffers: Iterable[SyncedMemory]) -> None:
        for buffer in buffers:
            if self.host_only:
                buffer.touch_host()
            else:
                buffer.touch()

    def load(self) -> None:
        """Follows include/caffe/layer.hpp SetUp: parameters are filled, and loss weights set, on the host."""
        for param in self.params:
            param.data.touch_host()
        self.set_up()
        for top in self.losses:
            top.diff.touch_host()

    def set_up(self) -> None:
        """Make the layer's own buffers."""

    def forward(self) -> None:
        self.use([blob.data for blob in (*self.bottoms, *self.params, *self.tops)])
        self.use(self.kept)

    def backward(self) -> None:
        buffers = [param.diff for param in compress(self.params, self.trained)]
        buffers += [bottom.diff for bottom in compress(self.bottoms, self.propagate)]
        if self.always_propagates:
            buffers.append(self.bottoms[0].diff)
        if buffers:
            self.use([*(top.diff for top in self.tops), *buffers])


class Activation(Layer):
    """ReLU, Sigmoid and TanH, for which cuDNN has a layer."""

    def set_up(self) -> None:
        self.take_cudnn(f"{self.spec.kind.lower()}_param")


class OnHost(Layer):
    host_only = True


class ForwardOnHost(OnHost):
    """It has nothing to do going backward."""

    def backward(self) -> None:
        pass


class Unknown(Layer):
    """A layer without rules, or after one. It may run on the host, pass no gradient, or only rename a bottom."""

    def forward(self) -> None:
        by_size, in_place = {each.data.size: each for each in self.bottoms}, set(self.bottoms)
        for top in self.tops:
            if top.data.size in by_size and top not in in_place:
                top.share(by_size[top.data.size])
            elif not self.bottoms:
                top.data.touch_host()

    def backward(self) -> None:
        pass


class AlwaysPropagating(Layer):
    always_propagates = True


class Crop(Layer):
    def backward(self) -> None:
        """The second bottom gives only its shape, and gets no gradient."""
        self.use([self.tops[0].diff, self.bottoms[0].diff])


class Silence(Layer):
    def forward(self) -> None:
        pass


class Split(Layer):
    """Its tops share the bottom's data, but each has a gradient of its own."""

    def forward(self) -> None:
        for top in self.tops:
            top.share_data(self.bottoms[0])


class Flatten(Split):
    def backward(self) -> None:
        self.bottoms[0].share_diff(self.tops[0])


class View(Layer):
    """Reshape, and a Concat or a Slice of one part: the top is the bottom under another shape."""

    def set_up(self) -> None:
        self.tops[0].share(self.bottoms[0])

    forward = set_up

    def backward(self) -> None:
        pass


class Parameter(View):
    def load(self) -> None:
        """Nothing fills it, so it is allocated when first read."""

    def forward(self) -> None:
        self.tops[0].share(self.params[0])
