"""Models that torchvision and timm build by name. No weights are downloaded."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast
from unittest import mock

from torch import nn

from netfit.errors import SettingError, require, suggestion
from netfit.formats.pytorch import detectors
from netfit.formats.pytorch.network import IMAGE_SIDE, Network, first_layer
from netfit.formats.pytorch.references import parse_call
from netfit.shapes import Shape
from netfit.units import format_count

_VIDEO_FRAMES = 16
"""The clip length of torchvision's video weights (references/video_classification)."""


@contextmanager
def without_downloads() -> Iterator[None]:
    """torchvision's builders run as they would with pretrained weights, but fetch and load none."""
    if "torchvision" not in sys.modules:
        yield
        return
    unfetched: dict[str, Any] = {}
    load = nn.Module.load_state_dict

    def load_unless_unfetched(module: nn.Module, state_dict: Any, *args: Any, **keywords: Any) -> Any:
        return None if state_dict is unfetched else load(module, state_dict, *args, **keywords)

    with (
        mock.patch("torchvision.models.WeightsEnum.get_state_dict", return_value=unfetched),
        mock.patch.object(nn.Module, "load_state_dict", load_unless_unfetched),
    ):
        yield


class Torchvision(Network):
    """Pretrained weights decide what is frozen and which heads there are. That is built, but they are not fetched."""

    takes_arguments = True

    def __init__(self, source: str, name: str) -> None:
        super().__init__(source)
        self.models = require("torchvision", "all", source).models
        name, self.keywords = _name_and_keywords(name)
        self.key = name.lower()
        if self.key not in (known := self.models.list_models()):
            raise SettingError(f"model: torchvision has no {name!r}. {suggestion(name, known)}")
        self.builder = self.models.get_model_builder(self.key)

    def build(self, classes: int | None) -> nn.Module:
        with without_downloads():
            return cast(nn.Module, self.builder(**_with_classes(self.keywords, classes)))

    def default_shape(self) -> Shape:
        """The crop that the weights were made for, or the model's first published ones."""
        if detectors.is_detector(self.template()):
            return detectors.PHOTO
        published = self.models.get_model_weights(self.key)
        weights = published.verify(self.keywords.get("weights")) or next(iter(published), None)
        crop = getattr(weights and weights.transforms, "keywords", {}).get("crop_size", IMAGE_SIDE)
        crop = self.keywords.get("image_size", crop)
        sides = (crop, crop) if isinstance(crop, int) else tuple(crop)
        is_video = isinstance(first_layer(self.template()), nn.Conv3d)
        return (3, _VIDEO_FRAMES, *sides) if is_video else (3, *sides)

    def variant(self, classes: int | None, *, training: bool) -> str:
        parameters, template = inspect.signature(self.builder).parameters, self.template(classes)
        if "weights_backbone" not in parameters:
            return ""
        chosen = {name: self.keywords.get(name, parameters[name].default) for name in ("weights", "weights_backbone")}
        built = "Built with " + " and ".join(f"{name}={getattr(each, 'name', each)}" for name, each in chosen.items())
        if "aux_loss" in parameters:
            if template.aux_classifier is not None:
                return f"{built}, and an auxiliary head."
            return f"{built}, and no auxiliary head. 'torchvision:{self.key}(weights=DEFAULT)' has one."
        if not training:
            return f"{built}."
        frozen = sum(each.numel() for each in template.parameters() if not each.requires_grad)
        norms = sum(type(each).__name__ == "FrozenBatchNorm2d" for each in template.modules())
        if not any(chosen.values()):
            return f"{built}, so every layer trains. Pretrained weights can freeze part of it, and then need far less."
        return (
            f"{built}: {format_count(frozen)} parameters and {norms} batch norms are frozen. "
            f"For training from scratch, write 'torchvision:{self.key}(weights_backbone=None)'."
        )

    def other_input(self, shape: Shape) -> str:
        side = getattr(self.template(), "image_size", shape[-1])
        return "" if side == shape[-1] else f"'torchvision:{self.key}(image_size={shape[-1]})'"


class Timm(Network):
    takes_arguments = True

    def __init__(self, source: str, name: str) -> None:
        super().__init__(source)
        self.timm = require("timm", "all", source)
        name, self.keywords = _name_and_keywords(name)
        self.key = name.lower()
        # The lookup takes old names too, and turns away the prefixes that would fetch from a hub.
        known = self.timm.list_models()
        if self.key.partition(".")[0] not in known and not self.timm.is_model(self.key):
            raise SettingError(f"model: timm has no {name!r}. {suggestion(name, known)}")

    def build(self, classes: int | None) -> nn.Module:
        keywords = {**_with_classes(self.keywords, classes), "pretrained": False, "checkpoint_path": None}
        return cast(nn.Module, self.timm.create_model(self.key, **keywords))

    def default_shape(self) -> Shape:
        config: Any = self.template().pretrained_cfg
        channels, *sides = config.get("input_size", (3, IMAGE_SIDE, IMAGE_SIDE))
        size = self.keywords.get("img_size") or sides
        return self.keywords.get("in_chans") or channels, *((size, size) if isinstance(size, int) else size)

    def other_input(self, shape: Shape) -> str:
        config: Any = self.template().pretrained_cfg
        is_other = config.get("fixed_input_size") and shape[-2:] != self.default_shape()[-2:]
        size = shape[-1] if len(set(shape[-2:])) == 1 else shape[-2:]
        return f"'timm:{self.key}(img_size={size})'" if is_other else ""

    def takes_tokens(self) -> bool:
        return False


def _name_and_keywords(text: str) -> tuple[str, dict[str, Any]]:
    name, args, keywords = parse_call(text, "model")
    if args:
        raise SettingError(f"model: give each argument of {name} its name, as in {name}(num_classes=10)")
    return name, keywords


def _with_classes(keywords: dict[str, Any], classes: int | None) -> dict[str, Any]:
    return keywords if classes is None else {**keywords, "num_classes": classes}
