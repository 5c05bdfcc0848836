"""A task's splits for one run: found, read, tokenized, and held out of train where need be."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from bertlab import resources
from bertlab.config.settings import DataSettings, TrainSettings
from bertlab.data.features import Encoded, cached_features, chunked
from bertlab.data.holdout import Split, is_holdout, overlap, part_of_train, with_groups
from bertlab.data.reader import SplitReader
from bertlab.data.sources import Source, SplitNotFound, find_split, hub_sibling, open_files
from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.models.io.stored import StoredModel
from bertlab.runs.folder import RunFolder
from bertlab.training.setup import NamedSplit

if TYPE_CHECKING:
    from bertlab.tasks.base import TextTask

log = logging.getLogger(__name__)

_READERS_VERSION = 5  # Raise it when a file may read otherwise, or the feature cache would keep the old rows.
_CHUNK = 2048  # Examples tokenized at a time.


def leak_warnings(split: NamedSplit, stored: StoredModel, role: str) -> list[str]:
    """A part of train is a fair test only if it is the very part that the model's own run held out."""
    held_out_as = split.describe().get("held_out_as")
    if held_out_as is None or stored.recipe is None:
        return []
    runs = map(RunFolder, Path(stored.location).absolute().parents[:2])  # Above model/, or a snapshot.
    recorded = [run.read_results()["inputs"].get(split.name, {}) for run in runs if run.status()]
    if not recorded or recorded[0].get("held_out_as") == held_out_as:
        return []
    return [
        f"These {split.name} examples are not those that the {role}'s run held out of train, because the "
        f"file or the data settings differ. The {role} may have been trained on some of them."
    ]


def with_columns(task: "TextTask", **given: Any) -> "TextTask":
    """The task, reading the columns that the user named."""
    if given.get("text_pair") and getattr(task, "pairs", None) is False:
        raise UserError(f"data.text_pair is given, but this task={task.name} takes single texts.")
    columns = task.columns.named(**given)
    if columns.label_columns and not task.takes_label_columns:
        raise UserError(
            f"data.label lists columns, and task={task.name} takes its label from one. "
            "For a column for each label, use task=multilabel."
        )
    return task.but(columns=columns)


