"""The entities in a text, from a tag for each word."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, PositiveInt
from tokenizers import Encoding

from bertlab.data.batch import Batch, pad
from bertlab.data.features import Encoded, Features, Row
from bertlab.data.reader import SplitReader
from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.models.heads import Head
from bertlab.models.io.stored import StoredModel
from bertlab.runs.metrics import answers_in
from bertlab.tasks.base import OutputKind, TextTask, refuse_repeats, with_outputs
from bertlab.tasks.calibration import log_softmax
from bertlab.tasks.metrics import defined, score_sets
from bertlab.tasks.tagging.reader import TagExample, read_entities, survey_types, text_of_words
from bertlab.tasks.tagging.tags import OUTSIDE, Entity, Scheme, entities_in, iob2_tags, prefixed
from bertlab.tasks.tagging.words import Words, split_into_words, windows_at_word_edges
from bertlab.tasks.windows import owning_window
from bertlab.training.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor

_UNTAGGED = -100  # The target of a special token, of a word's later pieces, and of another window's word.


class Tag(TextTask):
    head_kind = "tokens"
    names_outputs = True
    row_columns = {
        "token_targets": list[np.int32],
        "firsts": list[np.int32],  # The first token of each word that is read from this window.
        "edges": list[np.int32],  # Where each of those starts and ends, in characters.
    }

    max_length: PositiveInt = 256
    labels: list[str] | None = Field(default=None, min_length=2)  # None: IOB2 for the train split's types.
    # The tag that each number in the data stands for. It is `labels` as the user gave them, since a model
    # from elsewhere has its own order.
    numbering: list[str] | None = None

    @property
    def has_pairs(self) -> bool:
        return False

    @property
    def output(self) -> OutputKind:
        return "entities"

    @property
    def objective(self) -> Objective:
        return Objective("f1")

    @property
    def head(self) -> Head:
        return Head(self.head_kind, self.name, self._tags)

    @property
    def _tags(self) -> list[str]:
        assert self.labels is not None, "fitted() or for_model() comes first"
        return self.labels

    def fitted(self, reader: SplitReader) -> Self:
        if reader.columns.text_pair:
            raise UserError(f"data.text_pair is given, but task={self.name} takes single texts.")
        refuse_repeats(self.labels)
        if self.labels and OUTSIDE not in self.labels and self.numbering is None:
            raise UserError(
                f"task.labels lists tags, such as [O,B-PER,I-PER], and {OUTSIDE} is not among them."
            )
        return self._with_tags(self.labels or iob2_tags(survey_types(reader)))

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        if stored.head != self.head_kind:
            return self._with_tags(self.labels or stored.labels)  # Loading it says what is wrong.
        tags = list(labels or stored.labels)
        if all(tag.startswith("LABEL_") for tag in tags):
            raise UserError(
                f"{stored.location} does not name its tags. Name them in order in id2label in its "
                "config.json or, to evaluate it, with checkpoint_labels=[O,B-PER,...]."
            )
        return self._with_tags(tags)

    def _with_tags(self, tags: list[str]) -> Self:
        return self.but(
            labels=tags, numbering=self.labels or [] if self.numbering is None else self.numbering
        )

    def read(self, reader: SplitReader) -> Iterator[TagExample]:
        return read_entities(reader, Scheme(self._tags).types, self.numbering or ())

    def example_from(self, given: Any, number: int) -> TagExample:
        content = given.get("text", given.get("tokens")) if isinstance(given, Mapping) else given
        if isinstance(content, str):
            return TagExample(number, content, None, None, f"input {number}")
        if isinstance(content, list) and all(isinstance(word, str) for word in content):
            return TagExample(number, *text_of_words(content), None, f"input {number}")
        raise UserError(f"Input {number} should be a string or a list of words, not {given!r:.80}.")

    def synthetic_record(self, number: int, words: Callable[[int], str], room: int) -> dict[str, Any]:
        tokens = words(room + 1).split()
        return {"tokens": tokens, "tags": [(self.labels or ["B-X"])[-1]] + [OUTSIDE] * (len(tokens) - 1)}

    def encode(self, examples: Sequence[TagExample], encoder: InputEncoder) -> list[Encoded]:
        scheme, texts = Scheme(self._tags), encoder.encodings([example.text for example in examples])
        return [_encode(*pair, scheme, encoder) for pair in zip(examples, texts, strict=True)]

    def counts(self, batch: Batch) -> Mapping[str, int]:
        return {"label": int((batch.targets != _UNTAGGED).sum())}

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        from torch.nn.functional import cross_entropy

        return {"label": cross_entropy(logits, batch.targets, ignore_index=_UNTAGGED, reduction="sum")}

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        """The mean over each row's words, summed over the rows."""
        from torch.nn.functional import kl_div

        own, taught = ((values / temperature).log_softmax(1) for values in (logits, teacher.nan_to_num()))
        divergence = kl_div(own, taught, reduction="none", log_target=True).sum(1)  # [tokens]
        is_word = ((batch.targets != _UNTAGGED) & ~teacher[:, 0].isnan()).to(divergence.dtype)
        totals, words = (
            pad(values, batch.inputs.lengths, 0).sum(1) for values in (divergence * is_word, is_word)
        )
        return temperature**2 * (totals / words.clamp(min=1)).sum()

    def characters_of(self, row: Row) -> np.ndarray:
        characters = np.full((len(row["input_ids"]), 1), -1)
        characters[row["firsts"], 0] = row["edges"][::2]
        return characters

    def agreement(self, own: Sequence[Any], taught: Sequence[Any]) -> float | None:
        """The F1 of the entities. A share of equal texts would count all those that have none."""
        pairs = list(zip(map(answers_in, own), map(answers_in, taught), strict=True))
        found = sum(len(ours) + len(theirs) for ours, theirs in pairs)
        return 2 * sum(len(ours & theirs) for ours, theirs in pairs) / found if found else 1.0

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        record, windows = example.record, zip(example.rows, outputs, strict=True)
        logits = np.concatenate([values[row["firsts"]] for row, values in windows])  # [words, tags]
        probabilities = np.exp(log_softmax(logits.T).max(0))
        edges, tags = _edges(example).tolist(), prefixed(self._tags)
        entities = [
            _shown(Entity(name, edges[first][0], edges[end - 1][1]), record["text"])
            | {"score": float(probabilities[first:end].mean())}
            for name, first, end in entities_in(tags[best] for best in logits.argmax(1))
        ]
        prediction = {
            "id": record["id"],
            "prediction": entities,
            "confidence": float(probabilities.min(initial=1)),
        }
        # Offsets into words that were joined here mean nothing without the joined text.
        return prediction | ({"text": record["text"]} if record["is_split"] else {})

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        predictions, losses, unreachable = [], [], 0
        for example, logits in with_outputs(rows, outputs):
            text = example.record["text"]
            predictions.append(line := self.decode(example, logits) | {"text": text})
            if example.record["entities"] is None:
                continue
            true = [Entity(*entity) for entity in example.record["entities"]]
            predicted = [Entity(one["type"], one["start"], one["end"]) for one in line["prediction"]]
            line |= {"label": [_shown(entity, text) for entity in true], "correct": predicted == true}
            starts, ends = map(set, _edges(example).T.tolist())
            unreachable += sum(one.start not in starts or one.end not in ends for one in true)
            for row, values in zip(example.rows, logits, strict=True):
                tagged = np.flatnonzero(row["token_targets"] != _UNTAGGED)
                losses.append(-log_softmax(values.T)[row["token_targets"][tagged], tagged])
        if not losses:
            return Scores(predictions)
        scores, words = score_sets(predictions, Scheme(self._tags).types, split), np.concatenate(losses)
        scores.metrics["loss"] = defined(words.mean()) if len(words) else None
        if unreachable:
            scores.warnings.append(
                f"{unreachable:,} {split} entities begin or end inside a word, so the model cannot find "
                "them exactly. They count as missed."
            )
        return scores


