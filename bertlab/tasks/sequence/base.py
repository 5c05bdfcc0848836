"""What classification, multi-label and regression share: one text or a pair in, one row of logits out."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field

from bertlab.data.features import Encoded
from bertlab.data.labels import Labels
from bertlab.data.texts import PAIR_NAMES, TextExample
from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import UserError
from bertlab.models.io.stored import StoredModel
from bertlab.runs.scores import excerpt
from bertlab.tasks.base import RankingKey, TextTask


class SequenceTask(TextTask):
    head_kind = "sequence"
    pair_names = PAIR_NAMES

    pairs: bool | None = None  # None: as the data has it.
    submission: dict[str, str] = {}  # For each test split, the name of its GLUE file.

    @property
    def has_pairs(self) -> bool:
        return bool(self.pairs)

    @abstractmethod
    def targets_of(self, labels: Sequence[Any]) -> Sequence[Any]:
        """What the loss compares the logits with. Any value will do for an unlabelled example."""

    def synthetic_record(self, number: int, words: Callable[[int], str], room: int) -> dict[str, Any]:
        labels = getattr(self, "labels", None) or [0, 1]
        pair = {} if self.pairs is False else {"text_pair": words(room)}
        return {"text": words(room + 2), **pair, "label": labels[number % len(labels)]}

    def example_from(self, given: Any, number: int) -> TextExample:
        texts = [given] if isinstance(given, str) else given
        if isinstance(given, Mapping):
            texts = [given[key] for key in ("text", "text_pair") if key in given]
        sizes = {None: (1, 2), False: (1,), True: (2,)}[self.pairs]
        if (
            not isinstance(texts, Sequence)
            or len(texts) not in sizes
            or not all(isinstance(t, str) for t in texts)
        ):
            form = "a (text, text_pair) tuple of strings" if self.pairs else "a string"
            if isinstance(given, Mapping):
                form = "a dict with a string under " + ("text and text_pair" if self.pairs else "text")
            raise UserError(f"Input {number} should be {form} for this model, not {given!r:.80}.")
        return TextExample(
            number, texts[0].strip(), texts[1].strip() if texts[1:] else None, None, f"input {number}"
        )

    def encode(self, examples: Sequence[TextExample], encoder: InputEncoder) -> list[Encoded]:
        firsts = self.tokenize([example.text for example in examples], encoder)
        seconds = self.tokenize([example.text_pair or "" for example in examples], encoder)
        targets = self.targets_of([example.label for example in examples])
        encoded = []
        for example, first, second, target in zip(examples, firsts, seconds, targets, strict=True):
            tokens, is_cut = self.inputs_for(first, None if example.text_pair is None else second, encoder)
            record = {"id": example.id, "label": example.label, "text": excerpt(example.text)}
            if example.text_pair is not None:
                record["text_pair"] = excerpt(example.text_pair)
            row = {**tokens._asdict(), "target": target}
            stratum = target if isinstance(target, int) else 0
            encoded.append(Encoded(record, [row], is_cut, stratum))
        return encoded

    def tokenize(self, texts: Sequence[str], encoder: InputEncoder) -> list[list[int]]:
        """As much of each text as `inputs_for` can use, and a token more if there is one."""
        return encoder.tokenize_starts(texts)

    def inputs_for(
        self, first: list[int], second: list[int] | None, encoder: InputEncoder
    ) -> tuple[Tokens, bool]:
        """The tokens of an example's row, and whether any were cut off."""
        if second is None:
            room = encoder.room(pair=False)
            return encoder.join(first[:room]), len(first) > room
        kept = encoder.fit(len(first), len(second))
        return encoder.join(first[: kept[0]], second[: kept[1]]), kept != (len(first), len(second))

    def submission_files(self, split: str, answers: Sequence[str]) -> dict[str, str]:
        if split not in self.submission:
            return {}
        lines = ["index\tprediction", *(f"{index}\t{answer}" for index, answer in enumerate(answers))]
        return {self.submission[split]: "\n".join(lines)}


class LabelledTask(SequenceTask):
    """Its outputs are classes with names."""

    names_outputs = True

    labels: list[str] | None = Field(default=None, min_length=2)  # None: those of the train split.
    aliases: dict[str, list[str]] = {}  # Other spellings of a label.

    @property
    def _names(self) -> list[str]:
        assert self.labels is not None, "fitted() or for_model() comes first"
        return self.labels

    @property
    def _spellings(self) -> Labels:
        return Labels(self._names, self.aliases)

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        names = self.labels or [name.removeprefix("LABEL_") for name in labels or stored.labels]
        return self.but(labels=names)

    def ranking_key(self, label: str | None) -> RankingKey:
        if (name := self._spellings.find(label)) is None:
            raise UserError(f"Say which class to rank by, with label= one of: {', '.join(self._names)}.")
        return lambda prediction: prediction["scores"][name]

    def _by_name(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self._names, values.tolist(), strict=True))


def label_and_texts(example: Encoded) -> dict[str, Any]:
    """What a scored split's line has beyond the prediction, so that it can be read without the data file."""
    record = example.record
    return {key: record[key] for key in ("label", "text", "text_pair") if record.get(key) is not None}
