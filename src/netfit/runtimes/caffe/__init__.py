"""BVLC Caffe 1.0 on the CPU, or on a GPU with or without cuDNN.

Rules cite files under src/caffe/ of BVLC/caffe at tag 1.0 (eeebdab); `x_layer.cpp` is in layers/. Those for the CPU
are checked against the real program. Those for a GPU are read from its source.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from netfit.formats import Model
from netfit.formats.caffe import Network
from netfit.formats.caffe.network import OPTIMIZERS
from netfit.runtimes import Knob, Replay, Runtime, Scale
from netfit.runtimes.caffe import knobs, sizing, writing
from netfit.runtimes.caffe.options import CaffeOptions, CaffeSettings
from netfit.runtimes.caffe.replay import replay


class Caffe(Runtime[Network, CaffeOptions]):
    name = "caffe"
    formats = ("caffe",)
    devices = ("cuda", "cpu")
    optimizers = (*OPTIMIZERS, "none")
    options = CaffeOptions

    def resolve(self, model: Model[Network], settings: CaffeSettings) -> CaffeSettings:
        return sizing.resolve(model.network, settings)

    def replay(self, model: Model[Network], settings: CaffeSettings) -> Replay:
        return replay(model.network, settings)

    def knobs(self, model: Model[Network], settings: CaffeSettings) -> Sequence[Knob]:
        return knobs.knobs(model.network, settings)

    def scales(self, model: Model[Network], settings: CaffeSettings) -> Sequence[Scale]:
        return knobs.scales(model.network, settings)

    def instructions(self, model: Model[Network], before: CaffeSettings, after: CaffeSettings) -> Sequence[str]:
        return writing.instructions(model.network, before, after)

    def rewrite(self, model: Model[Network], settings: CaffeSettings, target: Path) -> Mapping[Path, bytes]:
        return writing.rewrite(model.network, settings, target)


RUNTIME = Caffe()
