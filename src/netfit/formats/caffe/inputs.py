"""The shapes of a net's inputs, from what the file says and the user's own sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from netfit.formats.caffe.sources import SOURCE_KINDS, Source
from netfit.shapes import InputSpec, Shape

ASSUMED_CHANNELS = 3


Sizes: TypeAlias = dict[str, Shape]
"""The shapes of a net's inputs by name, the main one first."""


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
    if source.placeholder:
        where = "is only a 1x1 placeholder for the size that the program sets"
    by_name = " ".join(f"--input {top:.80}=SHAPE" for top in source.layer.tops[:4])
    if source.open_ended and len(source.layer.tops) > 1:
        way = f"give each top's, batch first: {by_name}"
    else:
        way = f"give it with --input CxHxW, such as 3x224x224, or batch first with --input {source.blob:.80}=SHAPE"
    raise source.layer.error(f"makes {source.blob!r:.80}, whose shape {where}; {way}")
