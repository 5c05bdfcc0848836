"""What two simple models score on the same rows, and whether the trained one beats them and chance."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from bertlab.data.holdout import Split
from bertlab.runs.metrics import Line, answers_in
from bertlab.runs.scores import BASELINES, format_score
from bertlab.tasks.sequence.linear import Problem
from bertlab.workflows.own_data.folds import Folds
from bertlab.workflows.own_data.frozen import Frozen

_SHUFFLES, _LUCK = 200, 0.05
_MOST_LINES = 2000


def score_baselines(frozen: Frozen, folds: Folds | None) -> dict[str, Any]:
    """By name, split and metric. With `folds`, the first split is scored out of fold."""
    train, task, scored = frozen.train, frozen.task, cast(Sequence[Split], frozen.setup.scored)
    problem, others = frozen.problem(train), scored if folds is None else scored[1:]
    methods: dict[str, tuple[Callable[[Split], Any], Callable[..., list[np.ndarray]]]] = {
        "tfidf": (lambda split: np.array(frozen.texts(split), object), Problem.by_tfidf),
        "probe": (frozen.sentence_features, Problem.by_probe),
    }
    found: dict[str, Any] = {}
    for name, (features_of, answer) in methods.items():
        features = features_of(train)
        outputs = answer(problem, features, list(map(features_of, others))) if others else []
        if folds is not None:
            pooled = np.zeros((len(features), problem.outputs), np.float32)
            for trains, is_own in folds:
                (pooled[is_own],) = answer(problem[trains], features[trains], [features[is_own]])
            outputs.insert(0, pooled[folds.is_scored])
        found[name], own = {}, task.but(calibration=None)
        for split, logits in zip(scored, outputs, strict=True):
            scores = own.score(split.rows, list(logits), split.name)
            found[name][split.name] = {
                key: one for key, one in scores.metrics.items() if key != "loss" or problem.has_scores
            }
            if own.calibration is None and scores.calibration:  # As for the model, the first split's holds.
                own = own.calibrated(scores.calibration)
    return found


def beats_chance(lines: Sequence[Line]) -> bool | None:
    """Whether predictions fit their own labels better than shuffled ones. None if all labels are the same."""
    lines = [line for line in lines if "label" in line]
    lines = lines[:: 1 + len(lines) // _MOST_LINES]
    if len({str(line["label"]) for line in lines}) < 2:
        return None
    if isinstance(lines[0]["label"], float):
        predicted, true = (np.array([[line[key]] for line in lines]) for key in ("prediction", "label"))
    else:
        names = list({name for line in lines for name in answers_in(line["label"])})
        predicted, true = (
            np.array(
                [[name in own for name in names] for own in (answers_in(line[key]) for line in lines)], float
            )
            for key in ("prediction", "label")
        )
    rng = np.random.default_rng(0)
    lucky = sum(
        np.vdot(rng.permutation(predicted), true) >= np.vdot(predicted, true) for _ in range(_SHUFFLES)
    )
    return bool(lucky / _SHUFFLES < _LUCK)


def below_baselines(results: Mapping[str, Any]) -> list[str]:
    """A warning for each baseline that is ahead by more than twice a share's standard error."""
    about, own = results["objective_metric"], results["objective"]
    split, metric = about["split"], about["name"]
    if own is None or not about["maximize"]:
        return []
    noise = 2 * (max(own * (1 - own), 0.01) / results["examples"][split]) ** 0.5
    return [
        f"The {BASELINES[name]} baseline scores {metric} {format_score(metric, theirs)} on {split}, and this "
        f"model only {format_score(metric, own)}. Try another model=, more epochs or another lr."
        for name, scores in results["baselines"].items()
        if (theirs := scores[split][metric]) is not None and theirs > own + noise
    ]
