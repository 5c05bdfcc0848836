"""Queries made up from a corpus, each with one list of passages for a teacher to score."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

from bertlab.data.bm25 import Bm25
from bertlab.data.reader import SplitReader
from bertlab.data.sources import Source
from bertlab.data.tokenizer import is_unspaced
from bertlab.errors import UserError, counted
from bertlab.resources import cache_root
from bertlab.runs import atomic
from bertlab.tasks.ranking.collection import read_corpus
from bertlab.tasks.ranking.sampler import spread_ranks

log = logging.getLogger(__name__)

_VERSION = 1  # Raise it when the same corpus would give other queries.
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")
_WORD = re.compile(r"\w")
_FEWEST_WORDS, _MOST_WORDS = 3, 16
_DEPTH = 30  # Of BM25's ranking, below which a passage has little in common with a query.
_TRIES = 5  # For each query that is wanted. A small corpus runs out of new ones.


def made_up_file(corpus: Source, count: int, size: int, seed: int) -> Path:
    """Up to `count` queries with `size` passages each. They follow from the arguments, and so are cached."""
    digest = hashlib.sha256(json.dumps([_VERSION, corpus.fingerprint(), count, size, seed]).encode())
    if (file := cache_root() / "made-up-queries" / f"{digest.hexdigest()[:32]}.jsonl").is_file():
        return file
    texts = list(dict.fromkeys(text for _, text in read_corpus(SplitReader(corpus)) if _WORD.search(text)))
    if len(texts) < 2:
        raise UserError(
            f"{corpus.description} has {counted(len(texts), 'passage')}, too few to make queries from."
        )
    queries, index = make_queries(texts, count, Random(seed)), Bm25.of(texts)
    log.info("Made up %s queries from %s passages.", f"{len(queries):,}", f"{len(texts):,}")

    def line(number: int, query: str) -> str:
        found = index.best(query, max(size, _DEPTH))
        passages = [texts[found[rank]] for rank in spread_ranks(len(found), size)]
        return json.dumps({"id": number, "query": query, "passages": passages})

    atomic.write_lines(file, (line(*one) for one in enumerate(queries)))
    return file


def make_queries(texts: Sequence[str], count: int, rng: Random) -> list[str]:
    """Distinct ones. Every passage gives one before any gives a second."""
    queries: dict[str, None] = {}
    for _, text in zip(range(_TRIES * count), _rounds(texts, rng), strict=False):
        queries[_query(text, rng.choice(texts), rng)] = None
        if len(queries) == count:
            break
    return list(queries)


def _rounds(texts: Sequence[str], rng: Random) -> Iterator[str]:
    while True:
        yield from rng.sample(texts, len(texts))


def _query(text: str, stranger: str, rng: Random) -> str:
    """The passage's title or one of its sentences: a stretch of it, or some of its words.

    A real query is seldom found word for word, so some get a word or two from another passage.
    """
    sentences = list(filter(_WORD.search, _SENTENCE_END.split(text)))
    whole = [one for one in sentences if len(_words(one)) >= _FEWEST_WORDS]
    sentence = sentences[0] if rng.random() < 0.25 or not whole else rng.choice(whole)
    words = _words(sentence)
    length = min(len(words), rng.randint(_FEWEST_WORDS, _MOST_WORDS))
    if rng.random() < 0.5:
        start = rng.randint(0, len(words) - length)
        words = words[start : start + length]
    else:
        words = [words[place] for place in sorted(rng.sample(range(len(words)), length))]
    for word in rng.choices(_words(stranger), k=rng.randint(0, min(2, length // _FEWEST_WORDS))):
        words.insert(rng.randint(0, len(words)), word)
    return ("" if is_unspaced(sentence) else " ").join(words)


def _words(text: str) -> list[str]:
    """In a script without spaces, pairs of characters."""
    pieces = re.findall("..?", text) if is_unspaced(text) else text.split()
    return [one for one in pieces if _WORD.search(one)]
