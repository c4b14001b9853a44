"""The layers of Fast and Faster R-CNN, from the sources that `formats.caffe.forks.rcnn` names."""

from __future__ import annotations

from math import prod

from netfit.memory import Category
from netfit.runtimes.caffe.blobs import ELEMENT_BYTES, BufferRole
from netfit.runtimes.caffe.layers.base import ForwardOnHost, Layer
from netfit.runtimes.caffe.layers.losses import Loss

_BEFORE_SUPPRESSION = {True: 12000, False: 6000}
"""RPN_PRE_NMS_TOP_N, by whether the net is training."""


class ProposalLayer(ForwardOnHost):
    def forward(self) -> None:
        super().forward()
        if self.memory.gpu:  # lib/nms/nms_kernel.cu _nms: the boxes, and a bit for each pair of them
            boxes = min(self.count // 2, _BEFORE_SUPPRESSION[self.context.training])
            size = boxes * (5 * ELEMENT_BYTES + 8 * -(-boxes // 64))
            self.memory.trace.briefly(size, Category.WORKSPACE, self.index, "overlap mask")


class ROIPooling(Layer):
    """Also PSROIPooling: both note where each output came from."""

    def set_up(self) -> None:
        self.kept = [self.saved(prod(self.node.tops[0] or ()), BufferRole.POOLING_MASK)]

    def backward(self) -> None:
        if self.propagate[0]:
            self.use([self.tops[0].diff, self.bottoms[0].diff])


class SmoothL1Loss(Loss):
    never_forced = None

    def set_up(self) -> None:
        self.kept = [self.saved(2 * self.count, "differences")]
        if len(self.bottoms) == 4 or "smooth_l1_loss_param" in self.spec.message:  # Faster R-CNN's, not the earlier one
            self.kept.append(self.ones(self.count))

    def backward(self) -> None:
        self.use(bottom.diff for bottom, wanted in zip(self.bottoms[:2], self.propagate, strict=False) if wanted)
