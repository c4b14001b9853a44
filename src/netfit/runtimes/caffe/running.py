"""Load, first run and steady state: a net's forward passes, or a solver's steps."""

from __future__ import annotations

from netfit.formats.caffe.prototxt import Message
from netfit.memory import OUTSIDE, Category, Phase
from netfit.runtimes.caffe.blobs import Memory, SyncedMemory
from netfit.runtimes.caffe.net import Net

# Parameter-sized buffers that each solver touches: its history, and on the CPU its temporaries
# (ComputeUpdateValue in solvers/x_solver.cpp; the GPU's kernels need none).
_HISTORY = {"sgd": 1, "nesterov": 1, "adagrad": 1, "rmsprop": 1, "adadelta": 2, "adam": 2}
_TEMPORARIES: dict[str, tuple[str, ...]] = {"adam": ("temp",), "adadelta": ("update", "temp")}
_TEMPORARIES |= dict.fromkeys(("nesterov", "adagrad", "rmsprop"), ("update",))


def state_copies(optimizer: str, gpu: bool) -> int:
    """How many buffers the size of the parameters a solver keeps."""
    return _HISTORY[optimizer] + (0 if gpu else len(_TEMPORARIES.get(optimizer, ())))


def parameter_bytes(net: Net) -> int:
    return sum(layer.params[slot].data.size for layer, slot in net.owned)


def read_weights(memory: Memory, net: Net) -> None:
    """A .caffemodel is parsed whole before it is copied into the net (net.cpp CopyTrainedLayersFromBinaryProto)."""
    memory.trace.briefly(parameter_bytes(net), Category.WEIGHTS, None, "parsed weights file", memory.heap_pool)


def run_passes(memory: Memory, net: Net, *, backward: bool) -> None:
    for phase in (Phase.FIRST_RUN, Phase.STEADY):
        _begin(memory, phase)
        net.run()
        if backward:
            net.backward()


def _begin(memory: Memory, phase: Phase) -> None:
    memory.trace.begin(phase)
    if phase is Phase.STEADY:
        # Measurements of Caffe's requested bytes cover one step. So that the requested peak is that same figure,
        # the one-image scratch that LRN takes again in later steps counts at the process level alone.
        memory.scratch_pool = OUTSIDE


def first_test(solver: Message) -> int | None:
    """The iteration at which the TEST nets first run; None if training ends before it (solver.cpp Step and Solve).

    Without a max_iter, a script does the stepping, and may go on for any time.
    """
    if solver.get("test_initialization", True):
        return 0
    interval: int = solver.get("test_interval", 0)
    last = solver.get("max_iter", "")
    return None if last.isdecimal() and len(last) < 11 and 0 < int(last) < interval else interval


class Solver:
    """Follows solver.cpp Step. `settings` is the solver file's content, empty if there is none."""

    def __init__(self, memory: Memory, net: Net, tests: list[Net], optimizer: str, settings: Message) -> None:
        self.memory, self.net, self.tests = memory, net, tests
        self.optimizer, self.settings = optimizer, settings
        self.history: list[SyncedMemory] = []
        self.state: list[SyncedMemory] = []
        for layer, slot in net.owned:
            size = layer.params[slot].data.size
            copies = _HISTORY[optimizer], self._temporaries(layer.spec.param(slot).decay_mult)
            for count, label in zip(copies, ("solver history", "solver temporary"), strict=True):
                self.state.append(SyncedMemory(memory, size * count, Category.OPTIMIZER, layer.index, label))
            self.history.append(self.state[-2])

    def _temporaries(self, decay_mult: float) -> int:
        names = set(() if self.memory.gpu else _TEMPORARIES.get(self.optimizer, ()))
        if self.settings.get("regularization_type") == "L1" and self.settings.get("weight_decay", 0) * decay_mult:
            names.add("temp")  # solvers/sgd_solver.cpp Regularize
        return len(names)

    def run(self) -> None:
        _begin(self.memory, Phase.FIRST_RUN)
        self._step(testing=first_test(self.settings) == 0)
        _begin(self.memory, Phase.STEADY)
        self._step(testing=first_test(self.settings) is not None)
        if self.settings.get("snapshot") or "snapshot_prefix" in self.settings:
            self._snapshot()

    def _step(self, *, testing: bool) -> None:
        params = [layer.params[slot] for layer, slot in self.net.owned]
        for param in params:  # net.cpp ClearParamDiffs: frozen ones too
            param.diff.touch()
        for test, passes in zip(self.tests, self.settings.all("test_iter"), strict=True):
            if testing and passes > 0:
                test.share_trained_layers(self.net)
                test.run()
        self.net.run()
        self.net.backward()
        for buffer in (*self.state, *(param.data for param in params)):
            buffer.touch()

    def _snapshot(self) -> None:
        """The history is copied to the host, then into one message (SnapshotSolverStateToBinaryProto)."""
        for buffer in self.history:
            buffer.touch_host()
        if self.settings.get("snapshot_format") != "HDF5":
            size = sum(buffer.size for buffer in self.history)
            self.memory.trace.briefly(size, Category.OPTIMIZER, None, "snapshot being written", self.memory.heap_pool)
