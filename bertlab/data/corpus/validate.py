"""Reading a shard from end to end before training, so that no damage turns up in the middle of a run."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import h5py
import numpy as np

from bertlab.data.corpus import ragged, shards
from bertlab.data.corpus.masking import LONGEST_ROW
from bertlab.data.corpus.vocabulary import Vocabulary
from bertlab.errors import UserError
from bertlab.resources import cache_root
from bertlab.runs import atomic

_REMEMBER_FROM_BYTES = 1 << 20
_FIX_TOKENIZER = "Choose the model or model.tokenizer that the data was made for."


@dataclass(frozen=True)
class ShardFacts:
    rows: int
    block_rows: int  # How many rows to read at once so as to unpack each chunk only once.
    longest: int
    longest_at: str
    random_pairs: int
    has_pairs: bool
    has_masks: bool
    has_spans: bool
    ngram_digest: str | None
    digest: str


def inspect_shard(path: Path, source: Path, vocabulary: Vocabulary) -> ShardFacts:
    """Check the shard, which messages call `source`. A large one is not read again until it changes."""
    status = path.stat()
    identity = (shards.FORMAT, path.resolve(), status.st_size, status.st_mtime_ns, vocabulary.fingerprint)
    verdict = cache_root() / "checked-shards" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.json"
    with suppress(OSError, ValueError, TypeError):
        return ShardFacts(**json.loads(verdict.read_text()))
    with shards.open_shard(path) as file:
        _check_header(file, source, vocabulary)
        facts = _check_rows(file, source, vocabulary)
    if status.st_size >= _REMEMBER_FROM_BYTES:
        with suppress(OSError):  # A cache that cannot be written only costs time.
            atomic.write_json(verdict, asdict(facts))
    return facts


def _check_header(file: h5py.File, source: Path, vocabulary: Vocabulary) -> None:
    attributes = shards.migrate_shards(file.attrs, source)
    if attributes.get("vocabulary", vocabulary.fingerprint) != vocabulary.fingerprint:
        raise UserError(
            f"{source} was made with the tokenizer {attributes.get('tokenizer')}, "
            f"whose vocabulary is not that of {vocabulary.name}. {_FIX_TOKENIZER}"
        )
    groups = [["input_ids", "input_mask", "segment_ids"]]
    if "masked_lm_positions" in file or "masked_lm_ids" in file:
        groups.append(["masked_lm_positions", "masked_lm_ids"])
    for names in groups:
        for name in names:
            if name not in file:
                raise UserError(f"{source} is no pretraining shard: it has no dataset {name}.")
            shape = file[name].shape
            fits = len(shape) == 2 and shape == file[names[0]].shape and shape[0] == len(file["input_ids"])
            if not fits or file[name].dtype.kind not in "iub":
                raise UserError(f"{source} is damaged: {name} holds {file[name].dtype} of shape {shape}.")
    if len(file.get("next_sentence_labels", file["input_ids"])) != len(file["input_ids"]):
        raise UserError(f"{source} is damaged: it does not have one next-sentence label for each row.")


def _check_rows(file: h5py.File, source: Path, vocabulary: Vocabulary) -> ShardFacts:
    # h5py's automatic chunks are thousands of rows tall and a few columns wide.
    chunk_rows = (file["input_ids"].chunks or (1,))[0]
    block_rows = chunk_rows * -(-shards.CHUNK_ROWS // chunk_rows)
    longest, longest_row = 0, 0
    counts: Counter[str] = Counter()
    for start in range(0, len(file["input_ids"]), block_rows):
        columns = shards.read_columns(file, start, start + block_rows)
        _refuse(_damage(columns), source, start, "The file is damaged: make or copy it again.")
        rows = shards.decode(columns)
        lengths = rows.segment_lengths.sum(axis=1)
        _refuse(_foreign_ids(rows, lengths, vocabulary), source, start, _FIX_TOKENIZER)
        if lengths.max() > longest:
            longest, longest_row = int(lengths.max()), start + int(lengths.argmax())
        counts.update(
            tokens=int(lengths.sum()),
            unused=int(vocabulary.is_unused[rows.ids[ragged.filled(lengths, rows.ids.shape[1])]].sum()),
            predicted=int((rows.shown != shards.NOT_PREDICTED).sum()),
            masked=int((rows.shown == vocabulary.mask_id).sum()),
            random=int(rows.is_random.sum()),
        )
    if "vocabulary" not in file.attrs:
        _check_usage(counts, source, vocabulary)
    with Path(file.filename).open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    return ShardFacts(
        rows=len(file["input_ids"]),
        block_rows=block_rows,
        longest=longest,
        longest_at=file.attrs.get("longest_at", f"row {longest_row + 1}"),
        random_pairs=counts["random"],
        has_pairs="next_sentence_labels" in file,
        has_masks="masked_lm_positions" in file,
        has_spans="span_starts" in file,
        ngram_digest=hashlib.sha256(file["ngram_matcher"][:]).hexdigest()
        if "ngram_matcher" in file
        else None,
        digest=digest,
    )


def _refuse(problems: Iterator[tuple[np.ndarray, str]], source: Path, start: int, advice: str) -> None:
    for is_bad, problem in problems:
        if is_bad.any():
            raise UserError(f"{source}, row {start + np.nonzero(is_bad)[0][0] + 1}: {problem}. {advice}")


def _damage(columns: shards.Columns) -> Iterator[tuple[np.ndarray, str]]:
    lengths = np.count_nonzero(columns["input_mask"], axis=1)
    is_token = ragged.filled(lengths, columns["input_mask"].shape[1])
    yield (lengths < 2) | (lengths > LONGEST_ROW), f"a row must have 2 to {LONGEST_ROW} tokens"
    yield columns["input_mask"] != is_token, "input_mask is not ones followed by zeros"
    types = np.where(is_token, columns["segment_ids"], 1)
    yield (types < 0) | (types > 1), "a segment id is neither 0 nor 1"
    yield types[:, 1:] < types[:, :-1], "segment_ids goes back from 1 to 0"
    if (positions := columns.get("masked_lm_positions")) is not None:
        yield (positions < 0) | (positions >= lengths[:, None]), "a masked position lies outside the row"
    if (labels := columns.get("next_sentence_labels")) is not None:
        yield (labels < 0) | (labels > 1), "the next-sentence label is neither 0 nor 1"


def _foreign_ids(
    rows: shards.ShardRows, lengths: np.ndarray, vocabulary: Vocabulary
) -> Iterator[tuple[np.ndarray, str]]:
    name = vocabulary.name
    yield rows.ids[:, 0] != vocabulary.cls_id, f"it does not start with the [CLS] of {name}"
    last = rows.ids[np.arange(len(lengths)), lengths - 1]
    yield last != vocabulary.sep_id, f"it does not end with the [SEP] of {name}"
    is_outside = (rows.ids < 0) | (np.maximum(rows.ids, rows.shown) >= vocabulary.size)
    yield is_outside, f"an id is not among the {vocabulary.size:,} of {name}"


def _check_usage(counts: Counter[str], source: Path, vocabulary: Vocabulary) -> None:
    """Tell apart vocabularies with the same [CLS] and [SEP], such as cased and uncased BERT's."""
    if counts["predicted"] >= 50 and counts["masked"] < 0.3 * counts["predicted"]:
        raise UserError(f"{source} is not masked with the [MASK] of {vocabulary.name}. {_FIX_TOKENIZER}")
    if counts["unused"] > 0.02 * counts["tokens"]:
        raise UserError(
            f"{source}: {counts['unused'] / counts['tokens']:.0%} of its tokens are [unused] placeholders "
            f"in {vocabulary.name}. {_FIX_TOKENIZER}"
        )
