from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.model_selection import StratifiedGroupKFold

from bertlab.config.settings import DataSettings
from bertlab.data.holdout import Partition, Split, parts_by_group, stratified_folds
from tests.running import ROOT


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


@dataclass
class Rows:
    keys: np.ndarray
    groups: np.ndarray
    numbers: np.ndarray

    @property
    def example_count(self):
        return len(self.keys)

    def select(self, chosen):
        return Rows(self.keys[chosen], self.groups[chosen], self.numbers[chosen])


def parts(texts, classes, groups=None, seen=(), **keys):
    """Train and dev."""
    usual = yaml.safe_load((ROOT / "conf/run.yaml").read_text())["data"]
    data = DataSettings(**usual | keys)
    whole = Split(
        "train", Rows(classes, texts if groups is None else groups, np.arange(len(texts))), "", texts
    )
    return [
        Partition(data, False, np.array(seen)).part(whole, one, has_dev=False) for one in ("train", "dev")
    ]


@pytest.mark.parametrize("keys", [{}, *({"folds": 5, "fold": fold} for fold in (0, 4))])
def test_repeated_texts_stay_together_and_the_parts_keep_their_sizes_and_classes(keys):
    texts = customers(0)[0]
    train, dev = parts(texts, classes := (texts % 4 == 0).astype(int), **keys)
    assert not set(train.texts) & set(dev.texts)
    assert sorted([*train.rows.numbers, *dev.rows.numbers]) == list(range(3000))
    assert dev.example_count == pytest.approx(600 if keys else 300, rel=0.03)
    assert dev.rows.keys.mean() == pytest.approx(classes.mean(), abs=0.08)


def test_without_repeats_a_split_is_what_it_always_was():
    texts, classes = np.arange(3000), customers(0)[1]
    assert parts(texts, classes)[1].digest == parts(texts, classes, overlap="allow")[1].digest


@pytest.mark.parametrize("is_common", [False, True])
def test_groups_share_no_text_even_if_all_of_them_write_it(is_common):
    numbers = np.arange(1000)
    texts = np.where(numbers % 10 == 0, 0 if is_common else numbers // 20 * 20, numbers)
    train, dev = parts(texts, numbers % 2, groups=1 + numbers // 10, group="customer")
    assert not set(train.texts) & set(dev.texts)
    assert not set(train.rows.groups) & set(dev.rows.groups)
    assert (dev.example_count, train.example_count) == (100, 810 if is_common else 900)


def test_folds_share_out_only_the_texts_that_the_model_has_not_seen():
    texts = np.arange(100)
    folds = [parts(texts, texts % 2, seen=range(40), folds=3, fold=fold)[1] for fold in range(3)]
    assert sorted(text for fold in folds for text in fold.texts) == list(range(40, 100))
    assert len({fold.folds_as for fold in folds}) == 1


def test_all_folds_are_cut_alike_around_a_text_that_the_model_has_seen():
    texts = np.arange(100)
    devs = [parts(texts, texts % 2, seen=[7], folds=5, fold=fold)[1] for fold in range(5)]
    assert sorted(np.concatenate([dev.texts for dev in devs])) == [one for one in texts if one != 7]
    assert len({dev.folds_as for dev in devs}) == 1


@pytest.mark.parametrize("folds", [2, 5])
def test_a_run_of_one_fold_can_teach_that_fold_despite_repeated_texts(folds):
    texts = customers(0)[0]
    train, dev = parts(texts, texts % 2, folds=folds, fold=1)
    again = parts(texts, texts % 2, seen=train.texts, folds=folds, fold=1)[1]
    assert again.held_out_as == dev.held_out_as
