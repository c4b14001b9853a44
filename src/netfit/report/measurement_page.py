"""A measurement as an HTML page."""

from __future__ import annotations

import math

from netfit.measure import Measurement
from netfit.measure.result import Prediction
from netfit.report.chart import Band, Chart, Series
from netfit.report.measurement_words import baselines, headline, phase_label, phase_table, predicted, remarks
from netfit.report.page import render

_MOST_TICKS = 6


def measurement_page(measurement: Measurement) -> str:
    on_gpu = [True, False] if measurement.gpu and measurement.gpu.peak_bytes else [False]
    leaks = any(growth and growth.kind == "leak" for growth in (measurement.host_growth, measurement.gpu_growth))
    failed = measurement.ending.exit_status or measurement.verdict == "does not fit"
    doubtful = leaks or measurement.verdict == "unknown"
    return render(
        "measurement.html",
        measurement=measurement,
        headline=headline(measurement),
        tone="bad" if failed else "warn" if doubtful else "good" if measurement.verdict else "plain",
        remarks=list(remarks(measurement)),
        phases=phase_table(measurement),
        charts=[_chart(measurement, gpu=gpu) for gpu in on_gpu if measurement.samples],
    )


def _chart(measurement: Measurement, *, gpu: bool) -> Chart:
    uses = {each.seconds: use for each in measurement.samples if (use := each.gpu if gpu else each.host)}
    end = max([0.001, *uses])
    series = [
        Series("held", "weights", [use.held_bytes for use in uses.values()]),
        Series("peak since the last sample", "slack", [use.peak_bytes for use in uses.values()]),
    ]
    if (prediction := measurement.prediction) and prediction.on_gpu == gpu:
        peaks = [_predicted_peak(measurement, prediction, seconds) for seconds in uses]
        series.insert(0, Series("predicted peak", "activations", peaks))
    bands = [
        Band(phase_label(measurement, phase), phase.start_seconds / end, phase.end_seconds / end)
        for phase in measurement.phases
    ]
    decade = 10 ** math.floor(math.log10(end / _MOST_TICKS))
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if end / (decade * factor) <= _MOST_TICKS)
    return Chart(
        title="GPU memory over time" if gpu else "Resident memory over time",
        xs=[seconds / end for seconds in uses],
        series=series,
        notes=[f"{seconds:,.2f} s" for seconds in uses],
        bands=bands,
        ticks=[(count * step / end, f"{count * step:g} s") for count in range(int(end / step) + 1)],
    )


def _predicted_peak(measurement: Measurement, prediction: Prediction, seconds: float) -> int:
    """The predicted growth of the last phase begun, on top of the measured baseline."""
    real_base, predicted_base = baselines(measurement, prediction)
    for phase in reversed(measurement.phases):
        if phase.start_seconds < seconds and (use := predicted(prediction, phase)):
            return use.peak_bytes - predicted_base + real_base
    return real_base
