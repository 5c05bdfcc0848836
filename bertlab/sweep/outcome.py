"""How a sweep ended, in words and as an exit status."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from bertlab.runs.folder import RunFolder


class Failure(NamedTuple):
    job: str
    cause: str
    is_mistake: bool  # In the command or its input.

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        results = run.read_results() if run.status() else {"status": "unfinished"}
        return cls(run.path.name, results.get("error") or results["status"], results.get("exit_status") == 2)


@dataclass(frozen=True)
class Outcome:
    summary: str
    finished: int
    failures: list[Failure]
    has_work_left: bool

    @property
    def exit_status(self) -> int:
        if self.failures and not self.finished and all(failure.is_mistake for failure in self.failures):
            return 2
        return 1 if self.failures or self.has_work_left or not self.finished else 0
