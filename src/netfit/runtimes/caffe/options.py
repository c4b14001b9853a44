"""The options of a Caffe job."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from netfit import limits
from netfit.runtimes import Options, Settings, option
from netfit.runtimes.options import choice, count, flag


def _stages(value: Any, name: str) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


@dataclass(frozen=True)
class CaffeOptions(Options):
    cudnn: bool | None = option(flag, "whether Caffe was built with cuDNN; on by default on a GPU")
    engine: str | None = option(choice("CAFFE", "DEFAULT"), "the engine of convolutions with groups")
    prefetch: int | None = option(count(0), "batches that each data layer holds; with 0 it costs what an Input does")
    oversample: bool | None = option(flag, "run ten crops of each image at once; the batch then counts images")
    iter_size: int | None = option(count(), "passes whose gradients are summed for each update")
    test_batch: int | None = option(count(), "the batch of a solver's TEST nets")
    rois: int | None = option(count(), "regions that an R-CNN proposes in inference, or samples in training")
    stage: str | None = option(_stages, "the net's stages, separated by commas")
    level: int | None = option(count(-limits.DIMENSION), "the net's level")


CaffeSettings: TypeAlias = Settings[CaffeOptions]
