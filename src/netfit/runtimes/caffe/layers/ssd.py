"""The layers of the SSD fork. Each follows its `x_layer.cpp` and `.cu` in weiliu89/caffe at 4817bf8."""

from __future__ import annotations

from math import prod

from netfit.bounds import Bounded
from netfit.formats.caffe.forks.ssd import axis_order, count_priors
from netfit.memory import Category
from netfit.runtimes.caffe.blobs import ELEMENT_BYTES, BufferRole
from netfit.runtimes.caffe.layers.base import AlwaysPropagating, ForwardOnHost, Layer
from netfit.runtimes.caffe.layers.losses import Loss

# A NormalizedBBox message: 32 bytes of fields and protobuf's header, in a vector that may hold twice its length.
_BOX_BYTES = Bounded(56, 48, 128)
_LIKELY_MATCHES = 100
"""Prior boxes that match an object, in each image of the batch that has the most. The range covers any number."""


class Permute(AlwaysPropagating):
    """With the axes in their order, the top is the bottom."""

    def set_up(self) -> None:
        self.moves = axis_order(self.spec, self.shape) != list(range(len(self.shape)))

    def forward(self) -> None:
        if self.moves:
            super().forward()
        else:
            self.tops[0].share_data(self.bottoms[0])

    def backward(self) -> None:
        if self.moves:
            super().backward()
        else:
            self.bottoms[0].share_diff(self.tops[0])


class Normalize(AlwaysPropagating):
    def set_up(self) -> None:
        batch, channels, pixels = *self.shape[:2], prod(self.shape[2:])
        norms = batch if self.spec.block("norm_param").get("across_spatial", True) else batch * pixels
        one_image = self.buffer(channels * pixels, BufferRole.INPUT_COPY)
        self.kept = [one_image, self.saved(norms, "norms"), self.ones(channels)]
        self.sums = [self.ones(pixels), self.buffer(channels + pixels, "partial sums")]

    def backward(self) -> None:
        super().backward()
        self.use(self.sums)


class PriorBox(ForwardOnHost):
    def forward(self) -> None:
        """It reads only the shapes of its bottoms."""
        self.tops[0].data.touch_host()


class DetectionOutput(Layer):
    """A GPU decodes the boxes and regroups the scores; the host suppresses the overlaps."""

    def set_up(self) -> None:
        locations, scores = map(prod, self.node.bottoms[:2])
        copies = 1 if self.spec.block("detection_output_param").get("share_location", True) else 2
        self.decoded = self.buffer(copies * locations + scores, "decoded boxes and scores")
        self.lists = _BOX_BYTES * (2 * locations // 4) + Bounded.exactly(ELEMENT_BYTES * scores)

    def forward(self) -> None:
        self.use(blob.data for blob in self.bottoms[:3])
        if self.memory.gpu:
            self.decoded.touch()
            self.decoded.touch_host()
        else:
            self.memory.trace.briefly(self.lists, Category.WORKSPACE, self.index, "lists of boxes")
        self.tops[0].data.touch_host()

    def backward(self) -> None:
        pass


class MultiBoxLoss(Loss):
    """It matches and mines on the host, and hands the chosen boxes to two inner losses that run where Caffe does."""

    host_only = True

    def set_up(self) -> None:
        self.block = self.spec.block("multibox_loss_param")
        self.priors = self.shape[0] * count_priors(self.node.bottoms)
        self.mines = self.block.get("mining_type") != "NONE"
        self.has_run = False
        if self.block.get("conf_loss_type", "SOFTMAX") == "SOFTMAX":
            self.take_cudnn("softmax_param")

    def forward(self) -> None:
        super().forward()
        trace = self.memory.trace
        lists = (_BOX_BYTES + Bounded.exactly(3 * ELEMENT_BYTES)) * self.priors  # with overlaps, matches and losses
        trace.briefly(lists, Category.WORKSPACE, self.index, "lists of boxes", self.memory.host_pool)
        if self.memory.gpu and self.mines:  # util/bbox_util.cu ComputeConfLossGPU
            trace.briefly(2 * ELEMENT_BYTES * self.priors, Category.WORKSPACE, self.index, "losses to mine")
        if not self.has_run:
            trace.alloc(self._inner_blobs(), Category.ACTIVATIONS, self.index, "chosen boxes")
        self.has_run = True

    def _inner_blobs(self) -> Bounded:
        """Each match has five blobs of four coordinates; each chosen box, scores, probabilities and gradients."""
        negatives = min(self.block.get("neg_pos_ratio", 3), self.priors)
        for_each_box = (4 if self.mines else 3) * self.block.get("num_classes") + 2

        def size(matches: int) -> int:
            chosen = min(int(matches * (1 + (negatives if negatives > 0 else 0))), self.priors)
            return ELEMENT_BYTES * int(20 * matches + for_each_box * (chosen if self.mines else self.priors))

        return Bounded(size(min(_LIKELY_MATCHES * self.shape[0], self.priors)), size(0), size(self.priors))

    def backward(self) -> None:
        self.use(bottom.diff for bottom, wanted in zip(self.bottoms[:2], self.propagate, strict=False) if wanted)
