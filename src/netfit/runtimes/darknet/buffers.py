"""The buffers that each kind of layer makes (`make_<kind>_layer` in <kind>_layer.c).

On a GPU these are the device's and the pinned ones; in the CPU build, the heap's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from netfit.formats.darknet import network as ops
from netfit.formats.darknet.parameters import kernel_size, parameter_count
from netfit.formats.darknet.shapes import Dims, SizedLayer, Sublayer
from netfit.runtimes.darknet.roles import FLOAT, Request, Role
from netfit.runtimes.darknet.run import RunConfig
from netfit.units import round_up

OUTPUT, DELTA = Role.OUTPUT, Role.DELTA
LAYER_RECORD = 2616
"""sizeof(layer) in the CPU build on x86-64."""

KEEPS_INPUT = ("swish", "mish", "hard_mish")
"""Activations whose gradient needs their input."""

_AS_INNER = {DELTA: Role.INNER_DELTA} | dict.fromkeys((OUTPUT, Role.NORM_INPUT, Role.ACTIVATION_INPUT), Role.INNER)
_CONTRASTIVE_PAIR = 28
"""sizeof(contrastive_params)."""


def layer_requests(run: RunConfig, sized: SizedLayer, train: bool) -> list[Request]:
    """`train` is False in inference and for a frozen layer."""
    op, rule = sized.layer.op, _RULES.get(sized.layer.kind, _output_and_delta)
    if not sized.certain and not isinstance(op, ops.Conv | ops.Connected):
        return []
    return rule(run, sized, op, train, FLOAT * run.batch * sized.output.size)


def bit_align(output: Dims) -> int:
    """An XNOR convolution's output positions, padded."""
    return round_up(output.h * output.w + 1, 32)


def padded_taps(conv: ops.Conv, given: Dims) -> int:
    """An XNOR filter's length, padded."""
    return round_up(conv.size**2 * given.c + 1, 256)


def _output_and_delta(run: RunConfig, sized: SizedLayer, op: object, train: bool, area: int) -> list[Request]:
    return [(OUTPUT, area), (DELTA, area)]


def _conv(run: RunConfig, conv: ops.Conv, given: Dims, output: Dims, batch: int, train: bool) -> list[Request]:
    area = FLOAT * batch * output.size
    made = [] if conv.share is not None else _conv_weights(run, conv, given, train)
    made.append((OUTPUT, area))
    if train:
        made.append((DELTA, area))
        if conv.batch_normalize:
            made += [(Role.NORM_INPUT, area)] if run.cudnn else [(Role.NORM_INPUT, area), (Role.NORMALIZED, area)]
    if conv.activation in KEEPS_INPUT and (train or not run.gpu):
        made.append((Role.ACTIVATION_INPUT, area))
    return made


