"""Darknet, as built from AlexeyAB/darknet at 59596d7. Citations are to the files in its src/."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from netfit.formats import Model
from netfit.formats.darknet import Network
from netfit.runtimes.base import Runtime
from netfit.runtimes.darknet import cautions, edits, knobs, log, options
from netfit.runtimes.darknet.findings import explain
from netfit.runtimes.darknet.options import DarknetSettings
from netfit.runtimes.darknet.process import Process, replay_process
from netfit.runtimes.darknet.run import configure
from netfit.runtimes.knobs import Knob, Scale
from netfit.runtimes.replay import Replay


class Darknet(Runtime[Network, options.DarknetOptions]):
    name = "darknet"
    formats = ("darknet",)
    devices = ("cuda", "cpu")
    precisions = ("fp32", "fp16", "amp")
    optimizers = ("sgd", "adam", "none")
    options = options.AllOptions

    def resolve(self, model: Model[Network], settings: DarknetSettings) -> DarknetSettings:
        return options.resolve(model.network, settings)

    def replay(self, model: Model[Network], settings: DarknetSettings) -> Replay:
        run = configure(model.network, settings)
        rows = log.layer_rows(run)
        parameters = sum(row.parameters for row in rows)
        process = replay_process(run, parameters)
        return Replay(
            process.trace,
            rows,
            parameters,
            figures=log.figures(process, rows),
            exact=[_exact_buffers(model.network), *(["pinned host memory"] if run.gpu else [])],
            modelled=_modelled(process),
            unknown=list(cautions.unknowns(run)),
            warnings=list(cautions.warnings(run, settings, process.network.shapes)),
            explain=partial(explain, process),
            caveats=lambda _: cautions.caveats(run),
        )

    def knobs(self, model: Model[Network], settings: DarknetSettings) -> Sequence[Knob]:
        return list(knobs.knobs(configure(model.network, settings), settings))

    def scales(self, model: Model[Network], settings: DarknetSettings) -> Sequence[Scale]:
        return list(knobs.scales(configure(model.network, settings), settings))

    def instructions(self, model: Model[Network], before: DarknetSettings, after: DarknetSettings) -> Sequence[str]:
        return list(edits.instructions(model.network, before, after))

    def rewrite(self, model: Model[Network], settings: DarknetSettings, target: Path) -> Mapping[Path, bytes]:
        return {target: edits.rewritten(model.network, settings, target)}


def _exact_buffers(network: Network) -> str:
    own = all(layer.op is not None and not layer.fork for layer in network.layers)
    return "every layer's buffers" if own else "the buffers of Darknet's own layers, where their sizes are known"


def _modelled(process: Process) -> list[str]:
    run = process.network.run
    forks = ["the layers of other forks"] if any(layer.fork for layer in run.network.layers) else []
    if not run.gpu:
        return [*forks, "the program", "queued images" if run.training else "pages that are never written"]
    context = ["the CUDA context"] if run.device.context is None else []
    workspace = ["the cuDNN workspace"] if run.cudnn and process.network.workspace.given is None else []
    return [*forks, *context, *workspace, "the driver's rounding"]


RUNTIME = Darknet()
