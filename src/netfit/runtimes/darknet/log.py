"""The layer table, and the figures that Darknet's own log prints."""

from __future__ import annotations

from typing import Any

from netfit.formats.darknet import network as ops
from netfit.formats.darknet.parameters import kernel_size, parameter_count
from netfit.formats.darknet.shapes import SizedLayer, Sublayer
from netfit.runtimes.darknet.process import Process
from netfit.runtimes.darknet.roles import FLOAT, Role
from netfit.runtimes.darknet.run import RunConfig
from netfit.runtimes.replay import Layer


def layer_rows(run: RunConfig) -> list[Layer]:
    """At the cfg's size, as Darknet lists them."""
    return [
        Layer(each.layer.name, each.layer.kind, (run.batch, *each.passed.shape), parameter_count(each), _flops(each))
        if each.certain
        else Layer(each.layer.name, each.layer.kind, None, parameter_count(each), None)
        for each in run.shapes.layers
    ]


def figures(process: Process, rows: list[Layer]) -> dict[str, Any]:
    run, shapes = process.network.run, process.network.shapes
    workspace = next(buffer for buffer in process.network.shared if buffer.role is Role.WORKSPACE)
    logged = (_logged_flops(each, row.flops or 0, run) for each, row in zip(run.shapes.layers, rows, strict=False))
    found: dict[str, Any] = {
        "bflops": round(sum(logged) / 1e9, 3),
        "mini_batch": run.batch,
        "time_steps": run.steps,
        "workspace_bytes": max(workspace.size - FLOAT * run.gpu, 0),
    }
    if shapes is not run.shapes:
        found["resized_to"] = [shapes.input.h, shapes.input.w]
    return found


def _part_flops(part: Sublayer) -> int:
    op, given, output = part
    if isinstance(op, ops.Connected):
        return 2 * given.size * op.outputs
    return 2 * kernel_size(op, given.c) * output.h * output.w


def _flops(sized: SizedLayer) -> int:
    op, output = sized.layer.op, sized.output
    if isinstance(op, ops.Conv | ops.Connected):
        return _part_flops(Sublayer(op, sized.input, output))
    if isinstance(op, ops.Deconv):
        return _part_flops(Sublayer(op.conv, sized.input, sized.input))
    if isinstance(op, ops.Pool):
        return op.size**2 * sized.input.c * output.h * output.w
    if isinstance(op, ops.Shortcut):
        return output.size * len(op.sources) * (1 if op.weights == "none" else 2)
    if isinstance(op, ops.Local):
        return 2 * output.size * sized.input.c * op.size**2
    return sum(map(_part_flops, sized.parts))


def _logged_flops(sized: SizedLayer, flops: int, run: RunConfig) -> float:
    """Darknet leaves out connected and local layers, counts XNOR at a 32nd, and adds a conv_lstm's gates."""
    op = sized.layer.op
    if isinstance(op, ops.Connected | ops.Local | ops.Recurrent):
        return 0
    if isinstance(op, ops.ConvRecurrent):
        gates = (12 if op.peephole else 9) * sized.output.size * (run.batch // run.steps)
        return flops / (32 if op.conv.xnor else 1) + (gates if sized.layer.kind == "conv_lstm" else 0)
    return flops / 32 if isinstance(op, ops.Conv) and op.xnor else flops
