"""Transformers models, built from `config.json` alone with the head that it names. No remote code is run."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netfit.errors import SettingError, require
from netfit.formats.pytorch import images
from netfit.formats.pytorch.hub import find_config
from netfit.formats.pytorch.network import IMAGE_SIDE, TOKENS, Feed, Network, made_up, refusing
from netfit.formats.pytorch.quantization import Quantization, read_quantization, working_dtype
from netfit.shapes import Shape

_AUDIO_SAMPLES = 160_000
"""Ten seconds at the 16 kHz that speech models take."""

_LAYER_DROPS = ("layerdrop", "encoder_layerdrop", "decoder_layerdrop")
"""They skip layers at random, and sooner or later a step skips none."""

_ONE_LABEL_HEADS = ("SequenceClassification", "ImageClassification", "AudioClassification", "VideoClassification")

_CLASSIFIERS = {"input_ids": "SEQUENCE", "pixel_values": "IMAGE", "input_values": "AUDIO", "input_features": "AUDIO"}
"""The kind of classifier for each kind of input."""

_WAYS_KEPT = 6


class Loading(NamedTuple):
    """What a program passes to `from_pretrained`, does next, and feeds the model. None is the model's own choice."""

    dtype: torch.dtype | None = None
    attention: str | None = None
    finish: Callable[[Any], None] | None = None
    """Changes the model that has been built. Equal ones must compare equal."""
    images: int = 0
    image_size: int = 0


