"""What real Darknet would crash on or do unexpectedly, and what the estimate cannot count."""

from __future__ import annotations

from collections.abc import Iterator

from netfit import limits
from netfit.errors import located, nearest
from netfit.formats.darknet.network import Conv
from netfit.formats.darknet.reader import KINDS
from netfit.formats.darknet.shapes import NetworkShapes, nearest_sides, stride_of
from netfit.runtimes.darknet.options import DarknetSettings, deciding_head
from netfit.runtimes.darknet.run import RunConfig
from netfit.runtimes.darknet.workspace import workspace_users
from netfit.units import format_names

_MOST_NAMED = 10


def unknowns(run: RunConfig) -> Iterator[str]:
    network = run.network
    unknown = {layer.kind: layer for layer in reversed(network.layers) if layer.op is None}
    for layer in sorted(unknown.values())[:_MOST_NAMED]:
        yield located(
            network.source.name,
            f"[{layer.kind}] is not a layer that Darknet knows, so its memory is left out. "
            f"{nearest(layer.kind, KINDS) or 'It may belong to another fork.'}",
            layer.line,
        )
    if after := [each.layer for each in run.shapes.layers if not each.certain and each.layer.op is not None]:
        yield located(
            network.source.name,
            f"the sizes of {'layers' if len(after) > 1 else 'layer'} {format_names(each.position for each in after)} "
            "depend on an unknown layer, so only the weights that are certain count. For a whole estimate, put a "
            "known layer with the same output in its place.",
            after[0].line,
        )
    if 0 < run.random < 1:
        yield (
            f"With random={run.random:g} Darknet starts small and later draws sizes up to {1 / run.random:.3g} times "
            f"the cfg's, which are left out; set random={1 / run.random:.3g} for the same range of sizes."
        )


def caveats(run: RunConfig) -> Iterator[str]:
    """Darknet sets cuDNN no limit but the free memory (convolutional_layer.c `cudnn_convolutional_setup`)."""
    spatial = (op for each in run.shapes.layers for op, _, _ in workspace_users(each) if isinstance(op, Conv))
    if run.cudnn and run.workspace is None and any(op.size > 1 for op in spatial):
        yield (
            "cuDNN can take far more workspace than this range holds, as Darknet lets it use what is free: one user "
            "saw 2,199 MB. To settle it, give the size in Darknet's log as --set cudnn_workspace=SIZE."
        )


def warnings(run: RunConfig, settings: DarknetSettings, final: NetworkShapes) -> Iterator[str]:
    """`final` has the shapes that it runs at, after any resize."""
    yield from (final.faults | run.shapes.faults).values()
    yield from _size_warnings(run, final)
    if run.training:
        yield from _batch_warnings(run)
        yield from _training_warnings(run)
    elif settings.options.batch or settings.options.subdivisions:
        yield "Inference ignores the cfg's batch and subdivisions; use --batch to run several images at once."


def _size_warnings(run: RunConfig, final: NetworkShapes) -> Iterator[str]:
    first = run.shapes.input
    certain = all(each.certain for each in run.shapes.layers)
    stride = stride_of(run.network) if certain and deciding_head(run.network) else 1
    if first.h % stride or first.w % stride:
        yield (
            f"The input, {first.w} wide and {first.h} high, is not a multiple of {stride}, the network's stride, "
            f"so boxes will be off; use {nearest_sides(first, stride)}."
        )
    if all(each.input.h <= 1 or each.input.w <= 1 for each in run.shapes.layers):
        yield "No layer is wider and taller than 1, so Darknet divides by zero after reading this cfg and crashes."
    largest = max(final.layers, key=lambda each: each.output.size)
    if run.batch * largest.output.size > limits.DIMENSION:
        yield (
            f"Layer {largest.layer.position} holds more values than Darknet's 32-bit sizes can count, so it would "
            "crash; use a smaller mini-batch or input."
        )


def _batch_warnings(run: RunConfig) -> Iterator[str]:
    batch, subdivisions = run.net.batch, run.net.subdivisions
    if run.entry == "detector" and run.batch * subdivisions == 1:
        yield (
            "`detector train` refuses batch=1, which is the setting for testing; try --batch 64 --set subdivisions=16."
        )
    elif batch % subdivisions:
        yield (
            f"batch={batch} is not a multiple of subdivisions={subdivisions}, so Darknet trains on "
            f"{run.batch // run.steps * subdivisions} samples an update, {run.batch // run.steps} at a time."
        )
    if run.net.contrastive and batch // subdivisions < 2:
        yield "Darknet refuses contrastive=1 with a mini-batch under 2; lower subdivisions."


def _training_warnings(run: RunConfig) -> Iterator[str]:
    if run.random and (layer := run.unresizable):
        yield (
            f"Darknet cannot resize layer {layer.position} [{layer.kind}], so with random={run.random:g} it stops "
            "before the first step. This estimate is for random=0; set that."
        )
    elif run.random and run.gpu and run.net.optimized_memory:
        yield (
            "optimized_memory does not survive a resize: layers get their own buffers back, and Darknet frees shared "
            "ones twice and is likely to crash. Set random=0 with it."
        )
    kinds = sorted({layer.kind for layer in run.network.layers} & {"lstm", "conv_lstm"})
    if kinds and not run.gpu:
        yield f"Darknet's CPU build crashes in training {format_names(kinds)} layers; train on a GPU."
