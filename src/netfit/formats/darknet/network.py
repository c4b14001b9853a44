"""A Darknet network as its cfg describes it, before any input size is chosen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from netfit.errors import FileError
from netfit.text import TextFile


class Conv(NamedTuple):
    filters: int
    size: int
    stride: tuple[int, int] = (1, 1)
    """Down, then across."""
    padding: int = 0
    groups: int = 1
    dilation: int = 1
    activation: str = "linear"
    batch_normalize: bool = False
    xnor: bool = False
    binary: bool = False
    antialiasing: int = 0
    share: int | None = None
    """The layer whose weights it uses."""
    deform: bool = False
    assisted_excitation: bool = False
    flipped: bool = False
    coordconv: bool = False


class Deconv(NamedTuple):
    """The original Darknet's transposed convolution."""

    conv: Conv


class Connected(NamedTuple):
    outputs: int
    batch_normalize: bool
    activation: str = "linear"


class Local(NamedTuple):
    filters: int
    size: int
    stride: int
    pad: int
    activation: str


class Pool(NamedTuple):
    """maxpool and local_avgpool."""

    size: int
    stride: tuple[int, int]
    padding: int
    """In all, before and after."""
    depth_channels: int = 0
    """If it pools across channels, how many it leaves."""
    antialiasing: int = 0
    zero_nonmax: bool = False


class Route(NamedTuple):
    sources: tuple[int, ...]
    groups: int
    group_id: int


class Shortcut(NamedTuple):
    sources: tuple[int, ...]
    weights: str
    """'none', 'per_feature' or 'per_channel'."""
    normalization: str
    """'none', 'relu' or 'softmax'."""
    activation: str


class Gate(NamedTuple):
    """sam and scale_channels: the previous layer multiplies `source`."""

    source: int
    scale_wh: bool
    activation: str


class Upsample(NamedTuple):
    stride: int
    """Negative to sample down."""
    scale: float


class Reorg(NamedTuple):
    stride: int
    reverse: bool


class Crop(NamedTuple):
    height: int
    width: int
    noadjust: bool


class Head(NamedTuple):
    """yolo, Gaussian_yolo and region."""

    mask: tuple[int, ...] | range
    """Which of the anchors it predicts."""
    anchor_count: int
    anchors: tuple[float, ...]
    classes: int
    box_values: int
    """Channels of each anchor before its objectness."""
    max_boxes: int
    random: float
    scale_x_y: float
    new_coords: bool
    softmax: bool
    tree: bool
    point: str
    """What x and y give: 'center', 'left_top' or 'right_bottom'."""
    embedding: int | None

    @property
    def channels(self) -> int:
        return len(self.mask) * (self.box_values + 1 + self.classes)


class Detection(NamedTuple):
    """The first YOLO's head."""

    side: int
    boxes: int
    classes: int
    coords: int
    softmax: bool
    sqrt: bool
    random: float


class Contrastive(NamedTuple):
    max_boxes: int


class Softmax(NamedTuple):
    groups: int
    temperature: float
    tree: bool
    spatial: bool


class Normalization(NamedTuple):
    size: int
    alpha: float
    beta: float
    kappa: float


class Recurrent(NamedTuple):
    """rnn, gru and lstm."""

    outputs: int
    hidden: int
    batch_normalize: bool


class ConvRecurrent(NamedTuple):
    """crnn and conv_lstm."""

    conv: Conv
    """The sub-layer that gives the output; the others differ in their channels."""
    hidden: int
    peephole: bool
    bottleneck: bool


class History(NamedTuple):
    size: int


class Implicit(NamedTuple):
    filters: int
    atoms: int


class SimpleOp(NamedTuple):
    """activation, avgpool, batchnorm, cost, dropout and empty, and other forks' layers that keep the shape."""

    activation: str = "linear"
    dropblock: bool = False


Op: TypeAlias = (
    Conv | Connected | Local | Pool | Route | Shortcut | Gate | Upsample | Reorg | Crop | Head | Detection
    | Contrastive | Softmax | Normalization | Recurrent | ConvRecurrent | History | Implicit | SimpleOp
    | Deconv
)  # fmt: skip


class Layer(NamedTuple):
    position: int
    kind: str
    line: int
    op: Op | None
    """None if its kind is unknown."""
    stopbackward: int = 0
    dontload: bool = False
    """Whether the weights file leaves out some or all of its values."""
    fork: str = ""
    """The fork or port whose reading of the section is taken, if not the modelled Darknet's."""

    @property
    def inputs(self) -> tuple[int, ...]:
        """The positions of the layers that it reads."""
        op, previous = self.op, (self.position - 1,) if self.position else ()
        if isinstance(op, Route | Implicit):
            return op.sources if isinstance(op, Route) else ()
        return previous + (op.sources if isinstance(op, Shortcut) else (op.source,) if isinstance(op, Gate) else ())

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.position}"


class NetOptions(NamedTuple):
    """The keys of [net] that bear on memory, under their own names (parser.c `parse_net_options`)."""

    batch: int = 1
    subdivisions: int = 1
    time_steps: int = 1
    channels: int = 0
    height: int = 0
    width: int = 0
    inputs: int = 0
    adam: int = 0
    optimized_memory: int = 0
    dynamic_minibatch: int = 0
    contrastive: int = 0
    resize_step: int = 32
    loss_scale: float = 1.0
    adversarial_lr: float = 0.0
    workspace_size_limit_MB: float = 1024.0


@dataclass(frozen=True, eq=False)
class Network:
    source: TextFile
    net: NetOptions
    net_values: Mapping[str, str]
    """Every key of [net] as written."""
    layers: tuple[Layer, ...]

    def error(self, layer: Layer, problem: str) -> FileError:
        return FileError(self.source.name, f"layer {layer.position} [{layer.kind}] {problem}", layer.line)
