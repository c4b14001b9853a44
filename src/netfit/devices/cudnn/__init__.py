"""The scratch memory that cuDNN asks for to run a convolution."""

from netfit.devices.convolution import Algorithm, Convolution, Direction
from netfit.devices.cudnn.choice import workspace
from netfit.devices.cudnn.sizes import algorithm_sizes

__all__ = ["Algorithm", "Convolution", "Direction", "algorithm_sizes", "workspace"]
