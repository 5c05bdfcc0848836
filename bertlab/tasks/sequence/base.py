"""What classification, multi-label and regression share: one text or a pair in, one row of logits out."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from bertlab.config.schema import Share
from bertlab.data.features import Encoded, Features
from bertlab.data.labels import Labels
from bertlab.data.texts import PAIR_NAMES, TextExample
from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import UserError, counted
from bertlab.models.io.stored import StoredModel
from bertlab.runs.metrics import answers_in
from bertlab.runs.scores import excerpt, first_few, is_correct, is_judged
from bertlab.tasks.abstention import Familiar, least_confidence, precision_steps
from bertlab.tasks.base import RankingKey, TextTask
from bertlab.tasks.calibration import Calibration
from bertlab.training.objective import Scores

# A little over nine in ten, so that chance seldom leaves fewer. Each point more lets many strangers in.
_USUAL_COVERAGE = 0.91


class SequenceTask(TextTask):
    head_kind = "sequence"
    pair_names = PAIR_NAMES

    pairs: bool | None = None  # None: as the data has it.
    submission: dict[str, str] = {}  # For each test split, the name of its GLUE file.
    coverage: Annotated[float, Field(gt=0, le=1)] | None = None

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

    @property
    def output_count(self) -> int:
        return len(self.head.labels) or 1

    def row_weights(self, targets: np.ndarray) -> np.ndarray:
        return np.ones(len(targets))

    def groups(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Sets of rows that are alike, each as a mask under its name: for scores, the quarters."""
        quarters = 4 * targets.argsort(kind="stable").argsort() // len(targets)
        return {f"quarter {number + 1}": quarters == number for number in range(4)}

    def _are_unlike(
        self, familiar: Familiar | None, familiarity: np.ndarray | None, count: int
    ) -> np.ndarray:
        if familiar is None or familiarity is None:
            return np.zeros(count, bool)
        return familiarity < familiar.threshold(self.coverage or _USUAL_COVERAGE)

    def predicted(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        logits, familiarity = self._without_states(outputs)
        prediction = self.decode(example, logits)
        self.mark_abstentions([prediction], self.calibration, familiarity)
        return prediction

    def scored(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        logits, familiarity = self._without_states(outputs)
        scores = self.score(rows, logits, split)
        self.mark_abstentions(scores.predictions, self.calibration, familiarity)
        return scores

    def calibrate_abstention(self, scores: Scores, familiar: Familiar | None, familiarity: Any) -> None:
        """From the lines of the selecting split. What a teacher's calibration said of it does not hold."""
        lines = scores.predictions
        is_unlike = self._are_unlike(familiar, familiarity, len(lines))
        judged = [line for line in compress(lines, ~is_unlike) if is_judged(line)]
        steps = precision_steps(
            np.array([line["confidence"] for line in judged]), np.array([*map(is_correct, judged)], bool)
        )
        if familiar or scores.calibration:
            scores.calibration = (scores.calibration or Calibration()).but(
                familiar=familiar, precision_steps=steps
            )
        if self.least_confidence(scores.calibration) > 1:
            scores.warnings.append(
                f"The held-out rows vouch for a precision of {steps[-1][0]:.1%} at most, so with this "
                "task.min_precision the model always abstains. Lower it, or label more rows."
            )
        self.mark_abstentions(lines, scores.calibration, familiarity)

    def mark_abstentions(
        self, lines: Sequence[dict[str, Any]], calibration: Calibration | None, familiarity: np.ndarray | None
    ) -> None:
        least, familiar = self.least_confidence(calibration), calibration.familiar if calibration else None
        for line, is_unlike in zip(lines, self._are_unlike(familiar, familiarity, len(lines)), strict=True):
            line["abstain"] = bool(is_unlike or (least > 0 and not line["confidence"] >= least))

    def least_confidence(self, calibration: Calibration | None) -> float:
        return 0.0

    def _without_states(
        self, outputs: Sequence[np.ndarray]
    ) -> tuple[Sequence[np.ndarray], np.ndarray | None]:
        """A model that knows its familiar texts follows each row's logits with its first token's state."""
        familiar = self.calibration.familiar if self.calibration else None
        if familiar is None or len(outputs[0]) == (count := self.output_count):
            return outputs, None
        both = np.stack(outputs)
        return list(both[:, :count]), familiar.familiarity(both[:, count:])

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
    min_precision: Share | None = None
    # No keys: the starting model's classes, which stay; and whether a row may have a label that it lacks.
    earlier_labels: list[str] = Field(default=[], exclude=True)
    keeps_unknown_labels: bool = Field(default=False, exclude=True)

    @property
    def _names(self) -> list[str]:
        assert self.labels is not None, "fitted() or for_model() comes first"
        return self.labels

    @property
    def output_count(self) -> int:
        return len(self._names)  # Each prediction asks, and a `head` indexes all spellings of all labels.

    @property
    def _spellings(self) -> Labels:
        return Labels(self._names, self.aliases, is_open=self.keeps_unknown_labels)

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        names = self.labels or [name.removeprefix("LABEL_") for name in labels or stored.labels]
        return self.but(labels=names, keeps_unknown_labels=True)

    def least_confidence(self, calibration: Calibration | None) -> float:
        steps = calibration.precision_steps if calibration else []
        return least_confidence(steps, self.min_precision) if self.min_precision else 0.0

    def scored(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        """A label that the model lacks is a mistake. If it lacks all, they are spelt in another way."""
        scores, known = super().scored(rows, outputs, split), set(self._names)
        labels = [own for line in scores.predictions if (own := answers_in(line.get("label", [])))]
        if unknown := Counter(name for own in labels for name in own - known):
            named = first_few([f"{name!r} ({count:,})" for name, count in unknown.most_common()], 10)
            if not any(own & known for own in labels):
                raise UserError(
                    f"No label of {split} was seen in training. It has {named}, and the model "
                    f"{first_few(self._names, 10)}."
                )
            count = sum(not own <= known for own in labels)
            scores.warnings.insert(
                0,
                f"Counted as wrong, for a label that the model lacks: {counted(count, 'row')} of {split}, "
                f"with {named}.",
            )
        return scores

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
