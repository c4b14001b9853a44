"""Cuts short the loops of transformers and Lightning, through their own callbacks."""

from __future__ import annotations

import importlib
from typing import Any

from netfit.runtimes.pytorch.pretend.patches import Patches
from netfit.runtimes.pytorch.script.child.loops import Loops, LoopWatch

_EPOCHS = 2
"""The second shows training beside whatever the first one's validation has left."""


def cut_transformers(patches: Patches, loops: Loops, module: Any) -> None:
    """Given `transformers.trainer`."""

    class Cutter(module.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
            self.watch = LoopWatch(loops, loops.observer.site() or "Trainer", state.max_steps)
            self.watch.goes_on()
            self.site = self.watch.site
            self.steps_left: int | None = None
            loops.in_charge.add(self.site)

        def on_step_end(self, args: Any, _state: Any, control: Any, **_: Any) -> None:
            if self.steps_left is not None:
                self.steps_left -= 1
                control.should_training_stop |= not self.steps_left
            elif not self.watch.goes_on():
                self.watch.note_skipped(largest := loops.run_largest_next())
                self.steps_left = 2 if largest else 1  # Accelerate has fetched one batch ahead.
                control.should_evaluate |= args.eval_strategy != "no"
                control.should_save |= args.save_strategy != "no"

        def on_train_end(self, *_: Any, **__: Any) -> None:
            loops.in_charge.discard(self.site)

    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainer.remove_callback(Cutter)
        trainer.add_callback(Cutter())
        return original(trainer, *args, **kwargs)

    patches.wrap(module.Trainer, "train", train)
    patches.answer(module, {"get_reporting_integration_callbacks": lambda *_: []})
    patches.answer(module.Trainer, dict.fromkeys(("init_hf_repo", "push_to_hub", "_push_from_checkpoint"), _nothing))


def cut_generation(patches: Patches, loops: Loops, module: Any) -> None:
    """Given `transformers.generation.utils`. Every sequence is taken to run to its full length."""
    assumptions = loops.recorder.assumptions

    def criteria(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(model, *args, **kwargs)
        watch = LoopWatch(loops, f"{loops.observer.site()} (generate's)", None)
        window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None)

        def is_enough(tokens: Any, *_args: Any, **_kwargs: Any) -> bool:
            if not watch.rounds and found.max_length:
                watch.expect(found.max_length - tokens.shape[-1])
                if isinstance(window, int) and tokens.shape[-1] < window < found.max_length:
                    sentence = "The KV cache is taken to grow past its sliding window, so the figure is too high."
                    loops.observer.seen.skipped["window"] = sentence
            return not watch.goes_on_or_says_so()

        found.append(is_enough)
        return found

    def generate(original: Any, *args: Any, **kwargs: Any) -> Any:
        assumptions.note("Each sequence that is generated is taken to run to its greatest length.")
        before, assumptions.is_listed = assumptions.is_listed, lambda: bool(loops.recorder.layers.running)
        try:
            return original(*args, **kwargs)
        finally:
            assumptions.is_listed = before

    patches.wrap(module.GenerationMixin, "_get_stopping_criteria", criteria)
    patches.wrap(module.GenerationMixin, "generate", generate)


def cut_lightning(patches: Patches, loops: Loops, module: Any) -> None:
    """Given the `trainer.trainer` module of `lightning.pytorch` or of `pytorch_lightning`."""
    package = importlib.import_module(module.__name__.removesuffix(".trainer.trainer"))

    class Cutter(importlib.import_module(f"{package.__name__}.callbacks").Callback):  # type: ignore[misc]
        def on_train_start(self, trainer: Any, _model: Any) -> None:
            self.site, self.epochs = loops.observer.site() or "Trainer", 0
            loops.in_charge.add(self.site)

        def on_train_epoch_start(self, trainer: Any, _model: Any) -> None:
            batches = trainer.num_training_batches
            length = batches // trainer.accumulate_grad_batches if isinstance(batches, int) else None
            self.watch, self.step = LoopWatch(loops, self.site, length), trainer.global_step
            self.watch.goes_on()
            self.epochs += 1
            last = trainer.max_epochs
            if not loops.whole and (last is None or last < 0 or last > trainer.current_epoch + _EPOCHS):
                trainer.fit_loop.max_epochs, trainer.fit_loop.min_epochs = trainer.current_epoch + _EPOCHS, 0
                trainer.check_val_every_n_epoch = 1
                loops.observer.seen.skipped["epochs"] = f"Of the epochs at {self.site}, the first {_EPOCHS} were run."

        def on_train_batch_end(self, trainer: Any, _model: Any, _outputs: Any, _batch: Any, index: int) -> None:
            is_update, self.step = trainer.global_step != self.step, trainer.global_step
            if is_update and index + 3 < trainer.num_training_batches and not self.watch.goes_on():
                self.watch.note_skipped(loops.run_largest_next())
                trainer.fit_loop.max_batches = trainer.val_check_batch = index + 3

        def on_train_end(self, *_: Any) -> None:
            loops.in_charge.discard(self.site)

    def fit(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, Cutter)] + [Cutter()]
        return original(trainer, *args, **kwargs)

    patches.wrap(module.Trainer, "fit", fit)


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass
