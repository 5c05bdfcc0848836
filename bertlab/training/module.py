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

from bertlab.data.batching import Update
from bertlab.errors import RunError
from bertlab.models.network import Network
from bertlab.settings import TrainSettings
from bertlab.training import sharding
from bertlab.training.memory import explaining_out_of_memory
from bertlab.training.optimization import build_optimizer, prepare_step, set_learning_rate
from bertlab.training.precision import Precision
from bertlab.training.progress import Progress
from bertlab.training.schedule import Horizon, Schedule
from bertlab.training.task import Criterion
from bertlab.training.world import World

# How many updates a GPU may be given before the host waits for their outcomes. A CPU has no queue.
UPDATES_AHEAD = {"cuda": 20}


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
        self.optimizer = build_optimizer(network, criterion, settings.optim)
        self.learning_rate = 0.0  # Of the last update that was made.
        self._unsettled: list[_Outcome] = []
        self._clock = self._budget_start = 0.0

    @property
    def is_done(self) -> bool:
        return self.progress.step > 0 and self.horizon.is_reached(self.progress)

    def configure_model(self) -> None:
        if self.settings.strategy == "fsdp":
            sharding.shard(self.network, self.criterion, self.world)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def forward(self, batch: Any) -> Mapping[str, Tensor]:
        """The sum of each loss term over one batch."""
        with self.number_format.autocast():
            return self.criterion(self.network(batch.inputs, self.criterion.keep_states), batch)

    def training_step(self, update: Update, _index: int) -> None:
        step = self.progress.step
        # Dropout follows from the seed and the step, so there is no generator state to save.
        torch.manual_seed(
            int(np.random.SeedSequence([self.settings.seed, step, self.world.rank]).generate_state(1)[0])
        )
        counts, examples, tokens = self._count(update)
        rate = self.schedule(self.progress)
        with explaining_out_of_memory(len(update.passes[0].batch)):
            terms = self._accumulate_gradients(update, counts)
            norm = self._step_if_finite(rate)
        figures = torch.stack([*terms.values(), norm])
        self._unsettled.append(_Outcome(step + 1, rate, examples, counts, list(terms), figures))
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
            self.progress.elapsed = self.world.on_first(lambda: time.perf_counter() - self._budget_start)

    # Lightning calls these after the callbacks' hooks, which keeps validation and saving out of `seconds`.
    def on_train_start(self) -> None:
        self._clock = time.perf_counter()
        self._budget_start = self._clock - self.progress.elapsed

    def on_train_batch_end(self, *_: Any) -> None:
        self._clock = time.perf_counter()

    def _count(self, update: Update) -> tuple[Counter[str], int, int]:
        """The divisor of each loss term, the examples and the tokens, over all processes."""
        own = [
            (dict(self.criterion.counts(batch)), len(batch), batch.token_count) for batch in update.batches
        ]
        batches = [batch for part in self.world.exchange(own) for batch in part]
        counts, examples, tokens = zip(*batches, strict=True)
        return sum(map(Counter, counts), Counter()), sum(examples), sum(tokens)

    def _accumulate_gradients(self, update: Update, counts: Counter[str]) -> dict[str, Tensor]:
        """Leave the whole update's gradient in the parameters. Returns this process's part in each mean."""
        own: dict[str, Tensor] = {}
        for number, (_, batch, is_filler) in enumerate(update.passes, 1):
            share = 0.0 if is_filler else 1.0
            terms = {term: total * (share / max(counts[term], 1)) for term, total in self(batch).items()}
            loss = torch.stack([self.criterion.weight(term) * value for term, value in terms.items()]).sum()
            # DDP and FSDP average over the processes, where the sum is wanted. A loss that is not finite
            # makes the factor NaN, so that every process finds it in the gradient.
            factor = loss.detach() * 0 + self.world.size
            with self._gradients_shared(number == len(update.passes)):
                self.manual_backward(self.scaler.scale(loss * factor))
            own = {term: own.get(term, 0.0) + value.detach() for term, value in terms.items()}
        return own

    @contextmanager
    def _gradients_shared(self, now: bool) -> Iterator[None]:
        wrapper = self.trainer.strategy.model
        with wrapper.no_sync() if isinstance(wrapper, DistributedDataParallel) and not now else nullcontext():
            yield

    def _step_if_finite(self, learning_rate: float) -> Tensor:
        """Returns the gradient's norm before clipping."""
        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        norm = sharding.whole(torch.nn.utils.get_total_norm(gradients, foreach=True))
        if limit := self.settings.optim.clip_norm:
            torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))
        set_learning_rate(self.optimizer, learning_rate)
        if prepare_step(self.optimizer, skip=~norm.isfinite()):
            self.optimizers().step()  # type: ignore[union-attr]
        self.scaler.update()
        self.optimizer.zero_grad()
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
                raise RunError(self._divergence_message(quantity, outcome.step))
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
