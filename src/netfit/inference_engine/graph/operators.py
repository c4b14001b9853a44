"""The engine's operators, each with what a planner must know of it. Their arithmetic is in `kernels`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import onnx_ir as ir

from netfit.formats.onnx.weights import Array, Weight
from netfit.inference_engine.graph.ort_node import OrtNode
from netfit.inference_engine.graph.tensors import Tensor
from netfit.tiling.analysis import Cut, Dependency

Pair: TypeAlias = tuple[int, int]


class Window(NamedTuple):
    """Each pair is (down, across)."""

    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    pad: Pair = (0, 0)
    pad_end: Pair = (0, 0)

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def span(self, axis: int, results: int = 1) -> int:
        """How much of the padded source that many results cover."""
        return (results - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1


class ClampedRelu(NamedTuple):
    """ReLU, leaky ReLU and clipping: negative values times `slope` (0 to 1), then held between `low` and `high`."""

    slope: float = 1.0
    low: float = -math.inf
    high: float = math.inf


Affine: TypeAlias = Callable[[], tuple[Array | float, Array | float]]
"""Reads a scale and a bias, each one number or one for each channel."""


class Epilogue(NamedTuple):
    """What is done to a result while it is in the cache: `last(first(affines(x)) + residual)`."""

    affines: tuple[Affine, ...] = ()
    first: ClampedRelu | None = None
    residual: bool = False
    """Whether the operator's last input is added."""
    last: ClampedRelu | None = None


def is_same_slice(read: Dependency | None) -> bool:
    """Whether a piece reads just its own indices of an input, or else all of it."""
    return read is None or read == Dependency(read.axis)


def same_slices(tensor: Tensor, inputs: int) -> dict[int, Cut]:
    """The cuts of an operator that copies a tensor."""
    return {axis: Cut((Dependency(axis),) * inputs) for axis in range(len(tensor.shape))}


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    kind: str
    """The ONNX operators that it stands for, such as 'Conv+Relu'."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    _: KW_ONLY
    nodes: Sequence[ir.Node] = ()
    """Those that it stands for."""
    cuts: Mapping[int, Cut] = field(default_factory=dict)
    """The tiling analysis's answer for the nodes, by axis of `primary`, with a dependency for each of `inputs`."""

    knows_its_place: ClassVar[bool] = False
    """Whether its kernel finds the rows that it needs itself. Others are handed the same band of each tensor."""

    @property
    def primary(self) -> Tensor:
        """The tensor whose rows measure its progress."""
        return (self.outputs or self.inputs)[0]

    @cached_property
    def row_cut(self) -> Cut | None:
        """How a band of its result is made; None if there is no such cut, or its kernel cannot follow it."""
        axis = self.primary.row_axis
        cut = None if axis is None else self.cuts.get(axis)
        if cut is None or len(self.outputs) > 1:
            return None
        return cut if self.knows_its_place or all(map(is_same_slice, cut.reads)) else None

    @cached_property
    def row_dependencies(self) -> Sequence[Dependency | None] | None:
        """For each input, the rows that a row of the result reads, or None for all. None if it cannot go by rows."""
        if self.row_cut is None:
            return None
        pairs = zip(self.inputs, self.row_cut.reads, strict=True)
        return [read if read and read.axis == tensor.row_axis else None for tensor, read in pairs]

    def layouts(self) -> tuple[Sequence[bool | None], bool | None]:
        """Whether each input, and the result, must be an image if it has four axes; None if either will do."""
        return [None] * len(self.inputs), None

    @property
    def goes_by_pixels(self) -> bool:
        """Whether its kernel takes a pixel of the result and of an input to lie at the same place in their extents."""
        return False

    def may_overwrite(self) -> Sequence[Tensor]:
        """Inputs whose memory the result can take."""
        return ()

    @property
    def flops(self) -> int | None:
        """None if ONNX Runtime runs it."""
        return 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy(Operator):
    """Moves a tensor to or from memory that holds the whole batch."""

    sample_axis: int | None = None
    """Where the batch lies, if it runs in slices."""


@dataclass(frozen=True, eq=False)
class Feed(Copy):
    """Copies the caller's array `name` in."""


@dataclass(frozen=True, eq=False)
class Fetch(Copy):
    """Copies a tensor out, as the result `name`."""


@dataclass(frozen=True, eq=False)
class TakeSamples(Copy):
    """Copies the present slice out of a tensor that is made for the whole batch."""


@dataclass(frozen=True, eq=False)
class OnPixels(Operator):
    """Its inputs lie as its result does."""

    def layouts(self) -> tuple[Sequence[bool | None], bool | None]:
        return [self.primary.is_image] * len(self.inputs), None

    @property
    def goes_by_pixels(self) -> bool:
        return True

    def may_overwrite(self) -> Sequence[Tensor]:
        return self.inputs


@dataclass(frozen=True, eq=False)
class OnImage(Operator):
    knows_its_place = True

    def layouts(self) -> tuple[Sequence[bool | None], bool | None]:
        return [True], True


@dataclass(frozen=True, eq=False)
class InOnnxOrder(Operator):
    """None of its tensors lies channels last."""

    def layouts(self) -> tuple[Sequence[bool | None], bool | None]:
        return [False] * len(self.inputs), False


@dataclass(frozen=True, eq=False, kw_only=True)
class WithEpilogue(OnPixels):
    epilogue: Epilogue = field(default_factory=Epilogue)

    @property
    def residuals(self) -> tuple[Tensor, ...]:
        return self.inputs[-1:] if self.epilogue.residual else ()


