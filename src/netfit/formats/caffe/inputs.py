"""The blobs that enter a net: what the file says of their shapes, where it says it, and the user's own sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.prototxt import Message
from netfit.shapes import InputSpec, Shape

ASSUMED_CHANNELS = 3


class Axis(NamedTuple):
    """One size of an input, and the field that sets it if there is one."""

    size: int | None
    """None if only the data knows."""
    block: Message | None = None
    field: str = ""
    occurrence: int = 0


class Source(NamedTuple):
    """A blob that enters the net, and the layer that brings it."""

    blob: str
    layer: LayerSpec
    axes: tuple[Axis, ...]
    """With `open_ended`, the batch alone."""
    open_ended: bool = False
    """The file does not even say how many axes there are."""

    @property
    def sizes(self) -> tuple[int | None, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def lacks_channels(self) -> bool:
        return len(self.axes) == 4 and self.axes[1].size is None


Sizes: TypeAlias = dict[str, Shape]
"""The shapes of a net's inputs by name, the main one first."""


def find_sources(layers: Sequence[LayerSpec], known_kinds: Mapping[str, object]) -> list[Source]:
    """Every input, the main one first: the first with the most axes. A layer of unknown type may be one."""
    sources: list[Source] = []
    for layer in layers:
        if layer.kind in SOURCE_KINDS:
            if layer.bottoms or not layer.tops:
                raise layer.error("must have at least one top and no bottom")
            sources += SOURCE_KINDS[layer.kind](layer)
        elif not layer.bottoms and layer.kind not in known_kinds:
            sources += _open_ended(layer, Axis(None))
    if sources:
        main = max(sources, key=lambda source: 4 if source.open_ended else len(source.axes))
        sources.sort(key=lambda source: source is not main)
    return sources


def size_inputs(sources: Sequence[Source], given: InputSpec | None, batch: int | None) -> Sizes:
    """The inputs' shapes under the user's settings. Those that agree with the main one in the file follow it."""
    if not sources:
        return {}
    main = sources[0]
    named = dict(given) if isinstance(given, Mapping) else {}
    shape = named.get(main.blob)
    if shape is None:
        shape = _main_shape(main, None if isinstance(given, Mapping) else given)
    sizes = {} if shape is None else {main.blob: shape}
    for source in sources[1:]:
        found = named[source.blob] if source.blob in named else _following(source, main, shape)
        if found is not None:
            sizes[source.blob] = found
    return with_batch(sizes | named, batch)


def with_batch(sizes: Sizes, batch: int | None) -> Sizes:
    """Change the first axis of the main input, and of every other that has the same."""
    old = next(iter(sizes.values()), ())[:1]
    if batch is None or not old:
        return sizes
    return {name: (batch, *shape[1:]) if shape[:1] == old else shape for name, shape in sizes.items()}


def size_like(sources: Sequence[Source], others: Sequence[Source], sized: Sizes, batch: int | None) -> Sizes:
    """A TEST net's inputs: each size but the batch follows the TRAIN net's, unless the file sets the two apart."""
    twins = {source.blob: source for source in others}
    named = {}
    for source in sources:
        if source.blob in twins and sized.get(source.blob) and source.axes:
            twin, shape = twins[source.blob], sized[source.blob]
            rest = shape[1:]
            if len(source.axes) == len(twin.axes) == len(shape):
                triples = zip(source.sizes[1:], twin.sizes[1:], rest, strict=True)
                rest = tuple(new if own is None or own == old else own for own, old, new in triples)
            named[source.blob] = (source.sizes[0] or shape[0], *rest)
    return size_inputs(sources, named, batch)


def _main_shape(main: Source, given: Shape | None) -> Shape | None:
    sizes = [*main.sizes] or [None]
    if given is not None:
        if len(given) == 2 and (main.open_ended or len(sizes) >= 4):
            sizes = [sizes[0], None, *given] if main.open_ended else [*sizes[:-2], *given]
        else:
            sizes = [sizes[0], *given]
        sizes[0] = sizes[0] or 1
    elif main.open_ended:
        return _missing(main)
    elif not main.axes:
        return ()
    if len(sizes) == 4 and sizes[1] is None:
        sizes[1] = ASSUMED_CHANNELS
    return _whole(sizes) or _missing(main)


def _following(source: Source, main: Source, shape: Shape | None) -> Shape | None:
    if source.open_ended:
        return _missing(source)
    sizes = [*source.sizes]
    if shape and sizes:
        if sizes[0] == main.sizes[0]:
            sizes[0] = shape[0]
        if len(sizes) > 2 and len(shape) > 3 and source.sizes[-2:] == main.sizes[-2:]:
            sizes[-2:] = shape[-2:]
        if source.lacks_channels:
            sizes[1] = ASSUMED_CHANNELS
    return _whole(sizes) or (_missing(source) if sizes else ())


def _whole(sizes: Sequence[int | None]) -> Shape | None:
    return None if None in sizes else tuple(size for size in sizes if size is not None)


def _missing(source: Source) -> Shape | None:
    """Ask for a shape; but what a layer of unknown type makes just stays unknown."""
    if source.layer.kind not in SOURCE_KINDS:
        return None
    where = "is not in the file" if source.layer.kind == "Input" else "is in its database or data files"
    by_name = " ".join(f"--input {top:.80}=SHAPE" for top in source.layer.tops[:4])
    if source.open_ended and len(source.layer.tops) > 1:
        way = f"give each top's, batch first: {by_name}"
    else:
        way = f"give it with --input CxHxW, such as 3x224x224, or batch first with --input {source.blob:.80}=SHAPE"
    raise source.layer.error(f"makes {source.blob!r:.80}, whose shape {where}; {way}")


