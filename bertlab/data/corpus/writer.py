"""Dealing documents out to shards, and writing those. The result does not depend on who runs a job."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from bertlab.data.corpus import ragged, shards
from bertlab.data.corpus.masking import draw_masks
from bertlab.data.corpus.ngrams import NgramMatcher
from bertlab.data.corpus.rng import hashed
from bertlab.data.corpus.rows import RowCutter, tokenize
from bertlab.data.corpus.settings import CorpusSettings
from bertlab.data.corpus.vocabulary import Vocabulary, plain_tokenizer
from bertlab.errors import UserError

SPLITS = ("train", "test")


class ShardText(NamedTuple):
    """The text of one shard."""

    split: str
    number: int
    documents: list[str]

    @property
    def characters(self) -> int:
        return sum(map(len, self.documents))


class ShardPlan:
    """What a first pass over the corpus learns. It meets any bad input before a shard is written."""

    def __init__(self, documents: Iterable[str], settings: CorpusSettings) -> None:
        self._documents, self._settings = documents, settings
        self._test_below = int(settings.test_share * 2**64)
        self._scan()
        if not self.sizes:
            raise UserError(f"There is no text in {settings.input}.")
        if settings.test_share and len(self.documents) < len(SPLITS):
            self._fill_both_splits()

    def jobs(self) -> Iterator[ShardText]:
        jobs = {split: ShardText(split, 0, []) for split in SPLITS}
        sizes = dict.fromkeys(SPLITS, 0)
        for document in self._documents:
            split = "test" if self._split_hash(document) < self._test_below else "train"
            jobs[split].documents.append(document)
            sizes[split] += len(document)
            if sizes[split] >= self._settings.shard_mb * 1e6:
                yield jobs[split]
                jobs[split], sizes[split] = ShardText(split, jobs[split].number + 1, []), 0
        yield from (job for job in jobs.values() if job.documents)

    def _split_hash(self, document: str) -> int:
        """By content, so that copies of a document never end up on both sides."""
        return int.from_bytes(hashlib.sha256(f"{self._settings.seed} {document}".encode()).digest()[:8])

    def _scan(self) -> None:
        self.sizes: dict[tuple[str, int], int] = {}  # The characters of each job, by split and number.
        self.documents: Counter[str] = Counter()
        digest = hashlib.sha256()
        for job in self.jobs():
            self.sizes[job.split, job.number] = job.characters
            self.documents[job.split] += len(job.documents)
            for document in job.documents:
                digest.update(f"{document}\n\n".encode())
        self.digest = digest.hexdigest()
        self.job_counts = Counter(split for split, _ in self.sizes)

    def _fill_both_splits(self) -> None:
        """Chance can leave a split of a small corpus empty. It gets the document that came closest."""
        lowest, highest = (
            min(map(self._split_hash, self._documents)),
            max(map(self._split_hash, self._documents)),
        )
        if lowest == highest:
            raise UserError(
                f"{self._settings.input} is a single document, which cannot be split into train and test. "
                "Put blank lines between documents, or set document_per=line or test_share=0."
            )
        self._test_below = min(max(self._test_below, lowest + 1), highest)
        self._scan()


@dataclass(frozen=True)
class ShardWriter:
    settings: CorpusSettings
    tokenizer_definition: str
    vocabulary: Vocabulary
    matcher: NgramMatcher | None
    recipe: str

    def write(self, job: ShardText, paths: Mapping[int, Path]) -> None:
        """Write the job's duplicates with these numbers. Each has its own row boundaries and masks."""
        text = tokenize(job.documents, plain_tokenizer(self.tokenizer_definition), self.settings.language)
        cutter = RowCutter(text, self.vocabulary.word_starts(text.ids), self.settings)
        for duplicate, path in paths.items():
            random = Random(f"{self.settings.seed} {job.split} {job.number} {duplicate}")
            spans, is_random = cutter.cut(random)
            row_keys = hashed(random.getrandbits(64), np.arange(len(spans)))
            starts = range(0, max(len(spans), 1), shards.CHUNK_ROWS)
            chunks = (slice(start, start + shards.CHUNK_ROWS) for start in starts)
            attributes = {
                "recipe": self.recipe,
                "tokenizer": self.vocabulary.name,
                "vocabulary": self.vocabulary.fingerprint,
                "tokens": self._segment_lengths(spans).sum(),
                "unknown_tokens": np.count_nonzero(text.ids == self.vocabulary.unknown_id),
                "random_pairs": is_random.sum(),
            }
            shards.write_shard(
                path,
                (self._columns(text.ids, spans[rows], is_random[rows], row_keys[rows]) for rows in chunks),
                attributes,
                self.matcher.to_json() if self.matcher else None,
            )

    def _segment_lengths(self, spans: np.ndarray) -> np.ndarray:
        return spans[:, :, 1] - spans[:, :, 0] + (2, self.settings.next_sentence)

    def _columns(
        self, text: np.ndarray, spans: np.ndarray, is_random: np.ndarray, row_keys: np.ndarray
    ) -> shards.Columns:
        settings = self.settings
        segment_lengths = self._segment_lengths(spans)
        lengths = segment_lengths.sum(axis=1)
        row_starts = ragged.offsets(lengths)

        ids = np.full(lengths.sum(), self.vocabulary.sep_id)
        ids[row_starts] = self.vocabulary.cls_id
        for side, destination in enumerate([row_starts + 1, row_starts + segment_lengths[:, 0]]):
            start, stop = spans[:, side].T
            ids[ragged.ranges(destination, stop - start)] = text[ragged.ranges(start, stop - start)]

        slots = settings.predictions
        positions, shown = draw_masks(
            ids, lengths, row_keys, self.vocabulary, settings.masking, settings.mask_rate, limit=slots
        )
        rows = ragged.owners(lengths)[positions]
        counts = np.bincount(rows, minlength=len(lengths))
        columns = {
            "masked_lm_positions": ragged.padded(positions - row_starts[rows], counts, slots, np.int32),
            "masked_lm_ids": ragged.padded(ids[positions], counts, slots, np.int32),
        }
        ids[positions] = shown
        columns |= shards.text_columns(ids, segment_lengths, settings.max_length)
        if settings.next_sentence:
            columns["next_sentence_labels"] = is_random.astype(np.int8)
        if self.matcher:
            matches = self.matcher.match(ids, lengths, positions)
            columns |= _ngram_columns(*matches, row_starts, columns["segment_ids"], self.matcher.limit)
        return columns


def _ngram_columns(
    ids: np.ndarray,
    counts: np.ndarray,
    spans: np.ndarray,
    row_starts: np.ndarray,
    types: np.ndarray,
    slots: int,
) -> shards.Columns:
    """The datasets that extreme-bert's T-DNA reader expects. They go with the stored masks."""
    rows, places = ragged.owners(counts), ragged.ranges(0, counts)
    starts, sizes = spans[:, 0] - row_starts[rows], spans[:, 1] - spans[:, 0]
    matrix = np.zeros((*types.shape, slots), dtype=np.int8)  # [rows, tokens, slots]
    matrix[np.repeat(rows, sizes), ragged.ranges(starts, sizes), np.repeat(places, sizes)] = 1
    return {
        "input_Ngram_ids": ragged.padded(ids, counts, slots, np.int32),
        "Ngram_attention_mask": ragged.filled(counts, slots).astype(np.int32),
        "Ngram_token_type_ids": ragged.padded(types[rows, starts], counts, slots, np.int32),
        "Ngram_position_matrix": matrix,
    }
