"""A user's own script, run on the pretend device in a child process."""

from netfit.runtimes.pytorch.script.runtime import RUNTIME

__all__ = ["RUNTIME"]
