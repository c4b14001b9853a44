"""A wired net with every blob's shape worked out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from netfit import limits
from netfit.errors import SettingError, suggestion
from netfit.formats.caffe import forks
from netfit.formats.caffe.forks import Boxes
from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.placeholders import with_placeholders
from netfit.formats.caffe.shapes import RULES, LayerShapes, Rule, Shapes
from netfit.formats.caffe.sources import SOURCE_KINDS, Source, of_unknown_type
from netfit.shapes import InputSpec, Shape
from netfit.units import format_shape

_LAYERS_PER_STEP = 7
"""The most that one time step of a recurrent layer unrolls into."""


class Node(NamedTuple):
    """A layer with the shapes that it reads, makes and learns."""

    layer: LayerSpec
    bottoms: Shapes
    """Empty, like `params`, if the node is not `known`."""
    tops: tuple[Shape | None, ...]
    """None where unknown. A loss that names no top still has one."""
    params: Shapes = ()
    flops: int = 0
    known: bool = True
    """False for a layer of unknown type, and for one that reads a blob of unknown shape."""


def sources_of(layers: Sequence[LayerSpec], given: InputSpec | None = None) -> list[Source]:
    """The net's inputs, the main one first: the first with the most axes. A layer of unknown type may bring some.

    `given` may name the tops of data layers, and those of any layer that stock Caffe lacks.
    """
    sources: list[Source] = []
    for layer in layers:
        if layer.has_rules and layer.kind in SOURCE_KINDS:
            if layer.bottoms or not layer.tops:
                raise layer.error("must have at least one top and no bottom")
            sources += SOURCE_KINDS[layer.kind](layer)
        elif not layer.bottoms and not layer.has_rules:
            sources += of_unknown_type(layer)
    if sources:
        main = max(sources, key=lambda source: 4 if source.open_ended else len(source.axes))
        sources.sort(key=lambda source: source is not main)
    if isinstance(given, Mapping):
        names = [top for each in layers if each.kind not in RULES for top in each.tops]
        if (name := next((each for each in given if each not in names), None)) is not None:
            raise SettingError(f"input: the net has no input called {name!r}. {suggestion(name, names)}")
    return with_placeholders(sources, layers)


def infer_shapes(layers: Sequence[LayerSpec], sizes: Mapping[str, Shape], boxes: Boxes = forks.IN_TEST) -> list[Node]:
    """Each layer's shapes in turn, from the `sizes` of the inputs."""
    rules = RULES | forks.rules(boxes)
    shapes: dict[str, Shape | None] = {}
    nodes = []
    unrolled = len(layers)
    for layer in layers:
        if layer.has_rules and layer.kind in SOURCE_KINDS:
            node = _source_node(layer, sizes, boxes)
        else:
            rule = rules[layer.kind] if layer.has_rules else None
            node = _node(layer, rule, [shapes[name] for name in layer.bottoms], sizes)
        for shape in (*node.tops, *node.params):
            if shape:
                _check_size(layer, shape)
        if layer.kind in ("LSTM", "RNN") and node.known:
            unrolled += _LAYERS_PER_STEP * node.bottoms[0][0]
            if unrolled > limits.LAYERS:
                raise layer.error(f"unrolls the net past the limit of {limits.LAYERS:,} layers; use fewer time steps")
        shapes.update(zip(layer.tops, node.tops, strict=False))
        nodes.append(node)
    return nodes


def _source_node(layer: LayerSpec, sizes: Mapping[str, Shape], boxes: Boxes) -> Node:
    implied = dict(zip(layer.tops, forks.data_tops(layer, sizes[layer.tops[0]], boxes), strict=False))
    return Node(layer, (), tuple(sizes[top] if top in sizes else implied[top] for top in layer.tops))


def _node(layer: LayerSpec, rule: Rule | None, bottoms: list[Shape | None], sizes: Mapping[str, Shape]) -> Node:
    if layer.kind == "Python" and not bottoms and layer.tops and all(top in sizes for top in layer.tops):
        return Node(layer, (), tuple(sizes[top] for top in layer.tops))  # It fills its tops, as a caller would.
    if rule and not rule.least_bottoms <= len(bottoms) <= rule.most_bottoms:
        bound = (
            f"at least {rule.least_bottoms}" if len(bottoms) < rule.least_bottoms else f"at most {rule.most_bottoms}"
        )
        raise layer.error(f"has {len(bottoms)} bottoms, but takes {bound}")
    known = tuple(shape for shape in bottoms if shape is not None)
    if rule is None or len(known) < len(bottoms):
        in_place = dict(zip(layer.bottoms, bottoms, strict=True))
        return Node(layer, (), tuple(in_place.get(top, sizes.get(top)) for top in layer.tops), known=False)
    made = rule.apply(layer, known)
    tops = _named_tops(layer, known, made, rule.spare_tops)
    if layer.kind in forks.KINDS and layer.tops:  # The user may know better, such as how many regions there are.
        pairs = zip(layer.tops, tops, strict=True)
        tops = tuple(shape if top in layer.bottoms else sizes.get(top, shape) for top, shape in pairs)
    return Node(layer, known, tops, made.params, made.flops)


def _named_tops(layer: LayerSpec, bottoms: Shapes, made: LayerShapes, spare: int) -> Shapes:
    is_loss = layer.kind.endswith("Loss")
    least = max(len(made.tops) - spare, bool(made.tops) and not is_loss)
    if not least <= len(layer.tops) <= len(made.tops):
        raise layer.error(
            f"has {len(layer.tops)} tops, but makes {least if len(layer.tops) < least else len(made.tops)}"
        )
    for name, before, top, after in zip(layer.bottoms, bottoms, layer.tops, made.tops, strict=False):
        if name == top and prod(before) != prod(after):
            raise layer.error(f"changes the size of {name!r:.80}, so it cannot work in place; rename its top")
    return made.tops[: max(len(layer.tops), is_loss)]


def _check_size(layer: LayerSpec, shape: Shape) -> None:
    if len(shape) > limits.RANK:
        raise layer.error(f"makes a blob with {len(shape)} axes, past the limit of {limits.RANK}")
    if min(shape) < 1:
        raise layer.error(f"is left with no values ({format_shape(shape)}); use a larger input or a smaller kernel")
    if max(shape) > limits.DIMENSION or prod(shape) > limits.SIZE_BYTES:
        raise layer.error(f"makes a blob of {format_shape(shape)}, past the limit; check its sizes and the input")
