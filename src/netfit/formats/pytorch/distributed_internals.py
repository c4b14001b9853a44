"""The private names of `torch.distributed` that netfit relies on, apart so that one card's job does not import them."""

from __future__ import annotations

from typing import Any

import torch

from netfit.formats.pytorch.internals import _find

_find("torch.testing._internal.distributed.fake_pg:")
FAKE_BACKEND = "fake"
"""A process group that talks to nobody. Importing its module registers it."""

HashStore = _find("torch.distributed:HashStore")
_work_from = _find("torch:_C._distributed_c10d._create_work_from_future")
_group_named = _find("torch:_C._distributed_c10d._resolve_process_group")

VERIFY_PARAMETERS = torch.distributed, "_verify_params_across_processes"
MAKE_BUCKETS = _find("torch.distributed:Reducer"), "__init__"
REBUILD_BUCKETS = _find("torch.distributed:Reducer"), "_rebuild_buckets"
LOG_TIMES = _find("torch.distributed:Logger"), "set_runtime_stats_and_log"
SHAPE_FROM_SPEC = _find("torch.distributed.tensor._op_schema:"), "_rebuild_tensor_from_dtensor_meta"
"""DTensor learns an operator's results by running it on fake tensors, which this makes."""
FAKE_KEYWORDS = _find("torch.distributed.tensor._op_schema:OpSchema"), "gen_fake_kwargs"
ACCELERATOR = _find("torch:_C"), "_get_accelerator"
COMPUTE_DEVICE = _find("torch.distributed.fsdp._init_utils:"), "_get_compute_device"
MAKE_WRAPPER = torch.Tensor, "_make_wrapper_subclass"


def finished_work(result: Any) -> Any:
    """What a collective operator returns, for its caller to wait on."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _work_from(future).boxed()


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs


def result_count(operator: Any) -> int:
    return len(operator._schema.returns)


def group_among(arguments: dict[str, Any]) -> Any:
    """The process group of a collective; None for an operator that only waits."""
    if "process_group" in arguments:
        return torch.distributed.ProcessGroup.unbox(arguments["process_group"])
    name = arguments.get("group_name")
    return _group_named(name) if isinstance(name, str) else name
