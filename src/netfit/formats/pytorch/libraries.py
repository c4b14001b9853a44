"""Models that torchvision and timm build by name. No weights are downloaded."""

from __future__ import annotations

import inspect
from typing import Any, cast

from torch import nn

from netfit.errors import SettingError, require, suggestion
from netfit.formats.pytorch.network import IMAGE_SIDE, Network, first_layer
from netfit.shapes import Shape

_VIDEO_FRAMES = 16
"""The clip length of torchvision's video weights (references/video_classification)."""


class Torchvision(Network):
    def __init__(self, source: str, name: str) -> None:
        super().__init__(source)
        self.models = require("torchvision", "all", source).models
        self.key = name.lower()
        if self.key not in (known := self.models.list_models()):
            raise SettingError(f"model: torchvision has no {name!r}. {suggestion(name, known)}")

    def build(self, classes: int | None) -> nn.Module:
        builder = self.models.get_model_builder(self.key)
        keywords: dict[str, Any] = {} if classes is None else {"num_classes": classes}
        if "weights_backbone" in inspect.signature(builder).parameters:
            keywords["weights_backbone"] = None
        return cast(nn.Module, builder(weights=None, **keywords))

    def default_shape(self) -> Shape:
        """The crop that the model's first published weights were made for."""
        weights = next(iter(self.models.get_model_weights(self.key)), None)
        crop = getattr(weights and weights.transforms, "keywords", {}).get("crop_size", IMAGE_SIDE)
        sides = (crop, crop) if isinstance(crop, int) else tuple(crop)
        is_video = isinstance(first_layer(self.template()), nn.Conv3d)
        return (3, _VIDEO_FRAMES, *sides) if is_video else (3, *sides)


class Timm(Network):
    def __init__(self, source: str, name: str) -> None:
        super().__init__(source)
        self.timm = require("timm", "all", source)
        self.key = name.lower()
        # The lookup takes old names too, and turns away the prefixes that would fetch from a hub.
        known = self.timm.list_models()
        if self.key.partition(".")[0] not in known and not self.timm.is_model(self.key):
            raise SettingError(f"model: timm has no {name!r}. {suggestion(name, known)}")

    def build(self, classes: int | None) -> nn.Module:
        return cast(nn.Module, self.timm.create_model(self.key, pretrained=False, num_classes=classes))

    def default_shape(self) -> Shape:
        config: Any = self.template().pretrained_cfg
        return tuple(config.get("input_size", (3, IMAGE_SIDE, IMAGE_SIDE)))

    def takes_tokens(self) -> bool:
        return False
