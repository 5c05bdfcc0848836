"""Multiple choice: each option is scored beside the passage, with a softmax over the options."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from bertlab.data.batch import Batch, pad
from bertlab.data.features import Encoded, Features
from bertlab.data.reader import SplitReader
from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.tasks.base import EXCLUDED, TextTask, passage_key, with_outputs
from bertlab.tasks.calibration import log_softmax
from bertlab.tasks.choice.reader import ChoiceExample, read_choices
from bertlab.tasks.metrics import collapse_warnings, defined
from bertlab.tasks.windows import end_to_end
from bertlab.training.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor

_BLANK = re.compile(r"(?<![^\W_])_+|_+(?![^\W_])")  # Not the underscore inside a name_like_this.


class Choice(TextTask):
    head_kind = "choice"
    input_keys = ("context", "question")
    row_columns = {"target": np.int32}
    splits_by_passage = True

    max_length: int = 512
    cached: Literal["first"] = "first"
    query_length: int = 128

    @property
    def objective(self) -> Objective:
        return Objective("accuracy")

    def read(self, reader: SplitReader) -> Iterator[ChoiceExample]:
        return read_choices(reader)

    def example_from(self, given: Any, number: int) -> ChoiceExample:
        fields: Any = given if isinstance(given, Mapping) else {}
        context, question, options = fields.get("context", ""), fields.get("question"), fields.get("options")
        is_list = isinstance(options, list | tuple) and 2 <= len(options) <= len(ascii_uppercase)
        if not is_list or not all(isinstance(text, str) for text in (context, question, *options)):
            raise UserError(f"Input {number} should be a dict with context, question and a list of options.")
        names = tuple(ascii_uppercase[: len(options)])
        return ChoiceExample(number, context, question, tuple(options), names, None, None, f"input {number}")

    def texts_of(self, example: ChoiceExample) -> list[str]:
        return [example.context, example.question, *example.options]

    def synthetic_record(self, number: int, words: Callable[[int], str], room: int) -> dict[str, Any]:
        options = [f"{words(min(self.query_length, room // 2) - 2)} {letter}" for letter in "abcd"]
        return {
            "context": words(room),
            "question": words(1),
            "options": options,
            "answer": "ABCD"[number % 4],
        }

    def encode(self, examples: Sequence[ChoiceExample], encoder: InputEncoder) -> list[Encoded]:
        passages = encoder.tokenize_starts([example.context or example.question for example in examples])
        endings = iter(encoder.tokenize([text for example in examples for text in _endings(example)]))
        return [
            self._encode(example, passage, [next(endings) for _ in example.options], encoder)
            for example, passage in zip(examples, passages, strict=True)
        ]

    def _encode(
        self, example: ChoiceExample, passage: list[int], endings: list[list[int]], encoder: InputEncoder
    ) -> Encoded:
        budgets, room = encoder.budgets, encoder.room(pair=True)
        ending_room = budgets.second if budgets else room
        is_cut = max(map(len, endings)) > ending_room
        if is_cut:
            endings = _with_shorter_question(example, encoder, ending_room)
        # One cut for all options, so that none gains by seeing more of the passage.
        passage_room = budgets.first if budgets else room - max(map(len, endings))
        row = end_to_end([encoder.join(passage[:passage_room], ending) for ending in endings])._asdict()
        record = {
            "id": example.id,
            "names": example.option_names,
            "label": example.label,
            "group": example.group,
        }
        is_cut |= len(passage) > passage_room
        key = passage_key(example.context or example.question)
        return Encoded(record, [row | {"target": example.label or 0}], is_cut, key)

    def distributions(self, logits: Tensor, batch: Batch) -> Tensor:
        return pad(logits[:, 0], batch.sequences_per_row, EXCLUDED)

    def row_output(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0]

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        names, probabilities = example.record["names"], np.exp(log_softmax(outputs[0]))
        return {
            "id": example.record["id"],
            "prediction": names[probabilities.argmax()],
            "scores": dict(zip(names, probabilities.tolist(), strict=True)),
        }

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        predictions, losses = [], []
        hits = defaultdict(list)
        for example, logits in with_outputs(rows, outputs):
            prediction, record = self.decode(example, logits), example.record
            predictions.append(prediction)
            if record["label"] is not None:
                prediction["label"] = record["names"][record["label"]]
                losses.append(-log_softmax(logits[0])[record["label"]])
                for name in ["accuracy", f"accuracy_{record['group']}"] if record["group"] else ["accuracy"]:
                    hits[name].append(prediction["prediction"] == prediction["label"])
        metrics: dict[str, float | None] = {name: fmean(hits[name]) for name in sorted(hits)}
        if losses:
            metrics["loss"] = defined(fmean(losses))
        return Scores(predictions, metrics, warnings=collapse_warnings(predictions, split))


def _endings(example: ChoiceExample) -> list[str]:
    """Each option in the question's blank, or after the question. Without a passage, the option alone."""
    if not example.context:
        return list(example.options)
    before, *after = _BLANK.split(example.question, maxsplit=1)
    return [" ".join(" ".join([before, option, *after]).split()) for option in example.options]


def _with_shorter_question(example: ChoiceExample, encoder: InputEncoder, room: int) -> list[list[int]]:
    """The end of the question, then the whole option."""
    texts = [example.question if example.context else "", *(f" {option}" for option in example.options)]
    question, *options = encoder.tokenize(texts)
    spare = room - max(map(len, options))
    if spare < 0:
        keys = "task.query_length and data.max_length" if encoder.budgets else "data.max_length"
        raise UserError(
            f"{example.where}: an option has {room - spare} tokens, there is room for {room}, and options "
            f"are never cut. Raise {keys}."
        )
    return [question[max(0, len(question) - spare) :] + option for option in options]
