"""ONNX Runtime, with its CPU and CUDA providers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from netfit.errors import SettingError, suggestion
from netfit.formats import Model
from netfit.formats.onnx.shapes import ANY
from netfit.runtimes import Knob, RealRun, Replay, Runtime, Scale, serving
from netfit.runtimes.onnx_source import PRECISIONS, Frozen, Source
from netfit.runtimes.ort import knobs, tiling
from netfit.runtimes.ort.findings import Findings
from netfit.runtimes.ort.loading import Form
from netfit.runtimes.ort.options import OrtOptions, OrtSettings, session_lines
from netfit.runtimes.ort.pressure import is_pressed, least_needed
from netfit.runtimes.ort.process import best_case_hole_reuse
from netfit.runtimes.ort.session import SessionReplay, input_sequence
from netfit.units import format_shape, format_size, format_value

# The model's own error, from the cases that set its constants. Where malloc serves every tensor, chance counts more.
_TOLERANCE, _TOLERANCE_WITHOUT_ARENA = (0.14, 0.14), (0.3, 0.4)
_TOLERANCE_ON_GPU = (0.25, 0.25)
"""A judgement, not a measurement: the CPU's error, and more for the fusions and kernels that only a GPU has."""
_RUN_TO_RUN = 0.1  # Sizes that depend on the data may change with each run, as a Piper voice's do by this much.
_BEST_CASE_TOLERANCE = 0.04
_WARMED_UP = 0.25
"""The share of a further request's memory that is not needed if one request has run alone first, so that the others
start on the pattern, or if they are out of step. Measured up to 0.31, of which the tolerance covers the rest."""
_AVOIDABLE_HOLES = 0.75  # Without an arena, a transformer's equal tensors left a third of the holes that are replayed.
_ONE_RUN = "Sizes that depend on the data are those of one real run on these inputs; other inputs may need more."
_MOST_NAMED = 5


class OnnxRuntime(Runtime[Any, OrtOptions]):
    name = "onnxruntime"
    formats = ("onnx", "darknet", "caffe", "cntk", "leela-zero")
    devices = ("cpu", "cuda")
    modes = ("infer",)
    precisions = tuple(PRECISIONS)
    options = OrtOptions
    runs_for_real = True
    search_replays = 400
    full_size_knobs = (tiling.NAME,)
    full_size_runtimes = ("netfit",)

    def resolve(self, model: Model[Any], settings: OrtSettings) -> OrtSettings:
        options = settings.options
        if settings.device.is_gpu:
            settings = settings.changed({"cudnn_conv_algo_search": options.cudnn_conv_algo_search or "EXHAUSTIVE"})
        elif name := next(iter(options.cuda), None):
            raise SettingError(f"{name}: only the CUDA provider has it; add --device cuda, or leave it out")
        if options.input_files:
            from netfit.runtimes.ort.real_inputs import with_file_shapes

            settings = with_file_shapes(model, settings)
        source, inputs = input_sequence(model, settings)[0]
        precision = settings.precision or source.precision
        if precision == "bf16" != source.precision:
            raise SettingError("precision: ONNX Runtime has few bf16 kernels; use fp16 or fp32")
        _check_bounds(source, options.bound or {})
        spec = settings.input
        if spec is None and len(inputs) == 1 and len(inputs[0][1]) > 1 and not source.converted:
            spec = inputs[0][1][1:] if all(inputs[0][1]) and _batch_leads(source) else None
        return replace(settings, batch=source.inputs.batch(dict(inputs)), input=spec, precision=precision)

    def replay(self, model: Model[Any], settings: OrtSettings) -> Replay:
        observed = _observed(model, settings)
        model = tiling.tiled_model(model, settings)
        session = SessionReplay(model, settings, observed)
        gpu, arena, first = settings.device.is_gpu, session.arena, session.programs[0]
        figures: dict[str, Any] = {"nodes_after_optimization": len(first.plan.steps)}
        if arena:
            figures |= {"arena_total_allocated_bytes": arena.reserved, "arena_extensions": len(arena.regions)}
        modelled = ["graph optimisation, buffer reuse and the arena"]
        if session.source.converted:
            modelled += ["a session on the file that `netfit export` writes"]
        if len(session.lanes) > 1:
            modelled += ["requests that start together"]
        if gpu:
            modelled += ["the CUDA provider, from its source alone: unmeasured", "the context and cuDNN's workspace"]
        else:
            vectors = "AVX-512" if session.block == 16 else "AVX2"
            modelled += [f"what malloc keeps, as on Linux with glibc and an x86 processor with {vectors}"]
        one = Replay(
            session.trace,
            session.source.layers(first.resolved, settings.batch or 1),
            session.source.parameters,
            figures,
            exact=["the sizes of weights and tensors"],
            modelled=modelled,
            unknown=list(_unknown(session)),
            warnings=["the model of ONNX Runtime's CUDA provider has not been checked on a GPU"] * gpu,
            tolerance=_TOLERANCE_ON_GPU if gpu else _tolerance_on_cpu(session),
            least=partial(least_needed, session) if is_pressed(session) else None,
            caveats=lambda _: [_ONE_RUN] * bool(session.observed),
            explain=lambda timeline: Findings(model, session, timeline),
        )
        return serving.with_workers(one, settings.options.workers or 1, {Form.MAPPED})

    def knobs(self, model: Model[Any], settings: OrtSettings) -> Sequence[Knob]:
        return [*knobs.knobs(model, settings), *tiling.knobs(model, settings)]

    def scales(self, model: Model[Any], settings: OrtSettings) -> Sequence[Scale]:
        return knobs.scales(model, settings)

    def instructions(self, model: Model[Any], before: OrtSettings, after: OrtSettings) -> Sequence[str]:
        source, inputs = input_sequence(model, after)[0]
        path, notes = str(model.path), []
        if source.converted:
            sized = after.input is not None and not isinstance(after.input, Mapping)
            path, size = "model.onnx", f" --input {format_value(after.input or ())}" if sized else ""
            notes.append(f"# netfit export MODEL{size} -o {path}")
        if after.options.tiling:
            path = tiling.FILE
            notes.append(f"# Write the tiled model: this command with --write {path}")
        if after.precision != source.precision:
            notes.append(
                f"# Convert the model to {after.precision} first; onnxruntime.transformers.float16 makes fp16."
            )
        feeds = [f"# Feed {name!r} as {format_shape(shape)}." for name, shape in inputs]
        return [*notes, *serving.instructions(before, after), *session_lines(after, path), *feeds]

    def remarks(self, model: Model[Any], settings: OrtSettings, *, fits: bool) -> Sequence[str]:
        return list(tiling.remarks(model, settings, fits=fits))

    def write(self, model: Model[Any], settings: OrtSettings, target: Path, *, force: bool) -> list[Path]:
        return tiling.write(model, settings, target, force=force)

    def real_run(self, model: Model[Any], settings: OrtSettings) -> RealRun:
        from netfit.runtimes.ort.real import OrtRun

        return OrtRun(model, settings)