class Splits:
    def __init__(self, task: "TextTask", data: DataSettings, *, has_labels: bool = True) -> None:
        """Without `has_labels`, train and its held-out parts are only inputs."""
        self.has_labels = has_labels
        self.task = with_columns(task, text=data.text, text_pair=data.text_pair, label=data.label, id=data.id)
        self.data = data
        self._sources: dict[str, Source | SplitNotFound] = {}
        self._train: Split | None = None
        if data.dir and task.source is None:
            raise UserError(f"task={task.name} reads single files: give data.train=FILE instead of data.dir.")

    @classmethod
    def for_training(cls, task: "TextTask", settings: TrainSettings) -> Self:
        """Where there is no train split, the inputs of `distill.unlabelled` take its place."""
        splits, unlabelled = cls(task, settings.data), settings.distill.unlabelled
        if unlabelled and not settings.data.train and task.source is None:
            return cls(task, settings.data.but(train=unlabelled), has_labels=False)
        return splits

    def is_labelled(self, split: str) -> bool:
        return self.has_labels or not (split == "train" or self._is_held_out(split))

    def load_unlabelled(self, files: str | list[str], encoder: InputEncoder) -> Split:
        """`data.columns` and `data.sheet` describe the labelled files, and this one has another shape."""
        data = self.data.but(train=files, columns=None, sheet=None, id=None, group=None)
        whole = Splits(self.task, data, has_labels=False)
        split = replace(whole._read("train", encoder, self.data.limit), name="unlabelled")
        log.info(
            "unlabelled: %s examples, from %s", f"{split.example_count:,}", whole._source("train").description
        )
        return split

    @property
    def validation_name(self) -> str:
        return "holdout" if self.data.holdout else "dev"

    def fit_task(self, split: str) -> "TextTask":
        """Settle what the task takes from the data, such as its labels."""
        self.task = self.task.fitted(self._reading("train" if self._is_held_out(split) else split))
        return self.task

    def anchored(self) -> DataSettings:
        """The settings with the data root written out, so that they hold in any directory."""
        root = Path(os.environ.get("BERTLAB_DATA") or "data").expanduser().absolute()
        found = [source for name, source in self._sources.items() if not getattr(self.data, name, None)]
        under_root = any(
            isinstance(one, Source) and one.files[0].absolute().is_relative_to(root) for one in found
        )
        return (
            self.data.but(dir=str(root))
            if under_root and not (self.data.dir or self.task.bundled)
            else self.data
        )

    def with_companions(self, split: str) -> list[str]:
        """The split and those scored along with it, such as MNLI's mismatched, as far as they exist."""
        names = [split]
        is_replaced = getattr(self.data, split, None) or (split == "dev" and self.data.folds)
        for companion in [] if is_replaced else self.task.companions.get(split, []):
            if isinstance(missing := self._find(companion), SplitNotFound):
                log.warning("The %s split is left out. %s", companion, missing)
            else:
                names.append(companion)
        return names

    def scored_in_training(self) -> list[str]:
        """The split that selects the weights, then those that only the selected weights see."""
        names = [self.validation_name, *self.with_companions("dev"), *(["test"] if self.data.test else [])]
        return list(dict.fromkeys(names))

    def digests(self) -> list[str]:
        """Of the files that train and dev come from."""
        return [self._source(name).fingerprint() for name in ("train", "dev") if not self._is_held_out(name)]

    def load(self, name: str, encoder: InputEncoder, *, quietly: bool = False) -> Split:
        """A split that is loaded after train is also compared with it."""
        split = (
            self._part_of_train(name, encoder)
            if name == "train" or self._is_held_out(name)
            else self._read(name, encoder, self.data.limit)
        )
        rows = split.rows
        if name == "train":
            self._train = split
        elif self._train is not None:
            split = replace(split, overlap=overlap(rows, self._train.rows, has_groups=bool(self.data.group)))
        facts = [
            f"{rows.example_count:,} examples"
            + (" (data.limit)" if rows.example_count == self.data.limit else "")
        ]
        if len(rows) == rows.example_count:
            facts += [f"{rows.truncated_share:.1%} truncated"]
        else:  # One cut row marks its whole example.
            facts += [f"in {len(rows):,} {self.task.row_name}"]
            facts += [f"{rows.truncated_share:.1%} of the examples with a truncated part"]
        facts += [f"{count:,} {note.replace('_', ' ')}" for note, count in split.notes.items()]
        origin = self._origin(name)
        log.log(logging.DEBUG if quietly else logging.INFO, "%s: %s, %s", name, ", ".join(facts), origin)
        return split

    def _origin(self, split: str) -> str:
        data = self.data
        if not self._is_held_out(split):
            return f"from {self._source(split).description}"
        part = f"fold {data.fold} of the {data.folds} in" if split == "dev" and data.folds else "held out of"
        grouping = f" by {data.group!r}" if data.group else ""
        return f"{part} train{grouping} with data.seed={data.seed}"

    def _is_held_out(self, split: str) -> bool:
        if split == "dev" and self.data.folds:
            return True
        may_lack_dev = self.data.train or (self.task.source and "dev" not in self.task.source.files)
        lacks_file = split == "dev" and bool(may_lack_dev) and isinstance(self._find("dev"), SplitNotFound)
        return is_holdout(split, self.data) or lacks_file

    def _part_of_train(self, name: str, encoder: InputEncoder) -> Split:
        has_dev = not self._is_held_out("dev")
        whole = self._read("train", encoder, self.data.limit if has_dev and not self.data.holdout else None)
        return part_of_train(whole, name, self.data, has_dev=has_dev, by_passage=self.task.splits_by_passage)

    def _read(self, split: str, encoder: InputEncoder, limit: int | None) -> Split:
        task, reader, group = self.task, self._reading(split), self.data.group
        digest = reader.source.fingerprint()
        identity = [
            _READERS_VERSION,
            digest,
            encoder.fingerprint,
            task.as_node(),
            *task.foreign_source(),
            limit,
            reader.labelled,
            reader.skip_broken,
            *([{"group": group, "required": split == "train"}] if group else []),
        ]

        def encode() -> Iterator[list[Encoded]]:
            read = with_groups(reader, task.read, group, required=split == "train")
            for chunk in chunked(islice(read, limit), _CHUNK, lambda pair: task.input_count(pair[0])):
                examples, groups = zip(*chunk, strict=True)
                encoded = task.encode(list(examples), encoder)
                yield (
                    [one._replace(group=own) for one, own in zip(encoded, groups, strict=True)]
                    if group
                    else encoded
                )

        rows = cached_features(identity, task.row_columns, encode, reader.notes)
        return Split(split, rows, digest, rows.notes, token_kinds=encoder.token_kinds)

    def _reading(self, split: str) -> SplitReader:
        is_scored = split == "train" or split.startswith("dev")
        # A test row is never dropped: its prediction has a fixed place in the output.
        labelled = self.has_labels if split == "train" else is_scored or None
        skips = is_scored and self.data.skip_broken
        return SplitReader(
            self._source(split), self.task.columns, labelled, skips, needs_id=bool(self.data.id)
        )

    def _source(self, split: str) -> Source:
        if isinstance(found := self._find(split), SplitNotFound):
            raise found
        return found

    def _find(self, split: str) -> Source | SplitNotFound:
        if split not in self._sources:
            try:
                source = self._locate(split).laid_out(self.data.columns, self.data.sheet)
                self._sources[split] = self.task.completed(source, self.data)
            except SplitNotFound as missing:
                self._sources[split] = missing
        return self._sources[split]

    def _locate(self, split: str) -> Source:
        task, data = self.task, self.data
        if given := task.files_of(split, data):
            return open_files(given, benchmark=task.source, split=split, encoding=data.encoding)
        if (
            data.train
            and split in ("dev", "test")
            and (source := hub_sibling(data.train, split, encoding=data.encoding))
        ):
            return source
        if task.source is None:
            advice = (
                f"Give data.{split}=FILE." if split in ("train", "dev", "test") else "Use train, dev or test."
            )
            raise SplitNotFound(f"task={task.name} has no {split} data. {advice}")
        directory = data.dir or (str(resources.SAMPLES) if task.bundled else None)
        return find_split(task.source, split, directory, encoding=data.encoding)
