"""What an answer says beside its figures: what could not be counted, and what was assumed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from math import prod

from netfit import limits
from netfit.errors import FileError, suggestion
from netfit.formats.caffe import Network, forks
from netfit.formats.caffe.forks import rcnn
from netfit.formats.caffe.graph import Node, infer_shapes
from netfit.formats.caffe.inputs import ASSUMED_CHANNELS, size_inputs
from netfit.formats.caffe.shapes import RULES
from netfit.runtimes.caffe.layers import Context
from netfit.runtimes.caffe.net import Net
from netfit.runtimes.caffe.options import CaffeSettings
from netfit.runtimes.caffe.running import first_test
from netfit.runtimes.caffe.sizing import SizedNet, assumes_channels
from netfit.units import format_names, format_shape


def too_large(nodes: Sequence[Node]) -> Node | None:
    """The first node with a blob that Caffe cannot hold (blob.cpp Reshape)."""
    blobs = ((node, shape) for node in nodes for shape in (*node.tops, *node.params) if shape)
    return next((node for node, shape in blobs if prod(shape) > limits.DIMENSION), None)


def resized_parameters(before: Sequence[Node], after: Sequence[Node]) -> list[str]:
    return [new.layer.name for old, new in zip(before, after, strict=True) if old.known and old.params != new.params]


def unknown(main: SizedNet, nodes: Sequence[Node], context: Context, settings: CaffeSettings) -> list[str]:
    """A sentence for each thing that is left out."""
    return [*_unknown_layers(nodes, context), *_unread_files(nodes, context), *_one_region(main, nodes, settings)]


def _unknown_layers(nodes: Sequence[Node], context: Context) -> Iterator[str]:
    kinds: dict[str, list[Node]] = {}
    strangers = [node for node in nodes if not node.known and not node.layer.has_rules]
    for node in strangers:
        is_sized_data = not node.layer.bottoms and node.tops and None not in node.tops
        if not (is_sized_data and context.prefetch == 0):
            kinds.setdefault(node.layer.kind, []).append(node)
    for kind, found in list(kinds.items())[:20]:
        block = found[0].layer.message
        place = f"{block.document.file.name}:{block.document.line(block.start)}"
        names = format_names(dict.fromkeys(node.layer.name for node in found), 3)
        text = f"{place}: netfit has no rules for layer type {kind:.60} ({names}), so its own memory is left out."
        if kind in forks.KINDS:
            text += " Its fields or blobs differ from those of the fork's layer of that name that netfit follows."
        elif kind != "Python" and not found[0].layer.bottoms:
            text += " To leave out only the batches that it holds, give each top's shape and --set prefetch=0."
        elif (offer := suggestion(kind, [*RULES, *sorted(forks.KINDS)])).startswith("Did"):
            text += f" {offer}"
        yield text
    unsized = [
        top for node in strangers for top, shape in zip(node.layer.tops, node.tops, strict=True) if shape is None
    ]
    if unsized:
        yield (
            f"The shape of {format_names(dict.fromkeys(unsized), 3)} is not known, so the layers that depend on it are "
            f"left out too; give it with --input {unsized[0]}=NxCxHxW."
        )


def _unread_files(nodes: Sequence[Node], context: Context) -> Iterator[str]:
    names = dict.fromkeys(node.layer.name for node in nodes if node.layer.kind == "HDF5Data")
    if names and not context.memory.gpu and context.prefetch != 0:
        yield (
            f"HDF5Data ({format_names(names)}) holds one whole data file in memory; add the size of the largest, "
            "or use --set prefetch=0 to leave it out."
        )


def _one_region(main: SizedNet, nodes: Sequence[Node], settings: CaffeSettings) -> Iterator[str]:
    """Fast R-CNN's test nets state one region, and the program reshapes that input to thousands."""
    given = settings.input if isinstance(settings.input, Mapping) else {}
    if any(node.layer.kind.endswith("ROIPooling") for node in nodes):
        for source in main.sources:
            if source.sizes[:2] == (1, 5) and prod(given.get(source.blob, (5,))) == 5:
                yield (
                    f"The input {source.blob} holds one region, a placeholder for the number that the program sets; "
                    f"give that with --input {source.blob}=Nx5, and the image's size too."
                )


def warnings(
    main: SizedNet, nodes: Sequence[Node], all_nodes: Sequence[Node], net: Net, settings: CaffeSettings
) -> Iterator[str]:
    if main.sources and main.sources[0].blob in main.sizes and assumes_channels(main.sources[0], settings.input):
        yield (
            f"The channels of {main.sources[0].blob} are in its database; {ASSUMED_CHANNELS} are assumed. "
            "Give them with --input CxHxW."
        )
    yield from _rcnn_defaults(main, nodes, settings)
    if large := too_large(all_nodes):
        shape = max((shape for shape in (*large.tops, *large.params) if shape), key=prod)
        yield (
            f"Caffe would stop at {large.layer.name}: {format_shape(shape)} is over its limit of 2^31 - 1 values "
            "in one blob. Use a smaller batch or input."
        )
    if settings.training and not net.backward_layers and all(node.known for node in nodes):
        yield (
            "No layer runs backward, since no loss follows a layer that learns, so no layer's output has a gradient. "
            "For training, pass the train_val prototxt or the solver, not a deploy file."
        )
    if resized := _resized_by_settings(main, nodes):
        yield f"This input changes the parameters of {format_names(resized)}, so the file's trained weights won't load."


def _rcnn_defaults(main: SizedNet, nodes: Sequence[Node], settings: CaffeSettings) -> Iterator[str]:
    if any(node.layer.has_rules and node.layer.kind in rcnn.PYTHON_LAYERS for node in nodes):
        image = main.sizes.get(main.sources[0].blob, ())[-2:]
        regions = f" and {settings.options.rois} regions (--set rois)" if settings.options.rois else ""
        yield (
            "The Python layers are taken to be py-faster-rcnn's, whose sizes are in its configuration, not in this "
            f"file. This is for images of up to {format_shape(image)} (--input){regions}."
        )


def solver_warnings(network: Network, settings: CaffeSettings) -> Iterator[str]:
    if network.solver and network.solver.tests and settings.optimizer not in (None, "none"):
        block = network.solver.message
        first = first_test(block)
        if first is None or max(block.all("test_iter")) < 1:
            why = "test_iter is 0" if first is not None else "max_iter comes before the first test"
            yield (
                f"The TEST net is assumed to be loaded but never run, since {why}. A script that runs it, or a "
                "solver that tests, needs more."
            )
    if settings.device.is_gpu and network.solver and network.solver.message.get("solver_mode") == "CPU":
        yield "The solver says solver_mode: CPU, but this estimate is for a GPU; use --device cpu for the CPU's."


def _resized_by_settings(main: SizedNet, nodes: Sequence[Node]) -> list[str]:
    if any(None in source.sizes or source.open_ended for source in main.sources):
        return []
    own = size_inputs(main.sources, None, main.batch)
    if own != main.sizes:
        with contextlib.suppress(FileError):
            return resized_parameters(infer_shapes([node.layer for node in nodes], own, main.boxes), nodes)
    return []
