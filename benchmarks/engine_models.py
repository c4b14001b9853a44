"""The networks of the engine's benchmarks, written as ONNX files with seeded random weights."""

from pathlib import Path

import netfit
from benchmarks.tiled_files import write_encoder
from netfit.formats.onnx import writer
from netfit.formats.onnx.builder import GraphBuilder, Role, random


class _Network:
    def __init__(self, name: str, side: int) -> None:
        self.graph = GraphBuilder(name)
        self.image = self.graph.input("image", (3, side, side))
        self._count = 0

    def weight(self, shape, role=Role.KERNEL, **given):
        self._count += 1
        name = f"weight{self._count}"
        return self.graph.weight(name, random(shape, role, name, **given))

    def conv(self, x, channels, filters, size=3, stride=1, group=1, activation="Relu"):
        kernel = self.weight((filters, channels // group, size, size), gain=2**0.5)
        bias, pads = self.weight((filters,), Role.BIAS), [size // 2] * 4
        x = self.graph.op("Conv", x, kernel, bias, pads=pads, strides=[stride] * 2, group=group)
        if activation == "Relu6":
            return self.graph.op("Clip", x, self.graph.constant(0.0), self.graph.constant(6.0))
        return self.graph.op(activation, x) if activation else x

    def write(self, result, path: Path) -> None:
        self.graph.output(result, "output")
        model = self.graph.build()
        writer.declare_outputs(model)
        writer.write(model, path)


def unet(path: Path, side: int, width: int) -> None:
    """Ronneberger et al.'s four levels, with padded convolutions and `width` channels at the top."""
    net = _Network("unet", side)
    x, channels, skips = net.image, 3, []
    for level in range(5):
        if level:
            skips.append(x)
            x = net.graph.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        x, channels = net.conv(net.conv(x, channels, width << level), width << level, width << level), width << level
    for skip in reversed(skips):
        kernel = net.weight((channels, channels // 2, 2, 2), fan_in=channels)
        x = net.graph.op("Concat", skip, net.graph.op("ConvTranspose", x, kernel, strides=[2, 2]), axis=1)
        x, channels = net.conv(net.conv(x, channels, channels // 2), channels // 2, channels // 2), channels // 2
    net.write(net.conv(x, channels, 2, 1, activation=None), path)


def mobilenet_v2(path: Path) -> None:
    """Sandler et al., table 2, with batch norm folded as an export leaves it."""
    net = _Network("mobilenet-v2", 224)
    x, channels = net.conv(net.image, 3, 32, stride=2, activation="Relu6"), 32
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    for expansion, filters, repeats, first_stride in stages:
        for stride in (first_stride, *[1] * (repeats - 1)):
            wide = channels * expansion
            inner = net.conv(x, channels, wide, 1, activation="Relu6") if expansion > 1 else x
            inner = net.conv(inner, wide, wide, 3, stride, wide, "Relu6")
            inner = net.conv(inner, wide, filters, 1, activation=None)
            x, channels = net.graph.op("Add", x, inner) if (stride, channels) == (1, filters) else inner, filters
    x = net.graph.op("Flatten", net.graph.op("GlobalAveragePool", net.conv(x, channels, 1280, 1, activation="Relu6")))
    net.write(net.graph.op("Gemm", x, net.weight((1000, 1280)), transB=1), path)


def exported(name: str, path: Path) -> None:
    """ViT-B/16, or GPT-2 giving the next token's logits and its cache, as PyTorch exports them."""
    import torch
    import transformers

    class Prefill(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config())

        def forward(self, ids):
            result = self.model(ids, use_cache=True, logits_to_keep=1)
            return result.logits, *(
                each for layer in result.past_key_values.layers for each in (layer.keys, layer.values)
            )

    torch.manual_seed(0)
    if name == "gpt2":
        model, port, example = Prefill(), "ids", torch.zeros(1, 1024, dtype=torch.long)
    else:
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
        port, example = "image", torch.zeros(2, 3, 224, 224)
    torch.onnx.export(
        model.eval(), (example,), path, input_names=[port], dynamic_axes={port: {0: "batch"}}, dynamo=False
    )


def model_file(name: str, folder: Path) -> Path:
    """mobilenet-v2, encoder, vit-b, gpt2, unetWIDTH@SIDE, or a zoo name with an optional @SIDE. A file is made once."""
    path = folder / f"{name}.onnx"
    stem, _, side = name.partition("@")
    if path.exists():
        return path
    if stem == "mobilenet-v2":
        mobilenet_v2(path)
    elif stem == "encoder":
        write_encoder(path)
    elif stem in ("gpt2", "vit-b"):
        exported(stem, path)
    elif stem.startswith("unet"):
        unet(path, int(side), int(stem.removeprefix("unet")))
    else:
        netfit.export(f"zoo:{stem}", path, input=(int(side),) * 2 if side else None, random_weights=True)
    return path
