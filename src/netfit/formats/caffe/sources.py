"""The blobs that enter a net: what the file says of their shapes, and where it says it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from netfit.formats.caffe.forks import python_layers, rcnn
from netfit.formats.caffe.network import LayerSpec
from netfit.formats.caffe.prototxt import Message
from netfit.formats.caffe.schema import OTHER_DATA_BLOCK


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
    placeholder: bool = False
    """The file's height and width are not meant: the program sets others before each image."""

    @property
    def sizes(self) -> tuple[int | None, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def lacks_channels(self) -> bool:
        return len(self.axes) == 4 and self.axes[1].size is None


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


def _sides(layer: LayerSpec, block_name: str) -> tuple[Axis, Axis]:
    """The height and width after the last step that sets them: reading, the SSD fork's resizing, cropping."""
    if crop := _crop(layer, block_name):
        return crop, crop
    own, transform = layer.block(block_name), layer.block("transform_param")
    resize = transform.child("resize_param")
    for block, height, width in (
        (transform, "crop_h", "crop_w"),
        (transform, "crop_height", "crop_width"),
        (own, "crop_height", "crop_width"),
        (resize, "height", "width"),
        (own, "new_height", "new_width"),
    ):
        if block.get("resize_mode") == "FIT_SMALL_SIZE":  # The longer side follows each image's aspect ratio.
            break
        if block.get(height) and block.get(width):
            return _axis(block, height), _axis(block, width)
    return Axis(None), Axis(None)


def _database_images(layer: LayerSpec) -> tuple[Axis, ...]:
    transform = layer.block("transform_param")
    means = len(transform.all("mean_value"))  # one for each channel, or one for all (data_transformer.cpp Transform)
    forced = 3 if transform.get("force_color") else 1 if transform.get("force_gray") else None
    return _batch(layer, "data_param"), Axis(means if means > 1 else forced), *_sides(layer, "data_param")


def _listed_images(layer: LayerSpec, block_name: str = "image_data_param") -> tuple[Axis, ...]:
    channels = Axis(3 if layer.block(block_name).get("is_color", True) else 1)
    return _batch(layer, block_name, default=1), channels, *_sides(layer, block_name)


def _images_alone(layer: LayerSpec, axes: tuple[Axis, ...]) -> Iterator[Source]:
    """For a fork's data layer, whose other tops follow from its images (`forks.data_tops`)."""
    yield Source(layer.tops[0], layer, axes)


def _roi_data(layer: LayerSpec) -> Iterator[Source]:
    return _images_alone(layer, tuple(map(Axis, (rcnn.images_per_batch(layer), 3, *rcnn.LARGEST_IMAGE))))


def of_unknown_type(layer: LayerSpec) -> Iterator[Source]:
    """The tops of a data layer that has no rules. The file may still say their batch."""
    for name in (OTHER_DATA_BLOCK, *(name for name in layer.message.fields if name.endswith("data_param"))):
        if "batch_size" in layer.block(name):
            return _open_ended(layer, _axis(layer.block(name), "batch_size"))
    batch = python_layers.argument(layer, "batch_size")
    return _open_ended(layer, Axis(batch, layer.block("python_param"), "param_str") if batch else Axis(None))


def _window_data(layer: LayerSpec) -> Iterator[Source]:
    side = _crop(layer, "window_data_param") or Axis(None)
    return _with_labels(layer, (_batch(layer, "window_data_param"), Axis(None), side, side))


def _memory_data(layer: LayerSpec) -> Iterator[Source]:
    sides = (_axis(layer.block("memory_data_param"), name) for name in ("channels", "height", "width"))
    return _with_labels(layer, (_batch(layer, "memory_data_param"), *sides))


SOURCE_KINDS: dict[str, Callable[[LayerSpec], Iterator[Source]]] = {
    "Input": _input,
    "DummyData": _dummy_data,
    "Data": lambda layer: _with_labels(layer, _database_images(layer)),
    "ImageData": lambda layer: _with_labels(layer, _listed_images(layer)),
    "WindowData": _window_data,
    "MemoryData": _memory_data,
    "HDF5Data": lambda layer: _open_ended(layer, _batch(layer, "hdf5_data_param")),
    "AnnotatedData": lambda layer: _images_alone(layer, _database_images(layer)),
    "VideoData": lambda layer: _with_labels(layer, _database_images(layer)),
    "ImageSegData": lambda layer: _images_alone(layer, _listed_images(layer)),
    "DenseImageData": lambda layer: _images_alone(layer, _listed_images(layer, "dense_image_data_param")),
    "RoIDataLayer": _roi_data,
}
