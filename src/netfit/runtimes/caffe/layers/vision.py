"""Convolution and pooling."""

from __future__ import annotations

from itertools import compress
from math import prod

from netfit.bounds import Bounded
from netfit.devices import cudnn
from netfit.formats.caffe import geometry
from netfit.memory import Category
from netfit.runtimes.caffe.blobs import Blob, BufferRole
from netfit.runtimes.caffe.layers.base import AlwaysPropagating, Layer
from netfit.units import MIB

# cudnn_conv_layer.cpp: CUDNN_STREAMS_PER_GROUP, and workspace_limit_bytes in Reshape.
_STREAMS_PER_GROUP = 3
_WORKSPACE_LIMIT = 8 * MIB


class Convolution(Layer):
    """Each has its own column buffer for one image (base_conv_layer.cpp), or its own cuDNN handles and workspaces."""

    def set_up(self) -> None:
        self.axis, self.window = geometry.convolution_window(self.spec, self.shape)
        self.group = self.spec.block("convolution_param").get("group", 1)
        top = self.node.tops[0] or ()
        self.transposed = self.spec.kind == "Deconvolution"
        wide, narrow = (top, self.shape) if self.transposed else (self.shape, top)
        columns = wide[self.axis] * prod(self.window.kernel) * prod(narrow[self.axis + 1 :])
        self.columns = self.buffer(columns, BufferRole.COLUMNS)
        ones = [self.ones(prod(top[self.axis + 1 :]))] if len(self.params) > 1 else []
        # Caffe 1.0 has no cuDNN deconvolution, and keeps dilated convolutions to itself (layer_factory.cpp).
        suited = self.window.dilation == (1, 1)
        wanted = self.spec.kind == "Convolution" and not (self.group > 1 and self.context.groups_without_cudnn)
        self.cudnn = suited and wanted and self.take_cudnn("convolution_param", _STREAMS_PER_GROUP * self.group)
        if self.cudnn:
            self.memory.add_workspace(self._workspace() * (_STREAMS_PER_GROUP * self.group), self.index)
        else:
            self.kept = [*ones, self.columns] if self.transposed or not self.window.pointwise else ones

    def _workspace(self) -> Bounded:
        """One group's, large enough for all three directions even in TEST (cudnn_conv_layer.cpp Reshape)."""
        channels, height, width = self.shape[self.axis :]
        kernel, stride, pad = ((pair[0], pair[1]) for pair in self.window[:3])
        batch, filters = prod(self.shape[: self.axis]), self.node.params[0][0] // self.group
        one = cudnn.Convolution(batch, channels // self.group, height, width, filters, kernel, stride, pad)
        device = self.memory.device
        return Bounded.largest(cudnn.workspace(one, way, device, limit=_WORKSPACE_LIMIT) for way in cudnn.Direction)

    def backward(self) -> None:
        super().backward()
        if self.cudnn:
            return
        self.use([self.params[0].diff, *(top.diff for top in self.tops)])
        if self.transposed or not self.memory.gpu or self.trained[0]:  # conv_layer.cpp and .cu, Backward
            self.use(bottom.diff for bottom in self.bottoms)
        if any(self.propagate):
            self.columns.touch()


class ConvolutionDepthwise(AlwaysPropagating):
    """On a GPU, backward writes out every product of a weight's gradient before it sums them (conv_dw_layer.cu)."""

    def set_up(self) -> None:
        outputs, channels = prod(self.node.tops[0] or ()) * self.memory.gpu, self.shape[1]
        self.products = [self.buffer(outputs * prod(each) // channels, "gradient terms") for each in self.node.params]
        self.buffer(outputs // channels * len(self.params), "vector of ones").touch()

    def backward(self) -> None:
        super().backward()
        self.use(compress(self.products, self.trained))


class Upsample(Layer):
    def backward(self) -> None:
        """The mask gets no gradient."""
        if self.propagate[0]:
            self.use([self.tops[0].diff, self.bottoms[0].diff])


class Pooling(Layer):
    def set_up(self) -> None:
        method, count = self.spec.block("pooling_param").get("pool", "MAX"), prod(self.node.tops[0] or ())
        if method == "AVE":
            self.take_cudnn("pooling_param")
        elif len(self.tops) == 1 and (method == "MAX" or self.context.training):
            self.kept = [self.saved(count, BufferRole.POOLING_MASK)]

    def backward(self) -> None:
        if self.propagate[0]:
            self.use([self.tops[0].diff, self.bottoms[0].diff])


class SPP(Layer):
    """Spatial pyramid pooling: a Split, a Pooling and a Flatten for each level, and a Concat (spp_layer.cpp)."""

    def set_up(self) -> None:
        windows = geometry.pyramid_windows(self.spec, self.shape)
        counts = [prod((*self.shape[:2], *geometry.pooled_size(self.spec, self.shape[2:], each))) for each in windows]
        self.inner: list[Blob] = []
        if len(counts) > 1:
            pooled = self.blob(sum(counts), "pooled levels", Category.ACTIVATIONS)
            self.inner = [pooled, self.blob(len(counts) * self.count, "split input")]
            self.kept.append(pooled.data)
        if self.spec.block("spp_param").get("pool", "MAX") == "MAX":
            self.kept.append(self.saved(sum(counts), BufferRole.POOLING_MASK))

    def backward(self) -> None:
        super().backward()
        if self.propagate[0]:
            self.use(blob.diff for blob in self.inner)
