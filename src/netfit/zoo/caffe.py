"""AlexNet, CaffeNet and SqueezeNet as Caffe prototxt: a deploy net for inference, with data and a loss for training.

The architectures are those of Krizhevsky et al. (2012), as the Caffe model zoo has them, and of Iandola et al. (2016).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from netfit.formats import Mode, Model, caffe
from netfit.formats.caffe.prototxt import layer_text
from netfit.text import TextFile
from netfit.zoo.entry import Entry

_SIDE = 227
_CLASSES = 1000
_DEPLOY_BATCH = 10
_FILLER = 'weight_filler { type: "xavier" }'


class _Net:
    """Adds layers, each reading the last one's top unless told otherwise."""

    def __init__(self, name: str, training: bool, batches: tuple[int, int]) -> None:
        self.training, self.top = training, "data"
        self.blocks = [f'name: "{name}"\n']
        if not training:
            shape = f"input_param {{ shape {{ dim: {_DEPLOY_BATCH} dim: 3 dim: {_SIDE} dim: {_SIDE} }} }}"
            self.blocks.append(layer_text("data", "Input", [], ["data"], shape))
            return
        for phase, batch in zip(("TRAIN", "TEST"), batches, strict=True):
            lines = (
                f"include {{ phase: {phase} }}",
                f"transform_param {{ crop_size: {_SIDE} mean_value: [104, 117, 123] }}",
                f'data_param {{ source: "{phase.lower()}_lmdb" backend: LMDB batch_size: {batch} }}',
            )
            self.blocks.append(layer_text("data", "Data", [], ["data", "label"], *lines))

    def add(self, name: str, kind: str, *lines: str, bottoms: tuple[str, ...] = ()) -> str:
        self.blocks.append(layer_text(name, kind, bottoms or [self.top], [name], *lines))
        self.top = name
        return name

    def in_place(self, name: str, kind: str) -> None:
        self.blocks.append(layer_text(name, kind, [self.top], [self.top]))

    def convolution(self, name: str, outputs: int, kernel: int, **more: int) -> str:
        fields = "".join(f" {field}: {value}" for field, value in more.items())
        block = f"convolution_param {{ num_output: {outputs} kernel_size: {kernel}{fields} {_FILLER} }}"
        self.add(name, "Convolution", block)
        self.in_place(f"{name}/relu", "ReLU")
        return name

    def pool(self, name: str) -> None:
        self.add(name, "Pooling", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }")

    def norm(self, name: str) -> None:
        self.add(name, "LRN", "lrn_param { local_size: 5 alpha: 0.0001 beta: 0.75 }")

    def dense(self, name: str, outputs: int) -> None:
        self.add(name, "InnerProduct", f"inner_product_param {{ num_output: {outputs} {_FILLER} }}")

    def finish(self, *, top5: bool = False, accuracy_in_training: bool = False) -> str:
        if not self.training:
            self.add("prob", "Softmax")
            return "".join(self.blocks)
        bottoms, rule = (self.top, "label"), [] if accuracy_in_training else ["include { phase: TEST }"]
        self.add("loss", "SoftmaxWithLoss", bottoms=bottoms)
        self.add("accuracy", "Accuracy", *rule, bottoms=bottoms)
        if top5:
            self.add("accuracy_top5", "Accuracy", *rule, "accuracy_param { top_k: 5 }", bottoms=bottoms)
        return "".join(self.blocks)


def _alexnet(name: str, training: bool, *, pool_first: bool) -> str:
    net = _Net(name, training, (256, 50))
    for stage, (outputs, kernel, more) in enumerate([(96, 11, {"stride": 4}), (256, 5, {"pad": 2, "group": 2})], 1):
        net.convolution(f"conv{stage}", outputs, kernel, **more)
        steps = [partial(net.norm, f"norm{stage}"), partial(net.pool, f"pool{stage}")]
        for step in steps[::-1] if pool_first else steps:
            step()
    net.convolution("conv3", 384, 3, pad=1)
    net.convolution("conv4", 384, 3, pad=1, group=2)
    net.convolution("conv5", 256, 3, pad=1, group=2)
    net.pool("pool5")
    for stage in (6, 7):
        net.dense(f"fc{stage}", 4096)
        net.in_place(f"relu{stage}", "ReLU")
        net.in_place(f"drop{stage}", "Dropout")
    net.dense("fc8", _CLASSES)
    return net.finish()


def _squeezenet(name: str, training: bool, *, revised: bool) -> str:
    net = _Net(name, training, (32, 25))
    net.convolution("conv1", 64 if revised else 96, 3 if revised else 7, stride=2)
    net.pool("pool1")
    for stage in range(2, 10):
        squeezed = 16 * (stage // 2)
        squeeze = net.convolution(f"fire{stage}/squeeze1x1", squeezed, 1)
        narrow = net.convolution(f"fire{stage}/expand1x1", 4 * squeezed, 1)
        net.top = squeeze
        wide = net.convolution(f"fire{stage}/expand3x3", 4 * squeezed, 3, pad=1)
        net.add(f"fire{stage}/concat", "Concat", bottoms=(narrow, wide))
        if stage in ((3, 5) if revised else (4, 8)):
            net.pool(f"pool{stage}")
    net.in_place("drop9", "Dropout")
    net.convolution("conv10", _CLASSES, 1, pad=0 if revised else 1)
    net.add("pool10", "Pooling", "pooling_param { pool: AVE global_pooling: true }")
    return net.finish(top5=True, accuracy_in_training=revised)


def _entry(name: str, summary: str, text: Callable[[str, bool], str]) -> Entry:
    def build(name: str, mode: Mode) -> Model[caffe.Network]:
        return caffe.from_text(TextFile(f"zoo:{name}", text(name, mode == "train")), name)

    return Entry(name, "caffe", summary, build)


ENTRIES = (
    _entry("alexnet", "ImageNet classifier, 61 M parameters", partial(_alexnet, pool_first=False)),
    _entry("caffenet", "AlexNet with pooling before normalisation", partial(_alexnet, pool_first=True)),
    _entry("squeezenet-1.0", "ImageNet classifier, 1.2 M parameters", partial(_squeezenet, revised=False)),
    _entry("squeezenet-1.1", "SqueezeNet with earlier pooling", partial(_squeezenet, revised=True)),
)
