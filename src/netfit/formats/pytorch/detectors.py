"""torchvision's detectors, which take a list of images and in training a list of targets, and return their losses."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from netfit.shapes import Shape

PHOTO = (3, 480, 640)
"""The commonest size in COCO."""

OBJECTS = 8
"""In each made-up image. COCO's have 7.7 on average (Lin et al., 2014)."""

_KEYPOINTS = 17


def is_detector(module: nn.Module) -> bool:
    """All of them begin with the same transform. It is known by name, since torchvision need not be installed."""
    return any(kind.__name__ == "GeneralizedRCNNTransform" for kind in type(getattr(module, "transform", None)).__mro__)


def images_and_targets(detector: nn.Module, shape: Shape, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    """The arguments of one call, for a batch of a full `shape`."""
    images = [torch.rand(shape[1:], dtype=dtype, device=device) for _ in range(shape[0])]
    if not detector.training:
        return (images,)
    if heads := getattr(detector, "roi_heads", None):
        heads.register_forward_pre_hook(_with_good_proposals)
    return images, [_target(detector, shape[-2], shape[-1], device) for _ in images]


def _with_good_proposals(heads: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A trained model proposes enough boxes on objects to fill the sampler's share for them. Made-up scores do not."""
    features, proposals, sizes, targets = args
    sampler = heads.fg_bg_sampler
    repeats = math.ceil(sampler.batch_size_per_image * sampler.positive_fraction / OBJECTS)
    pairs = zip(proposals, (target["boxes"].repeat(repeats, 1) for target in targets), strict=True)
    return features, [torch.cat([good.to(own.dtype), own[len(good) :]]) for own, good in pairs], sizes, targets


def _target(detector: nn.Module, height: int, width: int, device: torch.device) -> dict[str, Tensor]:
    """Objects in two rows."""
    across, down = width / (OBJECTS // 2), height / 2
    corners = [(each // 2 * across, each % 2 * down) for each in range(OBJECTS)]
    boxes = [[left, top, left + across, top + down] for left, top in corners]
    labels = torch.ones(OBJECTS, dtype=torch.long, device=device)
    target = {"boxes": torch.tensor(boxes, device=device), "labels": labels}
    heads: Any = getattr(detector, "roi_heads", None)
    if heads and heads.has_mask():
        target["masks"] = torch.ones(OBJECTS, height, width, dtype=torch.uint8, device=device)
    if heads and heads.has_keypoint():
        count = getattr(heads.keypoint_predictor, "out_channels", _KEYPOINTS)
        centres = [[[(left + right) / 2, (top + bottom) / 2, 1]] * count for left, top, right, bottom in boxes]
        target["keypoints"] = torch.tensor(centres, device=device)
    return target


def resizing(detector: Any) -> str:
    """A sentence on what it does to its images."""
    transform = detector.transform
    if transform.fixed_size:
        return "The detector resizes each image to {}x{}, whatever --input is.".format(*transform.fixed_size)
    return (
        f"The detector resizes each image to {max(transform.min_size)} on its shorter side, and at most "
        f"{transform.max_size} on its longer. A batch is padded to its largest, so longer images, or wide and tall "
        "ones together, need more."
    )


def objects(detector: nn.Module, *, are_made_up: bool) -> str:
    """A sentence on the objects in training, where their number matters."""
    heads: Any = getattr(detector, "roi_heads", None)
    runs_on_each = heads and (heads.has_mask() or heads.has_keypoint())
    if are_made_up:
        filled = ", and as many proposals on them as the sampler takes" if runs_on_each else ""
        return f"Each image is taken to hold {OBJECTS} objects{filled}. A crowded one needs more."
    if runs_on_each:
        return "Few made-up proposals lie on objects. A trained model needs more; leave out `example` to see."
    return ""
