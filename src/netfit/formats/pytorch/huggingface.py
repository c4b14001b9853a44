"""Transformers models, built from `config.json` alone with the head that it names. No remote code is run."""

from __future__ import annotations

import copy
import inspect
import json
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from netfit import limits
from netfit.errors import FileError, SettingError, require
from netfit.formats.pytorch.network import IMAGE_SIDE, TOKENS, Feed, Network, made_up, refusing
from netfit.shapes import Shape
from netfit.text import read_text

_AUDIO_SAMPLES = 160_000
"""Ten seconds at the 16 kHz that speech models take."""

_LAYER_DROPS = ("layerdrop", "encoder_layerdrop", "decoder_layerdrop")
"""They skip layers at random, and sooner or later a step skips none."""

_ONE_LABEL_HEADS = ("SequenceClassification", "ImageClassification", "AudioClassification", "VideoClassification")


class HuggingFace(Network):
    def __init__(self, source: str, name: str) -> None:
        super().__init__(source)
        transformers = require("transformers", "all", source)
        problem = (
            f"model: no usable config.json was found for {source}; give a hub name that this machine can reach, "
            "or a folder, whose architecture is part of transformers"
        )
        with refusing(problem):
            self.config = _read_config(transformers, os.path.expanduser(name))
            self.head = _head(transformers, self.config, source)
        if getattr(self.config, "quantization_config", None):
            self.warnings += (f"{source} is quantized, which is not modelled; its weights are counted at full size.",)
        if (named := self.config.architectures) and self.head.__name__ not in named:
            self.warnings += (f"transformers has no {named[0]}, so {source} is built as {self.head.__name__}.",)
        _fetch_nothing(self.config)

    def build(self, classes: int | None) -> nn.Module:
        config = copy.deepcopy(self.config)
        if classes is not None:
            config.num_labels = classes
        for name in _LAYER_DROPS:
            if hasattr(config, name):
                setattr(config, name, 0.0)
        module: nn.Module = self.head._from_config(config)
        return module

    def default_shape(self) -> Shape | None:
        config, main = self.config, self.head.main_input_name
        if main == "input_ids":
            return (min(TOKENS, self.longest_sequence() or TOKENS),)
        if main == "pixel_values":
            vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
            size = getattr(vision, "image_size", IMAGE_SIDE)
            return getattr(vision, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
        if main == "input_features" and hasattr(config, "num_mel_bins"):
            return config.num_mel_bins, 2 * config.max_source_positions
        return (_AUDIO_SAMPLES,) if main == "input_values" else None

    def longest_sequence(self) -> int | None:
        positions: int = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        return positions if positions > 0 and self.takes_tokens() else None

    def has_own_loss(self) -> bool:
        heads = (*_ONE_LABEL_HEADS, "TokenClassification", "QuestionAnswering")
        return self._predicts_text() or self.head.__name__.endswith(heads)

    def takes_tokens(self) -> bool:
        return bool(self.head.main_input_name == "input_ids")

    def feed(self, module: nn.Module, shape: Shape, dtype: torch.dtype, device: torch.device) -> Feed:
        """Sequences with no padding, and in training the labels from which the head works out its loss."""
        accepted = inspect.signature(module.forward).parameters
        if self.takes_tokens():
            inputs = {"input_ids": self._tokens(shape, device)}
            if "attention_mask" in accepted:
                inputs["attention_mask"] = torch.ones(shape, dtype=torch.long, device=device)
        else:
            inputs = {self.head.main_input_name: made_up(shape, dtype, device)}
        text = shape if self.takes_tokens() else (shape[0], TOKENS)
        if module.training:
            inputs |= self._labels(module, text, device)
        if "decoder_input_ids" in accepted and not ("labels" in inputs and self._predicts_text()):
            inputs["decoder_input_ids"] = self._tokens(text, device)
        return Feed((), inputs)

    def _tokens(self, shape: Shape, device: torch.device) -> Tensor:
        """An ordinary token, and the end token last: some heads look for it."""
        text = self.config.get_text_config()
        tokens = torch.full(shape, getattr(text, "vocab_size", 2) // 2, device=device)
        end = getattr(text, "eos_token_id", None)
        if isinstance(end, int) and end < getattr(text, "vocab_size", 0):
            tokens[..., -1].fill_(end)
        return tokens

    def _predicts_text(self) -> bool:
        endings = ("LM", "LMHeadModel", "ConditionalGeneration", "EncoderDecoderModel")
        return bool(self.head.__name__.endswith(endings))

    def _labels(self, module: Any, text: Shape, device: torch.device) -> dict[str, Tensor]:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.long, device=device)

        head = self.head.__name__
        if self._predicts_text():
            return {"labels": self._tokens(text, device)}
        if head.endswith("TokenClassification"):
            return {"labels": zeros(*text)}
        if head.endswith("QuestionAnswering"):
            return {"start_positions": zeros(text[0]), "end_positions": zeros(text[0])}
        if not head.endswith(_ONE_LABEL_HEADS):
            return {}
        classes, problem = module.config.num_labels, getattr(module.config, "problem_type", None)
        if classes == 1 or problem in ("regression", "multi_label_classification"):
            return {"labels": torch.zeros(text[0], classes, dtype=module.dtype, device=device)}
        return {"labels": zeros(text[0])}


def _read_config(transformers: Any, place: str) -> Any:
    """transformers reads plain UTF-8 alone, so it is given a copy saved that way."""
    path = Path(place if Path(place).is_file() else transformers.utils.cached_file(place, "config.json"))
    text = read_text(path).text
    json.loads(text, object_hook=partial(_check_layers, path))
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text, "utf-8", "replace")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _check_layers(path: Path, fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if key.endswith(("layer", "layers")) and isinstance(value, int) and value > limits.LAYERS:
            raise FileError(path, f"{key} is {value}, past the limit of {limits.LAYERS} layers; correct the config")


def _fetch_nothing(config: Any) -> None:
    """A config may name kernels or a backbone to download. The built-in kernels keep what those would."""
    for name in ("_attn_implementation", "_experts_implementation"):
        setattr(config, name, "eager" if getattr(config, name, None) == "eager" else None)
    if getattr(config, "use_pretrained_backbone", False):
        config.use_pretrained_backbone = False
    for name in config.sub_configs:
        if hasattr(inner := getattr(config, name, None), "sub_configs"):
            _fetch_nothing(inner)


def _head(transformers: Any, config: Any, source: str) -> Any:
    """The class that the config names, or without one the bare model of its type."""
    for name in config.architectures or ():
        # Old configs name heads such as T5WithLMHeadModel, which are gone.
        head = getattr(transformers, str(name), None)
        if isinstance(head, type) and issubclass(head, transformers.PreTrainedModel):
            return head
    mappings = [transformers.MODEL_MAPPING]
    if any("LM" in str(name) for name in config.architectures or ()):
        mappings[:0] = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    for mapping in mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    raise SettingError(f"model: transformers has no class for {source}; build it in a package.module:factory")
