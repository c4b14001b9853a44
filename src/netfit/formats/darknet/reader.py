"""From a cfg's sections to its layers, with the defaults of Darknet's `parse_*` functions in parser.c."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from netfit.errors import FileError
from netfit.formats.darknet import forks
from netfit.formats.darknet import network as ops
from netfit.formats.darknet.cfg import Section, WarningLog, split_sections
from netfit.formats.darknet.network import Layer, NetOptions, Network, Op
from netfit.text import TextFile

ACTIVATIONS = (
    "linear", "leaky", "logistic", "mish", "swish", "relu", "relu6", "hard_mish", "elu", "selu", "gelu", "tanh",
    "loggy", "relie", "ramp", "revleaky", "plse", "hardtan", "lhtan", "stair", "normalize_channels",
    "normalize_channels_softmax", "normalize_channels_softmax_maxval",
)  # fmt: skip

_ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "deconv": "deconvolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "local_avg": "local_avgpool",
    "soft": "softmax",
    "lrn": "normalization",
    "silence": "empty",
}
_PLAIN_CONV_KEYS = frozenset({"filters", "size", "stride", "pad", "activation", "batch_normalize"})
_OFTEN_MISSPELT = {
    "net": ("batch", "subdivisions", "width", "height", "channels", "optimized_memory", "learning_rate"),
    "convolutional": tuple(sorted(_PLAIN_CONV_KEYS)),
    "yolo": ("classes", "random", "mask", "anchors"),
}

Earlier: TypeAlias = Sequence[Layer]


def read_network(source: TextFile) -> tuple[Network, list[str]]:
    """The network and the warnings about its file."""
    notes = WarningLog(source.name)
    sections = split_sections(source, notes)
    if not sections:
        raise FileError(source.name, "has no sections; a cfg starts with [net], followed by its layers")
    first, *rest = sections
    if _kind(first) != "net":
        raise first.error(f"the first section is [{first.name:.40}]; a cfg starts with [net]")
    if not rest:
        raise first.error("no layer follows [net]; the file may be cut short, so get it again")
    net = _net(first)
    layers: list[Layer] = []
    ported = forks.is_ported(rest)
    for section in rest:
        fork = forks.translate(section, ported=ported)
        layers.append(_layer(section, layers, fork))
    return Network(source, net, first.values, tuple(layers)), notes.warnings


def _kind(section: Section) -> str:
    lower = section.name.lower()
    kind = _ALIASES.get(lower, lower)
    spelling = "Gaussian_yolo" if kind == "gaussian_yolo" else lower
    if section.name != spelling and (kind in _READERS or kind == "net"):
        section.warn(f"[{section.name}] is taken as [{spelling}], but Darknet does not know it as written")
    section.check_spelling(_OFTEN_MISSPELT.get(kind, ()))
    return kind


def _net(section: Section) -> NetOptions:
    values: dict[str, Any] = {}
    for key, default in NetOptions._field_defaults.items():
        if isinstance(default, float):
            values[key] = section.number(key.lower(), default)
        else:
            values[key] = section.integer(key, default, least=1 if key in ("subdivisions", "resize_step") else 0)
    for key in ("learning_rate", "momentum", "decay", "saturation", "exposure", "hue"):
        section.number(key, 0)  # for the warning about a decimal comma
    return NetOptions(**values)


def _layer(section: Section, earlier: Earlier, fork: str) -> Layer:
    kind = _kind(section)
    if kind == "net":
        raise section.error("a second [net] section; two files may have been joined, so keep one")
    reader = _READERS.get(kind)
    if not reader:
        return Layer(len(earlier), section.name[:40], section.line, None)
    dontload = section.switch("dontload") or section.switch("dontloadscales")
    op = reader(section, earlier)
    return Layer(len(earlier), kind, section.line, op, section.integer("stopbackward", 0), dontload, fork)


def _activation(section: Section, default: str) -> str:
    return section.word("activation", default, ACTIVATIONS, otherwise="relu")


def _references(section: Section, key: str, earlier: Earlier) -> tuple[int, ...]:
    """Positions of earlier layers; a negative entry counts back from this one."""
    if key not in section.values:
        raise section.error(f"[{section.name}] has no {key}= line; add one, such as {key}=-1")
    count = len(earlier)
    entries = section.integers(key, comments=False)
    for entry in entries:
        if not -count <= entry < count:
            problem = f"{section.name} refers to layer {entry}, but only {count} come before it"
            raise section.error(f"{problem}; layers count from 0, and negative numbers count back", key)
    return tuple(entry % count for entry in entries)


def _optional_reference(section: Section, key: str, earlier: Earlier) -> int | None:
    return _references(section, key, earlier)[0] if key in section.values else None


def _stride(section: Section) -> tuple[int, int]:
    stride = section.integer("stride", 1, least=1)
    return section.integer("stride_y", stride, least=1), section.integer("stride_x", stride, least=1)


def _padding(section: Section, size: int) -> int:
    return size // 2 if section.switch("pad") else section.integer("padding", 0, least=0)


def _groups(section: Section) -> int:
    return 1 if section.switch("xnor") else max(section.integer("groups", 1), 1)


def _owner(section: Section, earlier: Earlier) -> int | None:
    """The layer that holds the weights which this one shares."""
    index = _optional_reference(section, "share_index", earlier)
    other = None if index is None else earlier[index].op
    return other.share if isinstance(other, ops.Conv) and other.share is not None else index


def _convolutional(section: Section, earlier: Earlier) -> Op:
    size = section.integer("size", 1, least=1)
    switch = section.switch
    conv = ops.Conv(
        filters=section.integer("filters", 1, least=1),
        size=size,
        stride=_stride(section),
        padding=_padding(section, size),
        activation=_activation(section, "logistic"),
        batch_normalize=switch("batch_normalize") or switch("cbn"),
    )
    if section.values.keys() <= _PLAIN_CONV_KEYS:
        return conv
    return conv._replace(
        groups=_groups(section),
        dilation=1 if size == 1 else section.integer("dilation", 1, least=1),
        xnor=switch("xnor"),
        binary=switch("binary"),
        antialiasing=section.integer("antialiasing", 0),
        share=_owner(section, earlier),
        deform=switch("sway") or switch("rotate") or switch("stretch") or switch("stretch_sway"),
        assisted_excitation=abs(section.number("assisted_excitation", 0)) >= 1,
        flipped=switch("flipped"),
        coordconv=switch("coordconv"),
    )


def _deconvolutional(section: Section, earlier: Earlier) -> Op:
    filters, size, stride = (section.integer(key, 1, least=1) for key in ("filters", "size", "stride"))
    conv = ops.Conv(filters, size, (stride, stride), _padding(section, size))
    return ops.Deconv(conv._replace(batch_normalize=section.switch("batch_normalize")))


def _connected(section: Section, earlier: Earlier) -> Op:
    outputs = section.integer("output", 1, least=1)
    return ops.Connected(outputs, section.switch("batch_normalize"), _activation(section, "logistic"))


def _local(section: Section, earlier: Earlier) -> Op:
    filters, size, stride = (section.integer(key, 1, least=1) for key in ("filters", "size", "stride"))
    return ops.Local(filters, size, stride, section.integer("pad", 0), _activation(section, "logistic"))


def _local_avgpool(section: Section, earlier: Earlier) -> ops.Pool:
    size = section.integer("size", section.integer("stride", 1, least=1), least=1)
    return ops.Pool(size, _stride(section), section.integer("padding", size - 1, least=0))


def _maxpool(section: Section, earlier: Earlier) -> Op:
    return _local_avgpool(section, earlier)._replace(
        depth_channels=section.integer("out_channels", 1, least=1) if section.switch("maxpool_depth") else 0,
        antialiasing=section.integer("antialiasing", 0),
        zero_nonmax=section.switch("maxpool_zero_nonmax"),
    )


def _route(section: Section, earlier: Earlier) -> Op:
    groups, group_id = section.integer("groups", 1, least=1), section.integer("group_id", 0, least=0)
    if group_id >= groups:
        raise section.error(f"group_id={group_id} with groups={groups}; give 0 to {groups - 1}", "group_id")
    return ops.Route(_references(section, "layers", earlier), groups, group_id)


def _shortcut(section: Section, earlier: Earlier) -> Op:
    weights = section.word("weights_type", "none", ("none", "per_feature", "per_layer", "per_channel"))
    normalization = section.word("weights_normalization", "none", ("none", "relu", "avg_relu", "softmax"), "none")
    if weights != "none" and normalization == "none":
        section.warn("Darknet stops at a weighted shortcut without weights_normalization; add relu or softmax")
    return ops.Shortcut(
        _references(section, "from", earlier),
        weights.replace("layer", "feature"),
        normalization.removeprefix("avg_"),
        _activation(section, "linear"),
    )


def _gate(section: Section, earlier: Earlier) -> Op:
    source = _references(section, "from", earlier)[0]
    return ops.Gate(source, section.switch("scale_wh"), _activation(section, "linear"))


def _upsample(section: Section, earlier: Earlier) -> Op:
    stride = section.integer("stride", 2)
    if not stride:
        raise section.error(f"{section.quoted('stride')} is not allowed; give a whole number other than 0", "stride")
    return ops.Upsample(stride, section.number("scale", 1))


def _reorg(section: Section, earlier: Earlier) -> Op:
    return ops.Reorg(section.integer("stride", 1, least=1), section.switch("reverse"))


def _crop(section: Section, earlier: Earlier) -> Op:
    height, width = section.integer("crop_height", 1, least=1), section.integer("crop_width", 1, least=1)
    return ops.Crop(height, width, section.switch("noadjust"))


def _head(section: Section, earlier: Earlier) -> Op:
    kind = section.name.lower()
    count = section.integer("num", 1, least=1)
    mask = () if kind == "region" else section.integers("mask", comments=True)
    for key in ("jitter", "ignore_thresh"):
        section.number(key, 0)  # for the warning about a decimal comma
    return ops.Head(
        mask=mask or range(count),
        anchor_count=count,
        anchors=section.numbers("anchors"),
        classes=section.integer("classes", 20, least=0),
        box_values=section.integer("coords", 4, least=0) if kind == "region" else 4 if kind == "yolo" else 8,
        max_boxes=section.integer("max", 200, least=0),
        random=section.number("random", 0),
        scale_x_y=1 if kind == "region" else section.number("scale_x_y", 1),
        new_coords=kind == "yolo" and section.switch("new_coords"),
        softmax=section.switch("softmax"),
        tree="tree" in section.values,
        point=section.values.get("yolo_point", "center") if kind == "gaussian_yolo" else "center",
        embedding=_optional_reference(section, "embedding_layer", earlier),
    )


def _detection(section: Section, earlier: Earlier) -> Op:
    boxes, classes, coords = (section.integer(key, 1, least=0) for key in ("num", "classes", "coords"))
    side = section.integer("side", 7, least=1)
    softmax, sqrt = section.switch("softmax"), section.switch("sqrt")
    return ops.Detection(side, boxes, classes, coords, softmax, sqrt, section.number("random", 0))


def _contrastive(section: Section, earlier: Earlier) -> Op:
    head = earlier[_references(section, "yolo_layer", earlier)[0]]
    if not isinstance(head.op, ops.Head):
        raise section.error(f"yolo_layer points at layer {head.position}, a [{head.kind}]; point it at a [yolo]")
    return ops.Contrastive(head.op.max_boxes)


def _softmax(section: Section, earlier: Earlier) -> Op:
    groups, temperature = section.integer("groups", 1, least=1), section.number("temperature", 1)
    return ops.Softmax(groups, temperature, "tree" in section.values, section.switch("spatial"))


def _normalization(section: Section, earlier: Earlier) -> Op:
    alpha, beta, kappa = section.number("alpha", 0.0001), section.number("beta", 0.75), section.number("kappa", 1)
    return ops.Normalization(section.integer("size", 5, least=1), alpha, beta, kappa)


def _recurrent(section: Section, earlier: Earlier) -> Op:
    outputs, hidden = section.integer("output", 1, least=1), section.integer("hidden", 1, least=1)
    return ops.Recurrent(outputs, hidden, section.switch("batch_normalize"))


def _conv_recurrent(section: Section, earlier: Earlier) -> Op:
    size, stride = section.integer("size", 3, least=1), section.integer("stride", 1, least=1)
    conv = ops.Conv(
        filters=section.integer("output", 1, least=1),
        size=size,
        stride=(stride, stride),
        padding=_padding(section, size),
        groups=_groups(section),
        dilation=section.integer("dilation", 1, least=1),
        activation=_activation(section, "linear"),
        batch_normalize=section.switch("batch_normalize"),
        xnor=section.switch("xnor"),
    )
    hidden = section.integer("hidden", 1, least=1)
    return ops.ConvRecurrent(conv, hidden, section.switch("peephole"), section.switch("bottleneck"))


def _implicit(section: Section, earlier: Earlier) -> Op:
    return ops.Implicit(section.integer("filters", 128, least=1), section.integer("atoms", 1, least=1))


_READERS: dict[str, Callable[[Section, Earlier], Op]] = {
    "convolutional": _convolutional,
    "deconvolutional": _deconvolutional,
    "connected": _connected,
    "local": _local,
    "maxpool": _maxpool,
    "local_avgpool": _local_avgpool,
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "crop": _crop,
    "detection": _detection,
    "contrastive": _contrastive,
    "softmax": _softmax,
    "normalization": _normalization,
    "implicit": _implicit,
    "history": lambda section, _: ops.History(section.integer("history_size", 4, least=1)),
    "activation": lambda section, _: ops.SimpleOp(activation=_activation(section, "linear")),
    "dropout": lambda section, _: ops.SimpleOp(dropblock=section.switch("dropblock")),
    **dict.fromkeys(("avgpool", "batchnorm", "cost", "empty", *forks.KEEP_SHAPE), lambda *_: ops.SimpleOp()),
    **dict.fromkeys(("sam", "scale_channels"), _gate),
    **dict.fromkeys(("reorg", "reorg3d"), _reorg),
    **dict.fromkeys(("yolo", "gaussian_yolo", "region"), _head),
    **dict.fromkeys(("rnn", "gru", "lstm"), _recurrent),
    **dict.fromkeys(("crnn", "conv_lstm"), _conv_recurrent),
}
KINDS = tuple(_READERS)
