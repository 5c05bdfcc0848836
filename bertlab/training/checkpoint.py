"""The files under `checkpoints/`: the state to resume from, the best weights so far, and stable states.

The best weights are named after their step and pruned only once a newer checkpoint is whole, so
whichever checkpoint survives a kill, the file that it calls best is still there.
"""

import io
import logging
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from bertlab.errors import RunError, UserError
from bertlab.models.lora import Lora
from bertlab.runs.checkpoints import (
    CHECKPOINT_FORMAT,
    LORA_CHECKPOINT_FORMAT,
    MODEL_PREFIX,
    best_weights_of,
    duplicate,
    read_checkpoint,
    write_checkpoint,
)
from bertlab.runs.checksums import damage_in_checkpoint
from bertlab.runs.folder import RunFolder
from bertlab.training.loggers import Loggers
from bertlab.training.module import Learner
from bertlab.training.runtime import sharding
from bertlab.training.schedule import Progress

log = logging.getLogger(__name__)


@dataclass
class CheckpointStore:
    """Every process calls these methods, since weights may be sharded, and only the first writes."""

    run: RunFolder
    learner: Learner
    inputs: Mapping[str, str]  # Hashes of what the run reads, which must not change under it.
    model_files: Mapping[str, str]  # The config and the tokenizer, so that a checkpoint is a model too.
    callbacks: Sequence[Any] = ()  # The user's own.
    kept_weights: Mapping[str, Tensor] = field(default_factory=dict)  # See `TrainingSetup`.
    lora: Lora | None = None
    saved: tuple[int, int | None] | None = None  # The step and validated step in the last checkpoint.
    warnings: list[str] = field(default_factory=list)  # For the results.
    _callback_states: Sequence[dict[str, Any]] = ()

    @property
    def best_step(self) -> int | None:
        progress = self.learner.progress
        return progress.best(self.learner.criterion.task.objective)["step"] if progress.validations else None

    def contents(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """What every checkpoint has, given the weights of the learner or of its model."""
        frozen = self._frozen
        contents = {
            "format": CHECKPOINT_FORMAT,
            "state_dict": {name: weight for name, weight in weights.items() if name not in frozen},
            "model_files": dict(self.model_files),
            "kept_weights": dict(self.kept_weights),
        }
        if lora := self.lora:
            about = {"scale": lora.scale, "base": lora.base, "base_digest": lora.base_digest}
            contents |= {"format": LORA_CHECKPOINT_FORMAT, "lora": about}
        return contents

    def save(self, best_step: int | None) -> None:
        learner, progress = self.learner, self.learner.progress
        if self.saved == (progress.step, progress.validated_step):
            return
        learner.settle()
        state = self.contents(learner.state_dict())
        state |= {
            "global_step": progress.step,
            "state_dict": self._require_finite(sharding.whole_state(state["state_dict"])),
            "optimizer": sharding.whole_state(learner.optimizer.state_dict()),
            "scaler": learner.scaler.state_dict(),
            "callbacks": [_callback_state(callback) for callback in self.callbacks],
            "progress": asdict(progress),
            "inputs": dict(self.inputs),
            "warnings": list(self.warnings),
        }

        def write() -> None:
            write_checkpoint(self.run.last_checkpoint, state)
            for file in self.run.best_checkpoints():
                if best_step is None or file != self.run.best_checkpoint(best_step):
                    file.unlink()

        learner.world.on_first(write)
        self.saved = progress.step, progress.validated_step

    def keep(self) -> None:
        """Save a checkpoint that later ones do not replace, with the best weights that it refers to."""
        step, best_step = self.learner.progress.step, self.best_step
        self.save(best_step)

        def keep_files() -> None:
            kept = self.run.stable_checkpoint(step)
            if best_step not in (None, step) and (best := self.run.best_checkpoint(best_step or 0)).is_file():
                duplicate(best, best_weights_of(kept))
            duplicate(self.run.last_checkpoint, kept)

        self.learner.world.on_first(keep_files)

    def restore(self, file: Path) -> None:
        learner = self.learner
        if damage := learner.world.on_first(lambda: damage_in_checkpoint(file)):
            raise UserError(
                f"The checkpoint {file} is damaged ({damage}). Put a copy in its place, or delete it to "
                "train from the first step."
            )
        state = read_checkpoint(file)
        if changed := [name for name, digest in self.inputs.items() if state["inputs"].get(name) != digest]:
            raise UserError(
                f"The {' and '.join(changed)} changed since {self.run.path} began, so continuing would "
                "make it a different run. Restore the files, or start a new run."
            )
        sharding.load_weights(learner, state["state_dict"], self._frozen)
        sharding.load_optimizer(learner.optimizer, state["optimizer"])
        if state["scaler"]:
            learner.scaler.load_state_dict(state["scaler"])
        self._callback_states = state["callbacks"]
        learner.progress = Progress(**state["progress"])
        self.saved = learner.progress.step, learner.progress.validated_step
        self.warnings = state["warnings"]

    def restore_callbacks(self) -> None:
        for callback, state in zip(self.callbacks, self._callback_states, strict=False):
            if state:
                callback.load_state_dict(state)

    def current_weights(self) -> dict[str, Tensor]:
        """The model's weights under transformers' names."""
        self.learner.settle()
        state = sharding.whole_state(self.learner.network.state_dict())
        return self._require_finite({name.removeprefix("model."): weight for name, weight in state.items()})

    def save_best(self) -> None:
        state = self.contents(self.current_weights())
        self.learner.world.on_first(
            lambda: write_checkpoint(self.run.best_checkpoint(self.learner.progress.step), state)
        )

    def weights_at(self, step: int) -> dict[str, Tensor]:
        if step == self.learner.progress.step:
            return self.current_weights()
        if fault := self._why_best_is_lost(step):
            raise RunError(f"{fault} Put a copy in its place, or resume without it to finish with the last.")
        stored = read_checkpoint(self.run.best_checkpoint(step))["state_dict"]
        return self.current_weights() | stored if self.lora else stored

    def recover_from_lost_best(self) -> None:
        """Only weights that still exist can be selected."""
        progress, step = self.learner.progress, self.best_step
        if (
            step is None
            or self.learner.settings.select != "best"
            or not (fault := self._why_best_is_lost(step))
        ):
            return
        if step == progress.step:
            self.save_best()
            return
        progress.validations.clear()
        self.saved = None
        self.warnings.append(f"{fault} The best are chosen from step {progress.step} on.")
        log.warning("%s", self.warnings[-1])

    @property
    def _frozen(self) -> set[str]:
        """The weights that the base model has, as the learner and as its model name them."""
        names = self.lora.frozen if self.lora else ()
        return {prefix + name for name in names for prefix in ("", MODEL_PREFIX)}

    def _why_best_is_lost(self, step: int) -> str | None:
        """None if the file is whole."""
        file = self.run.best_checkpoint(step)

        def fault() -> str | None:
            if not file.exists():
                return "missing"
            return "damaged" if damage_in_checkpoint(file) else None

        found = self.learner.world.on_first(fault)
        return found and f"The best weights, of step {step}, are lost: {file.name} is {found}."

    def _require_finite(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        # A finite gradient can still overflow a weight, given an absurd learning rate or 16-bit weights.
        for name, weight in weights.items():
            if weight.is_floating_point() and not weight.sum(dtype=torch.float64).isfinite():
                raise RunError(
                    f"{name} is not finite after step {self.learner.progress.step}, so it was not saved. "
                    "Try a lower lr."
                )
        return weights


class StableCheckpoints(pl.Callback):
    """Keeps the states from which a longer run or a decay can go on: above all, the last before the decay."""

    def __init__(self, store: CheckpointStore, loggers: Loggers) -> None:
        self._store, self._loggers, learner = store, loggers, store.learner
        self._is_stable = (
            learner.schedule.is_stable(learner.progress) and not learner.settings.distill.requested
        )

    def on_train_start(self, *_: Any) -> None:
        self.on_train_batch_end()  # A signal may have come first.

    def on_train_batch_end(self, *_: Any) -> None:
        learner = self._store.learner
        if not self._is_stable:
            return
        step, every = learner.progress.step, learner.settings.checkpoints.keep_every
        self._is_stable = learner.schedule.into_decay(learner.progress) < 0
        if step and (not self._is_stable or (every and step % every == 0)):
            self._loggers.save()
            self._store.keep()


def _callback_state(callback: Any) -> dict[str, Any]:
    """Checked now, because a checkpoint is read without running code."""
    state, stored = callback.state_dict(), io.BytesIO()
    try:
        torch.save(state, stored)
        torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        kind = type(callback).__name__
        raise UserError(
            f"{kind}.state_dict() may hold only tensors, numbers, text, lists and dicts."
        ) from error
    return state
