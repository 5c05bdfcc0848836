"""One optimizer update, the same for every task, batch split and process count."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from bertlab.config.settings import TrainSettings
from bertlab.data.sampler import Update
from bertlab.errors import RunError, UserError
from bertlab.models.network import Network
from bertlab.models.packed.cuda_graphs import Replayer
from bertlab.models.packed.network import PackedNetwork
from bertlab.training.criterion import Criterion, KnownLoss
from bertlab.training.gradient_cache import known_losses
from bertlab.training.optimization import TableGradient, build_optimizer, prepare_step, set_learning_rate
from bertlab.training.parts import has_own_callbacks
from bertlab.training.runtime import sharding
from bertlab.training.runtime.memory import explaining_out_of_memory
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.training.schedule import Horizon, Progress, Schedule

# How many updates a GPU may be given before the host waits for their outcomes. A CPU has no queue.
UPDATES_AHEAD = {"cuda": 20}

_EXAMPLES, _TOKENS = "(examples)", "(tokens)"  # Counted beside the loss terms.


class Diverged(RunError):
    """All processes find it at the same update."""


class _Outcome(NamedTuple):
    """An update whose figures are still on the device."""

    step: int
    learning_rate: float
    examples: int
    counts: Counter[str]
    terms: list[str]
    figures: Tensor  # This process's part in the mean of each term, then the whole gradient's norm.


class Learner(pl.LightningModule):
    """A training step is a whole update: all its passes, the checks, and the optimizer.

    It reads nothing back from the device, where AdamW by itself skips an update that is not finite.
    `settle` looks at the outcomes later, and must come before anything is logged, scored or saved.
    """

    def __init__(
        self,
        network: Network,
        criterion: Criterion,
        settings: TrainSettings,
        horizon: Horizon,
        world: World,
        precision: Precision,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network, self.criterion = network, criterion
        self.settings, self.horizon = settings, horizon
        self.world, self.number_format = world, precision
        self.progress = Progress()
        self.schedule = Schedule(settings.schedule, settings.lr, horizon)
        self.scaler = precision.scaler(settings.optim.loss_scale)
        self.to(precision.weights).train()
        self.configure_model()  # First, as the whole of a model that is to be sharded may not fit a device.
        self.to(world.device)
        self.optimizer = build_optimizer(network, criterion, settings.optim, settings.distill.joint_lr_scale)
        self.learning_rate = 0.0  # Of the last update that was made.
        self.is_validating = False
        self._trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self._has_ordered_buckets = False
        self._table: TableGradient | None = None
        self._unsettled: list[_Outcome] = []
        self._clock = self._budget_start = self._next_rate = 0.0

    @property
    def is_done(self) -> bool:
        return self.progress.was_stopped or (
            self.progress.step > 0 and self.horizon.is_reached(self.progress)
        )

    @property
    def replayer(self) -> Replayer | None:
        return self.network.replayer if isinstance(self.network, PackedNetwork) else None

    def configure_model(self) -> None:
        if self.settings.strategy == "fsdp":
            sharding.shard(self.network, self.criterion, self.world)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def log(self, name: str, value: Any, prog_bar: bool = False, logger: Any = None, **options: Any) -> None:  # type: ignore[override]
        """Lightning takes a validation for part of an update, and would hold its values until `log_every`."""
        if self.is_validating and logger is not False and self.logger:
            self.logger.log_metrics({name: value.compute() if isinstance(value, Metric) else value})
        super().log(name, value, prog_bar, False if self.is_validating else logger, **options)

    def forward(self, batch: Any) -> Mapping[str, Tensor]:
        """The sum of each loss term over one batch."""
        with self.number_format.autocast():
            return self.criterion(self.network(batch.inputs, self.criterion.keep_states), batch)

    def training_step(self, update: Update, _index: int) -> None:
        step = self.progress.step
        self._seed_dropout()
        counts, examples, tokens = self._count(update)
        with explaining_out_of_memory(len(update.passes[0].batch)), self.number_format.kernels():
            self._order_buckets()
            terms = self._accumulate_gradients(update, counts)
            norm = self._step_if_finite()
        figures = torch.stack([*terms.values(), norm])
        self._unsettled.append(_Outcome(step + 1, self._next_rate, examples, counts, list(terms), figures))
        self.progress.step += 1
        self.progress.examples += examples
        self.progress.tokens += tokens
        self.progress.seconds += time.perf_counter() - self._clock
        if len(self._unsettled) > UPDATES_AHEAD.get(self.world.device.type, 0):
            self.settle()
        self.charge_time_budget()

    def settle(self) -> None:
        """Wait for the updates so far, and record them or stop the run. Every process must call this."""
        if not self._unsettled:
            return
        started, outcomes, self._unsettled = time.perf_counter(), self._unsettled, []
        own = torch.stack([outcome.figures for outcome in outcomes]).tolist()
        figures = np.array(self.world.exchange(own))  # [processes, updates, terms + 1]
        for outcome, means, norm in zip(outcomes, figures[..., :-1].sum(0), figures[0, :, -1], strict=True):
            self._record(outcome, dict(zip(outcome.terms, means.tolist(), strict=True)), float(norm))
        self.progress.seconds += time.perf_counter() - started

    def charge_time_budget(self) -> None:
        """One clock serves all processes, or they would disagree on the rate and on the last step."""
        if self.horizon.seconds:
            self.progress.elapsed = self.world.firsts_number(time.perf_counter() - self._budget_start)

    @contextmanager
    def outside_time_budget(self) -> Iterator[None]:
        """For work beside the run, which must not change its rates or its last step."""
        started = time.perf_counter()
        yield
        self._budget_start += time.perf_counter() - started

    # Lightning calls these after the callbacks' hooks, which keeps validation and saving out of `seconds`.
    def on_train_start(self) -> None:
        self._table = self._table or self._table_gradient()
        self.on_train_batch_end()
        self._budget_start = self._clock - self.progress.elapsed

    def on_train_batch_end(self, *_: Any) -> None:
        self._clock, self._next_rate = time.perf_counter(), self.schedule(self.progress)
        set_learning_rate(self.optimizer, self._next_rate)  # Now, as callbacks may look before the step.

    def _table_gradient(self) -> TableGradient | None:
        """DDP and graphs need dense gradients, a masked LM reads all rows, and a GPU is quick anyway."""
        network, world, settings = self.network, self.world, self.settings
        if not isinstance(network, PackedNetwork) or network.head.startswith("masked") or self.replayer:
            return None
        table = network.model.get_input_embeddings()
        if world.device.type != "cpu" or world.size > 1 or not table.weight.requires_grad:
            return None
        return TableGradient(table, is_shared=has_own_callbacks(settings) or bool(settings.optim.own_part))

    def _count(self, update: Update) -> tuple[Counter[str], int, int]:
        """The divisor of each loss term, the examples and the tokens, over all processes."""
        own: Counter[str] = Counter()
        for _, batch, is_filler in update.passes:
            amounts = {**self.criterion.counts(batch), _EXAMPLES: len(batch), _TOKENS: batch.token_count}
            own.update({name: 0 if is_filler else amount for name, amount in amounts.items()})
        counts = self.world.add_up(own)
        return counts, int(counts.pop(_EXAMPLES)), int(counts.pop(_TOKENS))

    def _seed_dropout(self) -> None:
        """It follows from the seed and the step, so there is no generator state to save."""
        entropy = [self.settings.seed, self.progress.step, self.world.rank]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        # `torch.manual_seed` would also note a stack trace for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type != "cpu":
            torch.get_device_module(self.world.device).manual_seed(seed)

    def _order_buckets(self) -> None:
        """DDP regroups its buckets after its first backward pass, and the order of its sums with them.

        So that pass is a dummy, or a resumed run's first update would round unlike an unbroken run's.
        """
        if not self._has_ordered_buckets and self._ddp is not None and self.replayer is None:
            in_order = [parameter for parameter in self.parameters() if parameter.requires_grad]
            self.manual_backward(torch.stack([parameter.sum() for parameter in in_order]).sum() * 0)
            self.optimizer.zero_grad()
        self._has_ordered_buckets = True

    def _accumulate_gradients(self, update: Update, counts: Counter[str]) -> dict[str, Tensor]:
        """Leave the whole update's gradient in the parameters. Returns this process's part in each mean."""
        own: dict[str, Tensor] = {}
        known = self._known_losses(update)
        if self._table:
            self._table.reset()
        for number, (_, batch, is_filler) in enumerate(update.passes, 1):
            share = 0.0 if is_filler else 1.0
            self.criterion.known = known[number - 1]
            totals = self(batch)
            if uncounted := totals.keys() - counts.keys():
                raise UserError(
                    f"The task's counts() must give the divisor of its loss term {min(uncounted)!r}."
                )
            terms = {term: total * (share / max(counts[term], 1)) for term, total in totals.items()}
            loss = torch.stack([self.criterion.weight(term) * value for term, value in terms.items()]).sum()
            # DDP and FSDP average over the processes, where the sum is wanted. A loss that is not finite
            # makes the factor NaN, so that every process finds it in the gradient.
            factor = loss.detach() * 0 + self.world.size
            is_shared = number == len(update.passes) and self.replayer is None
            with nullcontext() if is_shared or self._ddp is None else self._ddp.no_sync():
                self.manual_backward(self.scaler.scale(loss * factor))
            own = {term: own.get(term, 0.0) + value.detach() for term, value in terms.items()}
        if self.replayer is not None and self.world.size > 1:  # DDP's hooks do not see into a graph.
            for gradient in self._gradients():
                torch.distributed.all_reduce(gradient.div_(self.world.size))
        return own

    def _known_losses(self, update: Update) -> list[KnownLoss | None]:
        """For a task that compares rows, unless a single pass has them all."""
        is_split = len(update.passes) > 1 or self.world.size > 1
        if not (is_split and getattr(self.criterion.task, "compares_rows", False)):
            return [None] * len(update.passes)

        def run(batch: Any) -> Tensor:
            with self.number_format.autocast():
                return self.network(batch.inputs, self.criterion.keep_states).logits

        known = known_losses(update.passes, run, self.criterion, self.world)
        self._seed_dropout()  # The passes that follow must draw the same.
        return known

    @property
    def _ddp(self) -> DistributedDataParallel | None:
        wrapper = self.trainer.strategy.model
        return wrapper if isinstance(wrapper, DistributedDataParallel) else None

    def _gradients(self) -> list[Tensor]:
        flat = [] if self.replayer is None else [self.replayer.flat_gradient]
        apart = self._trained if self.replayer is None else self.criterion.parameters()
        return flat + [parameter.grad for parameter in apart if parameter.grad is not None]

    def _step_if_finite(self) -> Tensor:
        """Returns the gradient's norm before clipping."""
        self.scaler.unscale_(self.optimizer)
        counted = gradients = self._gradients()
        if table := self._table:
            counted = [table.read_rows() if one is table.weight.grad else one for one in gradients]
        norm = sharding.whole(torch.nn.utils.get_total_norm(counted, foreach=len(counted) > 1))
        if prepare_step(self.optimizer, gradients, norm, self.settings.optim.clip_norm):
            self.optimizers().step()  # type: ignore[union-attr]
        self.scaler.update()
        for parameter in self._trained:
            parameter.grad = None
        return norm

    def _record(self, outcome: _Outcome, means: Mapping[str, float], norm: float) -> None:
        progress = self.progress
        loss = sum(self.criterion.weight(term) * mean for term, mean in means.items())
        if not math.isfinite(norm):
            progress.skipped_updates += 1
            progress.overflows_in_a_row += 1
            tolerated = self.settings.optim.loss_scale.max_overflows if self.scaler.is_enabled() else 0
            if progress.overflows_in_a_row >= tolerated:
                quantity = "gradient" if math.isfinite(loss) else "loss"
                raise Diverged(self._divergence_message(quantity, outcome.step))
            return
        record = {"loss": (loss, outcome.examples)}
        if means.keys() != {"label"}:
            record |= {_curve_name(term): (mean, outcome.counts[term]) for term, mean in means.items()}
        progress.unlogged.append(record | {"gradient_norm": (norm, 1)})
        progress.overflows_in_a_row = 0
        self.learning_rate = outcome.learning_rate

    def _divergence_message(self, quantity: str, step: int) -> str:
        problem = f"The {quantity} is not finite at step {step}"
        if self.scaler.is_enabled():
            problem += f", after {self.progress.overflows_in_a_row} fp16 overflows in a row"
        advice = "Try a lower lr" + (
            " or precision=bf16." if self.number_format.name.startswith("16") else "."
        )
        return f"{problem}. It did not reach the weights or a checkpoint. {advice}"


def _curve_name(term: str) -> str:
    return term if term.endswith("accuracy") else f"{term}_loss"
