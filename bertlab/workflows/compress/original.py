"""The model to compress, with the rows that teach its students and those that judge them."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from bertlab.config.schema import as_list
from bertlab.config.settings import CompressSettings, DataSettings
from bertlab.data.holdout import Split
from bertlab.data.tokenizer import InputEncoder
from bertlab.distill.defaults import with_queries
from bertlab.errors import UserError, first_line
from bertlab.inference.gate import as_reranker
from bertlab.interop.load import open_model
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import TextTask
from bertlab.tasks.registry import create_task, task_of
from bertlab.tasks.sequence.base import LabelledTask
from bertlab.tasks.setup import stored_input_encoder
from bertlab.tasks.splits import Splits
from bertlab.workflows.history import History, Origin

log = logging.getLogger(__name__)

# Of a file that bertlab may divide as it likes: enough rows to choose and to report on, within these shares.
_HELD_OUT_ROWS, _HELD_OUT_SHARES = 2000, (0.1, 0.3)


@dataclass(frozen=True)
class Original:
    location: str
    stored: StoredModel
    encoder: InputEncoder
    task: TextTask
    data: DataSettings  # Without labels it has no train split, and `unlabelled` takes that place.
    unlabelled: list[str] | None
    history: History
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def open(cls, settings: CompressSettings) -> Self:
        location = settings.checkpoint
        stored, origin = open_model(location), Origin.of(location)
        own = task_of(stored, location)
        task = create_task(settings.task) if settings.task else own
        if not (isinstance(task, TextTask) and isinstance(own, TextTask)):
            raise UserError(f"compress is for text models with a task, and task={task.name} is none.")
        data, unlabelled = with_queries(settings, task), as_list(settings.distill.unlabelled) or None
        if not (data.train or task.source or unlabelled or data.made_up):
            raise UserError(
                "Smaller models learn from texts like those that this one will get. Give a few thousand as "
                "data.train=FILE. They need no labels."
            )
        encoder = stored_input_encoder(own, stored, stored.tokenizer(), data.max_length)
        task = _with_names_of(
            stored, as_reranker(task, data.but(train=data.train or unlabelled)).for_model(stored)
        )
        history = (origin and origin.history) or History()
        original = cls(
            location,
            stored,
            encoder,
            task,
            data.but(max_length=encoder.max_length, out_of_fold=None),
            unlabelled,
            history,
        )
        if data.out_of_fold and not data.dev and origin and origin.run.out_of_fold_file.exists():
            original = original._without_labels(
                "All of its rows trained the original, so their labels can judge nothing, and the score is "
                "agreement with it. For a score on labels, give new rows as data.dev=FILE."
            )
        elif data.train and (problem := original._why_unlabelled()):
            original = original._without_labels()
            original.splits().fit_task("train")  # A file that cannot be read at all says so first.
            log.info("data.train is read without labels. With them, it does not read: %s.", problem)
        original = replace(original, task=original.splits().fit_task("train"))
        if origin is None or not original.splits().has_labels:
            original = original._with_enough_held_out()
        elif data.overlap == "avoid":
            origin.check_held_out([original.dev], task.name)
        return original

    def splits(self, task: TextTask | None = None, data: DataSettings | None = None) -> Splits:
        return Splits(task or self.task, data or self.data, self.unlabelled, self.history.seen)

    @cached_property
    def taught(self) -> list[Split]:
        """Train, and any further inputs."""
        splits = self.splits()
        return [splits.load("train", self.encoder), *splits.further(self.encoder)]

    @cached_property
    def dev(self) -> Split:
        return self.splits().load("dev", self.encoder, quietly=True)

    @property
    def anchored_data(self) -> DataSettings:
        """With the data root written out, so that they hold in any directory."""
        (splits := self.splits()).digests()  # It finds the files.
        return splits.anchored().but(train=self.data.train)

    @cached_property
    def has_test_labels(self) -> bool:
        """A test file need not have any, and a dev file must."""
        if self.data.test is None:
            return False
        try:
            self.splits(data=self.data.but(dev=self.data.test, folds=None)).examples("dev", 1)
        except UserError:
            return False
        return True

    def _why_unlabelled(self) -> str | None:
        """Only the first row decides. A fault in a later one is an error, as it is in training."""
        task = self.task.but(keeps_unknown_labels=False) if isinstance(self.task, LabelledTask) else self.task
        splits = self.splits(task)
        try:
            splits.fit_task("train")
            splits.examples("train", 1)
        except UserError as problem:
            return first_line(problem).partition(". ")[0].removesuffix(".")
        return None

    def _without_labels(self, *warnings: str) -> Self:
        files = [*as_list(self.data.train), *(self.unlabelled or ())]
        task, data = self.task.but(source=None), self.data.but(train=None, dir=None)
        return replace(self, task=task, data=data, unlabelled=files, warnings=list(warnings))

    def _with_enough_held_out(self) -> Self:
        if self.dev.held_out_as is None or self.data.dev_share or self.data.folds:
            return self
        (train,) = self.splits().whole(["train"], self.encoder)
        share = np.clip(_HELD_OUT_ROWS / train.example_count, *_HELD_OUT_SHARES).round(2)
        return replace(self, data=self.data.but(dev_share=float(share)))


def _with_names_of(stored: StoredModel, task: TextTask) -> TextTask:
    """A student answers with its original's names for the classes. The data's become other spellings."""
    if not isinstance(task, LabelledTask) or task.head.module is not None:
        return task
    names = [stored.labels[output].removeprefix("LABEL_") for output in task.head.output_order(stored) or ()]
    if names == task.labels:
        return task
    aliases = {
        new: [old, *task.aliases.get(old, ())] for new, old in zip(names, task.head.labels, strict=True)
    }
    return task.but(labels=names, aliases=aliases, submission={})
