"""From prototxt text to a network: either syntax, or a solver with the nets that it names."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from netfit.collector import collector_paused
from netfit.errors import suggestion
from netfit.formats.caffe import forks, schema
from netfit.formats.caffe.network import OPTIMIZERS, Instance, LayerSpec, Net, Network, ParamSpec, Solver
from netfit.formats.caffe.prototxt import Message, parse
from netfit.formats.caffe.shapes import RULES
from netfit.formats.caffe.sources import SOURCE_KINDS
from netfit.formats.detect import detect
from netfit.formats.model import Model
from netfit.text import TextFile, read_text
from netfit.units import format_names

_TRAIN_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")
_MOST_TEST_NETS = 32

# V1's enumerated types are the current names in capitals with underscores, but for one (util/upgrade_proto.cpp).
_KINDS = {kind.lower(): kind for kind in (*RULES, *SOURCE_KINDS, *forks.KINDS)} | {"softmaxloss": "SoftmaxWithLoss"}


def read(path: Path) -> Model[Network]:
    return from_text(read_text(path), path.name, path)


@collector_paused()
def from_text(file: TextFile, name: str, path: Path | None = None) -> Model[Network]:
    root = _parse(file)
    names = {written.lower() for written in root.fields}
    if names & {"layer", "layers"} or not names & (schema.fields_of("Solver").keys() - schema.fields_of("Net").keys()):
        schema.check(root, "Net")
        return Model(name, "caffe", Network(_net(root)), path, tuple(root.document.warnings.values()))
    schema.check(root, "Solver")
    files: dict[str, Net] = {}
    network = _solver(root, path or Path(name), files)
    documents = dict.fromkeys([root.document, *(net.message.document for net in files.values())])
    warnings = tuple(warning for document in documents for warning in document.warnings.values())
    return Model(name, "caffe", network, path, warnings, default_mode="train")


def find_net_file(written: str, solver: Path) -> Path | None:
    """Caffe opens the path from wherever it is started, usually a folder above the solver; so try those first."""
    name = written.replace("\\", "/")
    folders = [*Path(os.path.abspath(solver)).parents, Path()]
    places = [*(folder / name for folder in folders), solver.parent / name.rpartition("/")[2]]
    return next((place for place in places if os.path.isfile(place)), None)


def _parse(file: TextFile) -> Message:
    root = parse(file)
    if oddities := file.oddities():
        root.document.warn(0, f"Caffe would choke on {format_names(oddities)}; save it as plain UTF-8 for Caffe")
    if found := re.search(r"^[ \t]*+\xa0", file.text, re.M):
        root.document.warn(found.start(), "Caffe would choke on non-breaking spaces; replace them with plain ones")
    return root


def _net(message: Message) -> Net:
    blocks = [(each, False) for each in message.all("layer")] + [(each, True) for each in message.all("layers")]
    if not blocks:
        raise message.error("there are no layers; pass a net with layer { ... } blocks, or a solver that names one")
    if "layer" in message and "layers" in message:
        message.document.warn(
            max(message.get("layer").start, message.get("layers").start),
            "`layer` and the old `layers` are mixed; they are read in order, but Caffe would refuse the file",
        )
    layers = [_layer(block, old) for block, old in sorted(blocks, key=lambda pair: pair[0].start)]
    if forked := [each for each in layers if each.has_rules and each.kind in forks.KINDS]:
        kinds = format_names(dict.fromkeys(each.kind for each in forked), 8)
        message.document.warn(forked[0].message.start, f"stock Caffe lacks {kinds}; the forks' rules are followed here")
    if "input" in message:  # util/upgrade_proto.cpp UpgradeNetInput
        layers.insert(0, LayerSpec("input", "Input", (), tuple(message.all("input")), message))
    return Net(message, tuple(layers))


def _layer(block: Message, old: bool) -> LayerSpec:
    if "layer" in block:
        raise block.error("this is Caffe's oldest syntax (V0); convert it with Caffe's upgrade_net_proto_text")
    written = block.get("type")
    if not written:
        raise block.error(f'layer {block.get("name", "")!r:.80} has no type; add one, such as type: "Convolution"')
    kind = _KINDS.get(written.replace("_", "").lower(), written)
    if kind in _KINDS.values() and written != (written.upper() if old else kind):
        block.document.warn(block.start, f"type {written} is read as {kind}, but Caffe would refuse that spelling")
    layer = LayerSpec(
        block.get("name", ""),
        kind,
        tuple(block.all("bottom")),
        tuple(block.all("top")),
        block,
        _params(block, kind),
        tuple(block.all("loss_weight")),
        tuple(block.all("propagate_down")),
    )
    if "include" in block and "exclude" in block:
        raise layer.error("has both include and exclude rules; keep one kind")
    if layer.propagate_down and len(layer.propagate_down) != len(layer.bottoms):
        raise layer.error("needs one propagate_down for each bottom, or none")
    if kind in RULES or (kind in SOURCE_KINDS and kind not in forks.KINDS):
        return layer
    forked = forks.recognize(layer)
    return replace(layer, kind=forked) if forked else replace(layer, has_rules=False)


def _params(block: Message, kind: str) -> tuple[ParamSpec, ...]:
    specs = [
        ParamSpec(each)
        if isinstance(each, str)
        else ParamSpec(each.get("name", ""), each.get("lr_mult", 1.0), each.get("decay_mult", 1.0))
        for each in block.all("param")
    ]
    rates, decays = block.all("blobs_lr"), block.all("weight_decay")
    specs += [ParamSpec()] * (max(len(rates), len(decays)) - len(specs))
    for index, rate in enumerate(rates):
        specs[index] = specs[index]._replace(lr_mult=rate)
    for index, decay in enumerate(decays):
        specs[index] = specs[index]._replace(decay_mult=decay)
    if kind == "BatchNorm":
        # Declared ones are frozen (util/upgrade_proto.cpp UpgradeNetBatchNorm). The layer freezes the rest only in its
        # own copy of the settings, so the net takes them to learn and runs it backward.
        return tuple(spec._replace(lr_mult=0.0, decay_mult=0.0) for spec in specs)
    return tuple(specs)


def _solver(message: Message, path: Path, files: dict[str, Net]) -> Network:
    """Follows solver.cpp InitTrainNet and InitTestNets. The nets read from other files are put in `files`."""

    def load(source: Message | str, field: str) -> Net:
        if isinstance(source, Message):
            return _net(source)
        if source not in files:
            files[source] = _net_file(message, field, source, path)
        return files[source]

    named = [field for field in _TRAIN_NET_FIELDS if field in message]
    if len(named) != 1:
        raise message.error(f"a solver needs exactly one of {', '.join(_TRAIN_NET_FIELDS)}; this has {len(named)}")
    if message.get("iter_size", 1) < 1:
        raise message.error("iter_size must be at least 1", "iter_size")
    sources = [(each, field) for field in ("test_net_param", "test_net") for each in message.all(field)]
    runs, states = len(message.all("test_iter")), message.all("test_state")
    if max(runs, len(sources)) > _MOST_TEST_NETS:
        raise message.error(f"has over {_MOST_TEST_NETS} test nets, past the limit; remove some", "test_iter")
    net = load(message.get(named[0]), named[0])
    nets = [load(*source) for source in sources]
    if named[0] in ("net", "net_param"):
        nets += [net] * (runs - len(nets))
    if runs != len(nets) or len(states) not in (0, runs):
        raise message.error("each test net needs one test_iter, and one test_state if any has one", "test_iter")
    if nets and message.get("test_interval", 0) < 1:
        message.document.warn(0, "there are test nets but no test_interval, which Caffe would refuse")
    tests = tuple(
        Instance(each, each.state("TEST").merged(states[index]) if states else each.state("TEST"))
        for index, each in enumerate(nets)
    )
    return Network(net, Solver(message, _optimizer(message), tests, files))


def _net_file(solver: Message, field: str, written: str, path: Path) -> Net:
    found = find_net_file(written, path)
    if found is None:
        raise solver.error(f"{field} names {written!r:.200}, which was not found; put it beside the solver", field)
    if os.path.isfile(written) and not found.samefile(written):
        solver.document.warn(solver.fields[field][0].start, f"read {found}; Caffe started here would read {written}")
    if detect(found) != "caffe":
        raise solver.error(f"{field} names {written!r:.200}, which is not a Caffe net; correct that path", field)
    root = _parse(read_text(found))
    if any(name in root for name in _TRAIN_NET_FIELDS):
        raise solver.error(f"{field} names {written!r:.200}, which is a solver, not a net; correct that path", field)
    schema.check(root, "Net")
    return _net(root)


def _optimizer(message: Message) -> str:
    written: str = message.get("type") or message.get("solver_type", "SGD")
    name = written.lower()
    if name not in OPTIMIZERS:
        raise message.error(f"{written!r:.60} is no solver type. {suggestion(written, OPTIMIZERS.values())}", "type")
    if "type" in message and "solver_type" in message:
        raise message.error("both type and the old solver_type are given; keep type", "solver_type")
    if "type" in message and written != OPTIMIZERS[name]:
        warning = f"type {written} is read as {OPTIMIZERS[name]}, but Caffe would refuse that spelling"
        message.document.warn(message.fields["type"][0].start, warning)
    return name