def _axis(block: Message, field: str, index: int = 0, default: int | None = None) -> Axis:
    values = block.fields.get(field, ())
    size = values[index].value if index < len(values) else default
    if size is not None and size < 1:
        raise block.document.error(values[index].start, f"{field} is {size}, but must be at least 1")
    return Axis(size, block, field, index)


def _axes(shape: Message) -> tuple[Axis, ...]:
    return tuple(_axis(shape, "dim", index) for index in range(len(shape.all("dim"))))


def _open_ended(layer: LayerSpec, batch: Axis) -> Iterator[Source]:
    return (Source(top, layer, (batch,), open_ended=True) for top in layer.tops)


def _from_shapes(layer: LayerSpec, shapes: Sequence[Message]) -> Iterator[Source]:
    if not shapes:
        return _open_ended(layer, Axis(None))
    if len(shapes) not in (1, len(layer.tops)):
        raise layer.error(f"has {len(shapes)} shapes for {len(layer.tops)} blobs; give one for each")
    return (Source(top, layer, _axes(shapes[slot % len(shapes)])) for slot, top in enumerate(layer.tops))


def _input(layer: LayerSpec) -> Iterator[Source]:
    block = layer.message
    if "input_dim" not in block or "input_shape" in block:
        return _from_shapes(layer, block.all("input_shape") or block.child("input_param").all("shape"))
    if len(block.all("input_dim")) != 4 * len(layer.tops):
        raise block.error("each input needs four input_dim lines; use input_shape for other shapes", "input_dim")
    return (
        Source(top, layer, tuple(_axis(block, "input_dim", 4 * slot + axis) for axis in range(4)))
        for slot, top in enumerate(layer.tops)
    )


def _dummy_data(layer: LayerSpec) -> Iterator[Source]:
    block = layer.block("dummy_data_param")
    if "shape" in block:
        return _from_shapes(layer, block.all("shape"))
    counts = {field: len(block.all(field)) for field in ("num", "channels", "height", "width")}
    if not set(counts.values()) <= {1, len(layer.tops)}:
        raise layer.error("needs a shape, or num, channels, height and width, once or for each top")
    return (
        Source(top, layer, tuple(_axis(block, field, slot % count) for field, count in counts.items()))
        for slot, top in enumerate(layer.tops)
    )


def _batch(layer: LayerSpec, block_name: str, default: int | None = None) -> Axis:
    batch = _axis(layer.block(block_name), "batch_size", default=default)
    if batch.size is None:
        raise layer.error(f"needs a batch_size in its {block_name}")
    return batch if block_name in layer.message else Axis(batch.size)


def _with_labels(layer: LayerSpec, axes: tuple[Axis, ...]) -> Iterator[Source]:
    if len(layer.tops) > 2:
        raise layer.error("makes data and labels, so it takes at most two tops")
    return (Source(top, layer, shape) for top, shape in zip(layer.tops, (axes, axes[:1]), strict=False))


def _crop(layer: LayerSpec, block_name: str) -> Axis | None:
    """Old files have crop_size beside batch_size (util/upgrade_proto.cpp UpgradeNetDataTransformation)."""
    blocks = (layer.block(block_name), layer.block("transform_param"))
    return next((_axis(block, "crop_size") for block in blocks if block.get("crop_size")), None)


def _data(layer: LayerSpec) -> Iterator[Source]:
    transform = layer.block("transform_param")
    means = len(transform.all("mean_value"))  # one for each channel, or one for all (data_transformer.cpp Transform)
    forced = 3 if transform.get("force_color") else 1 if transform.get("force_gray") else None
    side = _crop(layer, "data_param") or Axis(None)
    return _with_labels(layer, (_batch(layer, "data_param"), Axis(means if means > 1 else forced), side, side))


def _image_data(layer: LayerSpec) -> Iterator[Source]:
    block, crop = layer.block("image_data_param"), _crop(layer, "image_data_param")
    sides = (crop or (_axis(block, name) if block.get(name) else Axis(None)) for name in ("new_height", "new_width"))
    channels = Axis(3 if block.get("is_color", True) else 1)
    return _with_labels(layer, (_batch(layer, "image_data_param", default=1), channels, *sides))


def _window_data(layer: LayerSpec) -> Iterator[Source]:
    side = _crop(layer, "window_data_param") or Axis(None)
    return _with_labels(layer, (_batch(layer, "window_data_param"), Axis(None), side, side))


def _memory_data(layer: LayerSpec) -> Iterator[Source]:
    sides = (_axis(layer.block("memory_data_param"), name) for name in ("channels", "height", "width"))
    return _with_labels(layer, (_batch(layer, "memory_data_param"), *sides))


SOURCE_KINDS: dict[str, Callable[[LayerSpec], Iterator[Source]]] = {
    "Input": _input,
    "DummyData": _dummy_data,
    "Data": _data,
    "ImageData": _image_data,
    "WindowData": _window_data,
    "MemoryData": _memory_data,
    "HDF5Data": lambda layer: _open_ended(layer, _batch(layer, "hdf5_data_param")),
}
