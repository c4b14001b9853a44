"""The batches and input sizes that an ONNX graph accepts, whatever runs it."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

from netfit.errors import NetfitError
from netfit.formats import Model
from netfit.runtimes import Changes, Scale, Settings
from netfit.runtimes.onnx_source import Frozen, bind
from netfit.runtimes.size_knobs import MOST_TOKENS, PIXEL_STEP, TOKEN_STEP, batch_scale, input_scale, scaled
from netfit.shapes import Shape

_MOST_PIXELS = 16_384


class OnnxScales:
    """Each scale is None if the model leaves that size no freedom. `bounds` are those of `Source.resolve`."""

    def __init__(self, model: Model[Any], settings: Settings[Any], bounds: Frozen = ()) -> None:
        self._model, self._settings, self._bounds = model, settings, bounds
        self._source, self._shapes = bind(model, settings.batch, settings.input)

    def batch(self) -> Scale | None:
        """A named batch axis is not enough: a Reshape inside may still fix it."""
        batch = self._settings.batch or 1
        free = self._source.inputs.batch_names and self._runs(self._with_batch(batch + 1))
        return batch_scale(batch, changes=self._with_batch) if free else None

    def input(self, *, smaller_only: bool = False) -> Scale | None:
        """The sizes of like proportions that the same weights accept."""
        inputs = self._source.inputs
        if not self._shapes or isinstance(self._settings.input, Mapping):
            return None
        name, shape = self._shapes[0]
        axes = zip(inputs.declared[name] or (), shape, strict=False)
        free = tuple(size for dim, size in axes if isinstance(dim, str) and dim not in inputs.batch_names)
        present = shape[2:] if self._source.converted and len(shape) == 4 else free
        if not present or 0 in present:
            return None
        step, most = (TOKEN_STEP, MOST_TOKENS) if len(present) == 1 else (PIXEL_STEP, _MOST_PIXELS)
        longest, sized = max(present), functools.partial(scaled, present, range(len(present)), step=step)
        below = self._legal(range((longest - 1) // step * step, 0, -step), sized)
        above = self._legal(range(longest // step * step + step, 0 if smaller_only else most + 1, step), sized)
        return input_scale(present, [*map(sized, below[::-1]), present, *map(sized, above)]) if below or above else None

    def _with_batch(self, batch: int) -> Changes:
        if not isinstance(self._settings.input, Mapping):
            return {"batch": batch}
        inputs, shapes = self._source.inputs, {}
        for name, shape in self._settings.input.items():
            axes = zip(inputs.declared.get(name, (name,)) or shape, shape, strict=True)
            shapes[name] = tuple(batch if dim in inputs.batch_names else size for dim, size in axes)
        return {"batch": batch, "input": shapes}

    def _legal(self, sides: range, sized: Callable[[int], Shape]) -> range:
        """`sides` lead away from the present size; they are taken to be legal up to some point and not beyond."""

        def fails(side: int) -> bool:
            return not self._runs({"input": sized(side)})

        if not sides or fails(sides[0]):
            return sides[:0]
        return sides[: bisect_left(sides, True, key=fails)] if fails(sides[-1]) else sides

    def _runs(self, changes: Changes) -> bool:
        settings = self._settings.changed(changes)
        try:
            source, shapes = bind(self._model, settings.batch, settings.input)
            source.resolve(shapes, self._bounds)
        except NetfitError:
            return False
        return source.parameters == self._source.parameters
