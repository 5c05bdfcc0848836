"""A run that goes on to another length: in its own folder, or as a branch in a new one.

It continues from a checkpoint up to which its old and its new schedule have the same rates. All else follows
from the seed and the step, so it ends as if it had had the new length from the start.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from bertlab.config.migration import migrate_config
from bertlab.config.schema import validate
from bertlab.config.settings import LENGTH_KEYS, OPEN_SCHEDULES, ScheduleSettings, TrainSettings
from bertlab.errors import UserError
from bertlab.runs import atomic
from bertlab.runs.checkpoints import best_weights_of, by_step, duplicate, read_checkpoint
from bertlab.runs.folder import RunFolder, folder_at
from bertlab.training.loop import Training
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.training.schedule import Horizon, Progress, Schedule
from bertlab.training.setup import TrainingSetup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extension:
    source: RunFolder
    length: dict[str, Any]  # The source's own `LENGTH_KEYS`.
    is_branch: bool
    chosen: Path | None  # The checkpoint, if the user has named one.

    @classmethod
    def of(cls, settings: TrainSettings) -> Self | None:
        """None for a new run, and for one that is only resumed."""
        if not settings.resume:
            return None
        chosen = Path(settings.resume) if Path(settings.resume).match("stable-*.ckpt") else None
        source = RunFolder(chosen.parent.parent if chosen else Path(settings.resume))
        stored = migrate_config(source.read_config()) if source.exists() else None
        if not stored or stored["schedule"]["name"] not in OPEN_SCHEDULES:
            return None
        length = {key: stored[key] for key in LENGTH_KEYS}
        length["schedule"] = validate(ScheduleSettings, length["schedule"])
        is_branch = folder_at(settings.out or str(source.path)).resolve() != source.path.resolve()
        if chosen and not chosen.is_file():
            kept = ", ".join(file.name for file in by_step(chosen).values()) or "none"
            raise UserError(f"There is no {chosen}. The run's stable checkpoints are: {kept}.")
        is_changed = any(getattr(settings, key) != value for key, value in length.items())
        has_begun = source.last_checkpoint.is_file() or source.status() == "finished"
        if is_branch and not has_begun:
            raise UserError(f"{source.path} has no checkpoint yet, so nothing can branch off it.")
        if not (is_branch or chosen or (is_changed and has_begun)):
            return None
        return cls(source, length, is_branch, chosen)

    def claiming(self, settings: TrainSettings) -> TrainSettings:
        """A branch takes its folder as any new run does."""
        return settings.but(resume=None if self.is_branch else str(self.source.path))

    def training(self, setup: TrainingSetup, run: RunFolder, world: World, precision: Precision) -> Training:
        """No file changes until the checkpoint has proved to fit the settings and the data."""
        settings, rows = setup.settings.but(resume=str(run.path)), len(setup.rows)
        old = _schedule(settings.but(**self.length), rows)
        if settings.schedule.warmup == old.settings.warmup and isinstance(old.warmup, int):
            if old.warmup != _schedule(settings, rows).warmup:
                log.info("The warm-up stays as it was, so this run has schedule.warmup=%d.", old.warmup)
            settings = settings.but(schedule=settings.schedule.but(warmup=old.warmup))
        checkpoint = world.on_first(lambda: self._checkpoint(old, _schedule(settings, rows)))
        training = Training(replace(setup, settings=settings), run, world, precision, checkpoint)
        step, best_step = training.learner.progress.step, training.store.best_step

        def take_over() -> None:
            (self._copy_history if self.is_branch else _withdraw_end)(run, step)
            if checkpoint != run.last_checkpoint:
                if best_step is not None and (best := self._best_weights(checkpoint, best_step)).is_file():
                    duplicate(best, run.best_checkpoint(best_step))
                duplicate(checkpoint, run.last_checkpoint)

        world.on_first(take_over)
        return training

    def _checkpoint(self, old: Schedule, new: Schedule) -> Path:
        """The latest that both schedules lead to."""
        source = self.source
        if fault := new.why_no_extension_of(old):
            raise UserError(f"These settings would make {source.path} a different run: {fault}")
        # At the same step a kept one wins: the last may have a validation that only the run's end asked for.
        files = [*by_step(source.stable_checkpoint(0)).values(), *filter(None, [self.chosen])]
        may_be_running = self.is_branch and source.status() is None  # It could replace its last meanwhile.
        if source.last_checkpoint.is_file() and not may_be_running:
            files.insert(0, source.last_checkpoint)
        progress = {file: Progress(**read_checkpoint(file)["progress"]) for file in files}
        stable = [
            file for file in progress if file != source.last_checkpoint or old.is_stable(progress[file])
        ]
        stable.sort(key=lambda file: progress[file].step)
        if not stable:
            advice = (
                "Stop it first, or give it checkpoints.keep_every." if may_be_running else "Start a new run."
            )
            raise UserError(f"{source.path} has kept no checkpoint from before a decay. {advice}")
        offered = [self.chosen] if self.chosen else stable
        fitting = [
            one for one in offered if new.is_stable(progress[one]) and new.horizon.share(progress[one]) < 1
        ]
        if not fitting:
            raise UserError(_too_short(offered[0], progress[offered[0]].step, new))
        if not self.is_branch:
            branch = "To branch off instead, add out=FOLDER."
            if fitting[-1] != stable[-1]:
                step, latest = progress[fitting[-1]].step, progress[stable[-1]].step
                raise UserError(
                    f"That would take {source.path} back from step {latest:,} to {step:,}. {branch}"
                )
            if source.status() == "finished" and (end := progress.get(source.last_checkpoint)):
                if not old.horizon.is_reached(end):
                    raise UserError(f"{source.path} was stopped early, as a longer run would have been.")
                if new.horizon.is_reached(end):
                    raise UserError(f"{source.path} has finished, so it can only grow longer. {branch}")
        return fitting[-1]

    def _best_weights(self, checkpoint: Path, step: int) -> Path:
        is_last = checkpoint == self.source.last_checkpoint
        return self.source.best_checkpoint(step) if is_last else best_weights_of(checkpoint)

    def _copy_history(self, branch: RunFolder, step: int) -> None:
        """The loop cuts the curve off at `step`."""
        branch.clear(keep=[branch.config_file, branch.log_file])
        reached = [folder for at, folder in _series(self.source) if at <= step]
        _copy(self.source, [self.source.metrics_file, self.source.commits_file, *reached], branch.path)


def _schedule(settings: TrainSettings, rows: int) -> Schedule:
    return Schedule(settings.schedule, settings.lr, Horizon.of(settings, rows))


def _too_short(checkpoint: Path, step: int, new: Schedule) -> str:
    problem = f"{checkpoint} is at step {step:,}, where a run of {new.horizon} has"
    if not new.settings.decay:
        return f"{problem} ended. Make it longer."
    left = (new.horizon.steps or 0) - step
    advice = f", or decay from there with schedule.decay={left}" if left > 0 else ""
    return f"{problem} begun its decay. Make it longer{advice}."


def _withdraw_end(run: RunFolder, step: int) -> None:
    """Take away what came after `step`. A finished run's outcome is kept, as a run of its own."""
    later = [folder for at, folder in _series(run) if at > step]
    outcome = [run.results_file, run.model, run.adapter, run.predictions, *later]
    if run.status() == "finished":
        earlier = run.earlier(run.read_results()["steps"])
        with atomic.atomic_path(earlier.path) as folder:
            _copy(
                run,
                [run.config_file, run.metrics_file, run.history_file, run.out_of_fold_file, *outcome],
                folder,
            )
        log.info("The run as it had finished is now in %s", earlier.path)
    for path in outcome:
        atomic.remove(path)


def _series(run: RunFolder) -> list[tuple[int, Path]]:
    """Its snapshots and their finished probes, with their steps."""
    probes = [
        (step, results.parent)
        for step, folder in by_step(run.probe("", 0).path).items()
        for results in folder.glob(f"*/{run.results_file.name}")
    ]
    return [*by_step(run.snapshot(0)).items(), *probes]


def _copy(run: RunFolder, paths: list[Path], folder: Path) -> None:
    for path in filter(Path.exists, paths):
        duplicate(path, folder / path.relative_to(run.path))
