"""An export's int8 form: calibrated on real texts, and accepted only if it keeps the score on others."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from bertlab.config.settings import DataSettings
from bertlab.data.batch import starts_of
from bertlab.data.features import Features, Row, collate
from bertlab.data.holdout import NO_HASHES
from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import RunError, UserError, counted, first_line
from bertlab.interop.onnx.manifest import Manifest, Verdict
from bertlab.interop.onnx.quantise import Quantiser
from bertlab.interop.onnx.runner import GraphRunner
from bertlab.interop.onnx.streams import padded
from bertlab.tasks import Rank, Regression
from bertlab.tasks.base import TextTask, with_outputs
from bertlab.tasks.ranking.embedding import vector_agreement
from bertlab.tasks.splits import Splits

log = logging.getLogger(__name__)


class _Size(NamedTuple):
    """Of a sample: the `most` items that fit into `tokens`, but at least the `fewest`."""

    fewest: int
    most: int
    tokens: int

    def of(self, lengths: Sequence[int] | np.ndarray) -> int:
        return int(np.clip(np.searchsorted(np.cumsum(lengths), self.tokens, "right"), self.fewest, self.most))


_CALIBRATION, _JUDGED = _Size(48, 256, 12_000), _Size(20, 2_000, 300_000)
_FEW_EXAMPLES = 100
# Any weights may keep a score near chance, or the predictions for texts that all have one class.
_LEAST_LIKENESS = 0.8


class Texts(NamedTuple):
    task: TextTask  # As fitted to `dev`.
    calibration: list[Row]
    dev: Features


@dataclass(frozen=True)
class Gate:
    data: DataSettings  # Without a dev split, one is held out of train.
    keep: float = 0.99
    seen: np.ndarray = field(default_factory=NO_HASHES.copy)  # As for `Splits`.
    own_data: bool = False  # Whether `data` replaces the splits that the task brings.
    unlabelled: str | list[str] | None = None  # As for `Splits`.

    def read(self, task: TextTask, encoder: InputEncoder) -> Texts:
        if not (self.data.train or task.source or self.unlabelled or self.data.made_up):
            raise UserError(
                "int8=true is calibrated on texts like those that the model will get. Give a few hundred as "
                "data.train=FILE. They need no labels."
            )
        task, rng = task.but(source=None) if self.own_data else task, np.random.default_rng(0)
        task = as_reranker(task, self.data)
        try:
            (_, train), (task, dev) = (self._split(task, name, encoder) for name in ("train", "dev"))
        except UserError as error:
            if self.own_data:
                raise
            raise UserError(
                f"{error}\nint8=true reads the run's own data, unless you give data.train=FILE."
            ) from None

        # By length, since short texts are often fragments, and have fewer tokens to show.
        lengths = _example_lengths(train)
        chosen = rng.choice(
            len(lengths), min(len(lengths), _CALIBRATION.most), False, lengths / lengths.sum()
        )
        examples = [one.rows for one in train.select(np.sort(chosen)).examples()]
        # Of an example with many rows, such as a query and its passages: the first, and one more.
        rows = [own[place] for own in examples for place in {0, int(rng.integers(len(own)))}]
        rows = [rows[place] for place in rng.permutation(len(rows))]
        order = rng.permutation(dev.example_count)
        return Texts(
            task,
            rows[: _CALIBRATION.of([len(row["input_ids"]) for row in rows])],
            dev.select(np.sort(order[: _JUDGED.of(_example_lengths(dev)[order])])),
        )

    def _split(self, task: TextTask, name: str, encoder: InputEncoder) -> tuple[TextTask, Features]:
        """With its labels, if it has such as the task can read."""
        data = self.data
        try:
            splits = Splits(task, data, self.unlabelled, self.seen)
            return splits.fit_task(name), splits.load(name, encoder, quietly=True).rows
        except UserError as problem:
            if not (data.train if name == "train" else data.dev or data.train):
                raise
            reason = problem
        if task.head_kind == "embedding":  # Its task reads only texts that belong together.
            task = Regression(name=task.name, pairs=False)
        splits = Splits(task, data.but(train=data.dev) if name == "dev" and data.dev else data)
        splits.has_labels, part = False, "train" if data.dev else name
        found = splits.fit_task(part), splits.load(part, encoder, quietly=True).rows
        if name == "dev":
            log.info(
                "The gate goes by agreement, as it reads no labels: %s.",
                first_line(reason).partition(". ")[0],
            )
        return found

    def quantise(self, folder: Path, manifest: Manifest, texts: Texts) -> Manifest:
        """In place. A decomposed model's first graph stays in float, so that its caches are the run's own."""
        runner, graph = GraphRunner(folder, manifest, runtime="onnxruntime"), folder / manifest.graphs[-1]
        judge = _Judge(texts, runner, self.keep)
        feeds = [runner.shaped(padded([one], manifest.pad_id)) for one in runner.inputs(texts.calibration)]
        del runner
        with TemporaryDirectory(dir=folder) as aside:
            for file in list(folder.glob(f"{graph.name}*")):
                file.rename(Path(aside, file.name))
            quantiser = Quantiser(Path(aside, graph.name), feeds)
            layers, best = quantiser.worst_first, 0.0
            for count in _growing(len(layers)):
                quantiser.write(graph, layers[:count])
                verdict, likeness = judge.verdict(
                    GraphRunner(folder, manifest, runtime="onnxruntime"), layers, count
                )
                is_alike = likeness >= min(self.keep, _LEAST_LIKENESS)
                summary = verdict.summary + ("" if is_alike else ", but outputs far from the float ones")
                log.info("int8 with %d of %d layers in float: %s.", count, len(layers), summary)
                if verdict.kept >= self.keep and is_alike:
                    if verdict.examples < _FEW_EXAMPLES:
                        log.warning(
                            "That rests on %s. Give more as data.dev.", counted(verdict.examples, "example")
                        )
                    return manifest.but(weights="int8", gate=verdict)
                best = max(best, min(verdict.kept, likeness / _LEAST_LIKENESS))
        raise RunError(
            f"This model does not bear int8=true: even with most layers in float it keeps {best:.1%} at "
            f"best, so nothing was written. Leave out int8, lower keep={self.keep}, or calibrate on other "
            "texts with data.train=FILE."
        )


def as_reranker(task: TextTask, data: DataSettings) -> TextTask:
    """A cross-encoder from elsewhere does not say what it is for. Data with queries does."""
    if not (isinstance(task, Regression) and task.pairs is None):
        return task
    if not (data.corpus or Path(f"{data.train}/qrels").is_dir()):
        splits = Splits(task, data)
        splits.has_labels = False  # As for `predict`, where such a task looks for lists of candidates.
        if not isinstance(splits.fit_task("train"), Rank):
            return task
    return Rank(name="rank", columns=task.columns)


class _Judge:
    """Compares graphs with the float one."""

    def __init__(self, texts: Texts, runner: GraphRunner, keep: float) -> None:
        self._texts, self._keep, self._gives_vectors = texts, keep, runner.manifest.head == "embedding"
        self._rows = [row for example in texts.dev.examples() for row in example.rows]
        self._outputs, self._answers, self._score = self._result(runner)

    def verdict(self, runner: GraphRunner, layers: list[str], in_float: int) -> tuple[Verdict, float]:
        """And the likeness: the agreement or, if lower, 1 less the outputs' relative squared error."""
        task, (outputs, answers, score) = self._texts.task, self._result(runner)
        error = np.square(outputs - self._outputs).sum() / np.square(self._outputs).sum()
        agree = vector_agreement if self._gives_vectors else task.agreement
        # It is undefined for answers that are all the same.
        kept = agreement = float(np.nan_to_num(agree(answers, self._answers) or 0))
        if has_metric := self._score is not None and self._score > 0:
            kept = 0 if not score else score / self._score if task.objective.maximize else self._score / score
        verdict = Verdict(
            keep=self._keep,
            kept=kept,
            metric=task.objective.name if has_metric else None,
            float_score=self._score,
            int8_score=score,
            agreement=agreement,
            examples=self._texts.dev.example_count,
            calibration_rows=len(self._texts.calibration),
            int8_layers=len(layers) - in_float,
            float_layers=layers[:in_float],
        )
        return verdict, min(agreement, float(np.nan_to_num(1 - error)))

    def _result(self, runner: GraphRunner) -> tuple[np.ndarray, Any, float | None]:
        """The graph's outputs, the predictions or the vectors, and the task's score if there are labels."""
        (task, _, dev), logits = self._texts, runner.outputs(self._rows)
        joined = np.concatenate(logits)
        answers: Any = joined
        outputs: Sequence[np.ndarray]
        if self._gives_vectors:
            outputs = list(map(task.row_output, logits))
        else:
            outputs = task.per_row(torch.tensor(joined), collate(self._rows))
            answers = [task.predicted(*pair)["prediction"] for pair in with_outputs(dev, outputs)]
        return joined, answers, task.scored(dev, outputs, "dev").metrics.get(task.objective.name)


def _example_lengths(rows: Features) -> np.ndarray:
    return np.add.reduceat(rows.lengths.astype(np.int64), starts_of(rows.rows_per_example))


def _growing(end: int) -> Iterator[int]:
    """0, 1, 2, 4, 7, 11, 17... Each costs a pass over dev."""
    count = 0
    while count < end:
        yield count
        count += 1 + count // 2
