"""Extractive question answering, as in SQuAD: a start and an end in sliding windows over the context."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import PositiveInt

from bertlab.data.batch import Batch, pad
from bertlab.data.features import Encoded, Features, Row
from bertlab.data.reader import SplitReader
from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.tasks.base import (
    EXCLUDED,
    OutputKind,
    RankingKey,
    TextTask,
    passage_key,
    with_outputs,
    without_label,
)
from bertlab.tasks.calibration import log_softmax
from bertlab.tasks.metrics import defined
from bertlab.tasks.qa.decode import BestSpans, best_spans
from bertlab.tasks.qa.metrics import grade_answer, summarise
from bertlab.tasks.qa.reader import Answer, SpanExample, read_questions
from bertlab.tasks.windows import owning_window, window_starts
from bertlab.training.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_TOLERATED_LONG_SHARE = 0.02  # SQuAD itself has a few answers beyond the usual limit.
_NO_ANSWER = 2**31  # The place in the text that the first token's logits are about.


class Span(TextTask):
    head_kind = "span"
    input_keys = ("question", "context")
    row_columns = {
        "target": list[np.int32],  # The answer's first and last token; 0 and 0 where it is absent.
        "offsets": list[np.int32],  # Of each context token, its start and end in characters.
        "may_start": list[np.int8],  # Of each context token, whether this is its best window.
    }
    splits_by_passage = True

    max_length: PositiveInt = 384
    cached: Literal["second"] = "second"
    doc_stride: PositiveInt = 128  # From one window's start to the next: a step, not an overlap.
    n_best: PositiveInt = 20
    max_answer_length: PositiveInt = 30
    unanswerable: bool | None = None  # Whether "no answer" is an answer. None: as the data has it.
    null_threshold: float = 0.0  # By how much "no answer" must outscore the best span.

    @property
    def output(self) -> OutputKind:
        return "answers"

    @property
    def objective(self) -> Objective:
        return Objective("f1", beside=["exact_match"])

    def fitted(self, reader: SplitReader) -> Self:
        if self.unanswerable is not None:
            return self
        examples = read_questions(reader.aside(), unanswerable=True)
        if count := sum(example.answers == () for example in examples):
            log.info(
                "%s questions have no answer, so the model may give none. If they lack one by mistake, set "
                "task.unanswerable=false.", f"{count:,}",
            )  # fmt: skip
        return self.but(unanswerable=count > 0)

    @property
    def has_windows(self) -> bool:
        return True

    def without_layout(self) -> Self:
        """A question is cut to `query_length` in an ordinary model too, so a longer one stays."""
        return self.but(query_length=max(self.query_length, super().without_layout().query_length))

    def read(self, reader: SplitReader) -> Iterator[SpanExample]:
        return read_questions(reader, unanswerable=bool(self.unanswerable))

    def example_from(self, given: Any, number: int) -> SpanExample:
        texts = [given.get("question"), given.get("context")] if isinstance(given, Mapping) else given
        if not isinstance(texts, list | tuple) or [isinstance(text, str) for text in texts] != [True, True]:
            raise UserError(
                f"Input {number} should be a (question, context) tuple, or a dict with those keys."
            )
        return SpanExample(number, texts[0].strip(), texts[1], None, f"input {number}")

    def synthetic_record(self, number: int, words: Callable[[int], str], room: int) -> dict[str, Any]:
        asked = min(self.query_length, room // 2)
        context = words(room - asked)
        return {"question": words(asked), "context": context, "answer": context[0], "answer_start": 0}

    def encode(self, examples: Sequence[SpanExample], encoder: InputEncoder) -> list[Encoded]:
        questions = encoder.tokenize_starts([example.question for example in examples])
        contexts = encoder.tokenize_with_offsets([example.context for example in examples])
        return [self._encode(*parts, encoder) for parts in zip(examples, questions, contexts, strict=True)]

    def _encode(
        self,
        example: SpanExample,
        question: list[int],
        context: tuple[list[int], np.ndarray],
        encoder: InputEncoder,
    ) -> Encoded:
        ids, offsets = context
        budgets, room = encoder.budgets, encoder.room(pair=True)
        kept = question[: budgets.first if budgets else min(self.query_length, room // 2)]
        width = budgets.second if budgets else room - len(kept)
        starts = window_starts(len(ids), width, self.doc_stride)
        owners = owning_window(len(ids), width, starts)
        answer = _answer_tokens(offsets, example.answers[0]) if example.answers else None
        rows = []
        for number, start in enumerate(starts):
            window = slice(start, start + width)
            tokens = encoder.join(kept, ids[window])
            target = [0, 0]
            if answer and window.start <= answer[0] and answer[1] < window.stop:
                target = [token - start + tokens.segment_lengths[0] for token in answer]
            may_start = (owners[window] == number).astype(np.int8)
            rows.append(
                {
                    **tokens._asdict(),
                    "target": target,
                    "offsets": offsets[window].ravel(),
                    "may_start": may_start,
                }
            )
        gold = (
            None if example.answers is None else [*(it.text for it in example.answers), *example.paraphrases]
        )
        record = {"id": example.id, "context": example.context, "answers": gold}
        return Encoded(record, rows, len(kept) < len(question), passage_key(example.context))

    def cached_parts(self, tokens: list[int], encoder: InputEncoder) -> list[list[int]]:
        assert encoder.budgets is not None
        width = encoder.budgets.second
        return [tokens[start : start + width] for start in window_starts(len(tokens), width, self.doc_stride)]

    def distributions(self, logits: Tensor, batch: Batch) -> Tensor:
        return pad(logits, batch.inputs.lengths, EXCLUDED)  # [rows, longest, 2]

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        return super().imitation_loss(logits, teacher.nan_to_num(EXCLUDED), batch, temperature)

    def characters_of(self, row: Row) -> np.ndarray:
        characters, first = np.full((len(row["input_ids"]), 2), -1), row["segment_lengths"][0]
        characters[0] = _NO_ANSWER
        characters[first : first + len(row["may_start"])] = row["offsets"].reshape(-1, 2)
        return characters

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        return self._prediction(example, self._answers(example, outputs))

    def ranking_key(self, label: str | None) -> RankingKey:
        # Where a model can abstain, its lead over "no answer" compares better between passages.
        return without_label(lambda one: -one["null_odds"] if self.unanswerable else one["score"], label)

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        predictions, n_best, graded, losses, lengths = [], {}, [], [], []
        for example, logits in with_outputs(rows, outputs):
            answers = self._answers(example, logits)
            prediction = self._prediction(example, answers)
            predictions.append(prediction)
            n_best[prediction["id"]] = answers.n_best()
            if (gold := example.record["answers"]) is not None:
                grade = grade_answer(
                    answers.best.text, gold, answers.null_odds, self.null_threshold, example.record["context"]
                )
                prediction |= {"answers": gold, **grade.scores}
                graded.append(grade)
                lengths += [_answer_length(example)] if gold else []
                windows = zip(example.rows, logits, strict=True)
                losses += [-log_softmax(both)[row["target"], [0, 1]].mean() for row, both in windows]
        files = {
            "predictions": {one["id"]: one["prediction"] for one in predictions},
            "nbest_predictions": n_best,
        }
        if self.unanswerable:
            files["null_odds"] = {one["id"]: one["null_odds"] for one in predictions}
        prefix = "" if split == "dev" else f"{split}_"
        scores = Scores(
            predictions, files={f"{prefix}{name}.json": json.dumps(v, indent=1) for name, v in files.items()}
        )
        if graded:
            scores.metrics = {**summarise(graded), "loss": defined(fmean(losses))}
        scores.warnings += self._length_warnings(lengths, split)
        if len(predictions) > 1 and not any(one["prediction"] for one in predictions):
            scores.warnings.append(
                f"Collapsed: the model answers none of the {len(predictions)} {split} questions."
            )
        return scores

    def _length_warnings(self, lengths: Sequence[float], split: str) -> list[str]:
        too_long = [length for length in lengths if length > self.max_answer_length]
        if len(too_long) <= _TOLERATED_LONG_SHARE * len(lengths):
            return []
        longest = max(too_long)
        advice = f"The longest has {longest} tokens." if longest < math.inf else "Some fit no window at all."
        return [
            f"{len(too_long):,} of {len(lengths):,} {split} answers exceed task.max_answer_length="
            f"{self.max_answer_length}, so the model cannot give them whole. {advice}"
        ]

    def _answers(self, example: Encoded, outputs: Sequence[np.ndarray]) -> BestSpans:
        return best_spans(example, outputs, self.n_best, self.max_answer_length, bool(self.unanswerable))

    def _prediction(self, example: Encoded, answers: BestSpans) -> dict[str, Any]:
        odds = answers.null_odds
        chosen = (
            answers.null if answers.null and odds is not None and odds > self.null_threshold else answers.best
        )
        return {
            "id": example.record["id"],
            "prediction": chosen.text,
            "start": chosen.start,
            "score": chosen.score,
            "probability": answers.probability(chosen),
            **({} if odds is None else {"null_odds": odds}),
        }


def _answer_length(example: Encoded) -> float:
    """In tokens, of the answer that the loss aims at. It is infinite if no window holds all of it."""
    targets = (row["target"] for row in example.rows)
    return next((int(last - first) + 1 for first, last in targets if last), math.inf)


def _answer_tokens(offsets: np.ndarray, answer: Answer) -> tuple[int, int] | None:
    """The first and last token that overlap the answer; None if the tokenizer dropped all of it."""
    overlapping = np.flatnonzero(
        (offsets[:, 1] > answer.start) & (offsets[:, 0] < answer.start + len(answer.text))
    )
    return (int(overlapping[0]), int(overlapping[-1])) if len(overlapping) else None
