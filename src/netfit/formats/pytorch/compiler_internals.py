"""The private names of PyTorch's compiler that netfit relies on, apart so that an eager job does not import them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx

from netfit.formats.pytorch.internals import _find

_find("torch._inductor.lowering:")  # Some decompositions take it to be imported.
_partition = _find("torch._functorch.partitioners:min_cut_rematerialization_partition")
_configured = _find("torch._functorch.config:patch")
_operator_kinds = _find("torch._functorch.partitioners:get_default_op_list")
_inductors = _find("torch._inductor.decomposition:select_decomp_table")
_general = _find("torch._decomp:get_decompositions")

IN_BACKWARD = {"partitioner_tag": "must_be_in_backward"}
"""For the `meta` of a node."""
MOST_READS_INLINED: int = _find("torch._inductor.config:realize_reads_threshold")
"""Inductor stores an elementwise result that has several users, if working it out reads more buffers than this."""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's. It meets batch norm only after a rewrite that eager code does not get."""
    return {**_general([torch.ops.aten.native_batch_norm]), **_inductors()}


@cache
def cheap_operators() -> frozenset[Any]:
    """The packets that the partitioner takes Inductor to fuse."""
    kinds = _operator_kinds()
    return frozenset({*kinds.fusible_ops, *kinds.view_ops})


def partition(joint: fx.Graph, forward_outputs: int, weights: list[int]) -> tuple[fx.Graph, fx.Graph]:
    """The forward and backward graphs. No nodes are merged, since theirs are not the real arguments."""
    with _configured(cse=False):
        module = fx.GraphModule(torch.nn.Module(), joint)
        knows_weights = "static_lifetime_input_indices" in _partition.__code__.co_varnames
        more = {"static_lifetime_input_indices": weights} if knows_weights else {}
        forward, backward = _partition(module, None, num_fwd_outputs=forward_outputs, **more)
    return forward.graph, backward.graph
