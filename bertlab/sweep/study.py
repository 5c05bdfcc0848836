"""An Optuna study that workers share: one budget, and no trial lost with the worker that ran it.

A trial that was cut short is failed and queued again. The repeat carries the number of the first
attempt as its `origin`, so that the two share one folder and one place in the budget.

Heartbeats are user attributes. Optuna has its own only for SQL, and those end at the first lost connection.
"""

import os
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.exceptions import ExperimentalWarning, UpdateFinishedTrialError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage, RetryHeartbeatStaleTrialCallback
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from bertlab.errors import UserError
from bertlab.sweep.settings import STORAGE_VARIABLE, without_credentials

_REDIS_SCHEMES = ("redis://", "rediss://", "unix://")


def open_storage(default: Path) -> BaseStorage:
    """At the URL in the environment, or else in the file `default`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=ExperimentalWarning)
    if not (url := os.environ.get(STORAGE_VARIABLE)):
        return JournalStorage(JournalFileBackend(str(default)))
    if "://" not in url:
        raise UserError("search.storage is not a URL such as redis://HOST or postgresql+psycopg://HOST/DB.")
    try:
        if url.startswith(_REDIS_SCHEMES):
            from bertlab.sweep.redis_journal import PatientRedisJournal

            return JournalStorage(PatientRedisJournal(url, prefix="bertlab"))
        return RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
    except Exception as error:  # Each driver has errors of its own.
        cause = error.__cause__ or error
        advice = f"pip install {cause.name}" if isinstance(cause, ModuleNotFoundError) else "Check the URL."
        raise UserError(f"Cannot open {without_credentials(url)}: {_safe(cause, url)}\n{advice}") from None


def _safe(error: BaseException, url: str) -> str:
    """A URL that fails to parse is quoted in pieces, and a piece can be part of the password."""
    has_login = without_credentials(url) != url
    return "it is malformed." if has_login and isinstance(error, ValueError) else str(error).strip()


def origin(trial: optuna.Trial | FrozenTrial) -> int:
    return trial.user_attrs.get("origin", trial.number)


@dataclass(frozen=True)
class SharedStudy:
    study: optuna.Study
    budget: int

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or None)

    @property
    def failed(self) -> list[FrozenTrial]:
        """Those that failed for a reason of their own, and not with their worker."""
        return [trial for trial in self.trials(TrialState.FAIL) if "error" in trial.user_attrs]

    @property
    def has_trial_to_start(self) -> bool:
        return bool(self.trials(TrialState.WAITING)) or len(self._origins()) < self.budget

    @property
    def is_over(self) -> bool:
        return not self.trials(TrialState.RUNNING) and not self.has_trial_to_start

    def index(self, trial: optuna.Trial | FrozenTrial) -> int:
        """Its place in the search. Unlike Optuna's number, an interruption does not move it."""
        return sum(origin(other) == other.number < origin(trial) for other in self.trials())

    def job_name(self, trial: optuna.Trial | FrozenTrial) -> str:
        return f"trial_{self.index(trial):03d}"

    def ask(self) -> optuna.Trial | None:
        if not self.has_trial_to_start:
            return None
        trial = self.study.ask()
        is_new = origin(trial) == trial.number
        if is_new and sum(number < trial.number for number in self._origins()) >= self.budget:
            trial.set_user_attr("surplus", True)  # Another worker took the last place at the same moment.
            self.study.tell(trial, state=TrialState.FAIL)
            return None
        return trial

    def retry(self, trial: optuna.Trial | FrozenTrial) -> None:
        # A trial ends only once, so of several workers that try this, one gets to queue it.
        with suppress(UpdateFinishedTrialError, ValueError):
            failed = self.study.tell(trial.number, state=TrialState.FAIL)
            failed.user_attrs = {"origin": origin(failed)}  # Without its last worker's place and heartbeat.
            RetryHeartbeatStaleTrialCallback()(self.study, failed)

    def _origins(self) -> set[int]:
        return {origin(trial) for trial in self.trials() if "surplus" not in trial.user_attrs}


def beat(trial: optuna.Trial) -> None:
    trial.set_user_attr("heartbeat", time.time())


def silence_of(trial: FrozenTrial) -> float:
    """Seconds since its worker last gave a sign of life."""
    started = trial.datetime_start.timestamp() if trial.datetime_start else time.time()
    return time.time() - trial.user_attrs.get("heartbeat", started)
