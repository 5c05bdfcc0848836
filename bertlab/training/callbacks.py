"""What happens between updates. Every interval counts updates, and all state is in `Progress`."""

import logging
import math
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from tqdm import tqdm

from bertlab.data.sampler import Rows
from bertlab.runs.scores import describe_metrics
from bertlab.training.checkpoint import CheckpointStore
from bertlab.training.criterion import Scores
from bertlab.training.evaluation import SECONDS_BETWEEN_LINES, Evaluator
from bertlab.training.fast_paths import PLAIN
from bertlab.training.loggers import Loggers
from bertlab.training.module import Learner
from bertlab.training.parts import check_monitors

log = logging.getLogger(__name__)


def _publish(trainer: pl.Trainer, values: Mapping[str, float | None]) -> None:
    """Where Lightning's callbacks look. Its own `log` would write a second row, at a step of its own."""
    trainer.callback_metrics.update(
        {k: torch.tensor(math.nan if v is None else v) for k, v in values.items()}
    )


class Reporting(pl.Callback):
    """The training curve, and a progress bar or, without a terminal, a line now and then."""

    def __init__(self, learner: Learner, loggers: Loggers, rows_per_epoch: int) -> None:
        self._learner, self._loggers, self._rows_per_epoch = learner, loggers, rows_per_epoch
        self._bar: tqdm | None = None
        self._last_line = -float("inf")
        self._has_told_of_graphs = False

    def on_train_start(self, *_: Any) -> None:
        learner = self._learner
        if learner.settings.progress_bar and learner.world.is_first and sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(total=1.0, bar_format=layout, dynamic_ncols=True, leave=False)

    def on_train_batch_start(self, *_: Any) -> None:
        self._loggers.step = self._learner.progress.step + 1

    def on_train_epoch_start(self, *_: Any) -> None:
        self.on_train_batch_start()

    def on_train_batch_end(self, *_: Any) -> None:
        learner, progress = self._learner, self._learner.progress
        if learner.replayer and (failures := learner.replayer.failures) and not self._has_told_of_graphs:
            log.warning("A CUDA graph could not be recorded, so the run goes on without any: %s", failures[0])
            self._has_told_of_graphs = True
        is_due = progress.step % learner.settings.log_every == 0 or learner.is_done
        if is_due:
            learner.settle()
        if not progress.unlogged:
            return
        if self._bar is not None:
            self._bar.set_description_str(self._status(progress.unlogged[-1]["loss"][0]), refresh=False)
            self._bar.update(max(0.0, learner.horizon.share(progress) - 1e-9 - self._bar.n))
        if is_due:
            means = progress.unlogged_means()
            progress.unlogged.clear()
            self._log(means)

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _log(self, means: dict[str, float]) -> None:
        learner, progress = self._learner, self._learner.progress
        values = {
            **means,
            "lr": learner.learning_rate,
            "examples_per_second": progress.examples / progress.seconds,
            "tokens_per_second": progress.tokens / progress.seconds,
        }
        values |= learner.criterion.task.derived(values)
        row = {f"train/{name}": value for name, value in values.items()}
        _publish(learner.trainer, row)
        self._loggers.log(progress.step, {"epoch": progress.examples / self._rows_per_epoch, **row})
        if time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._loggers.save()
            shown = learner.settings.progress_bar and self._bar is None
            log.log(logging.INFO if shown else logging.DEBUG, self._status(means["loss"]))

    def _status(self, loss: float) -> str:
        progress, horizon = self._learner.progress, self._learner.horizon
        share = horizon.share(progress)
        left = tqdm.format_interval((progress.elapsed or progress.seconds) * (1 - share) / share)
        step = f"{progress.step}/{horizon.steps}" if horizon.steps else progress.step
        return (
            f"step {step}, epoch {progress.examples / self._rows_per_epoch:.2f}: loss {loss:.4f}, "
            f"{progress.examples / progress.seconds:.1f} examples/s, {left} left"
        )


