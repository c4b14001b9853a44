"""A .weights file: a short header, then float32 values in layer order, with no names or shapes."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from netfit.errors import FileError
from netfit.formats.darknet.network import Connected, Conv
from netfit.formats.darknet.parameters import parameter_count, stored_tensors
from netfit.formats.darknet.shapes import NetworkShapes, SizedLayer
from netfit.formats.detect import refuse_wrong_weights
from netfit.formats.onnx.builder import Role, Weight, WeightFile, computed, random
from netfit.units import format_size

EPSILON = 1e-5
"""Batch norm's, inside the root (network.c `fuse_conv_batchnorm`)."""

_FLOAT = 4
_LARGEST_VERSION = 10_000
_ROLES = {"bias": Role.BIAS, "scale": Role.SCALE, "mean": Role.MEAN, "variance": Role.VARIANCE}


def random_tensors(sized: SizedLayer) -> dict[str, Weight]:
    kind, tensors = sized.layer.kind, {}
    for name, shape in stored_tensors(sized).items():
        role = _ROLES.get(name, Role.SCALE if kind in ("shortcut", "implicit") else Role.KERNEL)
        fan_in = shape[-1] if kind == "local" else None
        tensors[name] = random(shape, role, f"{sized.layer.name}.{name}", fan_in=fan_in)
    return tensors


class StoredWeights:
    """A file checked against its network (parser.c `load_weights_upto`, which itself checks nothing)."""

    def __init__(self, path: Path, shapes: NetworkShapes) -> None:
        self.file = WeightFile(path)
        refuse_wrong_weights(path)
        version = self.file.read(0, 3, np.dtype("<i4")).tolist() if self.file.size >= 16 else [-1]
        if not all(0 <= number < _LARGEST_VERSION for number in version):
            raise FileError(path, "is not a Darknet weights file; pass the .weights file trained with this cfg")
        major, minor, _ = version
        self.transposed = major > 1000 or minor > 1000
        """Whether connected layers are stored inputs first."""
        self.offsets: list[int] = []
        offset = 20 if major * 10 + minor >= 2 else 16
        for sized in shapes.layers:
            self.offsets.append(offset)
            offset += _FLOAT * parameter_count(sized)
        self._check(shapes, offset)

    def tensors(self, sized: SizedLayer) -> dict[str, Weight]:
        offset, op, tensors = self.offsets[sized.layer.position], sized.layer.op, {}
        for name, shape in stored_tensors(sized).items():
            tensors[name] = self.file.region(offset, shape)
            offset += _FLOAT * math.prod(shape)
        if tensors and ((isinstance(op, Conv) and op.flipped) or (isinstance(op, Connected) and self.transposed)):
            stored = tensors["weights"]
            tensors["weights"] = computed(stored.dims, lambda values: values.reshape(-1, len(values)).T, stored)
        return tensors

    def _check(self, shapes: NetworkShapes, needed: int) -> None:
        """Name the first layer that the file cannot belong to. Only the variances are read, as they have a sign."""
        path, size, cfg = self.file.path, self.file.size, shapes.network.source.name
        sizes = f"it has {size:,} bytes where {cfg} needs {needed:,}"
        last = shapes.layers[-1].layer
        for sized, start in zip(shapes.layers, self.offsets, strict=True):
            layer, count = sized.layer, parameter_count(sized)
            if not count:
                continue
            last, where = layer, f"layer {layer.position} [{layer.kind}]"
            if layer.dontload:
                raise shapes.network.error(
                    layer, "has dontload or dontloadscales, so its values are not read; remove it"
                )
            if start + _FLOAT * count > size:
                advice = "it is cut short, holds only the first layers, or is for another network"
                raise FileError(path, f"ends before the end of {where}: {sizes}; {advice}")
            variance = self.tensors(sized).get("variance")
            if variance is not None and not (variance.numpy() > -EPSILON).all():
                problem = f"has impossible batch-norm variances for {where}" + f", and {sizes}" * (size != needed)
                raise FileError(path, f"{problem}; it is for another network, or its training diverged")
        if size > needed:
            raise FileError(
                path,
                f"goes on for {format_size(size - needed)} after layer {last.position} [{last.kind}], the last with "
                f"weights: {sizes}; it is for another network, so compare classes= and filters=",
            )
