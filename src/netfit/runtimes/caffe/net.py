"""One built net: its layers joined by blobs, and which of them run backward. Follows net.cpp."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from math import prod

from netfit.formats.caffe.graph import Node
from netfit.formats.caffe.sources import SOURCE_KINDS
from netfit.memory import Category
from netfit.runtimes.caffe.blobs import Blob, BufferRole
from netfit.runtimes.caffe.layers import Context, Layer, layer_class
from netfit.runtimes.caffe.layers.data import Input
from netfit.runtimes.caffe.unrolling import unroll


class Net:
    def __init__(
        self, context: Context, nodes: Sequence[Node], indices: Iterable[int | None], force_backward: bool = False
    ) -> None:
        """Load it. `indices` gives the row of the layer table that owns each node's buffers."""
        self.blobs: dict[str, Blob] = {}
        self.layers: list[Layer] = []
        self.outputs: dict[str, Blob] = {}
        for node, index in zip(nodes, indices, strict=False):
            self._append(context, node, index)
        self.owned = self.share_weights()
        """The layer and the slot of each parameter that is stored, and that a solver updates."""
        self.backward_layers = self._plan_backward(force_backward)

    def _append(self, context: Context, node: Node, index: int | None) -> None:
        spec = node.layer
        role = (
            BufferRole.INPUT if spec.kind in SOURCE_KINDS or not (spec.bottoms or spec.has_rules) else BufferRole.OUTPUT
        )
        tops = []
        for name, shape in zip_longest(spec.tops, node.tops):
            if name is None or name not in self.blobs:
                blob = Blob(context.memory, 0 if shape is None else prod(shape), Category.ACTIVATIONS, index, role)
            else:
                blob = self.blobs[name]
            tops.append(blob)
        kind = Recurrent if node.known and spec.kind in ("LSTM", "RNN") else layer_class(node, context)
        layer = kind(context, node, index, [self.blobs[name] for name in spec.bottoms], tops)
        layer.load()
        self.layers.append(layer)
        for name in spec.bottoms:
            self.outputs.pop(name, None)
        for name, blob in zip(spec.tops, tops, strict=False):
            self.blobs[name] = self.outputs[name] = blob

    def share_weights(self) -> list[tuple[Layer, int]]:
        """Follows AppendParam and ShareWeights: a shared parameter has its own copy until the net is built."""
        owners: dict[str, Blob] = {}
        owned = []
        for layer in self.layers:
            for slot, param in enumerate(layer.params):
                name = layer.spec.param(slot).name
                owner = owners.setdefault(name, param) if name else param
                if owner is param:
                    owned.append((layer, slot))
                elif owner.data.size == param.data.size:
                    param.share(owner)
                else:
                    raise layer.spec.error(f"shares {name!r:.80} with a parameter of another size; rename one")
        return owned

    def _plan_backward(self, forced: bool) -> list[Layer]:
        """Follows Init: a layer runs backward if it leads to a loss and it, or one before it, learns."""
        needs = self._mark_learning()
        under_loss: set[Blob] = set()
        skipped: set[Blob] = set()
        planned = []
        for layer in reversed(self.layers):
            contributes = bool(layer.losses) or not under_loss.isdisjoint(layer.tops)
            unwanted = layer in needs and skipped.issuperset(layer.tops)
            if unwanted or not contributes:
                layer.propagate = [False] * len(layer.bottoms)
            if contributes:
                under_loss.update(layer.bottoms)
            skipped.update(blob for blob, wanted in zip(layer.bottoms, layer.propagate, strict=True) if not wanted)
            if forced:
                layer.propagate = [wanted or slot != layer.never_forced for slot, wanted in enumerate(layer.propagate)]
                layer.trained = [True] * len(layer.params)
            if forced or (layer in needs and contributes and not unwanted):
                planned.append(layer)
        return planned

    def _mark_learning(self) -> set[Layer]:
        """The layers that learn or come after one that does. Sets which bottoms they would pass gradients to."""
        layers: set[Layer] = set()
        blobs: set[Blob] = set()
        for layer in self.layers:
            after_learning = [blob in blobs for blob in layer.bottoms]
            layer.propagate = [*layer.spec.propagate_down] or after_learning
            if any(after_learning) or any(layer.trained):
                layers.add(layer)
                blobs.update(layer.tops)
        return layers

    def run(self) -> None:
        """A forward pass with what its caller does: fill the inputs before it, and read the outputs after."""
        for layer in self.layers:
            if isinstance(layer, Input):
                layer.fill()
        self.forward()
        for blob in self.outputs.values():
            blob.data.touch_host()

    def forward(self) -> None:
        for layer in self.layers:
            layer.forward()
            for top in layer.losses:  # include/caffe/layer.hpp Forward
                top.data.touch()
                top.diff.touch()

    def backward(self) -> None:
        for layer in self.backward_layers:
            layer.backward()

    def share_trained_layers(self, other: Net) -> None:
        """Follows ShareTrainedLayersWith: layers are matched by name."""
        sources = {layer.spec.name: layer for layer in other.layers if layer.params}
        for layer in self.layers:
            if layer.params and (source := sources.get(layer.spec.name)):
                if layer.node.params != source.node.params:
                    raise layer.spec.error("has parameters of other shapes in TEST than in TRAIN; check both inputs")
                for param, trained in zip(layer.params, source.params, strict=True):
                    param.share_data(trained)


class Recurrent(Layer):
    """LSTM and RNN: a net of their own, whose blobs at both ends are shared with the layer's."""

    never_forced = 1

    def load(self) -> None:
        self.unrolled = unroll(self.node)
        nodes = self.unrolled.nodes
        self.net = Net(self.context._replace(training=False), nodes, [self.index] * len(nodes))
        pseudo_loss = self.net.layers.pop()
        self.net.backward_layers.remove(pseudo_loss)
        self.params = [layer.params[slot] for layer, slot in self.net.owned]
        self.states = [(self.net.blobs[first], self.net.blobs[last]) for first, last in self.unrolled.states]
        for _, last in self.states:
            last.diff.touch_host()
        self._share_ends()
        super().load()

    def _share_ends(self) -> None:
        """Follows recurrent_layer.cpp Reshape."""
        for name, bottom in zip(self.unrolled.inputs, self.bottoms, strict=False):
            self.net.blobs[name].share(bottom)
        for (first, _), bottom in zip(self.states, self.bottoms[len(self.unrolled.inputs) :], strict=False):
            first.share_data(bottom)
        self.tops[0].share(self.net.blobs["out"])

    def forward(self) -> None:
        if not self.context.training:
            self.net.share_weights()
        self._share_ends()
        if len(self.tops) == 1:
            self.use(blob.data for pair in self.states for blob in pair)
        self.net.forward()
        for top, (_, last) in zip(self.tops[1:], self.states, strict=False):
            top.share_data(last)

    def backward(self) -> None:
        self.net.backward()