def _observed(model: Model[Any], settings: OrtSettings) -> Frozen:
    if not settings.options.input_files:
        return ()
    from netfit.runtimes.ort.real_inputs import observed_shapes

    return observed_shapes(model, settings)


def _tolerance_on_cpu(session: SessionReplay) -> tuple[float, float]:
    """The range reaches down to what loading, and runs without an arena, need if they can reuse their holes."""
    below, above = _TOLERANCE if session.arena else _TOLERANCE_WITHOUT_ARENA
    if session.observed:
        below, above = below + _RUN_TO_RUN, above + _RUN_TO_RUN
    saving = best_case_hole_reuse(session.programs[0].loading, session.options.malloc)
    resident, live = session.run_growth
    holes = 0 if session.arena else max(resident - live, 0)
    saving += int(_AVOIDABLE_HOLES * holes + _WARMED_UP * (resident - holes) * (1 - 1 / sum(session.lanes)))
    return max(below, saving / session.host_growth + _BEST_CASE_TOLERANCE), above


def _batch_leads(source: Source) -> bool:
    dims = next(iter(source.inputs.declared.values())) or ()
    return not any(dim in source.inputs.batch_names for dim in dims[1:])


def _check_bounds(source: Source, bounds: Mapping[str, Any]) -> None:
    if bounds.keys() - {ANY}:
        names = {str(value.name) for node in source.nodes for value in node.outputs}
        for name in sorted(bounds.keys() - names - {ANY}):
            raise SettingError(f"bound: no node makes a tensor called {name!r}. {suggestion(name, sorted(names))}")


def _unknown(session: SessionReplay) -> Iterator[str]:
    unknown = list(
        {each.value.name: each for program in session.programs for each in program.resolved.unknown}.values()
    )
    for each in unknown[:_MOST_NAMED]:
        sentence, form = str(each), "SHAPE" if each.shape is None else "N"
        yield f"{sentence[0].upper()}{sentence[1:]}; give an upper bound with --set bound={each.value.name}:{form}."
    if len(unknown) > _MOST_NAMED:
        yield f"{len(unknown) - _MOST_NAMED} more sizes are open; --set bound=N bounds each axis that is open."
    if unknown and not session.options.input_files:
        yield "Real inputs settle such sizes too: give their files after the model, as for `netfit run`."
    if session.arena and session.exhausted:
        yield (
            f"The arena needs {format_size(session.arena.reserved)}, which is over gpu_mem_limit, so ONNX Runtime "
            "would stop with an allocation error; raise the limit."
        )