class Validation(pl.Callback):
    """Scores the model at intervals, keeps the best weights, and stops when patience runs out."""

    def __init__(
        self,
        store: CheckpointStore,
        evaluator: Evaluator,
        split: str,
        rows: Rows,
        every: int,
        loggers: Loggers,
    ) -> None:
        self._store, self._learner, self._evaluator, self._loggers = store, store.learner, evaluator, loggers
        self._split, self._rows, self._every = split, rows, every
        self._objective = evaluator.task.objective
        self.scores_by_step: dict[int, Scores] = {}  # The best and the last, to spare scoring them again.

    @property
    def best_step(self) -> int | None:
        progress = self._learner.progress
        return progress.best(self._objective)["step"] if progress.validations else None

    @property
    def out_of_patience(self) -> bool:
        patience = self._learner.settings.patience
        return (
            patience is not None
            and self._learner.progress.validations_since_best(self._objective) >= patience
        )

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self.on_train_batch_end(trainer)  # A signal may have cut the last one short.

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        step = self._learner.progress.step
        if step and step % self._every == 0:
            self.run(trainer)
        self._learner.progress.was_stopped |= trainer.should_stop
        trainer.should_stop |= self.out_of_patience

    def on_train_epoch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.should_stop:
            self.run(trainer)

    def run(self, trainer: pl.Trainer | None = None) -> None:
        """With a `trainer`, the user's callbacks hear of it."""
        learner, progress = self._learner, self._learner.progress
        if progress.validated_step == progress.step:
            return
        learner.settle()
        self._tell(trainer, "on_validation_start", "on_validation_epoch_start")
        with PLAIN.applied([learner.network], self._evaluator.precision):
            scores = self._evaluator.score(learner.network, self._rows, self._split)
        progress.validations.append({"step": progress.step, "metrics": scores.metrics})
        self.scores_by_step[progress.step] = scores
        self.scores_by_step = {
            step: kept
            for step, kept in self.scores_by_step.items()
            if step in (progress.step, self.best_step)
        }
        log.info("step %d, %s: %s", progress.step, self._split, describe_metrics(scores.metrics))
        if self.best_step == progress.step and learner.settings.select == "best" and not learner.is_done:
            self._store.save_best()
        # Under fixed names too, for whoever follows a run without knowing its task.
        objective = scores.metrics[self._objective.name]
        merit = objective if objective is None or self._objective.maximize else -objective
        row = {f"{self._split}/{name}": value for name, value in scores.metrics.items()}
        row |= {"objective": objective, "merit": merit}
        self._loggers.log(progress.step, row)
        self._loggers.save()
        if trainer is not None:
            _publish(
                trainer, row | {f"train/{name}": mean for name, mean in progress.unlogged_means().items()}
            )
            check_monitors(self._store.callbacks, trainer.callback_metrics)
        self._tell(trainer, "on_validation_epoch_end", "on_validation_end")

    def _tell(self, trainer: pl.Trainer | None, *hooks: str) -> None:
        self._learner.is_validating = True
        for hook in hooks if trainer is not None else ():
            for callback in self._store.callbacks:
                getattr(callback, hook)(trainer, self._learner)
        self._learner.is_validating = False


class Saving(pl.Callback):
    """Checkpoints at intervals and on a timer."""

    def __init__(self, store: CheckpointStore, validation: Validation, loggers: Loggers) -> None:
        self._store, self._validation, self._loggers = store, validation, loggers
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, *_: Any) -> None:
        learner = self._store.learner
        settings, progress = learner.settings.checkpoints, learner.progress
        by_step = (
            progress.step % settings.every == 0
            if settings.every
            else progress.validated_step == progress.step
        )
        # The first process's clock decides for all.
        minutes = learner.world.firsts_number(time.monotonic() - self._saved_at) / 60
        if by_step or (settings.minutes is not None and minutes > settings.minutes):
            self.save()

    def setup(self, *_: Any, **__: Any) -> None:
        """After the other callbacks' own set-up, as Lightning does it."""
        self._store.restore_callbacks()

    def on_save_checkpoint(self, _trainer: Any, _learner: Any, checkpoint: dict[str, Any]) -> None:
        """What a `ModelCheckpoint` writes can then be given as `checkpoint=` too."""
        self._store.learner.settle()
        checkpoint.update(self._store.contents(checkpoint["state_dict"]))

    def save(self) -> None:
        self._loggers.save()
        self._store.save(self._validation.best_step)
        self._saved_at = time.monotonic()


class Snapshots(pl.Callback):
    """Keeps the model of every Nth update as a folder of its own."""

    def __init__(self, store: CheckpointStore, write: Callable[[Path, Mapping[str, Tensor]], None]) -> None:
        self._store, self._write = store, write

    def on_train_batch_end(self, *_: Any) -> None:
        learner = self._store.learner
        every, step = learner.settings.checkpoints.snapshot_every, learner.progress.step
        if every and step % every == 0:
            weights = self._store.current_weights()
            learner.world.on_first(lambda: self._write(self._store.run.snapshot(step), weights))


class Stopping(pl.Callback):
    """Ends the stream of updates at the horizon, or on a signal."""

    def on_train_start(self, _trainer: pl.Trainer, learner: Any) -> None:
        learner.world.stop_if_signalled()

    def on_train_batch_end(self, trainer: pl.Trainer, learner: Any, *_: Any) -> None:
        learner.charge_time_budget()  # Validation and saving count too.
        trainer.should_stop |= learner.is_done
        if learner.world.stop_signal is not None:
            learner.world.stop_if_signalled()
