"""Layers that bring data in or write it out."""

from __future__ import annotations

from math import prod

from netfit.memory import Category
from netfit.runtimes.caffe.blobs import Blob, BufferRole
from netfit.runtimes.caffe.layers.base import Layer, OnHost

DEFAULT_PREFETCH = 4
# PREFETCH_COUNT in each fork's base_data_layer.hpp. SegNet's is older, and has one batch that stays on the host.
FORK_PREFETCH = {"AnnotatedData": 3, "VideoData": 3, "ImageSegData": 5, "DenseImageData": 1}


class Input(Layer):
    def fill(self) -> None:
        """The caller does this on the host, before a forward pass."""
        for top in self.tops:
            top.data.touch_host()

    def forward(self) -> None:
        pass


class BatchHolder(Layer):
    """Its tops point into batches that it holds."""

    def hold_batch(self) -> list[Blob]:
        batch = [self.blob(prod(shape or ()), BufferRole.INPUT, Category.ACTIVATIONS) for shape in self.node.tops]
        for top, blob in zip(self.tops, batch, strict=True):
            blob.data.touch_host()
            top.share_data(blob)
        return batch


class Prefetching(BatchHolder):
    """Follows base_data_layer.cpp LayerSetUp: every batch of the queue is on the host and on the GPU from the start."""

    def set_up(self) -> None:
        depth = self.context.prefetch or self.spec.block("data_param").get("prefetch", DEFAULT_PREFETCH) or 1
        current = [blob.data for blob in self.hold_batch()]
        count = (depth - 1) * sum(prod(shape or ()) for shape in self.node.tops)
        waiting = self.buffer(count, BufferRole.PREFETCHED, Category.ACTIVATIONS)
        waiting.touch_host()
        self.use([*current, waiting])


class CopyingPrefetcher(Layer):
    """The forks' data layers are older than Caffe 1.0: each pass copies a batch from the queue into the tops."""

    def set_up(self) -> None:
        depth = self.context.prefetch or FORK_PREFETCH[self.spec.kind]
        count = depth * sum(prod(shape or ()) for shape in self.node.tops)
        queue = self.buffer(count, BufferRole.PREFETCHED, Category.ACTIVATIONS)
        queue.touch_host()
        if self.spec.kind != "DenseImageData":
            queue.touch()


class MemoryData(BatchHolder, OnHost):
    def set_up(self) -> None:
        self.hold_batch()


class DummyData(OnHost):
    """Tops with a constant filler are filled once, at load (dummy_data_layer.cpp LayerSetUp)."""

    def set_up(self) -> None:
        fillers = [each.get("type", "constant") for each in self.spec.block("dummy_data_param").all("data_filler")]
        for slot, top in enumerate(self.tops):
            if not fillers or fillers[slot % len(fillers)] == "constant":
                top.data.touch_host()


class HDF5Output(OnHost):
    def set_up(self) -> None:
        self.kept = [self.buffer(prod(shape), "copy to be saved") for shape in self.node.bottoms]

    def backward(self) -> None:
        pass
