"""The runtime whose model is a script. Its only settings are the placeholders in its command."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeAlias
from weakref import WeakKeyDictionary

from netfit.devices.context import Stack
from netfit.devices.host import usable_cores
from netfit.errors import SettingError
from netfit.formats import Model
from netfit.formats.script import Launch, Script
from netfit.memory import Timeline
from netfit.runtimes import Knob, Options, Replay, Runtime, Scale, Settings, option
from netfit.runtimes.options import count, flag, number
from netfit.runtimes.pytorch.parallel.options import GPU_COUNTS, MOST_GPUS
from netfit.runtimes.pytorch.pressure import first_refused
from netfit.runtimes.pytorch.recording import as_replay
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.script.findings import findings
from netfit.runtimes.pytorch.script.messages import Outcome, Request
from netfit.runtimes.pytorch.script.process import Child
from netfit.runtimes.settings import KEYWORDS
from netfit.shapes import parse_count
from netfit.units import format_size

_GPUS = "gpus"
"""How many cards the script sees. It may be a placeholder too, and then more of it needs less."""
_MOST = 1 << 20
"""The top of a placeholder's values, where the user gives no range."""


@dataclass(frozen=True)
class ScriptOptions(Options):
    """What `options=` and `--set` take for a script, beside a value for each placeholder."""

    seconds: float | None = option(number(0.1, 86_400), "How long one run may take. Default: 300.")
    whole_loops: bool | None = option(flag, "Run every step of every loop.")
    threads: int | None = option(count(), "Threads on the CPU. Default: this machine's cores.")
    selected: float | None = option(number(0, 1), "Share of elements that a data-dependent selection keeps.")
    item: float | None = option(number(), "What a value read from a tensor is taken to be.")
    values: Mapping[str, int] = field(default_factory=dict)
    """Of the placeholders."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], runtime: str) -> Self:
        own = super().parse({name: value for name, value in given.items() if name in cls.help()}, runtime)
        return own.changed({name: parse_count(given[name], name, 0) for name in given.keys() - cls.help().keys()})

    def changed(self, changes: Mapping[str, Any]) -> Self:
        own = super().changed({name: value for name, value in changes.items() if name in self.help()})
        return replace(own, values={**self.values, **{name: changes[name] for name in changes.keys() - self.help()}})

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), **self.values}


ScriptSettings: TypeAlias = Settings[ScriptOptions]


@dataclass
class _Runs:
    """One script's child process, and what it has answered."""

    child: Child | None = None
    child_is_for: object = None
    outcomes: dict[object, Outcome] = field(default_factory=dict)


