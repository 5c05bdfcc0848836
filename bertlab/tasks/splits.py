"""A task's splits for one run: found, read, tokenized, and held out of train where need be."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bertlab import resources
from bertlab.config.settings import DataSettings
from bertlab.data.batch import starts_of
from bertlab.data.columns import Columns
from bertlab.data.features import Encoded, Features, cached_features, chunked
from bertlab.data.holdout import NO_HASHES, Partition, Split, text_hash, with_groups, with_overlap
from bertlab.data.reader import SplitReader
from bertlab.data.sources import Source, SplitNotFound, find_split, hub_sibling, open_files
from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError

if TYPE_CHECKING:
    from bertlab.tasks.base import TextTask

log = logging.getLogger(__name__)

USUAL_SPLITS = ("train", "dev", "test")
MADE_UP = "made_up"  # The split of the inputs that a task makes up itself.

_READERS_VERSION = 5  # Raise it when a file may read otherwise, or the feature cache would keep the old rows.
_TEXT_HASH = "text_hash"  # A column of each row.
_CHUNK = 2048  # Examples tokenized at a time.


class SplitLoader(ABC):
    """Which splits a run has, and which are parts of train. A subclass finds and reads text or sound."""

    def __init__(self, data: DataSettings, seen: np.ndarray, *, has_labels: bool = True) -> None:
        """`seen` has the hashes of the texts that the model or its teacher has already been trained on."""
        self.data = data
        self.seen = seen if has_labels else NO_HASHES  # Agreement with a teacher is no test of the teacher.
        self._train: Split | None = None
        self.has_labels = has_labels  # If not, train and its held-out parts are only inputs.

    @abstractmethod
    def _lacks_dev_files(self) -> bool: ...

    @abstractmethod
    def _reads_data_root(self) -> bool:
        """Whether any split so far was found there."""

    @abstractmethod
    def _describe(self, rows: Any) -> list[str]: ...

    @property
    def validation_name(self) -> str:
        return "holdout" if self.data.holdout else "dev"

    def with_companions(self, split: str) -> list[str]:
        """The split and those scored along with it, such as MNLI's mismatched, as far as they exist."""
        return [split]

    def scored_in_training(self) -> list[str]:
        """The split that selects the weights, then those that only the selected weights see."""
        names = [self.validation_name, *self.with_companions("dev"), *(["test"] if self.data.test else [])]
        return list(dict.fromkeys(names))

    def is_labelled(self, split: str) -> bool:
        return self.has_labels or not (split == "train" or self._is_held_out(split))

    def refuse_idle_keys(self) -> None:
        """For a new run. A stored one may have them, and `eval` inherits them."""
        if self.data.dev_share and not self._is_held_out("dev"):
            raise UserError(
                "data.dev_share has no effect, as there is a dev split. Leave it out, or set a share of "
                "train aside with data.holdout."
            )

    def anchored(self) -> DataSettings:
        """The settings with the data root written out, so that they hold in any directory."""
        return self.data.but(dir=str(self._root.absolute())) if self._reads_data_root() else self.data

    @property
    def _root(self) -> Path:
        return Path(self.data.dir or os.environ.get("BERTLAB_DATA") or "data").expanduser()

    def _is_held_out(self, split: str) -> bool:
        if split == "holdout" and not self.data.holdout:
            raise UserError("There is no holdout split unless data.holdout gives its share of train.")
        return split == "holdout" or (split == "dev" and bool(self.data.folds or self._lacks_dev_files()))

    def _load(self, name: str, read: Callable[[str, int | None], Split], *, by_passage: bool) -> Split:
        """`read` gives a split's own files, up to a number of examples."""
        data = self.data
        if name != "train" and not self._is_held_out(name):
            split = read(name, data.limit)
        else:
            has_dev = not self._is_held_out("dev")
            whole = read("train", data.limit if has_dev and not data.holdout else None)
            split = Partition(data, by_passage, self.seen).part(whole, name, has_dev=has_dev)
        if data.dev_size and name.startswith(("dev", "holdout")):
            split = split.drawn(0, data.dev_size, by_passage=by_passage)
        if name == "train":
            self._train = split
        elif (train := self._train) and not (data.out_of_fold and self._is_held_out(name)):
            # A split that is loaded after train is compared with it.
            texts = np.append(train.texts, self.seen)
            split = with_overlap(split, texts, train.rows.groups if data.group else NO_HASHES)
        return split

    def _reader(self, split: str, source: Source, columns: Columns, *, needs_id: bool) -> SplitReader:
        is_scored = split == "train" or split.startswith("dev")
        # A test row is never dropped: its prediction has a fixed place in the output.
        labelled = self.has_labels if split == "train" else is_scored or None
        return SplitReader(source, columns, labelled, is_scored and self.data.skip_broken, needs_id=needs_id)

    def _log(self, split: Split, level: int = logging.INFO, files: str | None = None) -> None:
        data, facts = self.data, self._describe(split.rows)
        facts += [f"{count:,} {note.replace('_', ' ')}" for note, count in split.notes.items()]
        if self._is_held_out(split.name):
            is_fold = split.name == "dev" and data.folds
            part = f"fold {data.fold} of the {data.folds} in" if is_fold else "held out of"
            part = f"scored in {data.out_of_fold} folds of" if data.out_of_fold else part
            facts += [f"{part} train{f' by {data.group!r}' if data.group else ''} with data.seed={data.seed}"]
        elif files:
            facts += [f"from {files}"]
        log.log(level, "%s: %s", split.name, ", ".join(facts))


