"""Results as text: the answer, then the breakdown, then why."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from netfit.analysis.compare import Comparison
from netfit.analysis.estimate import Estimate
from netfit.analysis.findings import GENERAL
from netfit.analysis.fit import Change, Choice, Fit
from netfit.analysis.sweep import Sweep
from netfit.memory import Category, Phase
from netfit.report import wording
from netfit.report.escape import printable
from netfit.report.text import WIDTH, paragraph, section, sections, table
from netfit.runtimes import Finding
from netfit.units import format_count, format_shape, format_size, format_value

_MODELS_IN_A_TABLE = 4


@functools.singledispatch
def as_text(result: Any) -> str:
    """Anything not registered below is a measurement, whose report loads psutil and so is imported late."""
    from netfit.report.measurement import measurement_text

    return measurement_text(result)


@as_text.register
def _estimate(estimate: Estimate) -> str:
    return sections(
        paragraph(wording.headline(estimate)),
        _paragraphs([wording.subject(estimate), *wording.caveats(estimate)]),
        _phase_table(estimate),
        paragraph(wording.host(estimate)),
        section("At the peak, by line", _by_line(estimate)),
        section("Why", _finding_lines(estimate.findings)),
        _basis(estimate),
    )


@as_text.register
def _comparison(comparison: Comparison) -> str:
    pairs = list(zip(comparison.labels, comparison.estimates, strict=True))
    groups = (pairs[start : start + _MODELS_IN_A_TABLE] for start in range(0, len(pairs), _MODELS_IN_A_TABLE))
    shared = wording.shared_caveats(comparison)

    def own_lines(estimate: Estimate) -> list[str]:
        caveats = (line for line in wording.caveats(estimate) if line not in shared)
        return [_paragraphs(caveats, "  "), *_finding_lines(_brief(estimate, 2))]

    return sections(
        paragraph(wording.comparison_headline(comparison)),
        _paragraphs(shared),
        *(_side_by_side(group) for group in groups),
        section("Why they differ", _finding_lines(comparison.findings)),
        *(section(label, own_lines(each)) for label, each in pairs),
    )


@as_text.register
def _fit(fit: Fit) -> str:
    changes = map(_change, fit.choice.changes)
    lines = (f"  {printable(line, keep_lines=True)}".replace("\n", "\n  ").rstrip() for line in fit.choice.instructions)
    title = f"Change ({wording.saving(fit.choice)})" if fit.has_original else "Change"
    return sections(
        paragraph(wording.fit_headline(fit)),
        _paragraphs([wording.subject(fit.best), *wording.fit_details(fit)]),
        section(title, changes) if fit.fits else "",
        section("To apply it", lines) if fit.fits else "",
        section("Alternatives", (_alternative(place, each) for place, each in enumerate(fit.alternatives, 1))),
        section("Why it needs that much", _finding_lines(_brief(fit.best, 3))),
        paragraph(wording.cards(fit)),
    )


@as_text.register
def _sweep(sweep: Sweep) -> str:
    rows = [
        (format_value(point.value), format_size(point.need.likely), wording.size_range(point.need), point.verdict or "")
        for point in sweep.points
    ]
    judged = f"in {wording.room(sweep.original)}" if sweep.original.verdict else ""
    unknown = wording.caveats(sweep.original) if sweep.original.lower_bound else []
    return sections(
        paragraph(wording.sweep_headline(sweep)),
        _paragraphs([wording.subject(sweep.original), *unknown]),
        table([(sweep.scale, "needs", "range", judged), *rows], ">>><"),
    )


def layer_table(estimate: Estimate) -> str:
    """Two tables, since the shapes and the bytes do not fit side by side in 80 columns."""
    layers, owned = estimate.replay.layers, estimate.timeline.layer_bytes
    used = estimate.timeline.layer_categories
    shapes = [
        (
            layer.name,
            layer.kind,
            "?" if layer.shape is None else format_shape(layer.shape),
            format_count(layer.parameters),
            "?" if layer.flops is None else format_count(layer.flops),
        )
        for layer in layers
    ]
    sizes = [
        (layer.name, *(wording.size_or_dash(owned.get(index, {}).get(category, 0)) for category in used))
        for index, layer in enumerate(layers)
    ]
    return sections(
        table([("Layer", "kind", "output", "parameters", "FLOPs"), *shapes], "<<>>>"),
        table([("Most held by", *used), *sizes], "<" + ">" * len(used)),
    )


def _phase_table(estimate: Estimate) -> str:
    timeline = estimate.timeline
    uses = [timeline.phases[phase] for phase in Phase]
    parts = [timeline.peak_categories(phase) for phase in Phase]
    rows = [
        ("Peak", [use.peak.process for use in uses]),
        *((f"  {category}", [part[category] for part in parts]) for category in Category),
        ("Held at the end", [use.held.process for use in uses]),
        ("Most requested", [use.peak.requested for use in uses]),
    ]
    if any(use.peak.reserved != use.peak.requested for use in uses):
        rows.append(("Most reserved", [use.peak.reserved for use in uses]))
    cells = [(name, *map(wording.size_or_dash, sizes)) for name, sizes in rows if any(sizes)]
    return table([("", *(f"{name:>10}" for name in wording.PHASES.values())), *cells], "<>>>")


def _by_line(estimate: Estimate) -> Iterator[str]:
    for site, size, kinds in wording.lines(estimate):
        yield paragraph(f"{site}: {kinds}", f"  {format_size(size):>10}  ")


def _side_by_side(group: Sequence[tuple[str, Estimate]]) -> str:
    rows = [("", [label for label, _ in group]), *wording.comparison_rows([estimate for _, estimate in group])]
    width = (WIDTH - max(len(name) for name, _ in rows)) // len(group) - 2
    return table(
        [(name, *(_cut(printable(cell), width) for cell in cells)) for name, cells in rows], "<" + ">" * len(group)
    )


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"~{text[1 - width :]}"


def _brief(estimate: Estimate, most: int) -> Sequence[Finding]:
    """The runtime's own findings say more than the general ones."""
    own = [finding for finding in estimate.findings if finding.id not in GENERAL]
    return [replace(finding, steps=()) for finding in (own or estimate.findings)[:most]]


def _finding_lines(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        yield paragraph(f"{finding.message} {finding.advice}", "  - ")
        for label, size in finding.steps:
            yield paragraph(label, f"    {format_size(size):>10}  ")


def _change(change: Change) -> str:
    values = " -> ".join(format_value(value) for value in (change.before, change.after) if value is not None)
    return paragraph(f"{change.knob}: {values}{_cost(change.cost)}", "  ", "    ")


def _alternative(place: int, choice: Choice) -> str:
    costs = "; ".join(change.cost for change in choice.changes)
    needs = format_size(choice.estimate.need.likely)
    return paragraph(
        f"{wording.settings_of(choice.changes)}: {needs}, {wording.saving(choice)}{_cost(costs)}", f"  {place}. "
    )


def _cost(cost: str) -> str:
    return f" ({cost})" if cost else ""


def _basis(estimate: Estimate) -> str:
    return "\n".join(paragraph(text, f"{heading + ':':<10}") for heading, text in wording.basis(estimate))


def _paragraphs(texts: Iterable[str], indent: str = "") -> str:
    return "\n".join(paragraph(text, indent) for text in texts)