def _encode(example: TagExample, tokens: Encoding, scheme: Scheme, encoder: InputEncoder) -> Encoded:
    """Every word is trained, so that raw text works. Where the data is split into words, those are read."""
    ids, words = split_into_words(example.text, tokens, example.words, encoder.token_kinds.unknown)
    read = words.merged_into(example.words) if example.words else words
    targets = np.full(len(ids), _UNTAGGED)
    targets[words.firsts] = _targets(words, example.entities or (), scheme)
    width = encoder.room(pair=False)
    starts = windows_at_word_edges(words.firsts.tolist(), len(ids), width)
    owners = owning_window(len(ids), width, starts)
    bounds = np.searchsorted(owners[read.firsts], np.arange(len(starts) + 1))
    rows = []
    for number, start in enumerate(starts):
        window, own = slice(start, start + width), slice(*bounds[number : number + 2])
        row, lead = encoder.join(ids[window]), encoder.leading_specials
        padded = np.full(len(row.input_ids), _UNTAGGED)
        padded[lead : lead + len(owners[window])] = np.where(
            owners[window] == number, targets[window], _UNTAGGED
        )
        columns = {
            "token_targets": padded,
            "firsts": read.firsts[own] - start + lead,
            "edges": read.edges[own].ravel(),
        }
        rows.append(row._asdict() | columns)
    record = {
        "id": example.id,
        "text": example.text,
        "is_split": bool(example.words),
        "entities": example.entities,
    }
    return Encoded(record, rows, truncated=False)


def _targets(words: Words, entities: Sequence[Entity], scheme: Scheme) -> np.ndarray:
    """A word that an entity covers only in part belongs to it."""
    targets = np.full(len(words.firsts), scheme.outside)
    starts, ends = words.edges.T
    for entity in entities:
        first, end = np.searchsorted(ends, entity.start, "right"), np.searchsorted(starts, entity.end)
        if end > first:
            targets[first:end] = scheme.spell(entity.type, int(end - first))
    return targets


def _edges(example: Encoded) -> np.ndarray:
    return np.concatenate([row["edges"] for row in example.rows]).reshape(-1, 2)


def _shown(entity: Entity, text: str) -> dict[str, Any]:
    return {
        "type": entity.type,
        "text": text[entity.start : entity.end],
        "start": entity.start,
        "end": entity.end,
    }