@dataclass(frozen=True, eq=False)
class Pointwise(WithEpilogue):
    """An epilogue with nothing before it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalize(WithEpilogue):
    """Layer norm across the channels, or RMS norm if it is not `centred`. The epilogue has its scale and bias."""

    epsilon: float
    centred: bool
    of_image: bool = False

    def layouts(self) -> tuple[Sequence[bool | None], bool | None]:
        return [self.of_image], self.of_image


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(WithEpilogue):
    """The inputs are the source and the filters. A dense layer is a 1x1 convolution of a tensor that is no image."""

    window: Window = field(default_factory=Window)
    groups: int = 1
    transposed: bool = False
    filters_first: bool = True
    """Whether the stored filters' first axis runs over the result's channels, rather than the source's."""

    knows_its_place = True

    @property
    def dense(self) -> bool:
        return len(self.inputs[1].shape) == 2

    @property
    def depthwise(self) -> bool:
        channels = self.inputs[0].extent.channels, self.primary.extent.channels
        return self.groups > 1 and channels == (self.groups, self.groups) and not self.transposed

    def layouts(self) -> tuple[Sequence[bool | None], bool | None]:
        return [not self.dense, None], not self.dense

    def may_overwrite(self) -> Sequence[Tensor]:
        return self.residuals

    @property
    def flops(self) -> int:
        places = self.inputs[0] if self.transposed else self.primary
        return 2 * self.inputs[1].elements * math.prod(places.extent[:3])


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(OnImage):
    window: Window
    mode: Literal["max", "average"]
    count_padding: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Operator):
    """A function of inputs that broadcast."""

    function: str
    parameters: tuple[float, ...] = ()

    def may_overwrite(self) -> Sequence[Tensor]:
        return self.inputs


@dataclass(frozen=True, eq=False)
class Activation(OnPixels, Elementwise):
    """A function of one input that has a compiled loop."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Resize(OnImage):
    scales: tuple[float, float]
    coordinates: str
    """ONNX's coordinate_transformation_mode."""
    rounding: str | None
    """ONNX's nearest_mode; None to interpolate."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ResponseNorm(OnImage):
    size: int
    alpha: float
    beta: float
    bias: float

    def may_overwrite(self) -> Sequence[Tensor]:
        return self.inputs


@dataclass(frozen=True, eq=False, kw_only=True)
class AlongAxes(Operator):
    axes: tuple[int, ...]

    @property
    def across_channels(self) -> bool:
        return self.axes == (self.primary.channel_axis,)


@dataclass(frozen=True, eq=False)
class Concat(AlongAxes):
    def layouts(self) -> tuple[Sequence[bool | None], bool | None]:
        return [self.primary.is_image or None] * len(self.inputs), None


@dataclass(frozen=True, eq=False)
class Softmax(OnPixels, AlongAxes):
    @property
    def goes_by_pixels(self) -> bool:
        return self.across_channels


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(AlongAxes):
    mode: Literal["mean", "sum", "max"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Operator):
    """The inputs are the data and the indices."""

    axis: int


@dataclass(frozen=True, eq=False)
class GatherElements(Gather):
    """Each index picks along `axis` for its own place in the other axes."""


@dataclass(frozen=True, eq=False)
class GatherTuples(Gather):
    """GatherND: the last axis of the indices picks along the first axes of the data."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Operator):
    """Rows of a table that stays in the file. Its one input is the indices."""

    table: Weight


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Operator):
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    knows_its_place = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Operator):
    before: tuple[int, ...]
    value: float

    knows_its_place = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Operator):
    order: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Reshape(Operator):
    """At most one side is an image."""

    def layouts(self) -> tuple[Sequence[bool | None], bool | None]:
        return [False if self.primary.is_image else None], None


@dataclass(frozen=True, eq=False)
class Product(InOnnxOrder):
    """MatMul, where the right factor is not one stored matrix."""

    @property
    def flops(self) -> int:
        return 2 * self.primary.elements * self.inputs[0].shape[-1]


class Mask(NamedTuple):
    """What one input does to attention's scores."""

    mode: Literal["add", "choose", "fill"]
    """'add' adds it. For booleans, 'choose' adds one of two numbers, and 'fill' puts a number in a score's place."""
    if_true: float | None = None
    if_false: float | None = None
    """For 'fill', None keeps the score."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(InOnnxOrder):
    """softmax(Q K' * scale, masked) V, without storing the scores. The inputs are Q, K, V and one for each mask.

    Each is [samples, heads, tokens, width], or lacks the samples.
    """

    scale: float
    masks: tuple[Mask, ...] = ()
    keys_transposed: bool = False
    heads: Pair | None = None
    """Of the queries, and of the keys and values, if each is [samples, tokens, heads * width]."""
    softcap: float = 0.0
    reach: Pair | None = None
    """Query i sees only the keys from `i + reach[0]` to `i + reach[1]`."""
    blind_result: float = math.nan
    """For a query that sees no key."""
    hides_nan: bool = False
    """Whether a query with NaN among its scores counts as seeing none."""

    @property
    def keys(self) -> int:
        return self.inputs[2].shape[-2]

    @property
    def flops(self) -> int:
        return 2 * self.keys * (self.inputs[0].elements + self.primary.elements)


@dataclass(frozen=True, eq=False, kw_only=True)
class OrtFallback(InOnnxOrder):
    """A node that ONNX Runtime runs. The inputs and outputs are in the order of `call`'s."""

    call: OrtNode
    inner_bytes: int
    """What its subgraphs and its unused results take."""

    @property
    def flops(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class Graph:
    operators: tuple[Operator, ...]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor | None]
    """For the whole batch; None for one that no plan can place."""
    records: int
    """Nodes and initializers in the ONNX model."""
    unknown: tuple[str, ...] = ()
    """A phrase for each tensor whose size cannot be known before a run."""
