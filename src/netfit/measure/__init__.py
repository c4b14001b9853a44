"""Measuring real processes: resident memory, GPU memory, phases, and whether it keeps growing.

from netfit import measure

with measure.record() as recording:
    with measure.phase("load"):
        model = load()
    for batch in batches:
        with measure.phase("step"):
            model(batch)
print(recording.measurement.host.peak_bytes, recording.measurement.host_growth.kind)
"""

import importlib
from typing import TYPE_CHECKING, Any

from netfit.measure.marks import phase

if TYPE_CHECKING:
    from netfit.measure.result import Measurement
    from netfit.measure.running import Recording, attach, record, run
    from netfit.measure.stored import load

__all__ = ["Measurement", "Recording", "attach", "load", "phase", "record", "run"]


def __getattr__(name: str) -> Any:
    """All but `phase` load at first use, so that a program which only marks phases is not the larger for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = {"Measurement": "result", "load": "stored"}.get(name, "running")
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
