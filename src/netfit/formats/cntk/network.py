"""A CNTK network as CNTK runs it: primitive nodes in evaluation order, with the blocks taken apart.

Shapes and per-axis attributes keep CNTK's order, which is the reverse of NumPy's and leaves out the batch: an image
is (W, H, C).
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from netfit.errors import FileError
from netfit.formats.cntk.dictionary import Array
from netfit.shapes import Shape

T = TypeVar("T")

INPUT, PARAMETER, CONSTANT = "Input", "Parameter", "Constant"
SECOND_OUTPUT = "SecondOutput"
"""Stands for output 1 of the node that it reads."""
DELAYS = ("PastValue", "FutureValue")

# In the order of CNTKv2LibraryDll/API/Internals/PrimitiveOpType.h.
OPS = """
    Negate Sigmoid Tanh ReLU Exp Log Sqrt Floor Abs Reciprocal
    Softmax Hardmax TransposeAxes Where Slice Dropout Reshape Pooling SumAll Plus
    Minus ElementTimes Equal NotEqual Less LessEqual Greater GreaterEqual PackedIndex GatherPacked
    ScatterPacked Times TransposeTimes Convolution SquaredError
        CrossEntropyWithSoftmax ClassificationError PastValue FutureValue ReduceElements
    BatchNormalization Clip Select Splice Combine
        RandomSample RandomSampleInclusionFrequency ROIPooling Logistic OptimizedRNNStack
    ReconcileDynamicAxis LogSoftmax LogPlus CosDistance Sin Cos Pass Block Unpooling LambdaRank
    NDCG EditDistanceError NoOp LabelsToGraph StopGradient ELU ForwardBackward CosDistanceWithNegativeSamples OneHot Pow
    ToSequence ToSequenceLike UnpackSequence Assign Gather StableSigmoid RandomDistribution Sinh Cosh UnpackBatch
    ToBatch Asin Acos Pad Crop Atanh Asinh TopK Squeeze ConstantOp
    LatticeSequenceWithSoftmax Cast EyeLikeOp CustomProxyOp StraightThrough Tan Atan ConvolutionSequenceShape
""".split()  # noqa: SIM905


class Dynamic(IntEnum):
    """The axes of a tensor that the minibatch sets."""

    NONE = 0
    BATCH = 1
    SEQUENCE = 2
    """The batch, and the steps of each of its sequences."""


class Tensor(NamedTuple):
    shape: Shape
    """Of one sample. An input's free dimensions are negative."""
    dynamic: Dynamic = Dynamic.NONE
    element_size: int = 4
    sparse: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class BlockFunction(NamedTuple):
    """A composite function such as a Dense layer, as the node that gives its result remembers it."""

    op: str
    arguments: tuple[int, ...]
    attributes: Mapping[str, Any]


class InvalidNodeError(Exception):
    """A node that CNTK could not run. `Network.refusal` adds where it is."""


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    op: str
    inputs: tuple[int, ...] = ()
    """Indices of nodes. Only a delay in a loop reads a later one."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    saved: Tensor | None = None
    """What the file says of the output: always for a leaf, otherwise where a block or a loop reads it."""
    values: Array | float | None = None
    """A parameter's or a constant's: their place in the file, or one value for every element."""
    block: BlockFunction | None = None

    @property
    def is_weight(self) -> bool:
        return self.op in (PARAMETER, CONSTANT)

    @property
    def is_leaf(self) -> bool:
        return self.is_weight or self.op == INPUT

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """An attribute, which must be there unless it has a default."""
        value = self.attributes.get(key, default)
        if not isinstance(value, kind):
            raise InvalidNodeError(f"its attribute {key} is missing or of the wrong type")
        return value

    def each(self, key: str, kind: type[T], default: tuple[T, ...] | None = None) -> tuple[T, ...]:
        """An attribute that is a shape or a list."""
        values = self.attributes.get(key, default)
        if not isinstance(values, tuple | list) or not all(isinstance(value, kind) for value in values):
            raise InvalidNodeError(f"its attribute {key} is missing or of the wrong type")
        return tuple(values)


@dataclass(frozen=True, eq=False)
class Network:
    source: str
    """How messages refer to it."""
    nodes: tuple[Node, ...]
    outputs: tuple[tuple[str, int], ...]
    """Each output's name and node."""
    loops: tuple[range, ...] = ()
    """The nodes of each recurrent loop."""

    def refusal(self, node: Node, problem: object) -> FileError:
        return FileError(self.source, f"{node.name} ({node.op}): {problem}")
