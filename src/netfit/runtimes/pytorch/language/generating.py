"""Generation as a job: transformers' own `generate`, really run or traced at a few of its steps."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from netfit.memory import Phase, Trace
from netfit.runtimes.pytorch.language.stretching import Step, Stretcher
from netfit.runtimes.pytorch.options import PyTorchSettings
from netfit.runtimes.pytorch.tracing.recorder import Recorder

_TO_SETTLE = 3
"""The prefill, a step that frees what the prefill left, and the first step that is like all the later ones."""
_MOST_TRACED = 6
"""A generation of up to this many tokens is traced whole."""

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def generate(model: Any, inputs: dict[str, Any], settings: PyTorchSettings, tokens: int = 0, **more: Any) -> Any:
    """Greedy or beam search for exactly `new_tokens`, or for `tokens`. Nothing is compiled."""
    options, tokens = settings.options, tokens or settings.options.new_tokens or 1
    if options.cache == "static":
        more |= {"cache_implementation": "static", "disable_compile": True}
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    with torch.autocast(settings.device.kind) if settings.precision == "amp" else contextlib.nullcontext():
        return model.generate(**inputs, **lengths, do_sample=False, num_beams=options.beams, use_cache=True, **more)


class _EnoughError(Exception):
    """Ends a generation whose further steps would show nothing new."""


def trace_generation(model: Any, inputs: dict[str, Any], settings: PyTorchSettings, recorder: Recorder) -> Trace:
    """The trace so far, and after it two whole generations."""
    events, tokens = recorder.trace.events, settings.options.new_tokens or 1

    def run(skipped: int, chosen: int) -> list[Sequence[Any]]:
        """The events up to each choice of a token, and last those of returning."""
        longer = _lengthened(model, inputs, skipped)
        marks = [len(events)]
        with contextlib.suppress(_EnoughError):
            watch = _marking(lambda: marks.append(len(events)), chosen if tokens > _MOST_TRACED else 0)
            generate(model, longer, settings, tokens - skipped, stopping_criteria=[watch])
        if len(marks) <= min(chosen, tokens):
            raise RuntimeError(f"its generate stops after {len(marks) - 1} tokens, or takes no stopping_criteria")
        gc.collect(0)
        recorder.layers.in_first_pass = False
        return [events[start:end] for start, end in pairwise([*marks, len(events)])]

    # Outside the model, `generate` reads values only to learn whether to stop, and it is told not to.
    recorder.assumptions.is_listed = lambda: bool(recorder.layers.running)
    loading = events[:]
    *first, returning = run(0, _TO_SETTLE)
    steps = []
    if tokens > _MOST_TRACED:
        steps.append(Step(_TO_SETTLE - 1, *first[-2:]))
        for numbers in _to_trace(model, inputs, tokens):
            skipped = numbers.start - (_TO_SETTLE - 1)
            pieces = run(skipped, numbers.stop - skipped)
            steps += [Step(number, *pieces[number - skipped - 1 : number - skipped + 1]) for number in numbers]
    stretcher = Stretcher(recorder.trace)
    stretcher.copy(loading)
    for phase in (Phase.FIRST_RUN, Phase.STEADY):
        stretcher.trace.begin(phase)
        for piece in first:
            stretcher.copy(piece, again=phase is Phase.STEADY)
        if steps:
            stretcher.decode(steps, fully=phase is Phase.FIRST_RUN)
        stretcher.finish(returning)
    return stretcher.trace


def _marking(mark: Callable[[], None], last: int) -> Callable[..., bool]:
    """A stopping criterion, which `generate` asks once for each token. It ends the run at call `last`."""
    calls = 0

    def ask(*_args: Any, **_kwargs: Any) -> bool:
        nonlocal calls
        calls += 1
        mark()
        if calls == last:
            raise _EnoughError
        return False

    return ask


def _to_trace(model: Any, inputs: dict[str, Any], tokens: int) -> list[range]:
    """The last step, and those on either side of the one that fills the sliding window."""
    text = model.config.get_text_config(decoder=True)
    window = getattr(text, "sliding_window", None) or getattr(text, "attention_chunk_size", None)
    prompt = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    last = range(tokens - 1, tokens)
    if not isinstance(window, int) or not _TO_SETTLE <= (filled := window - prompt) < tokens - 1:
        return [last]
    return [range(max(filled - 1, _TO_SETTLE), filled + 1), last]


def _lengthened(model: Any, inputs: dict[str, Any], tokens: int) -> dict[str, Any]:
    """The inputs as they would stand with some tokens already generated."""
    if not tokens:
        return inputs
    if model.config.is_encoder_decoder:
        given = inputs[model.main_input_name]
        start = model.generation_config.decoder_start_token_id or 0
        return {**inputs, "decoder_input_ids": torch.full((len(given), 1 + tokens), start, device=given.device)}
    grown = {name: inputs[name] for name in _PER_TOKEN if name in inputs}
    return inputs | {name: torch.cat([each, each[:, -1:].expand(-1, tokens)], 1) for name, each in grown.items()}
