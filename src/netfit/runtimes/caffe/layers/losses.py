"""Softmax, the losses and Accuracy."""

from __future__ import annotations

from math import prod
from typing import ClassVar

from netfit.formats.caffe import geometry
from netfit.memory import Category
from netfit.runtimes.caffe.blobs import SyncedMemory
from netfit.runtimes.caffe.layers.base import AlwaysPropagating, Layer, OnHost


def _softmax_buffers(layer: Layer) -> list[SyncedMemory]:
    """What a Softmax, on its own or inside a loss, keeps where Caffe computes (softmax_layer.cpp Reshape)."""
    classes = layer.shape[geometry.class_axis(layer.spec, layer.shape)]
    layer.ones(classes)
    return [] if layer.take_cudnn("softmax_param") else [layer.buffer(layer.count // classes, "softmax scale")]


class Softmax(AlwaysPropagating):
    def set_up(self) -> None:
        self.kept = _softmax_buffers(self)


class Accuracy(OnHost):
    def set_up(self) -> None:
        self.kept = [self.buffer(prod(shape or ()), "class counts") for shape in self.node.tops[1:]]

    def backward(self) -> None:
        pass


class Loss(Layer):
    never_forced: ClassVar[int | None] = 1

    def backward(self) -> None:
        self.use(bottom.diff for bottom, wanted in zip(self.bottoms, self.propagate, strict=True) if wanted)


class SoftmaxWithLoss(Loss):
    def set_up(self) -> None:
        self.inner = _softmax_buffers(self)
        self.probabilities = self.blob(self.count, "probabilities", Category.ACTIVATIONS)
        if self.inner_has_weight():
            self.probabilities.diff.touch_host()
            self.inner.append(self.probabilities.diff)
        if len(self.tops) > 1:
            self.tops[1].share_data(self.probabilities)
        if self.memory.gpu and not self.host_only:  # softmax_loss_layer.cu sums in the gradients
            self.inner.append(self.probabilities.diff)

    def inner_has_weight(self) -> bool:
        """The inner Softmax inherits the loss weight, which gives its top a gradient at load."""
        return self.tops[0] in self.losses

    def forward(self) -> None:
        for buffer in (self.probabilities.data, *self.inner):
            buffer.touch()
        super().forward()
        if self.memory.gpu and not self.host_only:
            self.bottoms[0].diff.touch()


class InfogainLoss(SoftmaxWithLoss, OnHost):
    def set_up(self) -> None:
        super().set_up()
        classes = self.shape[geometry.class_axis(self.spec, self.shape)]
        self.row_sums = self.buffer(classes, "infogain matrix")
        self.kept = [self.probabilities.data]
        if len(self.bottoms) == 2:
            self.use([self.buffer(classes * classes, "infogain matrix"), self.row_sums])

    def inner_has_weight(self) -> bool:
        return True

    def backward(self) -> None:
        super().backward()
        if self.propagate[0]:
            self.row_sums.touch_host()


class SigmoidCrossEntropyLoss(Loss):
    def set_up(self) -> None:
        output = self.blob(self.count, "probabilities", Category.ACTIVATIONS)
        self.kept = [output.data]
        if any(self.spec.loss_weights):  # the inner Sigmoid is made before the default weight is added
            output.diff.touch_host()
            self.kept.append(output.diff)

    def forward(self) -> None:
        super().forward()
        if self.memory.gpu:  # sigmoid_cross_entropy_loss_layer.cu sums in the gradients
            self.use(bottom.diff for bottom in self.bottoms)


class EuclideanLoss(Loss):
    never_forced = None

    def set_up(self) -> None:
        self.kept = [self.saved(self.count, "differences")]


class ContrastiveLoss(Loss):
    never_forced = 2

    def set_up(self) -> None:
        squares = self.count if self.memory.gpu else 0
        ones = self.ones(self.count // self.shape[0])
        self.kept = [ones, self.saved(self.count + squares + self.shape[0], "differences")]


class MultinomialLogisticLoss(Loss, OnHost):
    pass


class HingeLoss(Loss, OnHost):
    def forward(self) -> None:
        super().forward()
        self.bottoms[0].diff.touch_host()  # it works in the gradient
