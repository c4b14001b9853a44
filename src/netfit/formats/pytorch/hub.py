"""Finds a model's `config.json`, in a folder or on the Hugging Face Hub. No weights or code are fetched."""

from __future__ import annotations

import importlib
import json
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from netfit import limits
from netfit.errors import FileError, SettingError
from netfit.text import read_text

_CONFIG, _ADAPTER = "config.json", "adapter_config.json"


class Found(NamedTuple):
    config: dict[str, Any]
    adapter: dict[str, Any] | None = None
    """peft's config, if the name was an adapter's; `config` is then its base model's."""


def find_config(name: str) -> Found:
    """`name` is a folder, a config file, or `owner/repository` with an optional `@revision`."""
    path = _file(name, _CONFIG) or _file(name, _ADAPTER)
    if path is None:
        raise SettingError(f"model: {name} has no {_CONFIG}; give the folder or repository of a transformers model")
    fields = _fields(path)
    if "peft_type" not in fields:
        return Found(fields)
    base = fields.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise FileError(path, "the adapter names no base model; give that model, with --set lora=RANK")
    revision = f"@{fields['revision']}" if fields.get("revision") else ""
    if (path := _file(base + revision, _CONFIG)) is None:
        raise SettingError(f"model: {name} is an adapter for {base}, which has no {_CONFIG}; give its base model")
    return Found(_fields(path), fields)


def _file(name: str, file: str) -> Path | None:
    place = Path(os.path.expanduser(name))
    if place.is_file():
        return place
    if place.is_dir():
        return place / file if (place / file).is_file() else None
    repository, _, revision = name.partition("@")
    hub, errors = importlib.import_module("huggingface_hub"), importlib.import_module("huggingface_hub.errors")
    try:
        return Path(hub.hf_hub_download(repository, file, revision=revision or None))
    except errors.GatedRepoError as error:
        raise SettingError(
            f"model: {repository} is gated; accept its terms on its page of the Hugging Face Hub, then log in with "
            f"`hf auth login` or set HF_TOKEN. Or give a folder that holds its {_CONFIG}"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise SettingError(f"model: {repository} has no revision {revision!r}; give a branch, tag or commit") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SettingError(
            f"model: {repository} is neither a folder nor a repository on the Hub; check the name, "
            "or log in with `hf auth login` if it is private"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise SettingError(
            f"model: {repository} is not a folder, and the Hub cannot be reached to ask for it; "
            f"check the name and the connection, or give a folder that holds its {_CONFIG}"
        ) from error
    except errors.EntryNotFoundError:
        return None


def _fields(path: Path) -> dict[str, Any]:
    fields = json.loads(read_text(path).text, object_hook=partial(_with_checked_layers, path))
    if not isinstance(fields, dict):
        raise FileError(path, "it is not a JSON object; give a transformers model's config")
    return fields


def _with_checked_layers(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    for key, value in fields.items():
        if key.endswith(("layer", "layers")) and isinstance(value, int) and value > limits.LAYERS:
            raise FileError(path, f"{key} is {value}, past the limit of {limits.LAYERS} layers; correct the config")
    return fields
