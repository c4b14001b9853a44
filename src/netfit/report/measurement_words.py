"""A measurement in sentences and rows, for the terminal and the page alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from netfit.measure.growth import LEAST_REPEATS
from netfit.measure.marks import BASELINE, LOAD, RUN
from netfit.measure.result import Ending, Growth, MarkedPhase, Measurement, Prediction, Usage
from netfit.units import format_size

_STOPPED = "Stopped before it exhausted this machine's memory, so it needs more than is shown here. "


class PhaseTable(NamedTuple):
    caption: str
    headings: list[str]
    rows: list[list[str]]


def headline(measurement: Measurement) -> str:
    opening = _verdict(measurement) + (_STOPPED if measurement.stopped else _ending(measurement.ending))
    if not measurement.samples:
        return f"{opening}It ended before its memory could be read."
    peak = f"{format_size(measurement.host.peak_bytes)} resident"
    if measurement.gpu:
        peak += f" and {format_size(measurement.gpu.peak_bytes)} on the GPU"
    family = f", over {measurement.processes} processes" if measurement.processes > 1 else ""
    return f"{opening}Peaked at {peak} in {measurement.seconds:,.1f} s{family}."


def remarks(measurement: Measurement) -> Iterator[str]:
    """How it compares with its estimate, and whether it keeps growing."""
    if measurement.prediction:
        if measurement.ending.exit_status:  # A run that was cut off while it grew says nothing about leaks.
            return
        yield from _against_prediction(measurement, measurement.prediction)
    yield _growth("Resident memory", measurement.host_growth, measurement)
    if measurement.gpu_growth and measurement.gpu and measurement.gpu.peak_bytes:
        yield _growth("GPU memory", measurement.gpu_growth, measurement)


def phase_table(measurement: Measurement) -> PhaseTable | None:
    if not measurement.phases:
        return None
    if measurement.prediction:
        return _predicted_table(measurement, measurement.prediction)
    gpu = bool(measurement.gpu and measurement.gpu.peak_bytes)
    rows = [
        [
            phase_label(measurement, phase),
            f"{phase.start_seconds:,.1f} s",
            *_sizes(phase.host),
            *_sizes(phase.gpu) * gpu,
        ]
        for phase in measurement.phases
    ]
    headings = ["Phase", "From", "Peak", "Held", *["GPU peak", "GPU held"] * gpu]
    return PhaseTable("Each phase's highest, and what stayed at its end.", headings, rows)


def phase_label(measurement: Measurement, phase: MarkedPhase) -> str:
    if measurement.prediction and phase.name == RUN and phase.first > 2:
        return "steady"
    if phase.count > 1:
        return f"{phase.name} {phase.first}-{phase.first + phase.count - 1}"
    repeated = any(other.name == phase.name and other.first > 1 for other in measurement.phases)
    return f"{phase.name} {phase.first}" if repeated else phase.name


def predicted(prediction: Prediction, phase: MarkedPhase) -> Usage | None:
    """An estimate's steady state covers every run after the first."""
    if phase.name == RUN:
        return prediction.first_run if phase.first == 1 else prediction.steady
    return prediction.load if phase.name == LOAD else None


def baselines(measurement: Measurement, prediction: Prediction) -> tuple[int, int]:
    """What to take off the measured and the predicted figures. A GPU's context comes only with loading, so it stays."""
    imported = next((phase.host.held_bytes for phase in measurement.phases if phase.name == BASELINE), 0)
    return (0, 0) if prediction.on_gpu else (imported, prediction.baseline_bytes)


def _pairs(measurement: Measurement, prediction: Prediction) -> Iterator[tuple[MarkedPhase, Usage, Usage]]:
    """Each phase with its measured and predicted use, less the baselines."""
    real_base, predicted_base = baselines(measurement, prediction)
    for phase in measurement.phases:
        real, expected = phase.gpu if prediction.on_gpu else phase.host, predicted(prediction, phase)
        if real and expected:
            yield phase, _less(real, real_base), _less(expected, predicted_base)


def _predicted_table(measurement: Measurement, prediction: Prediction) -> PhaseTable:
    rows = []
    for phase, real, expected in _pairs(measurement, prediction):
        (peak, held), (predicted_peak, predicted_held) = _sizes(real), _sizes(expected)
        error = _error(expected.peak_bytes, real.peak_bytes)
        rows.append([phase_label(measurement, phase), peak, predicted_peak, error, held, predicted_held])
    real_base, predicted_base = baselines(measurement, prediction)
    caption = (
        f"Growth above the {format_size(real_base)} held after imports; an estimate counts "
        f"{format_size(predicted_base)} for the runtime's own."
    )
    headings = ["Phase", "Peak", "Predicted", "Error", "Held", "Predicted"]
    return PhaseTable("On the GPU, context included." if prediction.on_gpu else caption, headings, rows)


