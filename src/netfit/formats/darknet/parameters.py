"""What each layer stores in a .weights file, in the file's order (parser.c `load_weights_upto`)."""

from __future__ import annotations

import math

from netfit.formats.darknet.network import Connected, Conv, Deconv, Implicit, Local, Op, Shortcut
from netfit.formats.darknet.shapes import Dims, SizedLayer
from netfit.shapes import Shape


def kernel_size(conv: Conv, channels: int) -> int:
    return channels // conv.groups * conv.filters * conv.size * conv.size


def stored_tensors(sized: SizedLayer) -> dict[str, Shape]:
    """The shapes of a layer's own tensors by name, sub-layers aside."""
    if sized.layer.kind == "batchnorm":
        return {"bias": (sized.output.c,), **_statistics(sized.output.c)}
    return _tensors(sized.layer.op, sized.input, sized.output)


def parameter_count(sized: SizedLayer) -> int:
    """Values in the file, batch-norm statistics included. A blur's fixed weights are not stored."""
    count = sum(map(math.prod, stored_tensors(sized).values()))
    if sized.parts and sized.layer.kind not in ("convolutional", "maxpool"):
        count += sum(math.prod(shape) for part in sized.parts for shape in _tensors(*part).values())
    return count


def _tensors(op: Op | None, given: Dims, output: Dims) -> dict[str, Shape]:
    if isinstance(op, Deconv):
        return _tensors(op.conv, given, output)
    if isinstance(op, Conv) and op.share is None:
        statistics = _statistics(op.filters) if op.batch_normalize else {}
        return {"bias": (op.filters,), **statistics, "weights": (op.filters, given.c // op.groups, op.size, op.size)}
    if isinstance(op, Connected):
        statistics = _statistics(op.outputs) if op.batch_normalize else {}
        return {"bias": (op.outputs,), "weights": (op.outputs, given.size), **statistics}
    if isinstance(op, Local):
        return {"bias": output.shape, "weights": (output.h * output.w, op.filters, given.c * op.size**2)}
    if isinstance(op, Shortcut) and op.weights != "none":
        return {"weights": (len(op.sources) + 1, output.c if op.weights == "per_channel" else 1)}
    return {"weights": output.shape} if isinstance(op, Implicit) else {}


def _statistics(count: int) -> dict[str, Shape]:
    return {"scale": (count,), "mean": (count,), "variance": (count,)}
