"""A user's own callbacks, optimizer, logger, profiler and plugins, by `_target_` or as objects."""

import pkgutil
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning import callbacks, plugins

from bertlab.config.schema import Supplied
from bertlab.config.secrets import WITHHELD, masked
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError, did_you_mean
from bertlab.runs.trust import OBJECT, TARGET

# Lightning's parts that would undo a guarantee or never be called, and what to use instead.
_REFUSED: dict[type, str] = {
    callbacks.GradientAccumulationScheduler: "batch_size and micro_batch_size",
    callbacks.BatchSizeFinder: "micro_batch_size=auto",
    callbacks.LearningRateFinder: "a sweep over lr",
    callbacks.BaseFinetuning: "freeze_layers or optim.layer_decay",
    callbacks.StochasticWeightAveraging: "checkpoints.snapshot_every, and average the snapshots",
    callbacks.WeightAveraging: "checkpoints.snapshot_every, and average the snapshots",
    callbacks.ModelPruning: "it on the finished model",
    callbacks.BasePredictionWriter: "the run's predictions/ folder",
    callbacks.ProgressBar: "progress_bar",
    plugins.Precision: "precision",
    plugins.ClusterEnvironment: "torchrun or srun",
    plugins.LayerSync: "one process, or larger passes",
}
_HOOKS_NEVER_CALLED = ("on_validation_batch_start", "on_validation_batch_end", "on_load_checkpoint")


def build(node: Any, key: str) -> Any:
    """`node`, with each part in it made from its other keys. `_partial_: true` leaves one uncalled."""
    if isinstance(node, list):
        return [build(one, key) for one in node]
    if isinstance(node, str) and WITHHELD in node:
        raise UserError(f"{key} holds a secret, so it was not stored. Give it again, as {key}=...")
    if not isinstance(node, Mapping):
        return node
    if OBJECT in node:
        if not isinstance(node[OBJECT], Supplied):
            raise UserError(f"{key} was the Python object {node[OBJECT]}. Give it to bertlab.train again.")
        return _allowed(node[OBJECT].value, key)
    arguments = {name: build(value, f"{key}.{name}") for name, value in node.items() if name != TARGET}
    if TARGET not in node:
        return arguments
    try:
        make = _allowed(pkgutil.resolve_name(node[TARGET]), key)
        return (
            partial(make, **arguments)
            if arguments.pop("_partial_", False)
            else _allowed(make(**arguments), key)
        )
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot make {key} from {node[TARGET]}: {masked(str(error))}") from None


def has_own_callbacks(settings: TrainSettings) -> bool:
    return bool(settings.callbacks or settings.trainer.get("callbacks"))


def own_callbacks(nodes: Mapping[str, Any]) -> list[pl.Callback]:
    found = {key: build(node, key) for key, node in nodes.items() if node is not None}
    for key, callback in found.items():
        if not isinstance(callback, pl.Callback):
            raise UserError(
                f"{key} should be a pytorch_lightning.Callback, or name one under {key}._target_."
            )
        for hook in _HOOKS_NEVER_CALLED:
            method = getattr(callback, hook)
            if not method.__module__.startswith("pytorch_lightning."):
                raise UserError(
                    f"{type(callback).__name__}.{hook} would never be called. Read metrics from "
                    "trainer.callback_metrics in on_validation_end, and keep state in "
                    "state_dict and load_state_dict."
                )
    return list(found.values())


def check_monitors(own: Sequence[pl.Callback], metrics: Collection[str]) -> None:
    """A `ModelCheckpoint` would never save. The user's own code, though, may log the metric later."""
    if all(type(callback).__module__.startswith("pytorch_lightning.") for callback in own):
        for callback in own:
            name = getattr(callback, "monitor", None)
            if name not in (None, "step", "epoch", *metrics) and getattr(callback, "strict", True):
                hint = did_you_mean(str(name), metrics)
                raise UserError(f"{type(callback).__name__} monitors {name}, which is no metric. {hint}")


def _allowed(part: Any, key: str) -> Any:
    kind = part if isinstance(part, type) else type(part)
    for refused, advice in _REFUSED.items():
        if issubclass(kind, refused):
            raise UserError(
                f"{key}: Lightning's {kind.__name__} cannot work with bertlab's loop. Use {advice}."
            )
    return part
