"""The one training loop: Lightning runs whole updates from the current step to the last.

Lightning keeps no state across a restart. Data order, schedule, dropout and intervals are all functions of
`Progress`, so there is no position that a resume could get wrong.
"""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.utils.data import DataLoader

from bertlab.config.schema import as_list
from bertlab.config.settings import OPEN_SCHEDULES
from bertlab.data.sampler import Batching, MicroBatcher, RowRange, Updates
from bertlab.errors import Interrupted, UserError
from bertlab.models.network import PlainNetwork
from bertlab.runs.folder import RunFolder
from bertlab.training.callbacks import Reporting, Saving, Snapshots, Stopping, Validation
from bertlab.training.checkpoint import CheckpointStore, StableCheckpoints
from bertlab.training.evaluation import Evaluator
from bertlab.training.fast_paths import FastPaths
from bertlab.training.loggers import Loggers
from bertlab.training.module import Learner
from bertlab.training.parts import build, own_callbacks
from bertlab.training.runtime.memory import find_micro_batch_size
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.process import leave_signals_to_parent
from bertlab.training.runtime.world import World
from bertlab.training.schedule import Horizon
from bertlab.training.setup import TrainingSetup

log = logging.getLogger(__name__)

_ROWS_SEARCHED_FOR_LONGEST = 200_000
_ROWS_CHECKED = 8


@dataclass(frozen=True)
class _RestOfEpoch:
    """A sampler that goes on from wherever the run stands when Lightning begins an epoch."""

    batching: Batching
    learner: Learner

    def __iter__(self) -> Iterator[RowRange]:
        for row_range in replace(self.batching, first_row=self.learner.progress.examples):
            yield row_range
            if row_range.stop == len(self.batching.rows):
                return


