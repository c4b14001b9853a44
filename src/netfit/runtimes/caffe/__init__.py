"""BVLC Caffe 1.0 on the CPU, or on a GPU with or without cuDNN.

Rules cite files under src/caffe/ of BVLC/caffe at tag 1.0 (eeebdab); `x_layer.cpp` is in layers/. Those for the CPU
are checked against the real program. Those for a GPU are read from its source.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from netfit import limits
from netfit.formats import Model
from netfit.formats.caffe import Network
from netfit.formats.caffe.network import OPTIMIZERS
from netfit.runtimes import Knob, Option, Replay, Runtime, Scale, Settings, options
from netfit.runtimes.caffe import knobs, plan, writing
from netfit.runtimes.caffe.replay import replay


def _stages(value: Any, name: str) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


class Caffe(Runtime[Network, Any]):
    name = "caffe"
    formats = ("caffe",)
    devices = ("cuda", "cpu")
    optimizers = (*OPTIMIZERS, "none")
    options = (
        Option("cudnn", options.flag, "whether Caffe was built with cuDNN; on by default on a GPU"),
        Option("prefetch", options.count(0), "batches that each data layer holds; with 0 it costs what an Input does"),
        Option("oversample", options.flag, "run ten crops of each image at once; the batch then counts images"),
        Option("iter_size", options.count(), "passes whose gradients are summed for each update"),
        Option("test_batch", options.count(), "the batch of a solver's TEST nets"),
        Option("stage", _stages, "the net's stages, separated by commas"),
        Option("level", options.count(-limits.DIMENSION), "the net's level"),
    )

    def resolve(self, model: Model[Network], settings: Settings) -> Settings:
        return plan.resolve(model.network, settings)

    def replay(self, model: Model[Network], settings: Settings) -> Replay:
        return replay(model.network, settings)

    def knobs(self, model: Model[Network], settings: Settings) -> Sequence[Knob]:
        return knobs.knobs(model.network, settings)

    def scales(self, model: Model[Network], settings: Settings) -> Sequence[Scale]:
        return knobs.scales(model.network, settings)

    def instructions(self, model: Model[Network], before: Settings, after: Settings) -> Sequence[str]:
        return writing.instructions(model.network, before, after)

    def rewrite(self, model: Model[Network], settings: Settings, target: Path) -> Mapping[Path, bytes]:
        return writing.rewrite(model.network, settings, target)


RUNTIME = Caffe()
