"""The engine's operators, each with what a planner must know of it. Their arithmetic is in `kernels`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph.ort_node import OrtNode
from netfit.inference_engine.graph.tensors import Tensor

Pair: TypeAlias = tuple[int, int]


class RowDependency(NamedTuple):
    """Row r of a result reads the source's rows from `(r * stride - before) // up` to `(r * stride + after) // up`."""

    stride: int = 1
    up: int = 1
    before: int = 0
    after: int = 0

    def first(self, row: int) -> int:
        """The first row that is still needed once `row` rows are made."""
        return (row * self.stride - self.before) // self.up

    def stop(self, rows: int) -> int:
        """How many rows must be there to make `rows` rows."""
        return ((rows - 1) * self.stride + self.after) // self.up + 1


SAME_ROW = RowDependency()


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

    @property
    def dependency(self) -> RowDependency:
        return RowDependency(self.stride[0], 1, self.pad[0], self.span(0) - 1 - self.pad[0])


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


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    kind: str
    """The ONNX operators that it stands for, such as 'Conv+Relu'."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def primary(self) -> Tensor:
        """The tensor whose rows measure its progress."""
        return (self.outputs or self.inputs)[0]

    def row_dependencies(self) -> Sequence[RowDependency | None] | None:
        """For each input, the rows that a row of the result reads, or None for all. None if it cannot go by rows."""
        return None

    def may_overwrite(self) -> Sequence[Tensor]:
        """Inputs whose memory the result can take."""
        return ()

    def keeps_samples_apart(self) -> bool:
        """Given that every tensor but the constants has the batch as its first axis."""
        return True

    @property
    def flops(self) -> int | None:
        return 0


@dataclass(frozen=True, eq=False)
class Feed(Operator):
    """Copies the caller's array `name` in."""

    def row_dependencies(self) -> Sequence[RowDependency | None]:
        return ()


@dataclass(frozen=True, eq=False)
class Fetch(Operator):
    """Copies a tensor out, as the result `name`."""

    def row_dependencies(self) -> Sequence[RowDependency | None]:
        return (SAME_ROW,)


@dataclass(frozen=True, eq=False, kw_only=True)
class WithEpilogue(Operator):
    epilogue: Epilogue = field(default_factory=Epilogue)

    @property
    def residuals(self) -> tuple[Tensor, ...]:
        return self.inputs[-1:] if self.epilogue.residual else ()


