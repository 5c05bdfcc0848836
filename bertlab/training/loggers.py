"""Where a run's numbers go: always `metrics.csv`, and one of Lightning's loggers on request."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pytorch_lightning.loggers import Logger, TensorBoardLogger
from torch import Tensor

from bertlab.config.schema import as_list, flatten
from bertlab.config.settings import LoggerSettings
from bertlab.errors import UserError
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.training.parts import build
from bertlab.training.wandb_logger import RunWandbLogger, logged_config

_LONGEST_TAG = 64  # W&B's limit.


class MetricsFile(Logger):
    """One row for each step. Lightning's CSVLogger would begin anew on resume, and split a step over rows."""

    name, version = "metrics", ""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._rows: dict[int, dict[str, Any]] = {}
        self._columns = {"step": None}
        self._unsaved: dict[int, None] | None = None  # New steps, or None if the file must be written whole.
        if file.is_file():
            whole_lines = file.read_text("utf-8").split("\n")[:-1]  # A kill may have cut the last one short.
            for row in csv.DictReader(whole_lines):
                self.log_metrics(row, int(row["step"]))

    def rewind(self, step: int) -> None:
        """Forget what a killed run logged after its last checkpoint."""
        self._rows = {logged: row for logged, row in self._rows.items() if logged <= step}
        self._unsaved = None

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = max(self._rows, default=0) if step is None else step
        if self._unsaved is not None:
            is_new = metrics.keys() <= self._columns.keys() and (
                step in self._unsaved or step not in self._rows
            )
            self._unsaved = self._unsaved | {step: None} if is_new else None
        self._columns |= dict.fromkeys(metrics)
        self._rows.setdefault(step, {"step": step}).update(metrics)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """They are in config.yaml."""

    def save(self) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self._columns), lineterminator="\n")
        if self._unsaved is None:
            writer.writeheader()
            writer.writerows(self._rows.values())
            atomic.write_text(self._file, text.getvalue())
        elif self._unsaved:
            writer.writerows(self._rows[step] for step in self._unsaved)
            with self._file.open("a", encoding="utf-8", newline="") as file:
                file.write(text.getvalue())
        self._unsaved = {}

    def finalize(self, status: str) -> None:
        with suppress(OSError):  # On a full disk, the error that ended the run is the one to show.
            self.save()


class Loggers(Logger):
    """A run's loggers as one, which is `trainer.logger`. In all processes but the first, it has none."""

    name, version = "metrics", ""

    def __init__(self, members: Sequence[Logger] = ()) -> None:
        self.members = list(members)
        self.step = 0  # The update that is being made, or else the last one.

    def __getattr__(self, name: str) -> Any:
        """What only a tracker has, such as `experiment` or `log_image`."""
        for logger in vars(self).get("members", ()):
            if not name.startswith("_") and hasattr(logger, name):
                return getattr(logger, name)
        raise AttributeError(f"None of this run's loggers has {name}.")

    @classmethod
    def open(
        cls,
        run: RunFolder,
        settings: LoggerSettings,
        config: Mapping[str, Any],
        command: str,
        own: Sequence[Logger] = (),
    ) -> Self:
        members: list[Logger] = [MetricsFile(run.metrics_file), *own]
        for logger in own:
            logger.log_hyperparams(_hyperparameters(config))
        name = None if own else settings.name
        if name == "wandb":
            members.append(RunWandbLogger(run, settings, config, command))
        elif name == "tensorboard":
            folder = Path(settings.dir) / run.path.name if settings.dir else run.path / "tensorboard"
            members.append(TensorBoardLogger(folder, name="", version="", default_hp_metric=False))
        return cls(members)

    def rewind(self, step: int) -> None:
        self.step = step
        for logger in self.members:
            if isinstance(logger, MetricsFile):
                logger.rewind(step)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        defined = {name: value for name, value in values.items() if value is not None}
        for logger in self.members:
            logger.log_metrics(dict(values) if isinstance(logger, MetricsFile) else defined, step)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """For callbacks. Lightning numbers an update by those before it, and bertlab counts from 1."""
        values = {
            name: one.item() if isinstance(one, Tensor) and one.numel() == 1 else one
            for name, one in metrics.items()
            if not (name == "epoch" and isinstance(one, int))  # Lightning's own would replace the fraction.
        }
        self.log(self.step if step is None or step == self.step - 1 else step, values)

    def log_hyperparams(self, *arguments: Any, **options: Any) -> None:
        for logger in self.members:
            logger.log_hyperparams(*arguments, **options)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        for logger in self.members:
            logger.after_save_checkpoint(checkpoint_callback)

    def save(self) -> None:
        for logger in self.members:
            logger.save()

    def close(self, results: Mapping[str, Any]) -> None:
        # Apart from the curve, as the best need not be the last.
        scores = flatten(results.get("metrics", {}))
        final = {f"final/{key.replace('.', '/', 1)}": one for key, one in scores.items() if one is not None}
        for logger in self.members:
            if isinstance(logger, RunWandbLogger):
                logger.close(results)
            elif not isinstance(logger, MetricsFile):
                logger.log_metrics(final, results["steps"])
            logger.finalize("success" if results["status"] == "finished" else "failed")


def checked_loggers(settings: LoggerSettings) -> list[Logger]:
    """Refuses what cannot work. Returns the user's own, made only once as some begin a run when made."""
    if settings.own_part:
        node = {key: value for key, value in settings if value is not None} | settings.own_part
        for logger in (own := as_list(build(node, "logger"))):
            if not isinstance(logger, Logger):
                raise UserError(
                    f"logger should be one of Lightning's loggers, not a {type(logger).__name__}."
                )
        return own
    if settings.name == "tensorboard" and find_spec("tensorboard") is None:
        raise UserError("logger=tensorboard needs its package: pip install tensorboard")
    if settings.name == "wandb":
        import wandb

        tags = as_list(settings.tags)
        if not all(isinstance(tag, str) and 0 < len(tag) <= _LONGEST_TAG for tag in tags):
            raise UserError(
                f"logger.tags should be a tag or a [list], of 1 to {_LONGEST_TAG} characters each."
            )
        try:  # What W&B refuses here, it refuses offline too, and the run would leave no record.
            wandb.Settings(project=settings.project, run_id=os.environ.get("WANDB_RUN_ID") or None)
        except wandb.errors.UsageError as error:
            raise UserError(
                f"W&B refuses logger.project or WANDB_RUN_ID. {error}. A team's name goes in logger.entity."
            ) from None
    return []


def _hyperparameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """A logger's own arguments may hold a password, and a user's labels need not suit it as names."""
    withheld = ("logger.", "task.aliases.", "task.class_weights.")
    return {key: value for key, value in logged_config(config).items() if not key.startswith(withheld)}
