"""The entities in a text, from a tag for each word."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveInt
from tokenizers import Encoding
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from bertlab.data.batch import Batch, pad
from bertlab.data.features import Encoded, Features
from bertlab.data.reader import SplitReader
from bertlab.data.tokenizer import InputEncoder, is_unspaced
from bertlab.errors import UserError
from bertlab.models.heads import Head
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import OutputKind, TextTask, defined, with_outputs
from bertlab.tasks.calibration import log_softmax
from bertlab.tasks.metrics import SetTally
from bertlab.tasks.tagging.reader import TagExample, read_entities, survey_types, text_of_words
from bertlab.tasks.tagging.tags import OUTSIDE, Entity, Scheme, entities_in, iob2_tags
from bertlab.tasks.windows import owning_window
from bertlab.training.criterion import Objective, Scores

_WINDOW_STEP = 0.75  # Of a window's width, so that each word has an eighth of it on either side.
_UNTAGGED = -100  # The target of a special token, of a word's later pieces, and of another window's word.


class Words(NamedTuple):
    firsts: np.ndarray  # [words]: the index of each one's first token
    edges: np.ndarray  # [words, 2]: where each starts and ends in the text

    def merged_into(self, given: Sequence[tuple[int, int]]) -> "Words":
        """As the data has split them: only those that begin one of the `given` words, extended to its end."""
        starts, ends = np.array(given).reshape(-1, 2).T
        first_holder = np.searchsorted(ends, self.edges[:, 0], "right")
        last_holder = np.searchsorted(starts, self.edges[:, 1]) - 1
        kept = np.flatnonzero(np.diff(first_holder, prepend=-1))
        # A token may span several given words, such as the digits of a number in Chinese data.
        lasts = np.maximum.reduceat(last_holder, kept) if len(kept) else kept
        return Words(self.firsts[kept], np.stack([starts[first_holder[kept]], ends[lasts]], 1))


def split_into_words(
    text: str, tokens: Encoding, given: Sequence[tuple[int, int]] | None, unknown: int | None
) -> tuple[list[int], Words]:
    """The token ids, and the words: the tokenizer's, cut again at punctuation and in unspaced scripts."""
    pieces = list(zip(tokens.offsets, tokens.word_ids, tokens.ids, strict=True))
    if given and unknown is not None:
        pieces += [(edge, None, unknown) for edge in _without_tokens(text, given, tokens.offsets)]
        pieces.sort(key=lambda piece: piece[0][0])
    given_starts = {start for start, _ in given or ()}
    firsts: list[int] = []
    edges: list[list[int]] = []
    word_before = None
    for index, ((start, end), word, _) in enumerate(pieces):
        covered = text[start:end]  # Byte-level tokens include the space before them, or are only spaces.
        start, end = end - len(covered.lstrip()), start + len(covered.rstrip())
        if start >= end:
            continue
        # Tokens overlap where they are the bytes of one character.
        if edges and (
            start < edges[-1][1]
            or not (
                word != word_before
                or start in given_starts
                or any(map(_stands_alone, text[start - 1 : start + 1]))
            )
        ):
            edges[-1][1] = max(edges[-1][1], end)
        else:
            firsts.append(index)
            edges.append([start, end])
        word_before = word
    return [piece[2] for piece in pieces], Words(np.array(firsts, int), np.array(edges, int).reshape(-1, 2))


def windows_at_word_edges(firsts: Sequence[int], length: int, width: int) -> list[int]:
    """The starts of overlapping windows that cover `length` tokens. Only an overlong word is cut."""
    starts, step = [0], max(1, int(_WINDOW_STEP * width))
    while starts[-1] + width < length:
        before = bisect_right(firsts, starts[-1] + step)
        edge = firsts[before - 1] if before else 0
        starts.append(edge if edge > starts[-1] else starts[-1] + step)
    return starts


