"""Layers that normalise or rescale, most of which keep copies the size of their input."""

from __future__ import annotations

from math import prod

from netfit.formats.caffe import geometry
from netfit.formats.caffe.forks.segmentation import keeps_statistics
from netfit.memory import Category
from netfit.runtimes.caffe.blobs import ELEMENT_BYTES, BufferRole, SyncedMemory
from netfit.runtimes.caffe.layers.base import AlwaysPropagating, Layer

_CUDNN_LRN_MAX_N = 16  # cudnn.h


class LRN(Layer):
    def set_up(self) -> None:
        block = self.spec.block("lrn_param")
        self.size, self.within = block.get("local_size", 5), block.get("norm_region") == "WITHIN_CHANNEL"
        self.cudnn = (self.within or self.size <= _CUDNN_LRN_MAX_N) and self.take_cudnn("lrn_param")
        if self.cudnn and self.within:  # cudnn_lcn_layer.cpp Reshape
            self.memory.add_workspace(2 * ELEMENT_BYTES * self.count, self.index)
        elif not self.cudnn:  # within a channel: the tops of an inner Power, Pooling and Power
            self.kept = [self.saved((3 if self.within else 1) * self.count, "LRN scale")]
        self.inner_gradients = self.blob(5 * self.count, "LRN").diff

    def forward(self) -> None:
        super().forward()
        self._pad_channels(self.size - 1)

    def backward(self) -> None:
        if self.cudnn or not self.within:
            self.use([self.tops[0].diff, self.bottoms[0].diff])
            self._pad_channels(self.size + 1)
        elif self.propagate[0]:
            self.use([self.tops[0].diff, self.inner_gradients, self.bottoms[0].diff])

    def _pad_channels(self, extra: int) -> None:
        """The one-image blobs local to lrn_layer.cpp CrossChannelForward_cpu and CrossChannelBackward_cpu."""
        if not self.within and not self.memory.gpu:
            size = ELEMENT_BYTES * (self.shape[1] + extra) * prod(self.shape[2:])
            self.memory.trace.briefly(size, Category.WORKSPACE, self.index, "LRN scratch", self.memory.scratch_pool)


class BatchNorm(AlwaysPropagating):
    def set_up(self) -> None:
        batch, channels = self.shape[:2]
        self.normalized = self.blob(self.count, BufferRole.INPUT_COPY, Category.ACTIVATIONS)
        self.kept = [
            self.ones(batch + prod(self.shape[2:])),
            self.buffer((batch + 2) * channels, "statistics"),
            self.saved(self.count, BufferRole.INPUT_COPY),
            self.normalized.data,
        ]

    def backward(self) -> None:
        self.use([self.tops[0].diff, self.normalized.diff if self.in_place else self.bottoms[0].diff])


class BN(AlwaysPropagating):
    """SegNet's and PSPNet's: one buffer the size of the input, and a second unless the statistics are fixed."""

    def set_up(self) -> None:
        block, (batch, channels) = self.spec.block("bn_param"), self.shape[:2]
        fixed = block.get("frozen", False) or block.get("bn_mode") == "INFERENCE"
        rows = batch + 2 if keeps_statistics(self.spec) else 2 * batch + 2
        self.kept = [
            self.ones(batch + prod(self.shape[2:])),
            self.buffer(rows * channels, "statistics"),
            self.saved((1 if fixed else 2) * self.count, BufferRole.INPUT_COPY),
        ]


class MVN(AlwaysPropagating):
    def set_up(self) -> None:
        block = self.spec.block("mvn_param")
        self.kept = [
            self.ones(prod(self.shape[1 if block.get("across_channels") else 2 :])),
            self.buffer(prod(self.shape[:2]) * (1 + block.get("normalize_variance", True)), "statistics"),
            self.saved(self.count, BufferRole.INPUT_COPY),
        ]


class Bias(Layer):
    def set_up(self) -> None:
        start, end = geometry.broadcast_span(self.spec, self.node.bottoms)
        self.outer, self.inner = prod(self.shape[:start]), prod(self.shape[end:])
        self.sums: list[SyncedMemory] = [self.ones(self.inner)] if self.has_bias() else []
        """What only the backward pass uses where Caffe computes."""

    def has_bias(self) -> bool:
        return True

    def backward(self) -> None:
        super().backward()
        self.use(self.sums)


class Scale(Bias):
    def set_up(self) -> None:
        super().set_up()
        self.sums.append(self.ones(max(self.outer, self.inner)))
        self.partial = self.buffer(self.count // self.inner, "partial sums")
        if self.in_place:
            self.kept = [self.saved(self.count, BufferRole.INPUT_COPY)]

    def has_bias(self) -> bool:
        return bool(self.spec.block("scale_param").get("bias_term"))

    def backward(self) -> None:
        super().backward()
        learns = self.trained[0] if len(self.bottoms) == 1 else self.propagate[1]
        if learns and self.outer * self.inner > 1:
            self.bottoms[0].diff.touch()  # holds the product, wanted or not
            if self.outer > 1 and self.inner > 1:
                self.partial.touch()


class PReLU(Layer):
    def set_up(self) -> None:
        self.sums = [self.ones(prod(self.shape[1:])), self.buffer(prod(self.shape[1:]), "partial sums")]
        if self.in_place:
            self.kept = [self.saved(self.count, BufferRole.INPUT_COPY)]

    def backward(self) -> None:
        super().backward()
        if self.memory.gpu and self.trained[0]:
            self.use(self.sums)