def _against_prediction(measurement: Measurement, prediction: Prediction) -> Iterator[str]:
    if peaks := [real.peak_bytes for _, real, _ in _pairs(measurement, prediction)]:
        base = baselines(measurement, prediction)[1]
        likely, low, high = (
            max(size - base, 0) for size in (prediction.peak_bytes, prediction.low_bytes, prediction.high_bytes)
        )
        took = max(peaks)
        whole = f" With the imports, the estimate is {format_size(prediction.peak_bytes)}." if base else ""
        yield (
            f"The model took {format_size(took)} under {prediction.runtime}, where netfit predicts "
            f"{format_size(likely)} ({_error(likely, took)}): {'inside' if low <= took <= high else 'outside'} "
            f"the range of {format_size(low)} to {format_size(high)}.{whole}"
        )


def _verdict(measurement: Measurement) -> str:
    if measurement.budget_bytes is None:
        return ""
    budget, used = format_size(measurement.budget_bytes), measurement.budgeted
    where = f"{budget} on the GPU" if measurement.budget_on_gpu else budget
    if used is None:
        return f"Cannot tell whether it fits in {where}: that memory was not measured. "
    margin = format_size(abs(measurement.budget_bytes - used.peak_bytes))
    if measurement.verdict == "does not fit":
        return f"Does not fit in {where}: {'at least ' if measurement.cut_short else ''}{margin} over. "
    if measurement.verdict == "unknown":
        cause = "it may not have run to its end" if measurement.cut_short else "this is a lower bound (see the notes)"
        return f"Cannot tell whether it fits in {where}: {cause}. "
    growth = measurement.gpu_growth if measurement.budget_on_gpu else measurement.host_growth
    rising = ", but was still growing" if growth and growth.kind == "leak" else ""
    return f"Fits in {where}, with {margin} to spare{rising}. "


def _ending(ending: Ending) -> str:
    if ending.out_of_memory:
        sure = "Killed" if ending.exit_status or ending.signal else "It ended just as a process was killed"
        return f"{sure} by the kernel for lack of memory, so it needs more than is shown here. "
    if ending.signal == "SIGKILL":
        cause = "which may have been for lack of memory" if ending.out_of_memory is None else "not by the kernel"
        return f"Killed with SIGKILL, {cause}. "
    if ending.signal:
        return f"Ended by {ending.signal}. "
    return f"Exited with status {ending.exit_status}. " if ending.exit_status else ""


def _growth(what: str, growth: Growth, measurement: Measurement) -> str:
    grown, name = format_size(growth.bytes), growth.phase
    if growth.kind == "leak":
        rate = f"{format_size(growth.bytes_each)} {'a second' if name is None else f'with each {name}'}"
        cause = "the program was still starting up" if name is None else "a cache or the heap was still filling"
        caveat = "" if measurement.prediction else f" If {cause}, it will level off; measure for longer to see."
        return f"{what} was still rising at the end, by {rate} and {grown} in all: it looks like a leak.{caveat}"
    if growth.kind == "jump":
        when = f"{growth.settled_at:,.1f} s" if name is None else f"the end of {name} {growth.settled_at:.0f}"
        return f"{what} rose {grown} by {when} and then stayed level: a one-off jump, not a leak."
    if growth.kind == "flat":
        return f"{what} did not build up{'' if name is None else f' from one {name} to the next'}: no leak."
    if name is not None:
        count = sum(phase.count for phase in measurement.phases if phase.name == name)
        more = f"try --runs {max(4 * count, 64)}" if measurement.prediction else "measure for longer"
        return (
            f"{what} rose {grown} and had not levelled off for long by {name} {count}. That is too few to tell "
            f"warming up from a leak; {more}."
        )
    more = f", or mark {LEAST_REPEATS} or more passes of a loop as a phase"
    return f"{what} was not watched long enough to tell a jump from a leak; measure for longer{more}."


def _less(usage: Usage, base: int) -> Usage:
    return Usage(usage.held_bytes - base, usage.peak_bytes - base)


def _sizes(usage: Usage | None) -> list[str]:
    return [format_size(usage.peak_bytes), format_size(usage.held_bytes)] if usage else ["unknown"] * 2


def _error(expected: int, real: int) -> str:
    return f"{expected / real - 1:+z.1%}" if real > 0 else "none"
