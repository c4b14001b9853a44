"""Really running a job, for `netfit measure`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from netfit import formats
from netfit.formats import Lowering, Model, Weights
from netfit.inference_engine.precision import synthetic_input
from netfit.inference_engine.runner import Runner
from netfit.runtimes import Settings
from netfit.runtimes.base import RealRun
from netfit.runtimes.netfit_engine.options import EngineOptions
from netfit.runtimes.netfit_engine.planned import plan_for


class EngineRun(RealRun):
    """The plan that resolved `settings` give, on made-up inputs; weights are random unless the model is ONNX."""

    def __init__(self, model: Model[Any], settings: Settings[EngineOptions]) -> None:
        self._model, self._settings = model, settings
        plans = plan_for(model, settings).plans
        request, self._inputs = plans[-1].request, plans[-1].graph.inputs
        # If nothing fits, the leanest plan is run, and the measurement gives the verdict.
        budget = None if request.budget is None else max(request.budget, *(plan.peak_bytes for plan in plans))
        self._request = replace(request, budget=budget, may_shed_threads=False)

    def load(self) -> None:
        settings = self._settings
        self._feeds = {name: np.array(synthetic_input(tensor), order="C") for name, tensor in self._inputs.items()}
        self.runner = Runner(self._request, settings.precision or "fp32", settings.options.tolerance)
        lowered = formats.to_onnx(self._model, Lowering(Weights.RANDOM, settings.input))
        self.runner.prepare(lowered, {name: tensor.shape for name, tensor in self._inputs.items()})

    def step(self) -> None:
        self.runner.run(self._feeds)
