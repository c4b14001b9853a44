"""The module path under which `Session` was released."""

from netfit.budgeted_run import Session as Session
