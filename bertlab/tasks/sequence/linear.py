"""Linear models on fixed features: a frozen encoder's vectors, or TF-IDF.

Targets are [rows] class numbers, [rows, labels] of 0 and 1, or [rows] scores in floating point.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import log_softmax, logit

from bertlab.data.holdout import stratified_folds

# Inverse penalties, for features that are centred and have a mean length of 1.
_STRENGTHS, _USUAL_STRENGTH = (1.0, 3.0, 10.0, 30.0), 10.0
_FOLDS, _MOST_ROWS_TO_CHOOSE_ON = 3, 2000  # Beyond that, the penalty hardly matters.
_ABSENT = -10.0  # The logit of a class that has no row.

Texts = Sequence[Sequence[str]]  # Each example's one text, or its two.


class Linear(NamedTuple):
    weight: np.ndarray  # [outputs, features]
    bias: np.ndarray  # [outputs]

    def __call__(self, features: Any) -> np.ndarray:
        return np.asarray(features @ self.weight.T + self.bias, np.float32)


@dataclass(frozen=True)
class Problem:
    """What a linear model is to learn from each row."""

    targets: np.ndarray
    outputs: int
    weights: np.ndarray  # [rows]

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.targets[rows], self.outputs, self.weights[rows])

    @property
    def has_scores(self) -> bool:
        return self.targets.dtype.kind == "f"

    @property
    def has_classes(self) -> bool:
        return self.targets.ndim == 1 and not self.has_scores

    def losses(self, outputs: np.ndarray) -> np.ndarray:
        """[rows]: the log loss, or the squared error."""
        if self.has_scores:
            return np.square(outputs[:, 0] - self.targets)
        if self.has_classes:
            return -log_softmax(outputs, 1)[np.arange(len(outputs)), self.targets]
        return np.logaddexp(0, np.where(self.targets, -outputs, outputs)).mean(1)

    def folds(self, count: int, seed: int = 0) -> np.ndarray:
        classes = self.targets if self.has_classes else np.zeros(len(self.targets))
        return stratified_folds(classes, count, np.random.default_rng(seed))

    def probe(self, vectors: np.ndarray) -> Linear:
        """With the penalty that cross-validation finds best."""
        if not 2 * _FOLDS <= len(vectors) <= _MOST_ROWS_TO_CHOOSE_ON:
            return self._probe(vectors, _USUAL_STRENGTH)
        fold_of = self.folds(_FOLDS)

        def loss(strength: float) -> float:
            return float(self.losses(self.held_out(vectors, fold_of, strength)) @ self.weights)

        return self._probe(vectors, min(_STRENGTHS, key=loss))

    def held_out(
        self, vectors: np.ndarray, fold_of: np.ndarray, strength: float = _USUAL_STRENGTH
    ) -> np.ndarray:
        """[rows, outputs], each from a probe on the other folds."""
        outputs = np.empty((len(vectors), self.outputs), np.float32)
        for fold in np.unique(fold_of):
            is_own = fold_of == fold
            outputs[is_own] = self[~is_own]._probe(vectors[~is_own], strength)(vectors[is_own])
        return outputs

    def by_probe(self, vectors: np.ndarray, others: Sequence[np.ndarray]) -> list[np.ndarray]:
        linear = self.probe(vectors)
        return [linear(one) for one in others]

    def by_tfidf(self, texts: Texts, others: Sequence[Texts]) -> list[np.ndarray]:
        """The outputs for each of the `others`, from the character n-grams of these rows' texts."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        words = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=2**16)
        words.fit([*(text for example in texts for text in example), "ab"])  # Never without a feature.

        def features(examples: Texts) -> Any:
            return compared([words.transform(side) for side in zip(*examples, strict=True)])

        linear = self._fit(features(texts), _USUAL_STRENGTH)
        return [linear(features(examples)) for examples in others]

    def _probe(self, vectors: np.ndarray, strength: float) -> Linear:
        centre = vectors.mean(0)
        scale = np.linalg.norm(vectors - centre, axis=1).mean() or 1.0
        weight, bias = self._fit((vectors - centre) / scale, strength)
        return Linear(weight / scale, bias - weight @ centre / scale)

    def _fit(self, features: Any, strength: float) -> Linear:
        weight, bias = np.zeros((self.outputs, features.shape[1]), np.float32), np.zeros(self.outputs)
        if self.has_scores:
            from sklearn.linear_model import Ridge

            ridge = Ridge(10 / strength).fit(features, self.targets, self.weights)
            weight[0], bias[0] = ridge.coef_, ridge.intercept_
        elif self.has_classes and not sparse.issparse(features) and len(set(self.targets)) > 2:
            fit = _logistic(features, self.targets, self.weights, strength)
            bias += _ABSENT
            weight[fit.classes_], bias[fit.classes_] = fit.coef_, fit.intercept_
        else:  # Each against the rest, which for sparse features is many times quicker than a softmax.
            columns = self.targets == np.arange(self.outputs)[:, None] if self.has_classes else self.targets.T
            share = 0.5 if self.has_classes and len(set(self.targets)) == 2 else 1  # A softmax adds the two.
            for output, column in enumerate(columns):
                if column.any() and not column.all():
                    fit = _logistic(features, column, self.weights, strength)
                    weight[output], bias[output] = share * fit.coef_[0], share * fit.intercept_[0]
                else:
                    bias[output] = logit((column.sum() + 0.1) / (len(column) + 0.2))
        return Linear(weight, bias)


def is_clearly_lower(losses: np.ndarray, others: np.ndarray) -> bool:
    """On the same rows, by two standard errors."""
    gains = others - losses
    return bool(gains.mean() > 2 * gains.std() / len(gains) ** 0.5)


def compared(sides: Sequence[Any]) -> Any:
    """The features of a text or, as in SentEval, the product and the distance of those of a pair."""
    if len(sides) == 1:
        return sides[0]
    first, second = sides
    if sparse.issparse(first):
        return sparse.hstack([first.multiply(second), abs(first - second)], "csr")
    return np.hstack([first * second, abs(first - second)])


def _logistic(features: Any, targets: np.ndarray, weights: np.ndarray, strength: float) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    solver = {"solver": "liblinear", "dual": True, "tol": 0.1} if sparse.issparse(features) else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # The last digits change no answer.
        warnings.filterwarnings("ignore", "The number of unique classes")  # Two rows a class are allowed.
        return LogisticRegression(C=strength, random_state=0, **solver).fit(features, targets, weights)