@dataclass(frozen=True, eq=False)
class Pointwise(WithEpilogue):
    """An epilogue with nothing before it."""

    def row_dependencies(self) -> Sequence[RowDependency | None]:
        return [SAME_ROW] * len(self.inputs)

    def may_overwrite(self) -> Sequence[Tensor]:
        return self.inputs


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(WithEpilogue):
    """The inputs are the source and the filters. A dense layer is a 1x1 convolution over one row of pixels."""

    window: Window = field(default_factory=Window)
    groups: int = 1
    transposed: bool = False
    filters_first: bool = True
    """Whether the stored filters' first axis runs over the result's channels, rather than the source's."""

    @property
    def depthwise(self) -> bool:
        channels = self.inputs[0].extent.channels, self.primary.extent.channels
        return self.groups > 1 and channels == (self.groups, self.groups) and not self.transposed

    def row_dependencies(self) -> Sequence[RowDependency | None]:
        dependency, stride = self.window.dependency, self.window.stride[0]
        if self.transposed:
            dependency = RowDependency(
                1, stride, max(dependency.after - stride + 1, -dependency.before), dependency.before
            )
        return (dependency, None, SAME_ROW)[: len(self.inputs)]

    def may_overwrite(self) -> Sequence[Tensor]:
        return self.residuals

    @property
    def flops(self) -> int:
        places = self.inputs[0] if self.transposed else self.primary
        return 2 * self.inputs[1].elements * math.prod(places.extent[:3])


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Operator):
    window: Window
    mode: Literal["max", "average"]
    count_padding: bool = False

    def row_dependencies(self) -> Sequence[RowDependency | None]:
        return (self.window.dependency,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Operator):
    """A function of one input, or of two that broadcast."""

    function: str
    parameters: tuple[float, ...] = ()

    def row_dependencies(self) -> Sequence[RowDependency | None]:
        height = self.primary.extent.height
        return [SAME_ROW if each.is_image and each.extent.height == height else None for each in self.inputs]

    def may_overwrite(self) -> Sequence[Tensor]:
        return self.inputs

    def keeps_samples_apart(self) -> bool:
        rank = len(self.primary.shape)
        return all(
            len(each.shape) == rank if each.source is None else len(each.shape) < rank or each.shape[:1] == (1,)
            for each in self.inputs
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Resize(Operator):
    scales: tuple[float, float]
    coordinates: str
    """ONNX's coordinate_transformation_mode."""
    rounding: str | None
    """ONNX's nearest_mode; None to interpolate."""

    def row_dependencies(self) -> Sequence[RowDependency | None] | None:
        up = round(self.scales[0])
        exact = up == self.scales[0] and self.primary.extent.height == up * self.inputs[0].extent.height
        return (RowDependency(1, up, up, up),) if exact else None


@dataclass(frozen=True, eq=False, kw_only=True)
class ResponseNorm(Operator):
    size: int
    alpha: float
    beta: float
    bias: float

    def row_dependencies(self) -> Sequence[RowDependency | None]:
        return (SAME_ROW,)

    def may_overwrite(self) -> Sequence[Tensor]:
        return self.inputs


@dataclass(frozen=True, eq=False, kw_only=True)
class AlongAxes(Operator):
    axes: tuple[int, ...]

    def keeps_samples_apart(self) -> bool:
        return 0 not in self.axes

    @property
    def across_channels(self) -> bool:
        return self.primary.is_image and self.axes == (1,)

    def row_dependencies(self) -> Sequence[RowDependency | None] | None:
        return [SAME_ROW] * len(self.inputs) if self.across_channels else None


@dataclass(frozen=True, eq=False)
class Concat(AlongAxes):
    def keeps_samples_apart(self) -> bool:
        return 0 not in self.axes and all(each.source is None for each in self.inputs)


@dataclass(frozen=True, eq=False)
class Softmax(AlongAxes):
    def may_overwrite(self) -> Sequence[Tensor]:
        return self.inputs


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(AlongAxes):
    """Keeps the reduced axes, with a size of one."""

    mode: Literal["mean", "sum", "max"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Operator):
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def row_dependencies(self) -> Sequence[RowDependency | None] | None:
        return (RowDependency(self.steps[2], 1, -self.starts[2], self.starts[2]),) if self.primary.is_image else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Operator):
    before: tuple[int, ...]
    value: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Operator):
    order: tuple[int, ...]

    def keeps_samples_apart(self) -> bool:
        return self.order[0] == 0


@dataclass(frozen=True, eq=False)
class Reshape(Operator):
    """At most one side is an image."""


@dataclass(frozen=True, eq=False, kw_only=True)
class OrtFallback(Operator):
    """A node that ONNX Runtime runs. The inputs and outputs are in the order of `call`'s."""

    call: OrtNode
    scratch_bytes: int

    def keeps_samples_apart(self) -> bool:
        return False

    @property
    def flops(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class Graph:
    operators: tuple[Operator, ...]
    inputs: Mapping[str, Tensor]
    output_names: tuple[str, ...]
    records: int
    """Nodes and initializers in the ONNX model."""
    unknown: tuple[str, ...] = ()
    """A phrase for each tensor whose size cannot be known before a run."""

    @property
    def separable_batch(self) -> int:
        """The batch, if its samples can be run apart; otherwise 1."""
        variables = [each for op in self.operators for each in (*op.inputs[:1], *op.outputs)]
        batches = {each.shape[0] if len(each.shape) > 1 and each.source is None else 0 for each in variables}
        residuals = [each for op in self.operators if isinstance(op, WithEpilogue) for each in op.residuals]
        apart = all(op.keeps_samples_apart() for op in self.operators) and not any(each.source for each in residuals)
        return max(batches.pop(), 1) if apart and len(batches) == 1 else 1

    def sliced(self, samples: int) -> Graph:
        """The same work on fewer samples."""
        smaller: dict[Tensor, Tensor] = {}
        operators = []
        for op in self.operators:
            smaller |= {each: replace(each, shape=(samples, *each.shape[1:])) for each in op.outputs}
            changes: dict[str, Any] = {
                side: tuple(smaller.get(each, each) for each in getattr(op, side)) for side in ("inputs", "outputs")
            }
            operators.append(replace(op, **changes))
        return replace(self, operators=tuple(operators))
