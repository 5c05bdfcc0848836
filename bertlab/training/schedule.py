"""How far a run has come, when it ends, and its learning rate on the way."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from bertlab.config.settings import OPEN_SCHEDULES, ScheduleSettings, TrainSettings
from bertlab.errors import UserError
from bertlab.training.criterion import Objective


@dataclass
class Progress:
    step: int = 0  # Updates made, those that fp16 skipped included.
    examples: int = 0
    tokens: int = 0
    seconds: float = 0.0  # Spent on updates and their data, not on validation or saving.
    elapsed: float = 0.0  # Under a time budget: all the time spent, by the first process's clock.
    skipped_updates: int = 0
    overflows_in_a_row: int = 0
    was_stopped: bool = False  # For good, by a callback.
    fast_paths: list[str] = field(default_factory=list)  # The names of those that the run takes.
    # For each update since the last row of the curve: by name, a mean and how many items it covers.
    unlogged: list[dict[str, tuple[float, int]]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)  # Each has a `step` and its `metrics`.

    @property
    def validated_step(self) -> int | None:
        return self.validations[-1]["step"] if self.validations else None

    def unlogged_means(self) -> dict[str, float]:
        return {
            name: fmean(*zip(*(record[name] for record in self.unlogged), strict=True))
            for name in (self.unlogged[0] if self.unlogged else ())
            if any(record[name][1] for record in self.unlogged)
        }

    def best(self, objective: Objective) -> dict[str, Any]:
        """The best validation; among equals, the one with the lowest loss."""

        def merit(validation: dict[str, Any]) -> tuple[float, float]:
            score, loss = validation["metrics"][objective.name], validation["metrics"].get("loss")
            signed = -math.inf if score is None else score if objective.maximize else -score
            return signed, -math.inf if loss is None else -loss

        return max(self.validations, key=merit)

    def validations_since_best(self, objective: Objective) -> int:
        if not self.validations:
            return 0
        return len(self.validations) - 1 - self.validations.index(self.best(objective))


@dataclass(frozen=True)
class Horizon:
    """The run ends at whichever of these comes first."""

    steps: int | None = None
    examples: int | None = None  # Under a token budget, nobody knows in advance how many updates they make.
    seconds: float | None = None

    @classmethod
    def of(cls, settings: TrainSettings, rows: int) -> Self:
        if settings.max_steps or settings.time_budget:
            return cls(steps=settings.max_steps, seconds=settings.budget_seconds)
        if settings.batch_tokens:
            return cls(examples=math.ceil(float(settings.epochs) * rows))
        return cls(steps=math.ceil(float(settings.epochs) * math.ceil(rows / settings.batch_size)))

    def __str__(self) -> str:
        limits = {"updates": self.steps, "examples": self.examples, "seconds": self.seconds}
        return " or ".join(f"{limit:,.0f} {unit}" for unit, limit in limits.items() if limit)

    def share(self, progress: Progress) -> float:
        """How much of the run is done."""
        done = [
            (progress.step, self.steps),
            (progress.examples, self.examples),
            (progress.elapsed, self.seconds),
        ]
        return min(1.0, max(amount / limit for amount, limit in done if limit))

    def is_reached(self, progress: Progress) -> bool:
        after_another_update = progress.elapsed + progress.seconds / max(progress.step, 1)
        return self.share(progress) == 1 or after_another_update > (self.seconds or math.inf)


class Schedule:
    """A warm-up or a decay is a number of updates, or else a share where nobody knows how many there are."""

    def __init__(self, settings: ScheduleSettings, peak: float, horizon: Horizon) -> None:
        self.settings, self.horizon, self._peak = settings, horizon, peak
        self.warmup, self._decay = warmup, decay = settings.warmup, settings.decay or 0.0
        if horizon.steps and not horizon.seconds:
            self.warmup = warmup if isinstance(warmup, int) else int(warmup * horizon.steps)
            self._decay = decay if isinstance(decay, int) else round(decay * horizon.steps)
            # These two are made to go on, so a trial run may well stop within its warm-up.
            if self.warmup > horizon.steps and settings.name not in ("noam", "wsd"):
                raise UserError(f"schedule.warmup={warmup} updates is longer than the run's {horizon.steps}.")
            if self._decay > horizon.steps:
                raise UserError(f"schedule.decay={decay} updates is longer than the run's {horizon.steps}.")
        elif isinstance(decay, int):
            raise UserError(
                f"schedule.decay={decay} counts updates back from the last, which a run of {horizon} cannot "
                "know. Give a share, such as 0.1."
            )

    def __call__(self, progress: Progress) -> float:
        share, settings = self.horizon.share(progress), self.settings
        position = progress.step if isinstance(self.warmup, int) else share  # In the warm-up's own unit.
        if position < self.warmup:
            return self._peak * position / self.warmup * self._decay_factor(progress)
        if settings.name == "noam":
            return self._peak * math.sqrt(self.warmup / position) if self.warmup else self._peak
        warmup_share = share * self.warmup / position if position and not settings.from_start else 0.0
        remaining = (1 - share) / max(1 - warmup_share, 1e-12)  # From 1 at the peak to 0 at the end.
        factors = {
            "linear": remaining,
            "polynomial": remaining ** (settings.power or 1),
            "cosine": (1 - math.cos(math.pi * remaining)) / 2,
            "constant": 1.0,
            "wsd": self._decay_factor(progress),
        }
        return max(self._peak * factors[settings.name], min(settings.floor, self._peak))

    @property
    def never_reaches_peak(self) -> bool:
        is_counted = self.settings.name == "wsd" and isinstance(self._decay, int)
        return is_counted and self.warmup + self._decay > (self.horizon.steps or math.inf)

    def into_decay(self, progress: Progress) -> float:
        """In the decay's own unit, and negative before it. Without a decay it is 0 at the run's end."""
        if isinstance(self._decay, int) and self.horizon.steps:
            return progress.step - (self.horizon.steps - self._decay)
        return self.horizon.share(progress) - (1 - self._decay)

    def is_stable(self, progress: Progress) -> bool:
        """Whether no rate so far has depended on the run's length, the warm-up's aside."""
        return self.settings.name in OPEN_SCHEDULES and self.into_decay(progress) <= 0

    def why_no_extension_of(self, old: Self) -> str | None:
        """None if both give the same rates for as long as both are stable."""
        names = old.settings.name, self.settings.name
        if names != ("noam", "noam") and not {*names} <= {"wsd", "constant"}:
            return f"schedule={names[1]} would not have had the rates that {names[0]} has."
        if old.warmup and not isinstance(old.warmup, int):
            return (
                f"its warm-up is a share of {old.horizon}. Only a run whose schedule.warmup is a number of "
                "updates can change such a length."
            )
        if self.warmup != old.warmup:
            return f"its warm-up had {old.warmup:,.0f} updates. Leave out schedule.warmup."
        return None

    def _decay_factor(self, progress: Progress) -> float:
        if (into := self.into_decay(progress)) <= 0 or not self._decay:
            return 1.0
        done = min(1.0, into / self._decay)
        factors = {
            "linear": 1 - done,
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "1-sqrt": 1 - math.sqrt(done),
        }
        return factors[self.settings.shape or "linear"]
