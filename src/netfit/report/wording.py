"""The sentences that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from netfit.analysis.caveats import DESKTOP_FLAG
from netfit.analysis.compare import Comparison
from netfit.analysis.estimate import Estimate
from netfit.analysis.fit import Change, Choice, Fit
from netfit.analysis.sweep import Sweep
from netfit.analysis.verdict import Verdict
from netfit.bounds import Bounded
from netfit.memory import Category, Phase
from netfit.units import format_count, format_names, format_size, format_value

PHASES = {Phase.LOAD: "load", Phase.FIRST_RUN: "first run", Phase.STEADY: "steady"}
_CARDS_NAMED = 8
_VERDICTS = {
    Verdict.FITS: "Fits",
    Verdict.TIGHT: "Tight",
    Verdict.UNKNOWN: "Cannot tell",
    Verdict.DOES_NOT_FIT: "Does not fit",
}


def size_or_dash(size: int) -> str:
    return format_size(size) if size else "-"


def size_range(size: Bounded) -> str:
    return f"{format_size(size.low)} to {format_size(size.high)}"


def need(estimate: Estimate) -> str:
    """Such as '9.42 GiB (9.10 GiB to 9.90 GiB)'."""
    size = estimate.need
    if estimate.lower_bound:
        return f"at least {format_size(size.low)}"
    return format_size(size.likely) + (f" ({size_range(size)})" if size.low != size.high else "")


def room(estimate: Estimate) -> str:
    """The budget and where it comes from, such as 'the 11.6 GiB of rtx-3060'."""
    device, budget = estimate.job.settings.device, estimate.budget_bytes or 0
    if budget == device.available:
        return f"the {format_size(budget)} {'free on' if device.in_use else 'of'} {device.name}"
    return f"the {format_size(budget)} {'left of the ' if device.in_use else ''}budget"


def headline(estimate: Estimate) -> str:
    size, budget, needs = estimate.need, estimate.budget_bytes or 0, f"needs {need(estimate)}"
    match estimate.verdict:
        case Verdict.FITS:
            return f"Fits: {needs}, {format_size(budget - size.likely)} under {room(estimate)}."
        case Verdict.TIGHT:
            return f"Tight: {needs} against {room(estimate)}."
        case Verdict.DOES_NOT_FIT:
            over = (size.low if estimate.lower_bound else size.likely) - budget
            return f"Does not fit: {needs}, {format_size(over)} over {room(estimate)}."
        case Verdict.UNKNOWN:
            return f"Cannot tell: {needs} of {room(estimate)}, and part is unknown."
    return f"Needs {need(estimate)} on {estimate.job.settings.device.name}."


def caveats(estimate: Estimate) -> list[str]:
    """What must be read with the headline."""
    lines = [f"Not counted: {sentence}" for sentence in estimate.replay.unknown]
    lines += estimate.caveats
    if format_size(estimate.need.likely) != format_size(estimate.peak_bytes):
        lines.append(f"With room to spare it takes {format_size(estimate.peak_bytes)}, giving some back when pressed.")
    return lines


def subject(estimate: Estimate) -> str:
    job = estimate.job
    doing = {"train": "training", "generate": "generation"}.get(estimate.replay.mode or job.settings.mode, "inference")
    weights = f"{format_count(estimate.replay.parameters)} parameters"
    return f"{job.model.name} ({weights}): {doing} with {job.runtime.name} on {job.settings.device.name}"


def assumed(estimate: Estimate) -> str:
    settings = estimate.settings_dict()
    values = {**settings, **settings["options"], **dict.fromkeys(["mode", "options", *estimate.without_effect])}
    shown = {name: value for name, value in values.items() if value not in (None, [], {}, "")}
    return ", ".join(f"{name}={format_value(value)}" for name, value in shown.items())


def basis(estimate: Estimate) -> list[tuple[str, str]]:
    """What was assumed, what is exact and what is modelled, each under its heading."""
    replay = estimate.replay
    parts = {"Assumed": assumed(estimate), "Exact": "; ".join(replay.exact), "Modelled": "; ".join(replay.modelled)}
    return [(heading, text) for heading, text in parts.items() if text]


def host(estimate: Estimate) -> str:
    if estimate.host is None:
        return ""
    return f"Host memory beside the GPU, as far as it is modelled: {format_size(estimate.host.peak.likely)}."


def lines(estimate: Estimate) -> list[tuple[str, int, str]]:
    """The user's lines that hold a hundredth of the peak or more, each with its bytes and what they are."""
    least = estimate.peak_bytes // 100
    return [
        (site, sum(parts.values()), format_names([kind for kind, size in parts.items() if size >= least // 4] or parts))
        for site, parts in estimate.lines.items()
        if sum(parts.values()) >= least
    ]


def comparison_headline(comparison: Comparison) -> str:
    ranked = sorted(zip(comparison.labels, comparison.estimates, strict=True), key=lambda each: each[1].peak_bytes)
    peaks = (f"{label} {need(each) if each.lower_bound else format_size(each.peak_bytes)}" for label, each in ranked)
    return " ".join([*_verdicts_by_card(comparison), f"Peak memory, least first: {', '.join(peaks)}."])


def _verdicts_by_card(comparison: Comparison) -> Iterator[str]:
    """Between cards the peaks are much alike, and the verdicts are the answer."""
    if len({each.job.settings.device for each in comparison.estimates}) > 1:
        for verdict, opening in _VERDICTS.items():
            pairs = zip(comparison.labels, comparison.estimates, strict=True)
            if labels := [label for label, each in pairs if each.verdict is verdict]:
                yield f"{opening}: {format_names(labels, len(labels))}."


def shared_caveats(comparison: Comparison) -> list[str]:
    """Those that every estimate has, to be said once."""
    first, *others = map(caveats, comparison.estimates)
    return [line for line in first if all(line in other for other in others)]


def comparison_rows(estimates: Sequence[Estimate]) -> list[tuple[str, list[str]]]:
    """The side-by-side table: a name and a cell for each estimate. A row with nothing in it is left out."""

    def sizes(name: str, values: Iterable[int]) -> tuple[str, list[str]]:
        return name, list(map(size_or_dash, values))

    jobs = [each.job for each in estimates]
    rows: list[tuple[str, list[str]]] = [
        ("Runtime", [job.runtime.name for job in jobs]),
        ("Device", [job.settings.device.name for job in jobs]),
        ("Mode", [job.settings.mode for job in jobs]),
        ("Batch", [str(job.settings.batch or "-") for job in jobs]),
        ("Input", [format_value(job.settings.input or "-") for job in jobs]),
        ("Parameters", [format_count(each.replay.parameters) for each in estimates]),
        sizes("Before loading", (each.timeline.baseline_bytes for each in estimates)),
        sizes("After loading", (each.timeline.phases[Phase.LOAD].held.process for each in estimates)),
        sizes("First run's peak", (each.timeline.phases[Phase.FIRST_RUN].peak.process for each in estimates)),
        sizes("Peak", (each.peak_bytes for each in estimates)),
        *(sizes(f"  {name}", (each.categories[name] for each in estimates)) for name in Category),
        sizes("Range from", (each.peak.low for each in estimates)),
        sizes("Range to", (0 if each.lower_bound else each.peak.high for each in estimates)),
        sizes("Budget", (each.budget_bytes or 0 for each in estimates)),
        ("Verdict", [each.verdict or "-" for each in estimates]),
    ]
    return [(name, cells) for name, cells in rows if set(cells) != {"-"}]


def settings_of(changes: Sequence[Change]) -> str:
    return format_names((f"{change.knob}={format_value(change.after)}" for change in changes), most=len(changes))


def saving(choice: Choice) -> str:
    if 1000 * abs(choice.saving_bytes) < choice.original.need.likely:
        return "uses about the same"
    return f"{'saves' if choice.saving_bytes >= 0 else 'uses another'} {format_size(abs(choice.saving_bytes))}"


def fit_headline(fit: Fit) -> str:
    changes, needs = settings_of(fit.choice.changes), f"needs {need(fit.best)}"
    if fit.original.lower_bound:
        return headline(fit.original)
    if not fit.fits:
        return f"Nothing fits {room(fit.best)}: at the least{f', with {changes},' if changes else ''} it {needs}."
    if fit.next_failure:
        return (
            f"{fit.vary[0]}={format_value(fit.next_failure.value)} fails for another reason than memory, so the limit "
            f"is not known. With {fit.vary[0]}={format_value(fit.most)} it {needs}, within {room(fit.best)}."
        )
    if fit.most is not None:
        extreme = "smallest number of cards that fits" if fit.vary[0] == "gpus" else "most that fits"
        return f"The {extreme} {room(fit.best)} is {fit.vary[0]}={format_value(fit.most)}: it {needs}."
    return f"Fits {f'with {changes}' if changes else 'as it is'}: {needs}, within {room(fit.best)}."


def fit_details(fit: Fit) -> list[str]:
    lines = [f"The failure: {fit.next_failure.message}"] if fit.next_failure else []
    lines += [*caveats(fit.best), *_safer(fit)]
    if failure := fit.given_failure:
        lines.append(f"With {fit.vary[0]}={format_value(failure.value)} it fails: {failure.message}")
    elif fit.choice.changes and fit.has_original:
        lines.append(f"As given it needs {need(fit.original)}.")
    if fit.next_step:
        step = settings_of(fit.next_step.changes) or "as given"
        lines.append(
            f"The next step up{' that was tried' * fit.replays_are_dear}, {step}, needs {need(fit.next_step.estimate)}."
        )
    elif fit.fits and fit.most is not None and not fit.next_failure:
        has_range = any(fit.ranges.values())
        lines.append("The range given has no larger step." if has_range else "The runtime accepts no larger step.")
    if not fit.fits and not fit.original.lower_bound:
        sizes = sorted(fit.best.categories.items(), key=lambda each: -each[1])
        holding = format_names(f"{category} ({format_size(size)})" for category, size in sizes[:3] if size)
        lines.append(f"What holds it up: {holding}.")
        if fit.best.fits(optimistic=True):
            lines.append("Its likely figure is inside the budget; --optimistic accepts that.")
    lines += fit.notes
    if not fit.exhaustive and not fit.next_failure:
        cause = "replayed only the likeliest settings" if fit.replays_are_dear else "stopped at its limit on replays"
        lines.append(f"The search {cause}, so a slightly better setting may exist.")
    return lines


def _safer(fit: Fit) -> list[str]:
    if fit.safer is None:
        return []
    if not fit.safer.fits:
        return [f"With room for a desktop ({DESKTOP_FLAG}), nothing is sure to fit."]
    setting = settings_of(fit.safer.choice.changes) or "the job as given"
    return [f"Safer, with room for a desktop ({DESKTOP_FLAG}): {setting}, which needs {need(fit.safer.best)}."]


def cards(fit: Fit) -> str:
    if not fit.original.job.settings.device.is_gpu or fit.original.lower_bound or not fit.has_original:
        return ""
    if not fit.cards:
        return "No card in the catalogue holds it as given."
    names = format_names((card.name for card in fit.cards), _CARDS_NAMED)
    if fit.replays_are_dear:
        return f"Cards large enough for it as given, smallest first: {names}. Confirm with --device: kernels differ."
    return f"Cards that hold it as given, smallest first: {names}."


def sweep_headline(sweep: Sweep) -> str:
    line, bound = sweep.line, "at least " * sweep.original.lower_bound
    if line is None:
        first = sweep.points[0]
        size = first.need.low if bound else first.need.likely
        return f"Needs {bound}{format_size(size)} at {sweep.scale}={format_value(first.value)}."
    return (
        f"Needs {bound}{format_size(line.fixed_bytes)} fixed plus {format_size(line.per_unit_bytes)} for each "
        f"{sweep.unit} (a line within {format_size(line.largest_error_bytes)} of every point)."
    )
