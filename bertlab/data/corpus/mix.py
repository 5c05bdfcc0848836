"""Several corpora with weights, and which of them gives each row of an endless stream."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from bertlab.data.corpus.dataset import Corpus
from bertlab.errors import UserError


class Mix:
    """It has the attributes of a `Corpus` that hold for all its rows."""

    def __init__(self, corpora: Mapping[str, Corpus], weights: Mapping[str, float] | None = None) -> None:
        """Both are by location. Rows that are only scored have no weights."""
        names = _short_names(list(corpora))
        locations = sorted(
            corpora, key=names.__getitem__
        )  # The order in which they were given is no setting.
        self.corpora = {names[location]: corpora[location] for location in locations}
        total = sum(weights[location] for location in locations) if weights else 0
        self.shares = [weights[location] / total for location in locations] if weights else []

        members = list(self.corpora.values())
        self.files = [file for one in members for file in one.files]
        self.has_pairs = all(one.has_pairs for one in members)
        self.max_length = max(one.max_length for one in members)
        self.ngrams, self.ngram_limit = members[0].ngrams, members[0].ngram_limit
        for location in locations:
            if (corpora[location].ngrams, corpora[location].ngram_limit) != (self.ngrams, self.ngram_limit):
                raise UserError(f"{locations[0]} and {location} differ in their n-gram list. Use one kind.")
        self.digest = hashlib.sha256(
            repr(([one.digest for one in members], self.shares)).encode()
        ).hexdigest()

    def __len__(self) -> int:
        return sum(map(len, self.corpora.values()))


def interleave(shares: Sequence[float], start: int, stop: int) -> Iterator[tuple[np.ndarray, int]]:
    """For each corpus: its places among the stream's rows [start, stop), and how many rows it gave before.

    Each takes its share of the rows that those before it leave, evenly spaced. So every update has the mix's
    proportions, and any stretch of the stream follows from its position alone.
    """
    left = np.arange(start, stop + 1)  # Before each position, the rows that no corpus has taken yet.
    for number, share in enumerate(shares):
        taken = np.floor(left * (share / sum(shares[number:])) + 0.5).astype(np.int64)
        yield np.flatnonzero(np.diff(taken)), int(taken[0])
        left = left - taken


def _short_names(locations: Sequence[str]) -> dict[str, str]:
    """The last part of each path, or as many parts as tell them all apart."""
    paths = [Path(location) for location in locations]
    for count in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-count:]).as_posix() for path in paths]
        if len(set(names)) == len(names):
            return dict(zip(locations, names, strict=True))
    raise UserError(f"data.mix names a folder twice: {', '.join(locations)}.")
