"""One network in Darknet's memory: parsing it, fusing it, resizing it and running it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from netfit.bounds import Bounded
from netfit.formats.darknet import network as ops
from netfit.formats.darknet.shapes import NetworkShapes, SizedLayer
from netfit.memory import HOST, Buffer, Category, Trace
from netfit.runtimes.darknet.buffers import KEEPS_INPUT, LAYER_RECORD, bit_align, layer_requests, padded_taps
from netfit.runtimes.darknet.pinned import PinnedArena
from netfit.runtimes.darknet.roles import FLOAT, Request, Role
from netfit.runtimes.darknet.run import RunConfig
from netfit.runtimes.darknet.workspace import Workspace, workspace_users

_NETWORK_RECORD = 40
"""The counters that network.c `make_network` allocates."""

_KEEP_DELTA = frozenset({"cost", "region", "yolo", "gaussian_yolo", "softmax", "contrastive"})
_ALIASING = frozenset({"dropout", "empty"})
"""Their output and its gradient are the previous layer's."""
_MOVED = (Role.OUTPUT, Role.ACTIVATION_INPUT, Role.NORM_INPUT)
"""What optimized_memory=2 moves to the host."""


class LoadedNetwork:
    """Making one replays parser.c `parse_network_cfg_custom`."""

    def __init__(self, trace: Trace, run: RunConfig) -> None:
        self.trace, self.run, self.shapes = trace, run, run.shapes
        self.frozen = run.frozen
        self.level = run.net.optimized_memory if run.gpu and run.training else 0
        self.held: list[list[Buffer]] = [[] for _ in self.shapes.layers]
        self.shared: list[Buffer] = []
        """The buffers that belong to no layer."""
        self.workspace = Workspace(run, trace)
        self.staging: list[Buffer] = []
        self.keeps_delta = self._kept_deltas()
        self._parse()

    def add(self, index: int | None, requests: Iterable[Request]) -> None:
        """Allocate for a layer, or with None for the whole network."""
        held = self.shared if index is None else self.held[index]
        # Zeroed pages that inference never writes are not resident.
        unwritten = () if self.run.gpu or self.run.training else (Category.GRADIENTS, Category.OPTIMIZER)
        for role, size in requests:
            bounds = Bounded(size, 0, size) if role.category in unwritten else size
            held.append(self.trace.alloc(bounds, role.category, index, role, HOST if role is Role.PINNED else None))

    def drop(self, index: int | None, wanted: Collection[Role]) -> list[Buffer]:
        """Free the buffers that have these roles, and return them."""
        held = self.shared if index is None else self.held[index]
        dropped = [buffer for buffer in held if buffer.role in wanted]
        held[:] = [buffer for buffer in held if buffer.role not in wanted]
        for buffer in dropped:
            self.trace.free(buffer)
        return dropped

    def trains(self, index: int) -> bool:
        return self.run.training and index >= self.frozen

    def area(self, index: int) -> int:
        return FLOAT * self.run.batch * self.shapes.layers[index].output.size

    def _kept_deltas(self) -> set[int]:
        """The layers marked `keep_delta_gpu`."""
        kept: set[int] = set()
        for sized in self.shapes.layers:
            index, kind, _, op, *_ = sized.layer
            if kind in _KEEP_DELTA or (kind in _ALIASING and self.run.gpu):
                kept.add(index)
            elif isinstance(op, ops.Gate):
                kept.add(op.source)
            elif isinstance(op, ops.Route | ops.Shortcut) and index >= self.frozen:
                kept.update(op.sources if kind == "route" else op.sources[:1])
        return kept

    def _parse(self) -> None:
        run = self.run
        arena = PinnedArena(self.trace) if self.level >= 2 else None
        if not run.gpu:
            self.add(None, [(Role.RECORD, _NETWORK_RECORD + _schedule_bytes(run) + LAYER_RECORD * len(self.held))])
        has_delta: list[bool] = []
        for index, sized in enumerate(self.shapes.layers):
            train = self.trains(index)
            requests = layer_requests(run, sized, train)
            self.add(index, requests)
            aliased = sized.layer.kind in _ALIASING and index > 0 and has_delta[-1]
            has_delta.append(aliased or Role.DELTA in dict(requests))
            self.workspace.ask_at_load(sized, train)
            if self.level and train and sized.layer.kind != "dropout":
                self._optimize_memory(index, arena)
                has_delta[index] &= self.level > 1
        for index in sorted(self.keeps_delta):
            if not has_delta[index] and (index < self.frozen or self.level):
                self.add(index, [(Role.DELTA, self.area(index))])
        if self.level:
            self._share_deltas(arena)
        self._add_input()
        if run.runs_half:
            self._stage(
                max(map(_staged_inputs, self.shapes.layers)), max(each.output.size for each in self.shapes.layers)
            )
        self.add_workspace(always=False)

    def _optimize_memory(self, index: int, arena: PinnedArena | None) -> None:
        if self.level != 2:
            self.drop(index, [Role.DELTA])
        if arena:
            for buffer in self.drop(index, _MOVED):
                arena.take(buffer.size)

    def _share_deltas(self, arena: PinnedArena | None) -> None:
        """Two buffers of the largest size stand in for every gradient that need not be kept."""
        largest = 0
        for index, sized in enumerate(self.shapes.layers):
            if index not in self.keeps_delta:
                if self.area(index) > largest:
                    largest = self.area(index)
                    self.drop(None, [Role.SHARED_DELTA])
                    self.add(None, 2 * [(Role.SHARED_DELTA, largest)])
                if self.level < 3:
                    self.drop(index, [Role.DELTA])
            elif arena and self.level >= 3 and sized.layer.kind != "dropout":
                arena.take(self.area(index))

    def _add_input(self) -> None:
        if self.run.gpu:
            size = FLOAT * self.run.batch * self.shapes.input.size
            self.add(None, [(Role.INPUT, size), (Role.PINNED, size)])

    def add_workspace(self, *, always: bool) -> None:
        """Only parsing leaves out an empty one."""
        size = self.workspace.size(always=always)
        self.shared.append(self.trace.alloc(size, Category.WORKSPACE, None, Role.WORKSPACE))

    def _stage(self, *counts: int) -> None:
        """Grow the half-precision input and output buffers to hold these many values."""
        for side, count in enumerate(counts):
            if side < len(self.staging) and self.staging[side].size >= 2 * count:
                continue
            if side < len(self.staging):
                self.trace.free(self.staging[side])
            self.staging[side : side + 1] = [self.trace.alloc(2 * count, Category.WORKSPACE, None, Role.STAGING)]

    def run_half(self, layers: Iterable[SizedLayer], batch: int) -> None:
        """convolutional_kernels.cu `forward_convolutional_layer_gpu`, for the layers that may run in half precision."""
        for sized in layers if self.run.runs_half else ():
            own = isinstance(sized.layer.op, ops.Conv)
            if not sized.layer.position or (self.run.training and not own):
                continue
            samples = batch if own else self.run.batch // self.run.steps
            for op, given, output in workspace_users(sized):
                suits = isinstance(op, ops.Conv) and op.size > 1 and op.groups == 1 and not op.xnor
                if suits and given.c % 8 == 0 and output.c % 8 == 0:
                    self._stage(samples * given.size, samples * output.size)

    def fuse(self) -> None:
        """network.c `fuse_conv_batchnorm` and `calculate_binary_weights`."""
        convs = [(each, each.layer.op) for each in self.shapes.layers if isinstance(each.layer.op, ops.Conv)]
        for sized, op in convs:
            if op.batch_normalize:
                self.drop(sized.layer.position, [Role.STATISTICS])
        for sized, op in convs:
            if op.xnor:
                self._pack(sized, op)

    def _pack(self, sized: SizedLayer, op: ops.Conv) -> None:
        """convolutional_layer.c `binary_align_weights`."""
        index, bits = sized.layer.position, padded_taps(op, sized.input) * op.filters
        self.add(index, [(Role.WEIGHT_COPY, bits // 8 + 1)])
        if self.run.gpu:
            self.add(index, 2 * [(Role.SCRATCH, FLOAT * bit_align(sized.output) * op.size**2 * sized.input.c)])
        else:
            # One float for each bit, and one byte more in gemm.c `float_to_bit`.
            self.trace.briefly((FLOAT + 1) * bits, Category.WORKSPACE, index, Role.UNPACKED)

    def resize(self, shapes: NetworkShapes) -> None:
        """network.c `resize_network`."""
        before, self.shapes = self.shapes, shapes
        self.drop(None, [Role.WORKSPACE, Role.INPUT, Role.LABELS, Role.PINNED])
        for index, (old, sized) in enumerate(zip(before.layers, shapes.layers, strict=False)):
            train = self.trains(index)
            grows = sized.input.h > old.input.h or sized.input.w > old.input.w or self.run.net.dynamic_minibatch
            if sized.layer.kind != "avgpool" and (grows or not self.run.gpu or sized.layer.kind != "convolutional"):
                requests = self._resized_requests(sized, train)
                self.drop(index, [role for role, _ in requests])
                self.add(index, requests)
            self.workspace.ask_at_resize(sized, train)
        self.add_workspace(always=True)
        self._add_input()

    def _resized_requests(self, sized: SizedLayer, train: bool) -> list[Request]:
        requests = [block for block in layer_requests(self.run, sized, train) if block[0].resized]
        if self.run.gpu and not train:
            # `resize_convolutional_layer` does not ask whether a layer is frozen before making these.
            for op, _, output in workspace_users(sized):
                if isinstance(op, ops.Conv):
                    area = FLOAT * self.run.batch * output.size
                    extra = op.batch_normalize * [Role.NORM_INPUT, Role.NORMALIZED][: 1 if self.run.cudnn else 2]
                    requests += [
                        (role, area) for role in extra + (op.activation in KEEPS_INPUT) * [Role.ACTIVATION_INPUT]
                    ]
        return requests

    def discard_layers(self) -> None:
        """What -map frees of its copy: all but the last layer, less what layer.c `free_layer_custom` misses."""
        level = self.run.net.optimized_memory if self.run.gpu else 0
        for index, sized in enumerate(self.shapes.layers[:-1]):
            op = sized.layer.op
            if isinstance(op, ops.Recurrent) or (isinstance(op, ops.Conv) and op.share is not None):
                continue  # It frees nothing of a shared layer, and little of an rnn, gru or lstm.
            missed = [Role.VECTOR_MOMENTS] if self.run.gpu else []
            missed += [Role.SCRATCH] if isinstance(op, ops.Local) else []
            missed += [*_MOVED, Role.AVERAGED_OUTPUT] if level >= 2 else []
            missed += [Role.DELTA] if level >= 3 or (level and index not in self.keeps_delta) else []
            self.drop(index, set(Role) - set(missed))


def validation_run(run: RunConfig) -> RunConfig:
    """The copy that -map loads first: one sample, built for inference (detector.c `train_detector`)."""
    return replace(run, training=False, batch=1, steps=1, workspace=0 if run.workspace == 0 else None)


def _schedule_bytes(run: RunConfig) -> int:
    """Three numbers for each step of the learning rate (parser.c `parse_net_options`)."""
    values = run.network.net_values
    stepped = values.get("policy") in ("steps", "sgdr") and "steps" in values
    return 3 * FLOAT * (values["steps"].partition("#")[0].count(",") + 1) if stepped else 0


def _staged_inputs(sized: SizedLayer) -> int:
    """`l.inputs`, which these kinds set to their outputs."""
    return (sized.output if isinstance(sized.layer.op, ops.Route | ops.Gate | ops.Implicit) else sized.input).size