class Training:
    """Building one checks the settings and restores a checkpoint; `fit` does the work."""

    def __init__(
        self,
        setup: TrainingSetup,
        run: RunFolder,
        world: World,
        precision: Precision,
        checkpoint: Path | None = None,
    ) -> None:
        """`checkpoint` is where a resumed run goes on from, if that is not its last."""
        settings = setup.settings.with_students_schedule()
        if settings.checkpoints.keep_every and settings.schedule.name not in OPEN_SCHEDULES:
            raise UserError(
                f"checkpoints.keep_every needs a stable rate, which schedule={settings.schedule.name} "
                "lacks. Use schedule=wsd, or checkpoints.snapshot_every to keep only the weights."
            )
        self.setup, self.settings, self.world = setup, settings, world
        if settings.gradient_checkpointing:
            setup.network.enable_gradient_checkpointing()
        self.networks = [setup.network, *setup.criterion.networks]
        if settings.compile:
            for network in self.networks:
                network.enable_compilation()
        self.batching = Batching(setup.rows, settings.seed, settings.batch_size, settings.batch_tokens)
        horizon = Horizon.of(settings, len(setup.rows))
        updates = (
            horizon.steps
            or (horizon.examples or math.inf) / len(setup.rows) * self.batching.updates_per_epoch
        )
        fast_paths = FastPaths.choose(settings, self.networks, precision, world.size, updates)
        self.learner = Learner(setup.network, setup.criterion, settings, horizon, world, precision)
        # Before a checkpoint is restored, so that a resumed run checks the same weights and decides alike.
        self.fast_paths = fast_paths.checked(self.learner, self._batch_to_check)
        with replace(self.fast_paths, cuda_graphs=False).applied(self.networks, precision):
            self.micro_batch_size = self._choose_micro_batch_size()
        self.evaluator = Evaluator(
            setup.criterion.task, world, precision.exact, self.micro_batch_size, settings.progress_bar
        )
        self._trainer_options = {key: build(node, f"trainer.{key}") for key, node in settings.trainer.items()}
        self._callbacks = self._own_callbacks(run)
        self.store = CheckpointStore(
            run,
            self.learner,
            setup.digests,
            setup.model_files(),
            self._callbacks,
            setup.kept_weights,
            setup.lora,
        )
        self._build_trainer(Loggers(), [])  # Lightning checks trainer.* before anything is written.
        if checkpoint or (settings.resume and run.last_checkpoint.is_file()):
            self.store.restore(checkpoint or run.last_checkpoint)
            log.info("Resuming after step %d.", self.learner.progress.step)
            self.fast_paths = self.fast_paths.as_before(settings, self.learner.progress.fast_paths)
        self.learner.progress.fast_paths = [name for name, is_on in asdict(self.fast_paths).items() if is_on]

    def fit(
        self,
        loggers: Loggers,
        write_model: Callable[[Path, Mapping[str, Tensor]], None],
        *after_saving: pl.Callback,
    ) -> Validation:
        """Train to the last step, or until patience runs out."""
        setup, learner = self.setup, self.learner
        every = self.settings.validate_every or 1.0
        every = every if isinstance(every, int) else max(1, round(every * self.batching.updates_per_epoch))
        validation = Validation(
            self.store, self.evaluator, setup.scored[0].name, setup.scored[0].rows, every, loggers
        )
        saving = Saving(self.store, validation, loggers)
        keeping = StableCheckpoints(self.store, loggers)
        if learner.schedule.never_reaches_peak:
            log.warning(
                "This run is too short to reach its lr. Lower schedule.warmup, unless it is to go on."
            )
        self.store.recover_from_lost_best()
        loggers.rewind(learner.progress.step)
        try:
            self.world.stop_if_signalled()
            if not (learner.is_done or validation.out_of_patience):
                snapshots = Snapshots(self.store, write_model)
                self.make_updates(loggers, snapshots, validation, saving, keeping, *after_saving)
            if validation.out_of_patience:
                log.info("Stopping early: no better score in %d validations.", self.settings.patience)
            validation.run()
        except Interrupted:
            saving.save()
            raise
        saving.save()
        return validation

    def make_updates(self, loggers: Loggers, *between_updates: pl.Callback) -> None:
        """Up to the horizon, unless a callback stops it sooner."""
        callbacks = [
            Reporting(self.learner, loggers, len(self.setup.rows)),
            *self._callbacks,
            *between_updates,
            Stopping(),
        ]
        with self.fast_paths.applied(self.networks, self.learner.number_format), warnings.catch_warnings():
            # Lightning's notes on its own code and on bertlab's loader, where a user can change nothing.
            warnings.filterwarnings("ignore", ".*(LeafSpec|does not have many workers)")
            self._build_trainer(loggers, callbacks).fit(self.learner, self._loader())
        self.learner.to(self.world.device)  # Lightning ends by moving it to the host.
        if isinstance(self.settings.trainer.get("profiler"), str):  # An object may have a file of its own.
            log.info("The profiler's report is in %s", self.store.run.log_file)

    def _loader(self) -> DataLoader:
        settings, world = self.settings, self.world
        micro_batcher = MicroBatcher(world.rank, world.size, self.micro_batch_size)
        planners = [planner for network in self.networks for planner in network.planners]
        updates: Any = Updates(self.setup.rows, settings.seed, micro_batcher, planners)
        return DataLoader(
            updates,
            batch_size=None,
            sampler=_RestOfEpoch(self.batching, self.learner),
            persistent_workers=settings.data.workers > 0,
            num_workers=settings.data.workers,
            worker_init_fn=leave_signals_to_parent,
        )

    def _batch_to_check(self) -> Any:
        """Half a pass at most, as the check also runs in 32 bits."""
        size = self.settings.micro_batch_size
        most = 4 if size == "auto" else size or self.settings.batch_size // self.world.size
        rows = self.setup.rows.draw(self.settings.seed, 0, 0, max(1, min(_ROWS_CHECKED, most // 2)))
        return rows.collate(np.arange(len(rows))).to(self.world.device)

    def _choose_micro_batch_size(self) -> int:
        settings = self.settings
        most = math.ceil(settings.batch_size / self.world.size)
        if settings.micro_batch_size != "auto":
            return min(settings.micro_batch_size or most, most)
        if settings.strategy == "fsdp":
            raise UserError("micro_batch_size=auto cannot measure a sharded model. Give a number.")
        rows = self.setup.rows.draw(settings.seed, 0, 0, _ROWS_SEARCHED_FOR_LONGEST)
        longest_first = np.argsort(-rows.lengths)

        def loss_of_longest(count: int) -> Tensor:
            batch = rows.collate(longest_first[:count]).to(self.world.device)
            return torch.stack(list(self.learner(batch).values())).sum()

        statistics = {name: buffer.clone() for name, buffer in self.learner.named_buffers()}
        size = min(self.world.exchange(find_micro_batch_size(self.learner, loss_of_longest, most)))
        self.learner.load_state_dict(statistics, strict=False)  # The trials are not part of the run.
        log.info("micro_batch_size=auto chose %d.", size)
        return size

    def _own_callbacks(self, run: RunFolder) -> list[pl.Callback]:
        nodes = {f"callbacks.{name}": node for name, node in self.settings.callbacks.items()}
        listed = as_list(self._trainer_options.pop("callbacks", None))
        callbacks = own_callbacks(nodes | {f"trainer.callbacks.{n}": one for n, one in enumerate(listed)})
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint):
                earlier = RunFolder(Path(callback.dirpath or run.path).parent)
                if earlier.exists() and earlier.path != run.path.resolve() and callback.best_model_path:
                    raise UserError(f"This ModelCheckpoint has served {earlier.path}. Make a new one.")
                callback.dirpath = callback.dirpath or str(run.lightning_checkpoints.resolve())
                if Path(callback.dirpath).resolve() == run.checkpoints.resolve():
                    raise UserError(
                        f"{run.checkpoints} is bertlab's own. Give ModelCheckpoint another dirpath."
                    )
        return callbacks

    def _strategy(self) -> Any:
        network = self.setup.network
        if self.settings.strategy == "fsdp":
            return ModelParallelStrategy(data_parallel_size=self.world.size, tensor_parallel_size=1)
        # A foreign forward may leave weights unused, and an untied masked-LM head has a spare bias.
        is_untied = network.head.startswith("masked") and not network.model.config.tie_word_embeddings
        may_skip_weights = isinstance(network, PlainNetwork) or is_untied
        return DDPStrategy(find_unused_parameters=may_skip_weights) if self.world.size > 1 else "auto"

    def _build_trainer(self, loggers: Loggers, callbacks: list[pl.Callback]) -> pl.Trainer:
        world, options, progress = self.world, dict(self._trainer_options), self.learner.progress
        try:
            trainer = pl.Trainer(
                accelerator=world.device.type,
                devices=world.devices,
                num_nodes=world.nodes,
                strategy=self._strategy(),
                plugins=[world.cluster or LightningEnvironment(), *as_list(options.pop("plugins", None))],
                default_root_dir=self.store.run.path,
                callbacks=callbacks,
                max_epochs=-1,
                # Lightning has nothing to validate. So its callbacks act on `Validation`, not on epochs.
                check_val_every_n_epoch=None,
                val_check_interval=1,
                use_distributed_sampler=False,
                logger=loggers if loggers.members else DummyLogger(),
                log_every_n_steps=self.settings.log_every,
                enable_checkpointing=any(isinstance(one, Checkpoint) for one in callbacks),
                enable_progress_bar=False,
                **{"enable_model_summary": False, **options},
            )
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise UserError(f"Lightning refuses the trainer.* settings: {error}") from error
        # Callbacks read the step and the epoch from Lightning, which would count from 0 after a resume.
        state, epoch = trainer.fit_loop.state_dict(), progress.examples // len(self.setup.rows)
        state["epoch_progress"]["current"] = dict.fromkeys(state["epoch_progress"]["current"], epoch)
        state["epoch_loop.manual_optimization.optim_step_progress"]["total"]["completed"] = progress.step
        state["epoch_loop.state_dict"] = dict.fromkeys(state["epoch_loop.state_dict"], progress.step)
        trainer.fit_loop.load_state_dict(state)
        trainer.fit_loop.restarting = False  # The sampler knows the position.
        trainer.fit_loop.on_iteration_done()
        # `World` deals with signals. Lightning's handler would exit with status 0, or hang in a broadcast
        # that no other process joins, and its check before each step would wait for the device.
        # Lightning has no option for either, and no hook runs before a signal could reach its handler.
        trainer._signal_connector.register_signal_handlers = _nothing  # type: ignore[method-assign]
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _nothing  # type: ignore[method-assign]
        return trainer


def _nothing() -> None:
    pass
