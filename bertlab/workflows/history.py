"""What data a run has had: the texts that trained its model, and whether its files are still the same."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from bertlab.config.migration import migrate_config
from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import as_list, validate
from bertlab.config.settings import DataSettings
from bertlab.data.holdout import NO_HASHES, Split
from bertlab.errors import UserError
from bertlab.interop.load import open_model
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.runs.trust import TARGET, check_stored_task
from bertlab.tasks.base import TextTask
from bertlab.tasks.registry import create_task
from bertlab.tasks.setup import stored_input_encoder
from bertlab.tasks.splits import MADE_UP, Splits
from bertlab.training.setup import NamedSplit


@dataclass(frozen=True)
class History:
    """Hashes of labelled examples. Texts without labels can flatter no score."""

    inherited: np.ndarray = field(default_factory=NO_HASHES.copy)  # From its starting model and its teacher.
    texts: np.ndarray = field(default_factory=NO_HASHES.copy)  # Of its own train split.
    groups: np.ndarray = field(default_factory=NO_HASHES.copy)  # The same, with `data.group`.

    @classmethod
    def after(cls, train: NamedSplit, data: DataSettings, inherited: np.ndarray) -> Self:
        if not isinstance(train, Split):
            return cls(inherited)
        groups = train.rows.groups if data.group else NO_HASHES
        return cls(inherited, np.unique(train.texts), np.unique(groups))

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        try:
            with np.load(run.history_file) as arrays:
                return cls(arrays["inherited"], arrays["texts"], arrays["groups"])
        except FileNotFoundError:
            return None
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            raise UserError(f"{run.history_file} is damaged ({error}). Restore it, or delete it.") from error

    def write(self, run: RunFolder) -> None:
        with atomic.atomic_path(run.history_file) as aside, aside.open("wb") as file:
            np.savez(file, inherited=self.inherited, texts=self.texts, groups=self.groups)

    @property
    def seen(self) -> np.ndarray:
        return np.union1d(self.inherited, self.texts)


@dataclass(frozen=True)
class Origin:
    """The training run behind a model that is scored, trained further, or made a teacher."""

    run: RunFolder
    history: History | None  # None if an earlier release made it, and its train split cannot be had again.

    @classmethod
    def of(cls, location: str | None) -> Self | None:
        """`location` may be the run, or its model, snapshot or checkpoint."""
        if location is None or not (path := Path(location).absolute()).exists():
            return None
        for run in map(RunFolder, (path, *path.parents[:2])):
            is_own = path in (run.path, run.model) or path.parent in (run.snapshot(0).parent, run.checkpoints)
            if is_own and run.command() in ("train", "compress"):
                return cls(run, History.read(run) or _rebuilt_history(run))
        return None

    def check_held_out(self, splits: Iterable[NamedSplit], task: str, other_way: str = "") -> None:
        """Without a history, a part of train is a fair test only if it is the very part that the run had."""
        if self.history or not self.run.status():
            return
        results = self.run.read_results()
        for split in splits if results.get("task") == task else ():
            own, theirs = split.describe(), results["inputs"].get(split.name, {})
            if own.get("held_out_as") not in (None, theirs.get("held_out_as")):
                raise UserError(
                    f"These {split.name} examples are not those that {self.run.path} held out, and it has no "
                    "record of those that it was trained on. Restore its data, or give new examples as "
                    f"data.dev=FILE.{other_way}"
                )


def seen_by(origins: Sequence[Origin]) -> np.ndarray:
    return np.unique(np.concatenate([NO_HASHES, *(one.history.seen for one in origins if one.history)]))


def refuse_changed_data(run: RunFolder, remedy: str) -> None:
    """For a finished run that is taken for the answer to a command. Files that are gone are let be."""
    config = migrate_config(run.read_config())
    data = config["data"] | {"mix": list(config["data"].get("mix") or ())}
    given = (data.get(key) for key in keys_with(DataSettings, Role.DATA))
    paths = [
        Path(one) for files in (*given, config.get("distill", {}).get("unlabelled")) for one in as_list(files)
    ]
    are_here = [
        path.exists() or any(Path(path.anchor).glob(str(path.relative_to(path.anchor)))) for path in paths
    ]
    if not (paths and all(are_here) and Path(config.get("checkpoint") or run.model).exists()):
        return
    recorded = run.read_results()["environment"]["data"]
    splits = _splits_today(run, config, recorded, (History.read(run) or History()).inherited)
    if changed := [split.name for split in splits if split.digest != recorded[split.name]]:
        raise UserError(
            f"The {' and '.join(changed)} data changed since {run.path} finished. Restore the files, "
            f"or {remedy}."
        )


def _rebuilt_history(run: RunFolder) -> History | None:
    """Only from the user's own files. A benchmark's may be large, or on the Hub."""
    config = migrate_config(run.read_config())
    if run.status() == "finished" and config["data"].get("train"):
        with suppress(UserError):
            (train,) = _splits_today(run, config, ["train"], NO_HASHES)
            if train.digest == run.read_results()["environment"]["data"].get("train"):
                return History.after(train, validate(DataSettings, config["data"]), NO_HASHES)
    return None


def _splits_today(
    run: RunFolder, config: dict[str, Any], names: Iterable[str], seen: np.ndarray
) -> Iterator[NamedSplit]:
    """As the run would have them if it began now."""
    check_stored_task(config["task"].get(TARGET), run.path)
    task, data = create_task(config["task"]), validate(DataSettings, config["data"])
    stored = open_model(config.get("checkpoint") or str(run.path))
    if not isinstance(task, TextTask):
        for name in names:
            yield task.set_up_evaluation(stored, data, name, None, seen).splits[0]
        return
    splits = Splits(task, data, config.get("distill", {}).get("unlabelled"), seen)
    encoder = stored_input_encoder(task, stored, stored.tokenizer(), data.max_length)
    further = {one.name: one for one in splits.further(encoder)} if {"unlabelled", MADE_UP} & {*names} else {}
    for name in names:
        yield further[name] if name in further else splits.load(name, encoder, quietly=True)
