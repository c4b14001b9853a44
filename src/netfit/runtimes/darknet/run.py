"""What resolved settings mean to Darknet: its build, its mini-batch and the sizes it runs at."""

from __future__ import annotations

import struct
from dataclasses import dataclass

from netfit.devices import Device
from netfit.formats.darknet.network import Layer, NetOptions, Network
from netfit.formats.darknet.shapes import NetworkShapes, image, infer_shapes, input_dims
from netfit.runtimes.darknet.options import DarknetSettings, net_values

_DEFAULT_RANDOM = 1.4
_NOT_RESIZABLE = frozenset(
    {"connected", "softmax", "local", "activation", "rnn", "gru", "lstm", "detection", "contrastive"}
    | {"history", "implicit", "empty"}
)
"""network.c `resize_network` stops at these."""


@dataclass(frozen=True, slots=True)
class RunConfig:
    network: Network
    shapes: NetworkShapes
    net: NetOptions
    """With the user's values in place of the file's."""
    device: Device
    entry: str | None
    training: bool
    batch: int
    """Samples in every buffer: the mini-batch times the time steps."""
    steps: int
    gpu: bool
    cudnn: bool
    half: bool
    """Built with CUDNN_HALF, whether or not the card can use it."""
    random: float
    map: bool
    workspace: int | None
    """The user's figure for cuDNN's workspace."""

    @property
    def runs_half(self) -> bool:
        """parser.c `parse_net_options`. No particular card counts as a recent one."""
        return self.half and (self.device.compute_capability or (7, 0)) >= (7, 0)

    @property
    def frozen(self) -> int:
        """How many leading layers training builds as for inference (parser.c `parse_network_cfg_custom`)."""
        stops = (layer.position for layer in reversed(self.network.layers) if layer.stopbackward == 1)
        return next(stops, 0) if self.training else 0

    @property
    def unresizable(self) -> Layer | None:
        return next((layer for layer in self.network.layers if layer.kind in _NOT_RESIZABLE), None)

    def resized(self) -> NetworkShapes | None:
        """The network as `random` sizes it before the first step (detector.c `train_detector`)."""
        first = self.shapes.input
        if not self.random or not first.c or self.unresizable:
            return None
        factor = _DEFAULT_RANDOM if self.random == 1 else self.random
        height, width = (_largest_side(side, factor, self.net.resize_step) for side in (first.h, first.w))
        return infer_shapes(self.network, image(first.c, height, width), self.shapes)


def _largest_side(side: int, factor: float, step: int) -> int:
    """Every operation rounds to float32, which decides sides that land on a half."""
    steps = _single(_single(_single(_single(factor) * side) / step) + 1)
    return int(steps + 0.5) * step


def _single(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def configure(network: Network, settings: DarknetSettings) -> RunConfig:
    options = settings.options
    values = net_values(settings)
    net = network.net._replace(**{key: value for key, value in values.items() if key in NetOptions._fields})
    # `detector test` and `rnn generate` ask for one time step; `classifier predict` keeps the cfg's.
    steps = max(net.time_steps, 1) if settings.training or options.entry == "classifier" else 1
    batch = net.batch // net.subdivisions * steps if settings.training else settings.batch or 1
    return RunConfig(
        network=network,
        shapes=infer_shapes(network, input_dims(network, settings.input)),
        net=net,
        device=settings.device,
        entry=options.entry,
        training=settings.training,
        batch=max(batch, steps),
        steps=steps,
        gpu=settings.device.is_gpu,
        cudnn=bool(options.cudnn),
        half=settings.precision != "fp32",
        random=(options.random or 0) if settings.training and options.entry == "detector" else 0,
        map=bool(options.map),
        workspace=options.cudnn_workspace,
    )
