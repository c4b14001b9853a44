"""Allocation traces, allocator models and the timeline that results. Nothing here knows what a network is."""

from netfit.memory.allocator import Allocator
from netfit.memory.timeline import Levels, PhaseUse, Timeline
from netfit.memory.trace import HOST, HOST_OUTSIDE, MAIN, OUTSIDE, Buffer, Category, Phase, Pool, Role, Trace

__all__ = [
    "HOST",
    "HOST_OUTSIDE",
    "MAIN",
    "OUTSIDE",
    "Allocator",
    "Buffer",
    "Category",
    "Levels",
    "Phase",
    "PhaseUse",
    "Pool",
    "Role",
    "Timeline",
    "Trace",
]
