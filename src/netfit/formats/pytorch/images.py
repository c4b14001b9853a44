"""Made-up images for a vision-language model, laid out as its processor would give them."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from netfit.formats.pytorch.network import made_up

_ANY_SIZE_SIDE = 448
"""For a model whose config fixes no size."""


def usual_side(config: Any) -> int:
    size = getattr(config.vision_config, "image_size", None) or _ANY_SIZE_SIDE
    return size if isinstance(size, int) else int(max(size))


def image_inputs(
    model: Any, samples: int, images: int, side: int, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """Keywords for `images` square images in each sample. The names that the model takes tell its layout."""
    accepted, vision, count = inspect.signature(model.forward).parameters, model.config.vision_config, samples * images
    channels = getattr(vision, "num_channels", None) or getattr(vision, "in_channels", 3)
    shape: tuple[int, ...] = (count, channels, side, side)
    beside = {}
    if "image_grid_thw" in accepted:  # Flat patches, as in Qwen2-VL.
        across = max(round(side / vision.patch_size / vision.spatial_merge_size), 1) * vision.spatial_merge_size
        shape = count * across**2, channels * vision.temporal_patch_size * vision.patch_size**2
        beside["image_grid_thw"] = [[1, across, across]] * count
    elif grids := getattr(model.config, "image_grid_pinpoints", None):  # Tiles, as in LLaVA-NeXT.
        tiles = sys.modules[type(model).__module__].image_size_to_num_patches([side, side], grids, vision.image_size)
        shape = count, tiles, channels, vision.image_size, vision.image_size
        beside["image_sizes"] = [[side, side]] * count
    elif any("image_sizes" in inspect.signature(each.forward).parameters for each in _towers(model)):  # As in Pixtral.
        beside["image_sizes"] = [[side, side]] * count
    elif "pixel_attention_mask" in accepted:  # An axis for each sample's images, as in Idefics.
        shape = samples, images, *shape[1:]
    tables = {name: torch.tensor(rows, device=device) for name, rows in beside.items()}
    return {"pixel_values": made_up(shape, dtype, device), **tables}


def _towers(model: Any) -> list[Any]:
    return [each for each in model.modules() if getattr(each, "config", None) is model.config.vision_config]
