"""Settings written back: as lines to change, or into the cfg itself."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from netfit.formats.darknet.cfg import with_values
from netfit.formats.darknet.network import Detection, Head, Network
from netfit.formats.darknet.shapes import input_dims
from netfit.runtimes.darknet.options import DarknetSettings, deciding_head, net_values, own_random, tidy


def instructions(network: Network, before: DarknetSettings, after: DarknetSettings) -> Iterator[str]:
    old = net_values(before)
    for key, value in net_values(after).items():
        if value != old.get(key):
            yield f"in [net]: {key}={_text(value)}"
    head = deciding_head(network)
    if head and before.options.random != after.options.random:
        name = head.kind.replace("gaussian", "Gaussian")
        yield f"in the last [{name}]: random={_text(after.options.random)}"
    if (before.precision == "fp32") != (after.precision == "fp32"):
        yield f"rebuild Darknet: make clean && make GPU=1 CUDNN=1 CUDNN_HALF={int(after.precision != 'fp32')}"
    if not after.training and before.batch != after.batch:
        yield f"load the network with load_network_custom(cfg, weights, 0, {after.batch})"


def rewritten(network: Network, settings: DarknetSettings, target: Path) -> bytes:
    """The cfg with each value that differs from the file's set, saved as the file was."""
    values = net_values(settings)
    if (
        "width" in values
        and network.net.inputs
        and any(values[key] != getattr(network.net, key) for key in ("channels", "height", "width"))
    ):
        values["inputs"] = input_dims(network, settings.input).size
    edits = {0: {key: _text(value) for key, value in values.items() if _differs(network, key, value)}}
    random, last = settings.options.random, deciding_head(network)
    if random is not None and random != own_random(network):
        for layer in network.layers:
            if layer is last or (isinstance(layer.op, Head | Detection) and layer.op.random not in (0, random)):
                edits[layer.position + 1] = {"random": _text(random)}
    return network.source.encode(with_values(network.source, edits), target)


def _differs(network: Network, key: str, value: Any) -> bool:
    return bool(value != getattr(network.net, key, network.net_values.get(key.lower())))


def _text(value: Any) -> str:
    return str(tidy(value) if isinstance(value, float) else value)
