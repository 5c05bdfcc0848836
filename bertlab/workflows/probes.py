"""Brief fine-tunings of a pretraining run's snapshots, which show what its loss is worth on real tasks.

Each is a whole run within the run, on all of its processes. It reads the snapshot from disk, and the
pretraining's draws follow from the seed and the step, so neither can touch the other.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from bertlab.config.migration import migrate_config
from bertlab.config.roles import NOT_LEARNT, Role, keys_with
from bertlab.config.schema import differences, validate
from bertlab.config.secrets import without_secrets
from bertlab.config.settings import TrainSettings
from bertlab.errors import OutOfMemory, UserError
from bertlab.runs import atomic
from bertlab.runs.checkpoints import by_step
from bertlab.runs.folder import RunFolder, read_json
from bertlab.runs.scores import describe_metrics
from bertlab.training.checkpoint import CheckpointStore
from bertlab.training.loggers import Loggers
from bertlab.training.module import Diverged
from bertlab.training.runtime.world import World

log = logging.getLogger(__name__)


class Probes(pl.Callback):
    """Probes the starting weights, each snapshot and the last weights.

    Without `checkpoints.snapshot_every`, each validation takes a snapshot.
    """

    def __init__(
        self,
        store: CheckpointStore,
        loggers: Loggers,
        write_snapshot: Callable[[Path, Mapping[str, Tensor]], None],
        train: Callable[[TrainSettings, World], RunFolder],
    ) -> None:
        self._store, self._loggers, self._write_snapshot, self._train = store, loggers, write_snapshot, train
        self._run, self._learner, self._world = store.run, store.learner, store.learner.world
        configs = self._learner.settings.probe_configs
        self._tasks = {name: validate(TrainSettings, config) for name, config in configs.items()}
        self._probed_steps: set[int] = set()
        self._results: dict[str, dict[str, Any]] = {}

    def on_train_start(self, *_: Any) -> None:
        self._probe_snapshots()  # Those of a resumed run are only read again.
        self.on_train_batch_end()

    def on_train_batch_end(self, *_: Any) -> None:
        progress, every = self._learner.progress, self._learner.settings.checkpoints.snapshot_every
        if progress.step % every == 0 if every else progress.step in (0, progress.validated_step):
            self._probe_present()

    def finish(self) -> dict[str, Any]:
        """Returns what the run's results gain."""
        self._probe_present()
        return {"probes": self._results} if self._tasks else {}

    def _probe_present(self) -> None:
        step, every = self._learner.progress.step, self._learner.settings.checkpoints.snapshot_every
        if not self._tasks or step in self._probed_steps:
            return
        if not (every and step and step % every == 0):  # Else it has just been taken.
            weights = self._store.current_weights()
            self._world.on_first(lambda: self._write_snapshot(self._run.snapshot(step), weights))
        if step:  # The pretraining then loses nothing if the system kills a probe for its memory.
            self._loggers.save()
            self._store.save(self._store.best_step)
        self._probe_snapshots()

    def _probe_snapshots(self) -> None:
        if not self._tasks:
            return
        with self._learner.outside_time_budget():
            for step in self._world.on_first(self._steps_to_probe):
                for name in self._tasks:
                    self._record(name, step, self._probe(name, step))
                self._probed_steps.add(step)

    def _steps_to_probe(self) -> list[int]:
        """What a killed run left beyond its checkpoint is of weights that it may not reach again."""
        now = self._learner.progress.step
        for step, folder in by_step(self._run.probe("", 0).path).items():
            if step > now:
                atomic.remove(folder)
        return [
            step for step in by_step(self._run.snapshot(0)) if step <= now and step not in self._probed_steps
        ]

    def _probe(self, name: str, step: int) -> dict[str, Any] | None:
        """Its results, or None if it failed in a way that need not end the pretraining."""
        world, run, settings = self._world, self._run.probe(name, step), self._tasks[name]
        start = settings.model.but(pretrained=str(self._run.snapshot(step)))
        settings = settings.but(model=start, out=str(run.path), overwrite=True)
        if not world.on_first(lambda: _has_finished(run, settings)):
            try:
                with _apart(world):
                    self._train(settings, world)
            except UserError as error:
                error.args = (f"In the probe {name}: {error}",)
                raise
            except (Diverged, OutOfMemory) as error:
                if isinstance(error, OutOfMemory) and world.size > 1:  # The others wait for this process.
                    raise
                advice = "A probe's keys begin with `probing.`."
                self._store.warnings.append(f"The probe {name} of step {step} failed. {error} {advice}")
                log.warning("%s", self._store.warnings[-1])
                return None
        return world.on_first(lambda: _results_without_weights(run))

    def _record(self, name: str, step: int, results: Mapping[str, Any] | None) -> None:
        if results is None:
            return
        metric, score = results["objective_metric"], results["objective"]
        curve = {"metric": metric["name"], "maximize": metric["maximize"], "scores": []}
        self._results.setdefault(name, curve)["scores"].append({"step": step, "score": score})
        log.info("step %d, probe %s: %s", step, name, describe_metrics({metric["name"]: score}))
        self._loggers.log(step, {f"probe/{name}/{metric['name']}": score})
        self._loggers.save()


def _has_finished(run: RunFolder, settings: TrainSettings) -> bool:
    """With these settings, so that no curve joins the scores of two recipes."""
    if run.status() != "finished":
        return False
    before, now = (
        migrate_config(read_json(run.request_file)),
        without_secrets(settings.model_dump(mode="json")),
    )
    return not differences(before, now, keys_with(TrainSettings, NOT_LEARNT | Role.MODEL))


def _results_without_weights(run: RunFolder) -> dict[str, Any]:
    for weights in (run.checkpoints, run.model, run.adapter):
        atomic.remove(weights)
    return run.read_results()


@contextmanager
def _apart(world: World) -> Iterator[None]:
    """Without the probe's own messages, and with the generators kept for the user's callbacks."""
    logger = logging.getLogger("bertlab")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
            yield
    finally:
        logger.setLevel(level)