def _conv_weights(run: RunConfig, conv: ops.Conv, given: Dims, train: bool) -> list[Request]:
    kernel, vector = FLOAT * kernel_size(conv, given.c), FLOAT * conv.filters
    half = (kernel // FLOAT // 2 + 1) * FLOAT
    made = [(Role.WEIGHTS, kernel), (Role.BIASES, vector)]
    if conv.batch_normalize:
        made.append((Role.STATISTICS, 3 * vector))
    if run.half:
        made += [(Role.HALF_WEIGHTS, half), (Role.HALF_GRADIENT, half)] if train else [(Role.HALF_WEIGHTS, half)]
    if train:
        for_norm = conv.batch_normalize * (7 if run.gpu and not run.cudnn else 5)
        made += [(Role.WEIGHT_GRADIENT, kernel), (Role.VECTOR_GRADIENT, (1 + for_norm) * vector)]
        if not run.gpu:
            made.append((Role.AVERAGES, kernel + (1 + conv.batch_normalize) * vector))
    return made


def _xnor(run: RunConfig, conv: ops.Conv, given: Dims, output: Dims, batch: int) -> list[Request]:
    copies = [(Role.WEIGHT_COPY, FLOAT * kernel_size(conv, given.c)), (Role.WEIGHT_COPY, FLOAT * conv.filters)]
    if run.gpu:
        return [*copies, (Role.STATE, FLOAT * batch * given.size)]
    packed = FLOAT * (given.c // 32 * given.h * given.w + 1) + padded_taps(conv, given) * bit_align(output) // 8
    return [*copies, (Role.KEPT_STATE, FLOAT * batch * given.size), (Role.SCRATCH, packed)]


def _convolutional(run: RunConfig, sized: SizedLayer, op: ops.Conv, train: bool, area: int) -> list[Request]:
    made = _conv(run, op, sized.input, sized.output, run.batch, train)
    kernel, vector = FLOAT * kernel_size(op, sized.input.c), FLOAT * op.filters
    if run.net.adam:
        made += [(Role.MOMENTS, kernel), (Role.MOMENTS, kernel), (Role.VECTOR_MOMENTS, 4 * vector)]
    if op.binary:
        made.append((Role.WEIGHT_COPY, kernel if run.gpu else kernel + kernel // FLOAT + vector))
    if op.xnor:
        made += _xnor(run, op, sized.input, sized.output, run.batch)
    if op.deform and run.gpu:
        made.append((Role.WEIGHT_COPY, kernel))
    if op.assisted_excitation and run.gpu:
        made += 2 * [(Role.STATE, area // op.filters)]
    return made + _blur(run, sized, train, area) if sized.parts else made


def _deconvolutional(run: RunConfig, sized: SizedLayer, op: ops.Deconv, train: bool, area: int) -> list[Request]:
    """The original Darknet builds it for training in any mode, and without cuDNN."""
    return _convolutional(replace(run, cudnn=False, half=False), sized, op.conv, True, area)


def _blur(run: RunConfig, sized: SizedLayer, train: bool, area: int) -> list[Request]:
    """No resize touches these."""
    fixed = {OUTPUT: Role.KEPT_STATE, DELTA: Role.FIXED_DELTA}
    made = [(fixed.get(role, role), size) for part in sized.parts for role, size in _part(run, part, train)]
    return [*made, (Role.KEPT_STATE, area)] if run.gpu else made


def _connected(run: RunConfig, op: ops.Connected, given: Dims, batch: int) -> list[Request]:
    """Gradients exist even in inference."""
    vector = FLOAT * op.outputs
    made = [(Role.WEIGHTS, given.size * vector), (Role.BIASES, vector), (OUTPUT, batch * vector)]
    made += [
        (Role.WEIGHT_GRADIENT, given.size * vector),
        (Role.VECTOR_GRADIENT, vector),
        (DELTA, batch * vector),
    ]
    if op.batch_normalize:
        made += [(Role.STATISTICS, 3 * vector), (Role.VECTOR_GRADIENT, 5 * vector)]
        made += [(Role.NORM_INPUT, batch * vector), (Role.NORMALIZED, batch * vector)]
    return made


def _part(run: RunConfig, part: Sublayer, train: bool, batch: int | None = None) -> list[Request]:
    op, given, output = part
    batch = batch or run.batch
    if isinstance(op, ops.Connected):
        made = _connected(run, op, given, batch)
    else:
        made = _conv(run, op, given, output, batch, train)
        made += _xnor(run, op, given, output, batch // run.steps) if op.xnor else []
    return made if run.gpu else [*made, (Role.RECORD, LAYER_RECORD)]


def _recurrent(
    run: RunConfig, sized: SizedLayer, op: ops.Recurrent | ops.ConvRecurrent, train: bool, area: int
) -> list[Request]:
    kind, streams = sized.layer.kind, run.batch // run.steps
    *inner, last = (_part(run, part, train, streams * run.steps) for part in sized.parts)
    made = [(_AS_INNER.get(role, role), size) for part in inner for role, size in part]
    if kind in ("rnn", "crnn"):
        return [*made, *last, (Role.STATE, FLOAT * streams * sized.parts[1].input.size * (run.steps + 1))]
    made += [(_AS_INNER.get(role, role), size) for role, size in last]
    step = FLOAT * streams * sized.output.size
    states = {"gru": (7, 7), "lstm": (14, 13), "conv_lstm": (15, 17)}[kind][run.gpu]
    made += [(OUTPUT, step * run.steps), *states * [(Role.STATE, step)]]
    if run.gpu or kind == "gru":
        made.append((DELTA, step * run.steps))
    if kind != "gru":
        made.append((Role.STATE, step * run.steps))
    if isinstance(op, ops.ConvRecurrent) and kind == "conv_lstm":
        if run.gpu:
            made += 2 * op.bottleneck * [(Role.KEPT_STATE, 2 * step)]
        else:
            made.append((Role.RECORD, (11 - len(sized.parts)) * LAYER_RECORD))  # all 11 exist, used or not
    return made


def _local(run: RunConfig, sized: SizedLayer, op: ops.Local, train: bool, area: int) -> list[Request]:
    columns = FLOAT * sized.output.h * sized.output.w * sized.input.c * op.size**2
    kernel, biases = columns * op.filters, FLOAT * sized.output.size
    made = [(Role.WEIGHTS, kernel), (Role.BIASES, biases), (Role.SCRATCH, columns), (OUTPUT, area)]
    return [*made, (Role.WEIGHT_GRADIENT, kernel), (Role.VECTOR_GRADIENT, biases), (DELTA, area)]


def _pool(run: RunConfig, sized: SizedLayer, op: ops.Pool, train: bool, area: int) -> list[Request]:
    made = [(OUTPUT, area)]
    if train:
        made += [(DELTA, area), (Role.STATE, area)] if sized.layer.kind == "maxpool" else [(DELTA, area)]
    return made + _blur(run, sized, train, area) if sized.parts else made


def _route(run: RunConfig, sized: SizedLayer, op: ops.Route, train: bool, area: int) -> list[Request]:
    made = [(OUTPUT, area), (DELTA, area)]
    return made if run.gpu else [*made, (Role.RECORD, 8 * len(op.sources))]


def _shortcut(run: RunConfig, sized: SizedLayer, op: ops.Shortcut, train: bool, area: int) -> list[Request]:
    made = [(OUTPUT, area), (Role.RECORD, (20 if run.gpu else 24) * len(op.sources))]
    if train:
        made.append((DELTA, area))
    if op.activation in ("swish", "mish"):
        made.append((Role.ACTIVATION_INPUT, area))
    if op.weights != "none":
        weights = FLOAT * parameter_count(sized)
        made += [(Role.WEIGHTS, weights), *train * [(Role.WEIGHT_GRADIENT, weights)]]
    return made


def _head(run: RunConfig, sized: SizedLayer, op: ops.Head, train: bool, area: int) -> list[Request]:
    kind, anchors = sized.layer.kind, len(op.mask)
    made = [(OUTPUT, area), (DELTA, area)]
    if run.gpu:
        made += [(Role.AVERAGED_OUTPUT, area)] if kind == "yolo" else []
        return made if kind == "region" else [*made, (Role.PINNED, 2 * area)]
    if kind == "yolo":
        made.append((Role.STATE, 2 * FLOAT * run.batch * sized.output.h * sized.output.w * anchors))
        if op.embedding is not None:
            made.append((Role.KEPT_STATE, FLOAT * run.batch * run.shapes.layers[op.embedding].output.size))
    return [*made, (Role.RECORD, FLOAT * (1 + 2 * op.anchor_count + (2 if kind == "region" else 3) * anchors))]


def _loss(run: RunConfig, sized: SizedLayer, op: object, train: bool, area: int) -> list[Request]:
    """softmax, cost, detection and contrastive."""
    made = [(OUTPUT, area), (DELTA, area)]
    if isinstance(op, ops.Softmax):
        made.append((Role.STATE, area))
    if isinstance(op, ops.Contrastive):
        pairs = (op.max_boxes * run.batch) ** 2
        made.append((Role.SCRATCH, _CONTRASTIVE_PAIR * pairs) if run.gpu else (Role.RECORD, FLOAT))
    return made if run.gpu else [*made, (Role.RECORD, FLOAT)]


def _batchnorm(run: RunConfig, sized: SizedLayer, op: ops.SimpleOp, train: bool, area: int) -> list[Request]:
    vector = FLOAT * sized.output.c
    made = [(Role.BIASES, vector), (Role.STATISTICS, 5 * vector), (OUTPUT, area)]
    if not run.gpu:
        return [*made, (Role.VECTOR_GRADIENT, 4 * vector), (DELTA, area), (Role.KEPT_STATE, 2 * area)]
    if train:
        made += [(Role.VECTOR_GRADIENT, 4 * vector), (DELTA, area), (Role.NORM_INPUT, area)]
        made += [] if run.cudnn else [(Role.NORMALIZED, area)]
    return made


def _dropout(run: RunConfig, sized: SizedLayer, op: ops.SimpleOp, train: bool, area: int) -> list[Request]:
    """Only its mask: the output and its gradient are the previous layer's."""
    scales = [(Role.STATE, FLOAT * run.batch), (Role.PINNED, FLOAT * run.batch)]
    return [(Role.STATE, area), *scales] if op.dropblock and run.gpu else [(Role.STATE, area)]


def _crop(run: RunConfig, sized: SizedLayer, op: ops.Crop, train: bool, area: int) -> list[Request]:
    return [(OUTPUT, area), (Role.KEPT_STATE, 8 * FLOAT * run.batch)] if run.gpu else [(OUTPUT, area)]


def _implicit(run: RunConfig, sized: SizedLayer, op: ops.Implicit, train: bool, area: int) -> list[Request]:
    weights = FLOAT * sized.output.size
    return [(Role.WEIGHTS, weights), (Role.WEIGHT_GRADIENT, weights), (OUTPUT, area), (DELTA, area)]


_RULES: dict[str, Callable[[RunConfig, SizedLayer, Any, bool, int], list[Request]]] = {
    "convolutional": _convolutional,
    "connected": lambda run, sized, op, *_: _connected(run, op, sized.input, run.batch),
    "local": _local,
    "route": _route,
    "shortcut": _shortcut,
    "batchnorm": _batchnorm,
    "dropout": _dropout,
    "crop": _crop,
    "implicit": _implicit,
    "empty": lambda *_: [],
    "deconvolutional": _deconvolutional,
    **dict.fromkeys(
        ("history", "logistic", "l2norm"),
        lambda _, __, ___, train, area: [(OUTPUT, area), (DELTA, area), (Role.STATE, area)],
    ),
    "normalization": lambda _, __, ___, train, area: [
        (OUTPUT, area),
        (DELTA, area),
        *2 * [(Role.STATE, area)],
    ],
    **dict.fromkeys(("maxpool", "local_avgpool"), _pool),
    **dict.fromkeys(("yolo", "gaussian_yolo", "region"), _head),
    **dict.fromkeys(("softmax", "cost", "detection", "contrastive"), _loss),
    **dict.fromkeys(("rnn", "gru", "lstm", "crnn", "conv_lstm"), _recurrent),
}
