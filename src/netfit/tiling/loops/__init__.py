"""Rewriting a model in standard operators, so that any runtime runs it a piece at a time.

`spans` finds the stretches of a graph that could become a loop, `partition` chooses among them, `recipes` checks each
choice at other input sizes, and `scans` writes it.
"""

from netfit.tiling.loops.rewriting import Loop, Obstacle, Tiled, Tiler
from netfit.tiling.loops.weights import has_external_weights

__all__ = ["Loop", "Obstacle", "Tiled", "Tiler", "has_external_weights"]
