"""The options for speed."""

from __future__ import annotations

from dataclasses import dataclass

from netfit.runtimes import Options, option
from netfit.runtimes.options import flag


@dataclass(frozen=True)
class SpeedOptions(Options):
    channels_last: bool | None = option(flag, "The weights and images are in the channels-last memory format.")
    cudnn_benchmark: bool | None = option(flag, "cuDNN times its plans for each convolution, with their workspaces.")
    compile: bool | None = option(flag, "The model is passed through torch.compile.")