class PyTorchScript(Runtime[Script, ScriptOptions]):
    name = "pytorch"
    formats = ("script",)
    devices = ("cuda", "cpu")
    modes = ("infer", "train")
    precisions = ("fp32", "fp16", "bf16", "amp", "auto")
    options = ScriptOptions
    search_replays = 12
    weight_roles = (TensorRole.PARAMETER_GRADIENTS,)
    stack = Stack.PYTORCH

    def __init__(self) -> None:
        self._runs: WeakKeyDictionary[Model[Script], _Runs] = WeakKeyDictionary()

    def more_options(self, model: Model[Script]) -> Sequence[str]:
        return list(dict.fromkeys([*model.network.placeholders, _GPUS]))

    def resolve(self, model: Model[Script], settings: ScriptSettings) -> ScriptSettings:
        names = model.network.placeholders
        for name in ("mode", *KEYWORDS):
            is_given = settings.training if name == "mode" else getattr(settings, name) is not None
            if is_given and name not in names:
                raise SettingError(f"{name}: the script decides that; leave it out, and pass the script its own flag")
        for name in set(names) & {"mode", "input", "precision", "optimizer", "context", *ScriptOptions.help()}:
            raise SettingError(f"command: {{{name}}} is a setting of netfit's; give the placeholder another name")
        if "batch" in settings.options.values:
            values = dict(settings.options.values)
            settings = replace(settings, batch=values.pop("batch"), options=replace(settings.options, values=values))
        return settings

    def replay(self, model: Model[Script], settings: ScriptSettings) -> Replay:
        outcome = self._outcome(model, settings)
        replay = as_replay(outcome.recording, settings.device)
        unknown = list(outcome.seen.unknown)
        if outcome.failure:
            unknown.insert(0, f"The script stopped {outcome.failure}. {outcome.cause} What follows was not seen.")
        return replace(
            replay,
            unknown=unknown,
            failure=outcome.failure and f"the script stopped {outcome.failure}. {outcome.cause}",
            explain=partial(findings, outcome, settings.budget),
            caveats=partial(_caveats, outcome, settings),
            mode="train" if outcome.recording.first_backward is not None else "infer",
        )

    def knobs(self, model: Model[Script], settings: ScriptSettings) -> Sequence[Knob]:
        raise SettingError(
            "vary: a script is fitted by one placeholder in its command; write it like "
            "--vary batch=1..256 -- python train.py --batch-size {batch}"
        )

    def scales(self, model: Model[Script], settings: ScriptSettings) -> Sequence[Scale]:
        values = _values(settings)
        return [
            Scale(
                name,
                GPU_COUNTS[::-1] if name == _GPUS else range(1, _MOST + 1),
                partial(_setting, name),
                values.get(name),
            )
            for name in model.network.placeholders
        ]

    def instructions(self, model: Model[Script], before: ScriptSettings, after: ScriptSettings) -> Sequence[str]:
        return [shlex.join(model.network.filled(_values(after)))]

    def _outcome(self, model: Model[Script], settings: ScriptSettings) -> Outcome:
        script, values, options = model.network, _values(settings), settings.options
        for name in [name for name in script.placeholders if name not in values]:
            raise SettingError(f"command: {{{name}}} has no value; add --set {name}=N, or use `fit --vary {name}`")
        launch, runs = script.launch(values), self._runs.setdefault(model, _Runs())
        device, threads = replace(settings.device, in_use=0), options.threads or usable_cores()
        limits = options.seconds or 300, bool(options.whole_loops)
        request = Request(launch, *limits, options.selected, options.item, _cards(launch, values.get(_GPUS)))
        setup = device, threads, launch.python, tuple(launch.environment.items())
        key = setup, repr(request)
        if key not in runs.outcomes:
            if runs.child is None or runs.child_is_for != setup or not runs.child.close.alive:
                runs.child, runs.child_is_for = Child(launch, script.folder, device, threads), setup
            outcome = runs.child.run(request, shlex.join(script.filled(values)))
            if outcome.failure and not outcome.recording.has_tensors:
                raise SettingError(f"the script stopped {outcome.failure}. {outcome.cause}")
            runs.outcomes[key] = outcome
        return runs.outcomes[key]


def _cards(launch: Launch, given: int | None) -> int:
    """One for each process of a launcher, or else those that the command makes visible."""
    visible = launch.environment.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1
    if given is not None and launch.processes not in (None, given):
        raise SettingError("gpus: the launcher decides that; leave it out, or write --nproc-per-node {gpus}")
    cards = launch.processes or (visible if given is None else given)
    if not 1 <= cards <= MOST_GPUS:
        raise SettingError(f"gpus: {cards:,} cards cannot be modelled; give from 1 to {MOST_GPUS:,}")
    return cards


def _setting(name: str, value: int) -> dict[str, int]:
    return {name: value}


def _values(settings: ScriptSettings) -> dict[str, int]:
    return {**settings.options.values, **({} if settings.batch is None else {"batch": settings.batch})}


def _caveats(outcome: Outcome, settings: ScriptSettings, timeline: Timeline) -> Iterator[str]:
    if settings.budget is not None and settings.device.is_gpu:
        refused = first_refused(outcome.recording.trace, max(settings.budget - timeline.baseline_bytes, 0))
        if refused and refused.site:
            when = f"asking for {format_size(refused.size)}"
            when = "in a later step" if refused.role is TensorRole.SKIPPED else when
            yield f"It would run out of memory at {refused.site}, {when}."
    elif settings.budget is not None:
        moment = next((moment for moment, size in enumerate(timeline.process) if size > settings.budget), None)
        latest = [buffer for buffer in timeline.buffers if moment and buffer.start < moment and buffer.site]
        if latest:
            yield f"It would pass the budget at {latest[-1].site}."
    yield from outcome.seen.skipped.values()


RUNTIME = PyTorchScript()
