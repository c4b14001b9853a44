"""What a kernel is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netfit.formats.onnx.weights import Array
from netfit.inference_engine.graph.operators import Finishing, Operator, Ramp
from netfit.inference_engine.kernels.arrays import NumpyArrays, Values
from netfit.inference_engine.kernels.team import Team
from netfit.inference_engine.kernels.views import Strip, View, strips
from netfit.inference_engine.planning.allowances import block_rows
from netfit.inference_engine.planning.methods import Method
from netfit.inference_engine.planning.request import Request


class Task(NamedTuple):
    """The rows of an operator's result to make. An operator that cannot go by rows is asked for all."""

    top: int
    bottom: int
    filters: range | None = None
    """The filters that a convolution's weights now hold, if not all."""


Kernel: TypeAlias = Callable[[Task], None]


@dataclass
class Exchange:
    """The caller's arrays in the present run, cut to the present slice."""

    feeds: Mapping[str, Array] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Context:
    """Shared by a plan's kernels."""

    request: Request
    arrays: NumpyArrays
    team: Team
    lanes: Sequence[Values]
    """Each thread's share of the workspace."""
    exchange: Exchange


@dataclass(frozen=True)
class Operands:
    """One operator's memory."""

    context: Context
    inputs: Sequence[View]
    outputs: Sequence[View]
    method: Method | None = None
    scale: Values | None = None
    bias: Values | None = None

    @property
    def xp(self) -> Any:
        return self.context.arrays.xp

    def by_strips(self, op: Operator, views: Sequence[View], function: Callable[[Strip], None]) -> Kernel:
        """A kernel that shares strips among the threads. `views` are those that are read or written row for row."""
        most_rows, team = block_rows(op, self.context.request), self.context.team
        return lambda task: team.each(lambda strip, _: function(strip), strips(views, task.top, task.bottom, most_rows))

    def at_once(self, function: Callable[[], object]) -> Kernel:
        """A kernel that makes the whole result on the calling thread."""

        def kernel(_task: Task) -> None:
            function()

        return kernel

    def finish(self, op: Finishing, values: Values, strip: Strip, span: range, first: int, spare: Values) -> None:
        """Finish `values` in place and store them in the columns `span`, from the channel `first` on."""
        columns, channels = slice(span.start, span.stop, span.step), slice(first, first + values.shape[2])
        if self.scale is not None:
            values *= self.scale[channels]
        if self.bias is not None:
            values += self.bias[channels]
        self._ramp(op.finish.first, values, spare)
        if op.finish.residual:
            values += self.inputs[-1].rows(strip)[:, columns, channels]
        self._ramp(op.finish.last, values, spare)
        self.outputs[0].rows(strip)[:, columns, channels] = values

    def _ramp(self, ramp: Ramp | None, values: Values, spare: Values) -> None:
        if ramp and ramp.slope != 1:
            self.xp.maximum(values, self.xp.multiply(values, ramp.slope, out=spare), out=values)
        if ramp and ramp[1:] != Ramp()[1:]:
            self.xp.clip(values, ramp.low, ramp.high, out=values)

    def row_views(self, op: Finishing) -> list[View]:
        """The result and the residual."""
        return [*self.outputs, *self.inputs[len(self.inputs) - len(op.residuals) :]]


def finish_vectors(op: Operator) -> tuple[Array | None, Array | None]:
    """The operator's affine steps as one scale and one bias for each channel; None for one that changes nothing."""
    if not isinstance(op, Finishing) or not op.finish.affines:
        return None, None
    scale, bias = np.ones(op.subject.extent.channels), np.zeros(op.subject.extent.channels)
    with np.errstate(all="ignore"):
        for affine in op.finish.affines:
            factor, term = affine()
            scale, bias = scale * factor, bias * factor + term
        return None if (scale == 1).all() else scale.astype(np.float32), bias.astype(np.float32) if bias.any() else None
