import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from bertlab.data.holdout import parts_by_group, stratified_folds


def customers(seed, count=3000):
    """Most write once and some very often, mostly about one of a few lopsided topics."""
    rng = np.random.default_rng(seed)
    groups = rng.choice(800, count, p=(weights := 1 / np.arange(5, 805)) / weights.sum())
    shares = [0.6, 0.25, 0.1, 0.04, 0.01]
    usual, other = rng.choice(5, 800, p=shares)[groups], rng.choice(5, count, p=shares)
    return groups, np.where(rng.random(count) < 0.7, usual, other)


def test_folds_share_out_each_class_evenly():
    _, classes = customers(0, 1003)
    table = pd.crosstab(classes, stratified_folds(classes, 5, np.random.default_rng(0)), margins=True)
    assert np.ptp(table.to_numpy()[:, :5], axis=1).max() <= 1


@pytest.mark.parametrize("seed", range(3))
def test_folds_of_whole_groups_are_as_even_as_scikit_learns(seed):
    groups, classes = customers(seed)
    own, theirs = parts_by_group(groups, classes, [0.2] * 5, np.random.default_rng(0)), np.zeros(len(groups))
    for fold, (_, dev) in enumerate(StratifiedGroupKFold(5).split(groups, classes, groups)):
        theirs[dev] = fold
    assert pd.Series(own).groupby(groups).nunique().max() == 1
    errors = [abs(pd.crosstab(classes, one, normalize="index") - 0.2).max(axis=None) for one in (own, theirs)]
    assert errors[0] <= errors[1] + 0.02


def test_a_share_of_groups_has_its_size_and_follows_the_seed():
    groups, classes = customers(0)
    parts = [parts_by_group(groups, classes, [0.9, 0.1], np.random.default_rng(seed)) for seed in (0, 1)]
    assert [part.mean() for part in parts] == pytest.approx([0.1, 0.1], abs=0.01)
    assert (parts[0] & parts[1]).sum() < parts[0].sum() / 2


def test_no_part_is_empty_however_large_the_groups():
    groups = np.repeat([0, 1, 2], [50, 30, 40])
    parts = parts_by_group(groups, np.zeros(120), [0.99, 0.01], np.random.default_rng(0))
    assert (parts == (groups == 1)).all()
