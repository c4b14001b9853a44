"""netfit's own engine as a runtime: its plan is the trace."""

from netfit.runtimes.netfit_engine.runtime import Engine

RUNTIME = Engine()
