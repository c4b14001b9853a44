"""Results as CSV, with sizes in bytes."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence

from netfit.analysis.estimate import Estimate
from netfit.analysis.sweep import Sweep
from netfit.memory import Category
from netfit.report.escape import spreadsheet_text
from netfit.units import format_shape, format_value

_CATEGORIES = sorted(Category, key=lambda category: category is Category.KV_CACHE)
"""A column keeps its place from one release to the next, so the newest comes last."""
_CATEGORY_COLUMNS = [f"{category}_bytes" for category in _CATEGORIES]


def layers_csv(estimate: Estimate) -> str:
    """An unknown shape or FLOP count is an empty cell."""
    owned = estimate.timeline.layer_bytes
    rows = (
        (
            layer.name,
            layer.kind,
            None if layer.shape is None else format_shape(layer.shape),
            layer.parameters,
            layer.flops,
            *(owned.get(index, {}).get(category, 0) for category in _CATEGORIES),
        )
        for index, layer in enumerate(estimate.replay.layers)
    )
    return _csv(["name", "kind", "shape", "parameters", "flops", *_CATEGORY_COLUMNS], rows)


def sweep_csv(sweep: Sweep) -> str:
    line = sweep.line
    rows = (
        (
            format_value(point.value),
            point.units,
            point.need.likely,
            point.need.low,
            point.need.high,
            point.verdict,
            line and line.fixed_bytes,
            line and line.per_unit_bytes,
            point.peak_bytes,
            *(point.categories[category] for category in _CATEGORIES),
        )
        for point in sweep.points
    )
    needs = ["need_bytes", "low_bytes", "high_bytes", "verdict", "fixed_bytes", "per_unit_bytes", "peak_bytes"]
    return _csv([sweep.scale, "units", *needs, *_CATEGORY_COLUMNS], rows)


def _csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue()
