"""Search by vectors, and its fusion with BM25.

There is no graph, which would take longer to build than a collection stays unchanged. NumKong scans a code of
two bits a number, and then scores the nearest passages by their vectors. USearch runs on the same kernels,
but its own scan takes four times as long.
"""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

_BLOCK = 1 << 14  # Vectors at a time in 32 bits.
_MOST_SCANNED = 100_000  # Up to here, scoring all vectors is as fast as going by the codes.
_RESCORED_PER_RESULT = 100
_FUSED = 100  # The fewest passages that each part brings to a fusion.


class VectorIndex(NamedTuple):
    """Finds the highest dot products."""

    vectors: np.ndarray  # [passages, width], in fp16
    centre: np.ndarray  # [width]. Many models crowd all vectors around it.
    planes: np.ndarray  # [width, bits], through the centre
    codes: np.ndarray  # [passages, bits / 8]: on which side of each plane a vector lies

    @classmethod
    def of(cls, vectors: np.ndarray) -> Self:
        vectors, width = vectors.astype(np.float16, copy=False), vectors.shape[1]
        centre = vectors[:: 1 + len(vectors) // _BLOCK].mean(0, dtype=np.float32)
        rotations = np.linalg.qr(np.random.default_rng(0).standard_normal((2, width, width), np.float32))[0]
        planes = np.hstack(list(rotations))
        blocks = np.split(vectors, range(_BLOCK, len(vectors), _BLOCK))
        codes = [np.packbits((block - centre) @ planes > 0, axis=1) for block in blocks]
        return cls(vectors, centre, planes, np.vstack(codes))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(*(np.load(folder / f"{name}.npy", mmap_mode="r") for name in cls._fields))

    def save(self, folder: Path) -> None:
        for name, array in self._asdict().items():
            np.save(folder / f"{name}.npy", array)

    def scores(self, query: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return self.vectors[numbers].astype(np.float32) @ query

    def best(self, query: np.ndarray, count: int) -> np.ndarray:
        """The numbers of the best passages, in order."""
        from numkong import cdist

        numbers, vectors = np.arange(len(self.vectors)), self.vectors
        if len(vectors) > max(_MOST_SCANNED, rescored := _RESCORED_PER_RESULT * max(count, _FUSED)):
            code = np.packbits((query - self.centre) @ self.planes > 0)
            distances = np.asarray(cdist(code[None], self.codes, "hamming", dtype="uint1"))[0]
            vectors = vectors[numbers := np.sort(_lowest(distances, rescored))]
        products = np.asarray(cdist(query.astype(np.float16)[None], vectors, "dot"))[0]
        return numbers[_lowest(-products, count)]


def fused(keyword_scores: np.ndarray, index: VectorIndex, query: np.ndarray, count: int) -> list[int]:
    """The best passages by the sum of both scores, each scaled to 0..1 among the best of either."""
    depth, matches = max(count, _FUSED), np.flatnonzero(keyword_scores)
    matches = matches[_lowest(-keyword_scores[matches], depth)]
    pool = np.union1d(matches, index.best(query, depth))
    keywords, meanings = _scaled(keyword_scores[pool]), _scaled(index.scores(query, pool))
    return pool[_lowest(-keywords - meanings, count)].tolist()


def _scaled(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.min()) / (np.ptp(scores) or 1)


def _lowest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, in order."""
    places = np.argpartition(values, count)[:count] if count < len(values) else np.arange(len(values))
    return places[np.argsort(values[places], kind="stable")]
