"""Which of other people's libraries are changed once a script imports them, and how."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from netfit.runtimes.pytorch.pretend import PretendDevice
from netfit.runtimes.pytorch.pretend.imports import when_imported
from netfit.runtimes.pytorch.pretend.patches import Patches
from netfit.runtimes.pytorch.script.child.loops import Loops
from netfit.runtimes.pytorch.script.child.overlay import Overlay
from netfit.runtimes.pytorch.script.child.pretrained import Pretrained
from netfit.runtimes.pytorch.script.child.trainers import cut_generation, cut_lightning, cut_transformers
from netfit.runtimes.pytorch.script.child.weight_files import WeightFiles

_HUB_CHANGES = ("create_", "upload_", "delete_", "update_", "move_", "merge_", "super_squash", "preupload_")


def install(pretend: PretendDevice, loops: Loops, files: WeightFiles) -> None:
    patches, pretrained = pretend.patches, Pretrained(pretend)
    when_imported(
        {
            "safetensors": files.stand_in_for_safe_open,
            "tokenizers": partial(_overlay_tokenizers, patches, files.overlay),
            "cv2": lambda cv2: _redirect(patches, cv2, "imwrite", files.overlay.for_writing),
            "sqlite3": lambda sqlite3: _redirect(patches, sqlite3, "connect", files.overlay.for_database),
            "safetensors.torch": files.stand_in_for_safetensors,
            "torchvision.models._api": pretrained.torchvision,
            "timm.models._builder": pretrained.timm,
            "transformers.modeling_utils": pretrained.transformers,
            "diffusers.models.modeling_utils": pretrained.diffusers,
            "huggingface_hub._snapshot_download": pretrained.hub,
            "huggingface_hub.hf_api": partial(_upload_nothing, patches),
            "transformers.generation.utils": partial(cut_generation, patches, loops),
            "transformers.trainer": partial(cut_transformers, patches, loops),
            "lightning.pytorch.trainer.trainer": partial(cut_lightning, patches, loops),
            "pytorch_lightning.trainer.trainer": partial(cut_lightning, patches, loops),
        }
    )


def _redirect(patches: Patches, owner: Any, name: str, find: Callable[[Any], Any], position: int = 0) -> None:
    """For compiled code that opens the file named at `position` among its arguments."""

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*(find(each) if index == position else each for index, each in enumerate(args)), **kwargs)

    patches.wrap(owner, name, call, static=isinstance(owner, type) and not position)


def _overlay_tokenizers(patches: Patches, overlay: Overlay, module: Any) -> None:
    _redirect(patches, module.Tokenizer, "save", overlay.for_writing, 1)
    _redirect(patches, module.Tokenizer, "from_file", overlay.for_reading)


def _upload_nothing(patches: Patches, module: Any) -> None:
    """Every call that would change something on the Hub, in any thread."""

    def accepted(*_args: Any, **_kwargs: Any) -> Any:
        return mock.MagicMock(repo_id="not/uploaded")

    for owner in (module.HfApi, module):
        for name in [name for name in vars(module.HfApi) if name.startswith(_HUB_CHANGES) and hasattr(owner, name)]:
            patches.replace(owner, name, accepted)
