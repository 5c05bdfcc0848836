"""When a run ends, and its learning rate on the way. Both are functions of `Progress`."""

import math
from dataclasses import dataclass
from typing import Self

from bertlab.errors import UserError
from bertlab.settings import ScheduleSettings, TrainSettings
from bertlab.training.progress import Progress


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
            return cls(examples=math.ceil(settings.epochs * rows))
        return cls(steps=math.ceil(settings.epochs * math.ceil(rows / settings.batch_size)))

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
    def __init__(self, settings: ScheduleSettings, peak: float, horizon: Horizon) -> None:
        self._settings, self._peak, self._horizon = settings, peak, horizon
        self._warmup = warmup = settings.warmup
        if horizon.steps and not horizon.seconds:
            self._warmup = warmup if isinstance(warmup, int) else int(warmup * horizon.steps)
            # Noam's schedule has no end, so a trial run may well stop within its warm-up.
            if self._warmup > horizon.steps and settings.name != "noam":
                raise UserError(f"schedule.warmup={warmup} updates is longer than the run's {horizon.steps}.")

    def __call__(self, progress: Progress) -> float:
        share, settings = self._horizon.share(progress), self._settings
        position = progress.step if isinstance(self._warmup, int) else share  # In the warm-up's own unit.
        if position < self._warmup:
            return self._peak * position / self._warmup
        if settings.name == "noam":
            return self._peak * math.sqrt(self._warmup / position) if self._warmup else self._peak
        warmup_share = share * self._warmup / position if position and not settings.from_start else 0.0
        remaining = (1 - share) / max(1 - warmup_share, 1e-12)  # From 1 at the peak to 0 at the end.
        factors = {
            "linear": remaining,
            "polynomial": remaining ** (settings.power or 1),
            "cosine": (1 - math.cos(math.pi * remaining)) / 2,
            "constant": 1.0,
        }
        return max(self._peak * factors[settings.name], min(settings.floor, self._peak))