def _without_tokens(
    text: str, given: Sequence[tuple[int, int]], offsets: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Words that the tokenizer drops, such as a zero-width space. They have tags all the same."""
    starts = [start for start, _ in offsets]
    return [
        (start, end)
        for start, end in given
        if text[start:end].strip() and not ((n := bisect_left(starts, end)) and offsets[n - 1][1] > start)
    ]


@lru_cache(maxsize=16384)
def _stands_alone(character: str) -> bool:
    return character.isspace() or is_unspaced(character) or unicodedata.category(character).startswith("P")


class Tag(TextTask):
    head_kind = "tokens"
    names_outputs = True
    row_columns = {
        "token_targets": pa.list_(pa.int32()),
        "firsts": pa.list_(pa.int32()),  # The first token of each word that is read from this window.
        "edges": pa.list_(pa.int32()),  # Where each of those starts and ends, in characters.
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
        if repeated := [tag for tag, count in Counter(self.labels or ()).items() if count > 1]:
            raise UserError(f"task.labels has {repeated[0]!r} more than once. Name each tag once.")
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
        return {"label": cross_entropy(logits, batch.targets, ignore_index=_UNTAGGED, reduction="sum")}

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        """The mean over each row's words, summed over the rows."""
        own, taught = ((values / temperature).log_softmax(1) for values in (logits, teacher))
        divergence = kl_div(own, taught, reduction="none", log_target=True).sum(1)  # [tokens]
        is_word = (batch.targets != _UNTAGGED).to(divergence.dtype)
        totals, words = (
            pad(values, batch.inputs.lengths, 0).sum(1) for values in (divergence * is_word, is_word)
        )
        return temperature**2 * (totals / words.clamp(min=1)).sum()

    def per_row(self, logits: Tensor, batch: Batch) -> Sequence[np.ndarray]:
        return np.split(logits.cpu().numpy(), np.cumsum(batch.inputs.lengths)[:-1])

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        record, windows = example.record, zip(example.rows, outputs, strict=True)
        logits = np.concatenate([values[row["firsts"]] for row, values in windows])  # [words, tags]
        chances = np.exp(log_softmax(logits.T).max(0))
        edges = _edges(example).tolist()
        entities = [
            _shown(Entity(name, edges[first][0], edges[end - 1][1]), record["text"])
            | {"score": float(chances[first:end].mean())}
            for name, first, end in entities_in(self._tags[best] for best in logits.argmax(1))
        ]
        prediction = {"id": record["id"], "prediction": entities, "confidence": float(chances.min(initial=1))}
        # Offsets into words that were joined here mean nothing without the joined text.
        return prediction | ({"text": record["text"]} if record["is_split"] else {})

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        tally = SetTally(Scheme(self._tags).types, attrgetter("type"))
        predictions, losses, unreachable = [], [], 0
        for example, logits in with_outputs(rows, outputs):
            text = example.record["text"]
            predictions.append(line := self.decode(example, logits) | {"text": text})
            if example.record["entities"] is None:
                continue
            true = [Entity(*entity) for entity in example.record["entities"]]
            predicted = [Entity(one["type"], one["start"], one["end"]) for one in line["prediction"]]
            line |= {"label": [_shown(entity, text) for entity in true], "correct": predicted == true}
            tally.add(predicted, true)
            starts, ends = map(set, _edges(example).T.tolist())
            unreachable += sum(one.start not in starts or one.end not in ends for one in true)
            for row, values in zip(example.rows, logits, strict=True):
                tagged = np.flatnonzero(row["token_targets"] != _UNTAGGED)
                losses.append(-log_softmax(values.T)[row["token_targets"][tagged], tagged])
        scores = Scores(predictions)
        if losses:
            micro, words = tally.micro(), np.concatenate(losses)
            scores.metrics = {name: micro[name] for name in ("f1", "precision", "recall")}
            scores.metrics["loss"] = defined(words.mean()) if len(words) else None
            scores.classes, scores.warnings = tally.by_class(), tally.warnings(split)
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
