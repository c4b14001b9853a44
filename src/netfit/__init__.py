"""How much memory a neural network will need, why, and how to make it fit."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from netfit.display import Displayable
from netfit.errors import BudgetError, FileError, MissingExtraError, NetfitError, SettingError

if TYPE_CHECKING:
    from netfit import devices, measure, zoo
    from netfit.analysis.compare import Comparison, compare
    from netfit.analysis.estimate import Estimate, estimate
    from netfit.analysis.fit import Fit, fit
    from netfit.analysis.sweep import Sweep, sweep
    from netfit.budgeted_run import Session
    from netfit.exporting import export
    from netfit.formats.script import Script
    from netfit.measure import Measurement
    from netfit.measured_run import measure_model
    from netfit.runtimes.pytorch.checkpointing import checkpoint_blocks as checkpoint_blocks

__version__ = "0.1.0"

# checkpoint_blocks is public too, but needs torch, which `from netfit import *` must not.
__all__ = [
    "BudgetError",
    "Comparison",
    "Estimate",
    "FileError",
    "Fit",
    "Measurement",
    "MissingExtraError",
    "NetfitError",
    "Script",
    "Session",
    "SettingError",
    "Sweep",
    "compare",
    "devices",
    "estimate",
    "export",
    "fit",
    "measure",
    "measure_model",
    "sweep",
    "zoo",
]

# Each name's module is imported at first use, so that `netfit --help` loads none of them.
_HOMES = {
    "Comparison": "analysis.compare",
    "Estimate": "analysis.estimate",
    "Fit": "analysis.fit",
    "Measurement": "measure",
    "Script": "formats.script",
    "Session": "budgeted_run",
    "Sweep": "analysis.sweep",
    "checkpoint_blocks": "runtimes.pytorch.checkpointing",
    "compare": "analysis.compare",
    "estimate": "analysis.estimate",
    "export": "exporting",
    "fit": "analysis.fit",
    "measure_model": "measured_run",
    "sweep": "analysis.sweep",
}

# Importing any part of netfit runs these, so a result can always be shown; its report loads only then.
Displayable.render_text = lambda result: importlib.import_module("netfit.report.terminal").as_text(result)
Displayable.render_page = lambda result: importlib.import_module("netfit.report.html").as_page(result)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
