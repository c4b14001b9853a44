"""A made-up runtime whose memory is any function of its settings, for testing what knows no runtime."""

from dataclasses import dataclass

from netfit.analysis.job import Job
from netfit.bounds import Bounded
from netfit.devices import CPU
from netfit.formats import Model
from netfit.memory import Category, Phase, Trace
from netfit.runtimes import Layer, Options, Replay, Runtime, Settings, option
from netfit.runtimes.options import count


@dataclass(frozen=True)
class ToyOptions(Options):
    a: int = option(count(0), "a setting for a knob or a scale to turn", 0)
    b: int = option(count(0), "another", 0)
    c: int = option(count(0), "a third", 0)


class ToyRuntime(Runtime):
    name, formats, devices = "toy", ("toy",), ("cpu",)
    options = ToyOptions

    def __init__(self, sizes, knobs=(), scales=(), search_replays=2000, extras=lambda _: {}):
        """`sizes(options)` gives the activations and the workspace; `extras(options)` more fields of the replay."""
        self.extras = extras
        self.sizes, self._knobs, self._scales, self.search_replays = sizes, knobs, scales, search_replays
        self.replays = 0

    def resolve(self, model, settings):
        return settings

    def replay(self, model, settings):
        self.replays += 1
        activations, workspace = self.sizes(settings.options)
        trace = Trace()
        trace.begin(Phase.FIRST_RUN)
        trace.alloc(activations, Category.ACTIVATIONS, 0)
        trace.alloc(Bounded(workspace, 0, 2 * workspace), Category.WORKSPACE)
        return Replay(trace, [Layer("only", "toy", (1,))], 0, **self.extras(settings.options))

    def knobs(self, model, settings):
        return self._knobs

    def scales(self, model, settings):
        return self._scales

    def instructions(self, model, before, after):
        return []


def toy_job(runtime, budget):
    return Job(Model("toy", "toy", None), runtime, Settings(CPU, ToyOptions(), budget=budget))
