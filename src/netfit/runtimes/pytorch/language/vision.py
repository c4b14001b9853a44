"""How much of a sample an image takes, which a model's processor would know and its config does not say."""

from __future__ import annotations

from typing import Any

import torch

from netfit.devices.lookup import find_device
from netfit.formats.pytorch.huggingface import HuggingFace
from netfit.formats.pytorch.images import image_inputs
from netfit.formats.pytorch.internals import tree_leaves
from netfit.formats.pytorch.network import isolated_globals, refusing
from netfit.formats.pytorch.weightless import copy_with
from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.pretend.copies import TracedCopies


def learn_image_tokens(network: HuggingFace, side: int) -> int:
    """How many tokens stand for one square image, found by running the vision tower on the pretend device."""
    if side not in network.image_tokens:
        template, pretend = network.template(), PretendDevice(find_device("cuda"))
        problem = (
            f"images: no image of {side}x{side} could be made up for {network.name}; "
            "give another image_size, images=0, or real inputs as the option `example`"
        )
        with refusing(problem), isolated_globals(), pretend, torch.no_grad():
            if getattr(network.config, "image_token_id", None) is None:
                raise ValueError("its config has no token that stands for an image")
            model: Any = copy_with(template, TracedCopies(pretend.recorder, None))
            found = model.get_image_features(**image_inputs(model, 1, 1, side, model.dtype, pretend.device))
            features = tree_leaves(getattr(found, "pooler_output", found))
            network.image_tokens[side] = sum(each.shape[:-1].numel() for each in features)
    return network.image_tokens[side]
