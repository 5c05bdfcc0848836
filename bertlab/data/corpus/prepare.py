"""Raw text to a folder of shards."""

import hashlib
import json
import logging
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import islice, starmap
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from bertlab.data.corpus import shards
from bertlab.data.corpus.documents import Documents
from bertlab.data.corpus.ngrams import NgramMatcher, mine_ngrams, read_ngrams
from bertlab.data.corpus.settings import CorpusSettings, NgramSettings
from bertlab.data.corpus.shards import MANIFEST, read_manifest, shard_name, shard_names
from bertlab.data.corpus.vocabulary import Vocabulary, plain_tokenizer
from bertlab.data.corpus.writer import SPLITS, ShardPlan, ShardText, ShardWriter
from bertlab.errors import RunError, UserError
from bertlab.runs import atomic

log = logging.getLogger(__name__)

T = TypeVar("T")
NGRAM_LIST = "ngrams.txt"
_CORES_PER_PROCESS = 4  # The tokenizer has its own threads, and about four keep up with the rest of the work.
_COUNTED = ("tokens", "unknown_tokens", "random_pairs")  # In each shard's attributes.
_MANY_UNKNOWN, _MANY_RANDOM = 0.05, 0.75
# The other settings act through the text and the n-gram list, or do not change the shards.
_SHAPING_SETTINGS = {
    "language", "test_share", "max_length", "short_share", "next_sentence", "duplicates",
    "masking", "mask_rate", "seed", "shard_mb",
}  # fmt: skip


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_all(function: Callable[..., T], calls: Iterable[tuple[Any, ...]], processes: int) -> Iterator[T]:
    """The results as they come. The first failure ends all."""
    if processes <= 1:
        yield from starmap(function, calls)
        return
    threads = -(-available_cores() // processes)
    # A fork would inherit the tokenizer's thread pool without its threads.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_worker, (threads,))
    try:
        running = set()
        for arguments in calls:
            running.add(pool.submit(function, *arguments))
            if len(running) > processes:
                finished = next(as_completed(running))
                running.remove(finished)
                yield finished.result()
        yield from (finished.result() for finished in as_completed(running))
    except BrokenProcessPool:
        raise RunError(
            "A worker process died, perhaps for lack of memory. Run the command again with fewer processes: "
            "the finished shards are kept."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(threads: int) -> None:
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for its next call for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def prepare(settings: CorpusSettings, tokenizer: Any) -> dict[str, Any]:
    """Write this machine's missing shards. The manifest it returns has `counts` once all shards exist."""
    vocabulary = Vocabulary.of(tokenizer)
    if settings.next_sentence and not vocabulary.takes_pairs:
        raise UserError(
            f"next_sentence=true needs BERT's pair layout, which {vocabulary.name} does not have."
        )
    out = Path(settings.out).expanduser()
    if out.is_file():
        raise UserError(f"out={out} is a file. Name a folder for the shards.")
    documents = Documents(settings)
    plan = ShardPlan(documents, settings)
    log.info("Documents: %s.", ", ".join(f"{plan.documents[split]:,} {split}" for split in SPLITS))
    matcher = _ngram_matcher(settings.ngrams, plan, tokenizer)
    definition = plain_tokenizer(tokenizer.backend_tokenizer.to_str()).to_str()

    ingredients = settings.model_dump(include=_SHAPING_SETTINGS) | {
        "max_predictions": settings.predictions,
        "text": plan.digest,
        "tokenizer": _digest(definition),
        "ngrams": _digest(matcher.to_json()) if matcher else None,
    }
    manifest: dict[str, Any] = {
        "format": shards.FORMAT,
        "recipe": _digest(json.dumps(ingredients, sort_keys=True)),
        "ingredients": ingredients,
        "tokenizer": {
            "name": vocabulary.name,
            "size": vocabulary.size,
            "fingerprint": vocabulary.fingerprint,
        },
        "shards": {split: plan.job_counts[split] * settings.duplicates for split in SPLITS},
        "skipped_files": [str(path) for path in documents.skipped],
    }
    _claim(out, manifest, settings)
    if matcher:
        atomic.write_lines(out / NGRAM_LIST, matcher.ngrams)
    _write_missing(out, plan, ShardWriter(settings, definition, vocabulary, matcher, manifest["recipe"]))
    if counts := _count(out, manifest, plan):
        manifest["counts"] = counts
        atomic.write_json(out / MANIFEST, manifest)
        _warn_if_degenerate(counts["train"])
    return manifest


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _ngram_matcher(settings: NgramSettings, plan: ShardPlan, tokenizer: Any) -> NgramMatcher | None:
    if settings.file:
        ngrams = read_ngrams(Path(settings.file))
    elif settings.mine:
        train = (document for job in plan.jobs() if job.split == "train" for document in job.documents)
        normalizer = tokenizer.backend_tokenizer.normalizer
        ngrams = mine_ngrams(
            islice(train, 0, None, math.ceil(sum(plan.sizes.values()) / 1e6 / settings.sample_mb)),
            min_count=settings.min_count,
            min_pmi=settings.min_pmi,
            normalize=normalizer.normalize_str if normalizer else str,
        )[: settings.mine]
        if not ngrams:
            raise UserError("Mining found no n-grams. Lower ngrams.min_count or ngrams.min_pmi.")
        log.info("Mined %d n-grams: %s, ...", len(ngrams), ", ".join(ngrams[:5]))
    else:
        return None
    matcher = NgramMatcher(ngrams, tokenizer, settings.per_row)
    if idle := matcher.unmatchable:
        log.warning(
            "%d n-grams repeat others or have unknown tokens and never match: %s", len(idle), idle[:5]
        )
    return matcher


def _claim(out: Path, manifest: dict[str, Any], settings: CorpusSettings) -> None:
    """Make `out` the folder of this recipe. Several machines may do so at once."""
    # Listed first: a machine writes the manifest before any shard, so its shards never seem ownerless.
    present = {path.name for split in SPLITS for path in out.glob(f"{split}_shard_*.hdf5")}
    earlier = read_manifest(out)
    if earlier is None or earlier["recipe"] != manifest["recipe"]:
        if earlier and not settings.overwrite:
            old = earlier.get("ingredients", {})
            changed = ", ".join(
                key for key, value in manifest["ingredients"].items() if old.get(key) != value
            )
            raise UserError(
                f"{out} was prepared with other {changed}. Choose another out, or overwrite=true."
            )
        is_ours = (_read_counts(out / name, manifest["recipe"]) for name in present)
        if not settings.overwrite and not all(is_ours):
            raise UserError(f"{out} holds other shards. Choose another out, or overwrite=true.")
        atomic.write_json(out / MANIFEST, manifest)
        for name in present.difference(*(shard_names(manifest, split) for split in SPLITS)):
            (out / name).unlink(missing_ok=True)
    if settings.machines == 1:
        atomic.remove_leftovers(out)


def _write_missing(out: Path, plan: ShardPlan, writer: ShardWriter) -> None:
    settings = writer.settings
    missing: dict[tuple[str, int], dict[int, Path]] = {}
    for split, number in list(plan.sizes)[settings.machine :: settings.machines]:
        for duplicate in range(settings.duplicates):
            path = out / shard_name(split, duplicate * plan.job_counts[split] + number)
            if not _read_counts(path, writer.recipe):
                missing.setdefault((split, number), {})[duplicate] = path
    if not missing:
        log.info("All the shards are already written.")
        return

    def calls() -> Iterator[tuple[ShardWriter, ShardText, Mapping[int, Path]]]:
        for job in plan.jobs():
            key = job.split, job.number
            if job.characters != plan.sizes.get(key):
                raise UserError(f"{settings.input} changed while it was being read. Start again.")
            if key in missing:
                yield writer, job, missing[key]

    processes = min(len(missing), settings.processes or available_cores() // _CORES_PER_PROCESS)
    total = sum(plan.sizes[key] for key in missing)
    hidden = None if settings.progress_bar else True  # None shows it on a terminal only.
    with tqdm(total=total, desc="Preparing", unit="char", unit_scale=True, disable=hidden) as bar:
        for characters in run_all(_write_job, calls(), processes):
            bar.update(characters)


def _write_job(writer: ShardWriter, job: ShardText, paths: Mapping[int, Path]) -> int:
    writer.write(job, paths)
    return job.characters


def _read_counts(path: Path, recipe: str) -> dict[str, int] | None:
    """None if the shard is absent, unreadable or of another recipe."""
    with suppress(UserError), shards.open_shard(path) as file:
        if file.attrs.get("recipe") == recipe:
            return {"rows": len(file["input_ids"])} | {name: int(file.attrs[name]) for name in _COUNTED}
    return None


def _count(out: Path, manifest: dict[str, Any], plan: ShardPlan) -> dict[str, dict[str, int]] | None:
    nothing = dict.fromkeys(["rows", *_COUNTED], 0)
    counts = {split: {"documents": plan.documents[split], **nothing} for split in SPLITS}
    for split in SPLITS:
        for name in shard_names(manifest, split):
            if (found := _read_counts(out / name, manifest["recipe"])) is None:
                return None
            counts[split] |= {key: counts[split][key] + count for key, count in found.items()}
    return counts


def _warn_if_degenerate(counts: Mapping[str, int]) -> None:
    if (share := counts["unknown_tokens"] / max(counts["tokens"], 1)) > _MANY_UNKNOWN:
        log.warning("%.0f%% of the tokens are unknown. Does the tokenizer suit this text?", 100 * share)
    if (share := counts["random_pairs"] / max(counts["rows"], 1)) > _MANY_RANDOM:
        log.warning(
            "%.0f%% of the pairs are random, because a document of one sentence has no true pair. "
            "See document_per.",
            100 * share,
        )
