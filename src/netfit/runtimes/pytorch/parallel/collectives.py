"""Collectives among ranks that are all taken to hold what rank 0 holds."""

from __future__ import annotations

import copy
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from netfit.devices import nccl
from netfit.formats.pytorch.distributed_internals import finished_work, group_among, named_arguments, result_count
from netfit.memory import OUTSIDE, Category
from netfit.runtimes.pytorch.feeding import tensors_in
from netfit.runtimes.pytorch.roles import TensorRole
from netfit.runtimes.pytorch.tracing.ledger import Place
from netfit.runtimes.pytorch.tracing.recorder import Recorder

_FLAT_COPY = "collective's flat copy"
_MOST_FLOATS = 1 << 20
"""More floats than this are weights or gradients, whose values nobody reads."""


class Collectives:
    """Stands in for the operators of `torch.distributed`, and counts the memory of the library beneath them."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._connected: set[tuple[str, bool]] = set()

    def stand_ins(self) -> dict[str, Callable[..., Any]]:
        """By namespace."""
        return {"c10d": self._in_place, "_c10d_functional": self._functional, "fsdp": self._copy}

    def _in_place(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, arguments = func.overloadpacket.__name__.strip("_"), named_arguments(func, args, kwargs)
        if (group := group_among(arguments)) is None or not result_count(func):
            return None
        outputs, ranks = tensors_in(args[0]), group.size()
        inputs = tensors_in(args[1]) if isinstance(args[1], Tensor | list) else outputs
        self._connect(name, group, [*outputs, *inputs])
        self._scratch(name, outputs, inputs)
        if name.startswith("allgather") and _is_called_by_fsdp():
            self._name_gathered(outputs)
        else:
            with self.recorder:
                _exchange(name, outputs, inputs, ranks, _is_sum(arguments.get("reduce_op")))
        work = finished_work(outputs)
        return (args[0], work) if result_count(func) > 1 else work

    def _functional(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """DTensor's collectives make their own results, as any operator does."""
        name = func.overloadpacket.__name__
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]
        if group := group_among(named_arguments(func, args, kwargs)):
            self._connect(name.replace("_", ""), group, tensors_in(args))
        return NotImplemented

    def _copy(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """FSDP's copies to and from its buffers allocate nothing, though one's schema says that it does."""
        name = func.overloadpacket.__name__
        if name == "split_with_sizes_copy":
            self._name_gathered(kwargs["out"])
        if name == "all_gather_copy_in":
            return func(*args, **kwargs) if isinstance(args[1], Tensor) else NotImplemented
        return None

    def _connect(self, name: str, group: Any, tensors: Sequence[Tensor]) -> None:
        if name.startswith(("send", "recv", "isend", "irecv", "batchp2p")):
            self.recorder.refuse(
                "command: the ranks send each other tensors, as in pipeline parallelism, so they differ, and netfit "
                "follows only the first. Estimate each stage as a model of its own, or use DDP or FSDP"
            )
        ranks, trace = group.size(), self.recorder.trace
        on_card = name == "barrier" or any(self.recorder.placement.of(each) is Place.CARD for each in tensors)
        if not (on_card and self.recorder.device.is_gpu and ranks > 1):
            return
        for is_direct in (False, True) if name.startswith("alltoall") else (False,):
            if (group.group_name, is_direct) not in self._connected:
                self._connected.add((group.group_name, is_direct))
                self.recorder.ledger.settle()
                size = nccl.all_to_all_cost(ranks) if is_direct else nccl.communicator_cost(self.recorder.device, ranks)
                trace.alloc(size, Category.OVERHEAD, None, TensorRole.NCCL, OUTSIDE)

    def _scratch(self, name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """NCCL flattens a list of tensors (`newLikeFlat` in ProcessGroupNCCL.cpp); Gloo copies a flat one too."""
        name = name if self.recorder.device.is_gpu else name.removesuffix("_base")
        copied = {"allgather": outputs, "reduce_scatter": inputs}.get(name, ())
        if size := sum(each.nbytes for each in copied if self.recorder.placement.of(each) is self.recorder.ledger.home):
            self.recorder.scratch(size, _FLAT_COPY)

    def _name_gathered(self, tensors: Sequence[Tensor]) -> None:
        for buffer in filter(None, map(self.recorder.ledger.buffer, tensors)):
            buffer.category, buffer.role, buffer.label = (
                Category.WEIGHTS,
                TensorRole.GATHERED,
                TensorRole.GATHERED.value,
            )


def _is_called_by_fsdp() -> bool:
    """To gather weights, and not sizes."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name in ("foreach_all_gather", "_all_gather_flat_param") for name in names)


def _is_sum(boxed: Any) -> bool:
    return boxed is not None and bool(boxed.op() == ReduceOp.SUM.value)


def _exchange(name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor], ranks: int, is_sum: bool) -> None:
    """Give the outputs their values, since sizes and counts travel this way."""
    if any(each.is_floating_point() and each.numel() > _MOST_FLOATS for each in (*outputs, *inputs)):
        return
    for position, output in enumerate(outputs if outputs is not inputs else ()):
        source = inputs[position % len(inputs)]
        if source.numel() == output.numel():
            output.copy_(source.reshape(output.shape))
        elif source.numel() * ranks == output.numel():
            output.view(ranks, -1).copy_(source.reshape(1, -1))
        elif source.numel() == output.numel() * ranks:
            output.copy_(source.reshape(ranks, *output.shape)[0])
    if is_sum and "reduce" in name:
        for output in outputs:
            if output.dtype.itemsize > 1:
                output.mul_(ranks)


def _all_gather_object(object_list: list[Any], obj: Any, *_args: Any, **_kwargs: Any) -> None:
    object_list[:] = [copy.deepcopy(obj) for _ in object_list]


def _gather_object(obj: Any, object_gather_list: list[Any] | None = None, *_args: Any, **_kwargs: Any) -> None:
    _all_gather_object(object_gather_list or [], obj)


def _scatter_object_list(
    scatter_object_output_list: list[Any], scatter_object_input_list: Any = None, *_args: Any, **_kwargs: Any
) -> None:
    scatter_object_output_list[0] = scatter_object_input_list[0] if scatter_object_input_list else None


OBJECT_COLLECTIVES: dict[str, Callable[..., None]] = {
    "all_gather_object": _all_gather_object,
    "gather_object": _gather_object,
    "scatter_object_list": _scatter_object_list,
    "broadcast_object_list": lambda *_args, **_kwargs: None,
}
"""Functions of `torch.distributed` that would pickle, which traced tensors do not survive."""
