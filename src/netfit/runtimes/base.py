"""What netfit asks of a runtime model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from netfit.devices.context import Stack
from netfit.files import write_files
from netfit.formats import Mode, Model
from netfit.memory import Role
from netfit.runtimes.knobs import Knob, Scale
from netfit.runtimes.options import Options
from netfit.runtimes.replay import Replay
from netfit.runtimes.settings import Settings

Network = TypeVar("Network")
RuntimeOptions = TypeVar("RuntimeOptions", bound=Options)


class RealRun(ABC):
    """A job really run, for `netfit measure`. Making one imports the libraries that an estimate's baseline counts."""

    warm_up_runs = 1
    """How many steps it takes to go through every input once."""

    @abstractmethod
    def load(self) -> None:
        """Load the model."""

    @abstractmethod
    def step(self) -> None:
        """Run it once: a forward pass, or a whole training step."""


class Runtime(ABC, Generic[Network, RuntimeOptions]):
    """A model of what one real program allocates, and of the settings that change it."""

    name: ClassVar[str]
    formats: ClassVar[Sequence[str]]
    """The formats it can run, its own first."""
    devices: ClassVar[Sequence[str]]
    """Of 'cpu', 'cuda' and 'opencl', those it runs on, the default first. A named card serves as either GPU."""
    modes: ClassVar[Sequence[Mode]] = ("infer", "train")
    precisions: ClassVar[Sequence[str]] = ("fp32",)
    optimizers: ClassVar[Sequence[str]] = ()
    other_optimizers: ClassVar[str] = ""
    """The option that takes any optimizer not among those, if there is one."""
    options: type[RuntimeOptions]
    runs_for_real: ClassVar[bool] = False
    """Whether netfit can start the real program itself, through `real_run`."""
    search_replays: ClassVar[int] = 2000
    """How many replays one search may make. Under 40 they are dear: searches predict, and replay only to confirm."""
    weight_roles: ClassVar[Sequence[Role]] = ()
    """For those predictions: buffers outside the weights' category whose size goes by the weights, not by the data."""
    stack: ClassVar[Stack | None] = None
    """The libraries in its GPU context, by which a dear replay is carried over to other cards."""
    full_size_knobs: ClassVar[Sequence[str]] = ()
    full_size_runtimes: ClassVar[Sequence[str]] = ()
    """Knobs, and other runtimes, of which `fit` says whether they would spare a cut in resolution."""

    @abstractmethod
    def resolve(self, model: Model[Network], settings: Settings[RuntimeOptions]) -> Settings[RuntimeOptions]:
        """Fill in every default and refuse what cannot be. Resolving its own result changes nothing."""

    @abstractmethod
    def replay(self, model: Model[Network], settings: Settings[RuntimeOptions]) -> Replay:
        """Replay what the real program allocates under resolved settings."""

    @abstractmethod
    def knobs(self, model: Model[Network], settings: Settings[RuntimeOptions]) -> Sequence[Knob]:
        """What `fit` may turn from resolved settings, the preferred knob first within a class of harm."""

    @abstractmethod
    def scales(self, model: Model[Network], settings: Settings[RuntimeOptions]) -> Sequence[Scale]:
        """What `--vary` can give the most of, and `--sweep` can step through."""

    @abstractmethod
    def instructions(
        self, model: Model[Network], before: Settings[RuntimeOptions], after: Settings[RuntimeOptions]
    ) -> Sequence[str]:
        """The lines of configuration, flags or code that take the real runtime from `before` to `after`."""

    def not_an_option(self, model: Model[Network], name: str, value: object) -> str:
        """A sentence on where else a setting may belong that is none of its options, ending in a space; or nothing."""
        return ""

    def search_allowance(self, replay: Replay) -> int:
        """`search_replays` for jobs like the one that gave `replay`, where their cost varies."""
        return self.search_replays

    def more_options(self, model: Model[Network]) -> Sequence[str]:
        """Names that this model takes beside the runtime's own options."""
        return ()

    def rewrite(self, model: Model[Network], settings: Settings[RuntimeOptions], target: Path) -> Mapping[Path, bytes]:
        """The model's files with `settings` written in and nothing else touched, the main one at `target`.

        Nothing, for a runtime that keeps its settings in no file.
        """
        return {}

    def write(
        self, model: Model[Network], settings: Settings[RuntimeOptions], target: Path, *, force: bool
    ) -> list[Path]:
        """Save what `rewrite` gives, and return the paths. A runtime whose files are large streams them instead."""
        files = self.rewrite(model, settings, target)
        write_files(files, force=force)
        return list(files)

    def remarks(self, model: Model[Network], settings: Settings[RuntimeOptions], *, fits: bool) -> Sequence[str]:
        """Sentences to read with `fit`'s answer, or with the least that is possible if nothing fits."""
        return ()

    def real_run(self, model: Model[Network], settings: Settings[RuntimeOptions]) -> RealRun:
        """Get ready to really run a job under resolved settings. Only a runtime with `runs_for_real` is asked."""
        raise NotImplementedError
