import numpy as np
import pytest

from bertlab.data.vectors import VectorIndex, fused


@pytest.mark.parametrize("size", [3, 2000, 110_000])
def test_the_best_are_those_of_a_full_scan_even_if_all_vectors_point_one_way(size):
    rng = np.random.default_rng(0)
    vectors = 2 + rng.standard_normal((size + 5, 60), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    index = VectorIndex.of(vectors[5:])
    for query in vectors[:5]:
        exact = np.argsort(-(vectors[5:] @ query))[:20]
        assert len(set(index.best(query, 20)) & set(exact)) >= 0.85 * len(exact)


def test_fusion_prefers_what_both_parts_like():
    index = VectorIndex.of(np.array([[1, 0], [0.8, 0.6], [0, 1], [0.1, 0.9]]))
    query = np.array([1, 0], np.float32)
    assert fused(np.array([0, 8, 9, 0.0]), index, query, 1) == [1]
    assert fused(np.zeros(4), index, query, 9) == [0, 1, 3, 2]
