"""The search for the fastest model that keeps a share of a score, over ladders of ever bolder candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bertlab.config.schema import Settings

USUAL_KEEP = 0.98

Verdict = Literal["keeps", "falls short", "too few rows", "failed"]


class Trial(Settings):
    """A candidate, and what came of it."""

    name: str
    verdict: Verdict
    kept: float | None = None
    interval: tuple[float, float] | None = None
    speedup: float | None = None
    seconds: float | None = None
    command: str | None = None
    error: str | None = None

    @property
    def keeps(self) -> bool:
        return self.verdict == "keeps"


@dataclass
class Ladder:
    """Candidates of one kind, from the safest to the fastest. A rung that fails rules out all above it."""

    rungs: Sequence[Any]
    attempt: Callable[[Any], bool | None]  # Whether that rung keeps the score. None ends the climb.
    place: int  # Of the next attempt. The first is the most promising.
    passed: int = -1

    def __post_init__(self) -> None:
        self.failed = len(self.rungs)

    @property
    def is_open(self) -> bool:
        return self.failed - self.passed > 1

    def step(self) -> None:
        """Up by single rungs, whose students start from each other. After a failure, by bisection."""
        keeps = self.attempt(self.rungs[self.place])
        if keeps:
            self.passed = self.place
        else:
            self.failed = self.passed if keeps is None else self.place
        has_failed = self.failed < len(self.rungs)
        self.place = (self.passed + self.failed + 1) // 2 if has_failed else self.passed + 1


def climb(*ladders: Ladder) -> None:
    """They take turns, so that a budget which ends early has tried each kind."""
    while unfinished := [ladder for ladder in ladders if ladder.is_open]:
        for ladder in unfinished:
            ladder.step()


def separations(depth: int, attempt: Callable[[int], bool | None]) -> Ladder:
    """Over the number of separated layers, from the usual three quarters."""
    return Ladder(range(1, depth), attempt, max(1, 3 * depth // 4) - 1)


def outcome(
    trials: Sequence[Trial], chosen: Trial, keep: float, *, metric: str, examples: int, reference: str
) -> dict[str, Any]:
    """The `compression` of results.json."""
    return {
        "keep": keep,
        "chosen": chosen.name,
        "kept": chosen.kept,
        "speedup": chosen.speedup,
        "metric": metric,
        "chosen_on": examples,
        "reference": reference,
        "candidates": [trial.model_dump(mode="json") for trial in trials],
    }