class HuggingFace(Network):
    def __init__(self, source: str, name: str) -> None:
        super().__init__(source)
        self.transformers = require("transformers", "all", source)
        self.loading = Loading()
        self.quantization: Quantization | None = None
        """How the published weights are stored."""
        self._ways: dict[Loading, dict[int | None, nn.Module]] = {}
        self.image_tokens: dict[int, int] = {}
        """How many tokens stand for an image of each side, as far as that has been learned."""
        problem = (
            f"model: no usable config.json was found for {source}; give a hub name that this machine can reach, "
            "or a folder, whose architecture is part of transformers"
        )
        with refusing(problem):
            fields, self.adapter = find_config(name)
            self.config = _read_config(self.transformers, self._unquantized(fields), source)
            self.head = _head(self.transformers, self.config, source)
        repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
        self.place = repository, revision or None
        """What `from_pretrained` is given."""
        if (named := self.config.architectures) and self.head.__name__ not in named:
            self.warnings += (f"transformers has no {named[0]}, so {source} is built as {self.head.__name__}.",)
        if self.adapter:
            kind, base = self.adapter["peft_type"], self.adapter["base_model_name_or_path"]
            rest = "with its adapters" if kind == "LORA" else f"without them, since {kind} is not modelled"
            self.warnings += (f"{source} holds adapters for {base}; that model is estimated, {rest}.",)
        _fetch_nothing(self.config)

    def _unquantized(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Take the quantization out of a config, and give the config the type that the rest of the model has."""
        text = fields.get("text_config") or {}
        stored = fields.pop("quantization_config", None) or text.pop("quantization_config", None)
        dtype = next(filter(None, (each.get(key) for each in (fields, text) for key in ("dtype", "torch_dtype"))), None)
        if stored:
            self.quantization = read_quantization(stored)
            dtype = dtype or str(working_dtype(self.quantization)).removeprefix("torch.")
        if stored and not self.quantization:
            self.warnings += (
                f"{self.name} is quantized with {stored.get('quant_method')}, which is not modelled. Its weights are "
                f"counted in {dtype}, so it may need far less; --set quantize=nf4 or int8 gives a rough figure.",
            )
        return {**fields, "dtype": dtype, "torch_dtype": None}

    def loaded(self, loading: Loading) -> HuggingFace:
        """The same model, loaded another way. The latest ways keep their templates."""
        other, way = copy.copy(self), Loading(*loading[:3])
        other.loading = loading
        if way != Loading():
            other._templates = self._ways[way] = self._ways.pop(way, {})
        if len(self._ways) > _WAYS_KEPT:
            del self._ways[next(iter(self._ways))]
        return other

    def build(self, classes: int | None) -> nn.Module:
        config, head = copy.deepcopy(self.config), self.head
        if classes is not None:
            config.num_labels, head = classes, self._classifier()
        if "Classification" in head.__name__ and getattr(config.get_text_config(), "pad_token_id", 0) is None:
            config.get_text_config().pad_token_id = 0  # A decoder's classifier looks for the last token before it.
        for name in _LAYER_DROPS:
            if hasattr(config, name):
                setattr(config, name, 0.0)
        given = {"dtype": self.loading.dtype, "attn_implementation": self.loading.attention}
        module: nn.Module = head._from_config(config, **{name: value for name, value in given.items() if value})
        if self.loading.finish:
            self.loading.finish(module)
        return module

    def _classifier(self) -> Any:
        """The head for `num_classes`: the config's own if that has classes, and else the one for its kind of input."""
        if self.head.__name__.endswith(("Classification", "Segmentation", "Detection", "WithTeacher")):
            return self.head
        kind = _CLASSIFIERS.get(self.head.main_input_name)
        heads = getattr(self.transformers, f"MODEL_FOR_{kind}_CLASSIFICATION_MAPPING", {})
        if type(self.config) not in heads:
            raise SettingError(f"num_classes: transformers has no classifier for {self.name}; leave the option out")
        found = heads[type(self.config)]
        return found[0] if isinstance(found, tuple) else found

    def takes_images(self) -> bool:
        """Beside its tokens."""
        accepted = inspect.signature(self.head.forward).parameters
        has_tower = getattr(self.config, "vision_config", None) is not None
        return self.takes_tokens() and has_tower and "pixel_values" in accepted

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
        return _predicts_text(self.head) or self.head.__name__.endswith(heads)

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
        if self.loading.images:
            inputs |= self._images(module, inputs["input_ids"], dtype)
        if module.training:
            inputs |= self._labels(module, text, device)
        if "decoder_input_ids" in accepted and not ("labels" in inputs and _predicts_text(type(module))):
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

    def _images(self, module: nn.Module, tokens: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """Each sample's images come first, in place of some of its tokens."""
        count, side = self.loading.images, self.loading.image_size
        inputs = images.image_inputs(module, len(tokens), count, side, dtype, tokens.device)
        taken, kinds = self.image_tokens[side], torch.zeros_like(tokens)
        for start in range(0, count * (taken + 1), taken + 1):  # A token of text parts one image from the next.
            tokens[:, start : start + taken].fill_(self.config.image_token_id)
            kinds[:, start : start + taken].fill_(1)
        accepted = inspect.signature(module.forward).parameters
        return inputs | {name: kinds for name in ("token_type_ids", "mm_token_type_ids") if name in accepted}

    def _labels(self, module: Any, text: Shape, device: torch.device) -> dict[str, Tensor]:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.long, device=device)

        head = type(module).__name__
        if _predicts_text(type(module)):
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


def _predicts_text(head: type) -> bool:
    return head.__name__.endswith(("LM", "LMHeadModel", "ConditionalGeneration", "EncoderDecoderModel"))


def _read_config(transformers: Any, fields: dict[str, Any], source: str) -> Any:
    kind = fields.get("model_type")
    if fields.get("auto_map") and kind not in transformers.CONFIG_MAPPING:
        raise SettingError(
            f"model: {source} needs its own code, which netfit does not run for a config. If you trust that code, "
            "load the model with trust_remote_code=True in a function, and give it as package.module:function"
        )
    if isinstance(kind, str) and kind not in transformers.CONFIG_MAPPING:
        raise SettingError(
            f"model: {source} is of the type {kind!r:.60}, which transformers {transformers.__version__} does not "
            "know; check its config.json, or upgrade transformers"
        )
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields), "utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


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
