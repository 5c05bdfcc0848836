"""The files under `checkpoints/`: the state to resume from, and the best weights so far.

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

import torch
from torch import Tensor

from bertlab.errors import RunError, UserError
from bertlab.models.io.stored import first_line
from bertlab.models.lora import Lora
from bertlab.runs import atomic
from bertlab.runs.checksums import damage_in_checkpoint
from bertlab.runs.folder import RunFolder
from bertlab.training.module import Learner
from bertlab.training.runtime import sharding
from bertlab.training.schedule import Progress

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT, LORA_CHECKPOINT_FORMAT = 1, 2  # The second has no frozen weights.
_MODEL_IN_LEARNER = "network.model."


@dataclass
class CheckpointStore:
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

    @property
    def _frozen(self) -> set[str]:
        """The weights that the base model has, as the learner and as its model name them."""
        names = self.lora.frozen if self.lora else ()
        return {prefix + name for name in names for prefix in ("", _MODEL_IN_LEARNER)}

    def save(self, best_step: int | None) -> None:
        learner, progress = self.learner, self.learner.progress
        if self.saved == (progress.step, progress.validated_step):
            return
        learner.settle()
        state = self.contents(learner.state_dict())
        state |= {
            "global_step": progress.step,
            "state_dict": self._checked(sharding.whole_state(state["state_dict"])),
            "optimizer": sharding.whole_state(learner.optimizer.state_dict()),
            "scaler": learner.scaler.state_dict(),
            "callbacks": [_state_of(callback) for callback in self.callbacks],
            "progress": asdict(progress),
            "inputs": dict(self.inputs),
            "warnings": list(self.warnings),
        }

        def write() -> None:
            _write(self.run.last_checkpoint, state)
            for file in self.run.best_checkpoints():
                if best_step is None or file != self.run.best_checkpoint(best_step):
                    file.unlink()

        learner.world.on_first(write)
        self.saved = progress.step, progress.validated_step

    def restore(self) -> None:
        file, learner = self.run.last_checkpoint, self.learner
        if damage := learner.world.on_first(lambda: damage_in_checkpoint(file)):
            raise UserError(
                f"The checkpoint {file} is damaged ({damage}). Put a copy in its place, or delete it to "
                "train from the first step."
            )
        state = _read(file)
        if changed := [name for name, digest in self.inputs.items() if state["inputs"].get(name) != digest]:
            raise UserError(
                f"The {' and '.join(changed)} changed since {self.run.path} began, so continuing would "
                "make it a different run. Restore the files, or start a new run."
            )
        sharding.load_weights(learner, state["state_dict"], self._frozen)
        sharding.load_optimizer(learner.optimizer, state["optimizer"])
        if state["scaler"]:
            learner.scaler.load_state_dict(state["scaler"])
        self._callback_states = state.get("callbacks", [])
        learner.progress = Progress(**state["progress"])
        self.saved = learner.progress.step, learner.progress.validated_step
        self.warnings = state.get("warnings", [])
        if learner.settings.select == "best" and learner.progress.validations:
            self._do_without_lost_best()

    def restore_callbacks(self) -> None:
        for callback, state in zip(self.callbacks, self._callback_states, strict=False):
            if state:
                callback.load_state_dict(state)

    def _do_without_lost_best(self) -> None:
        """Only weights that still exist can be selected."""
        progress = self.learner.progress
        step = progress.best(self.learner.criterion.task.objective)["step"]
        if not (fault := self._fault_in_best(step)):
            return
        if step == progress.step:
            self.save_best()
            return
        progress.validations.clear()
        self.saved = None
        self.warnings.append(f"{fault} The best are chosen from step {progress.step} on.")
        log.warning("%s", self.warnings[-1])

    def _fault_in_best(self, step: int) -> str | None:
        file = self.run.best_checkpoint(step)

        def fault() -> str | None:
            return damage_in_checkpoint(file) and "damaged" if file.exists() else "missing"

        found = self.learner.world.on_first(fault)
        return found and f"The best weights, of step {step}, are lost: {file.name} is {found}."

    def current_weights(self) -> dict[str, Tensor]:
        """The model's weights under transformers' names. Every process must call this."""
        self.learner.settle()
        state = sharding.whole_state(self.learner.network.state_dict())
        return self._checked({name.removeprefix("model."): weight for name, weight in state.items()})

    def save_best(self) -> None:
        state = self.contents(self.current_weights())
        self.learner.world.on_first(
            lambda: _write(self.run.best_checkpoint(self.learner.progress.step), state)
        )

    def weights_at(self, step: int) -> dict[str, Tensor]:
        if step == self.learner.progress.step:
            return self.current_weights()
        if fault := self._fault_in_best(step):
            raise RunError(f"{fault} Put a copy in its place, or resume without it to finish with the last.")
        stored = _read(self.run.best_checkpoint(step))["state_dict"]
        return self.current_weights() | stored if self.lora else stored

    def _checked(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        # A finite gradient can still overflow a weight, given an absurd learning rate or 16-bit weights.
        for name, weight in weights.items():
            if weight.is_floating_point() and not weight.sum(dtype=torch.float64).isfinite():
                raise RunError(
                    f"{name} is not finite after step {self.learner.progress.step}, so it was not saved. "
                    "Try a lower lr."
                )
        return weights


def _state_of(callback: Any) -> dict[str, Any]:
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


def _write(path: Path, state: Mapping[str, Any]) -> None:
    try:
        with atomic.atomic_path(path) as aside, aside.open("wb") as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ or error  # PyTorch hides the system's error behind one of its own.
        raise RunError(
            f"Cannot write {path}: {first_line(cause)}. The previous checkpoint is whole."
        ) from error


def _read(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot read the checkpoint {path}: {first_line(error)}") from error
    found = state.get("format") if isinstance(state, dict) else None
    if found not in (CHECKPOINT_FORMAT, LORA_CHECKPOINT_FORMAT):
        raise UserError(
            f"{path} has checkpoint format {found}, and this version reads up to {LORA_CHECKPOINT_FORMAT}."
        )
    return state
