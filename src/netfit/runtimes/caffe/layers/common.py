"""Other layers with buffers of their own."""

from __future__ import annotations

from math import prod

from netfit.runtimes.caffe.blobs import BufferRole
from netfit.runtimes.caffe.layers.base import Layer


class InnerProduct(Layer):
    """Also Embed: both add their bias to each row of the top with a vector of ones."""

    def set_up(self) -> None:
        if len(self.params) > 1:
            self.kept = [self.ones(prod((self.node.tops[0] or ())[:-1]))]


class Dropout(Layer):
    def set_up(self) -> None:
        drops = self.context.training or self.spec.block("dropout_param").get("sample_weights_test")
        if drops or not self.memory.gpu:  # dropout_layer.cpp takes the mask before it asks the phase
            self.kept = [self.saved(self.count, BufferRole.DROPOUT_MASK)]


class Eltwise(Layer):
    def set_up(self) -> None:
        if self.spec.block("eltwise_param").get("operation") == "MAX":
            self.kept = [self.saved(self.count, "index of the largest")]


class Reduction(Layer):
    def set_up(self) -> None:
        if self.spec.block("reduction_param").get("operation", "SUM") in ("SUM", "MEAN"):
            self.kept = [self.ones(self.count // prod(self.node.tops[0] or ()))]


class Filter(Layer):
    def set_up(self) -> None:
        self.bottoms[-1].data.touch_host()  # Reshape reads the selector


class LSTMUnit(Layer):
    never_forced = 2

    def set_up(self) -> None:
        self.gates = self.blob(4 * self.count if self.memory.gpu else 0, "gates")
        self.kept = [self.gates.data]

    def backward(self) -> None:
        if any(self.propagate):
            self.use(blob.diff for blob in (*self.tops, *self.bottoms[:2], self.gates))
