"""Along which axes each operator's work can be cut, and what a piece needs of its inputs."""

from netfit.tiling.analysis.cuts import Cuts
from netfit.tiling.analysis.dependency import Cut, Dependency, SizeOperand
from netfit.tiling.analysis.layouts import IMAGE, AxisRole, Layouts
from netfit.tiling.analysis.region import Region

__all__ = ["IMAGE", "AxisRole", "Cut", "Cuts", "Dependency", "Layouts", "Region", "SizeOperand"]