class Splits(SplitLoader):
    """Of a text task."""

    def __init__(
        self,
        task: "TextTask",
        data: DataSettings,
        unlabelled: str | list[str] | None = None,
        seen: np.ndarray = NO_HASHES,
    ) -> None:
        """Where there is no train split, the `unlabelled` files take its place, or else made-up inputs."""
        has_labels = not (unlabelled or data.made_up) or bool(data.train or task.source)
        self._unlabelled = unlabelled
        super().__init__(data if has_labels else data.but(train=unlabelled), seen, has_labels=has_labels)
        self.task = with_columns(task, text=data.text, text_pair=data.text_pair, label=data.label, id=data.id)
        self._sources: dict[str, Source | SplitNotFound] = {}
        if data.dir and task.source is None:
            raise UserError(f"task={task.name} reads single files: give data.train=FILE instead of data.dir.")

    def fit_task(self, split: str) -> "TextTask":
        """Settle what the task takes from the data, such as its labels."""
        self.task = self.task.fitted(self._text_reader("train" if self._is_held_out(split) else split))
        return self.task

    def load(self, name: str, encoder: InputEncoder, *, quietly: bool = False) -> Split:
        split = self._load(name, partial(self._read, encoder), by_passage=self.task.splits_by_passage)
        files = None if self._is_held_out(name) else self._source(name).description
        self._log(split, logging.DEBUG if quietly else logging.INFO, files)
        return split

    def settle_folds(self, encoder: InputEncoder) -> None:
        """Leave `data.out_of_fold` on only where it applies."""
        partition = Partition(self.data, False, self.seen)
        if self.data.out_of_fold and not (
            self._is_held_out("dev") and partition.suits_folds(self._read(encoder, "train", None))
        ):
            self.data = self.data.but(out_of_fold=None)

    def texts(self, split: Split) -> list[list[str]]:
        """Each example's, read again from the files."""
        reader = self._text_reader("train" if self._is_held_out(split.name) else split.name).aside()
        found: list[list[str]] = []
        for texts in map(self.task.texts_of, self.task.read(reader)):  # A split keeps the order of its files.
            if text_hash(*texts) == split.texts[len(found)]:
                found.append(texts)
            if len(found) == split.example_count:
                break
        return found

    def examples(self, split: str, count: int) -> list[Any]:
        """The first ones of the files that this split comes from."""
        reader = self._text_reader("train" if self._is_held_out(split) else split).aside()
        return list(islice(self.task.read(reader), count))

    def whole(self, names: list[str], encoder: InputEncoder) -> list[Features]:
        """All rows of the files that these splits come from."""
        own = dict.fromkeys("train" if self._is_held_out(name) else name for name in names)
        return [self._read(encoder, name, self.data.limit).rows for name in own]

    def further(self, encoder: InputEncoder) -> list[Split]:
        """The inputs without labels that a student reads beside train."""
        found = (
            [self.load_unlabelled(self._unlabelled, encoder)] if self._unlabelled and self.has_labels else []
        )
        if self.data.made_up and (self.data.train or self.task.source):
            split = self._without_scored_texts(self._read(encoder, MADE_UP, self.data.limit), encoder)
            self._log(split, files=self._source(MADE_UP).description)
            found.append(split)
        return found

    def load_unlabelled(self, files: str | list[str], encoder: InputEncoder) -> Split:
        """`data.columns` and `data.sheet` describe the labelled files, and this one has another shape."""
        data = self.data.but(train=files, columns=None, sheet=None, id=None, group=None)
        whole = Splits(self.task, data)
        whole.has_labels = False
        split = replace(whole._read(encoder, "train", self.data.limit), name="unlabelled")
        split = self._without_scored_texts(split, encoder)
        log.info(
            "unlabelled: %s examples, from %s", f"{split.example_count:,}", whole._source("train").description
        )
        return split

    def _without_scored_texts(self, split: Split, encoder: InputEncoder) -> Split:
        """A student that learnt its teacher's answers to these very texts would seem to keep all."""
        if self.data.overlap == "allow":
            return split
        whole = Splits(self.task, self.data.but(dev_size=None), seen=self.seen)
        whole.has_labels = self.has_labels
        scored = [whole.load(name, encoder, quietly=True).texts for name in whole.scored_in_training()]
        if not (is_scored := np.isin(split.texts, np.concatenate(scored))).any():
            return split
        if is_scored.all():
            key = "data.made_up" if split.name == MADE_UP else "distill.unlabelled"
            raise UserError(f"{key} has only texts that the student is scored on. Give others.")
        log.info("Leaving out %s unlabelled texts that the student is scored on.", f"{is_scored.sum():,}")
        return split.subset(~is_scored, split.name)

    def with_companions(self, split: str) -> list[str]:
        names = [split]
        is_replaced = getattr(self.data, split, None) or (split == "dev" and self.data.folds)
        for companion in [] if is_replaced else self.task.companions.get(split, []):
            if isinstance(missing := self._find(companion), SplitNotFound):
                log.warning("The %s split is left out. %s", companion, missing)
            else:
                names.append(companion)
        return names

    def files(self, split: str) -> list[str] | None:
        """None for a part of train."""
        return None if self._is_held_out(split) else list(map(str, self._source(split).files))

    def digests(self) -> list[str]:
        """Of the files that train and dev come from."""
        return [self._source(name).fingerprint() for name in ("train", "dev") if not self._is_held_out(name)]

    def _lacks_dev_files(self) -> bool:
        source = self.task.source
        may_lack_them = self.data.train or ("dev" not in source.files if source else self.data.made_up)
        return bool(may_lack_them) and isinstance(self._find("dev"), SplitNotFound)

    def _reads_data_root(self) -> bool:
        if self.task.source is None or self.task.bundled:
            return False
        found = [source for name, source in self._sources.items() if not given_files(name, self.data)]
        files = [source.files[0].absolute() for source in found if isinstance(source, Source)]
        return any(file.is_relative_to(self._root.absolute()) for file in files)

    def _describe(self, rows: Features) -> list[str]:
        count, cut = rows.example_count, f"{rows.truncated_share:.1%}"
        examples = f"{count:,} examples" + (" (data.limit)" if count == self.data.limit else "")
        if len(rows) == count:
            return [examples, f"{cut} truncated"]
        # One cut row marks its whole example.
        return [
            examples,
            f"in {len(rows):,} {self.task.row_name}",
            f"{cut} of the examples with a truncated part",
        ]

    def _read(self, encoder: InputEncoder, split: str, limit: int | None) -> Split:
        task, reader, group = self.task, self._text_reader(split), self.data.group
        digest = reader.source.fingerprint()
        identity = [
            _READERS_VERSION,
            _TEXT_HASH,
            digest,
            encoder.fingerprint,
            task.as_node(),
            *task.foreign_source(),
            limit,
            reader.labelled,
            reader.skip_broken,
            *(["with unknown labels"] if getattr(task, "keeps_unknown_labels", False) else []),
            *([{"group": group, "required": split == "train"}] if group else []),
        ]

        def encode() -> Iterator[list[Encoded]]:
            read = with_groups(reader, task.read, group, required=split == "train")
            for chunk in chunked(islice(read, limit), _CHUNK, lambda pair: task.input_count(pair[0])):
                encoded = task.encode([example for example, _ in chunk], encoder)
                yield [
                    _with_hashes(one, task.texts_of(example), own)
                    for one, (example, own) in zip(encoded, chunk, strict=True)
                ]

        rows = cached_features(identity, {**task.row_columns, _TEXT_HASH: np.int64}, encode, reader.notes)
        texts = rows.column(_TEXT_HASH)[starts_of(rows.rows_per_example)]
        return Split(split, rows, digest, texts, rows.notes, token_kinds=encoder.token_kinds)

    def _is_made_up(self, split: str) -> bool:
        """Then the keys that describe the user's files do not apply to it."""
        is_all = self.data.made_up and not (self.data.train or self.task.source)
        return split == MADE_UP or (split == "train" and bool(is_all))

    def _text_reader(self, split: str) -> SplitReader:
        if self._is_made_up(split):
            return SplitReader(self._source(split), Columns(), labelled=False)
        return self._reader(split, self._source(split), self.task.columns, needs_id=bool(self.data.id))

    def _source(self, split: str) -> Source:
        if isinstance(found := self._find(split), SplitNotFound):
            raise found
        return found

    def _find(self, split: str) -> Source | SplitNotFound:
        if split not in self._sources:
            try:
                self._sources[split] = self._locate(split)
            except SplitNotFound as missing:
                self._sources[split] = missing
        return self._sources[split]

    def _locate(self, split: str) -> Source:
        if self._is_made_up(split):
            return self.task.locate(MADE_UP, self.data)
        return self.task.locate(split, self.data).laid_out(self.data.columns, self.data.sheet)


def _with_hashes(encoded: Encoded, texts: list[str], group: int) -> Encoded:
    """An example whose family does not name its texts is known by its tokens."""
    known_by = texts or [",".join(map(str, row["input_ids"])) for row in encoded.rows]
    hashed = {_TEXT_HASH: text_hash(*known_by)}
    return encoded._replace(rows=[{**row, **hashed} for row in encoded.rows], group=group)


def given_files(split: str, data: DataSettings) -> str | list[str] | None:
    return getattr(data, split) if split in USUAL_SPLITS else None


def locate_split(task: "TextTask", split: str, data: DataSettings) -> Source:
    """The user's files, else the split of the Hub set that train is from, else the task's own."""
    encoding = data.encoding
    if given := given_files(split, data):
        return open_files(given, benchmark=task.source, split=split, encoding=encoding)
    if (
        data.train
        and split in ("dev", "test")
        and (source := hub_sibling(data.train, split, encoding=encoding))
    ):
        return source
    if task.source is None:
        advice = f"Give data.{split}=FILE." if split in USUAL_SPLITS else "Use train, dev or test."
        raise SplitNotFound(f"task={task.name} has no {split} data. {advice}")
    directory = data.dir or (str(resources.SAMPLES) if task.bundled else None)
    return find_split(task.source, split, directory, encoding=encoding)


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
