"""`bertlab audit`: the rows whose labels a model of the other rows finds least likely."""

import csv
import io
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from bertlab.config.settings import TrainSettings
from bertlab.data.holdout import NO_HASHES, Partition
from bertlab.errors import UserError, counted
from bertlab.runs import atomic
from bertlab.runs.scores import spelled
from bertlab.runs.spreadsheet import as_text
from bertlab.tasks.calibration import sigmoid
from bertlab.tasks.registry import create_task
from bertlab.tasks.sequence.base import SequenceTask
from bertlab.tasks.sequence.linear import Problem
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.workflows.own_data.frozen import Frozen
from bertlab.workflows.own_data.start import frozen_encoders

_FOLDS, _FEWEST_ROWS = 10, 10
_STRENGTH = 3.0  # Softer than for prediction, so that wrong labels teach the other folds less.
_SHOWN = 5


class Suspect(NamedTuple):
    id: Any
    text: str
    label: Any
    suggested: Any
    score: float  # From 0 to 1; for scores, the error in standard deviations of the labels.
    conflicts_with: list[Any]  # The ids of rows with the same text and another label.


def audit(settings: TrainSettings, world: World) -> list[Suspect]:
    """All rows, worst first."""
    task, precision = create_task(settings.task), Precision.choose("32", world.device)
    if not isinstance(task, SequenceTask):
        raise UserError(f"audit is for task=classify, multilabel and regress, not task={task.name}.")
    # With dev in the place of train, no row is held out.
    whole = settings.but(data=settings.data.but(dev=settings.data.train), fit_head=True)
    return find_suspects(frozen_encoders(task, whole, NO_HASHES, world, precision)[1])


def find_suspects(frozen: Frozen) -> list[Suspect]:
    train: Any = frozen.setup.train
    if train.example_count < _FEWEST_ROWS:
        raise UserError(
            f"{counted(train.example_count, 'row')} cannot check each other. Give {_FEWEST_ROWS} or more."
        )
    problem, data = frozen.problem(train), frozen.setup.settings.data
    # Equal texts share a fold, or a wrong label would vouch for its own copy.
    folds = min(_FOLDS if train.example_count < 5000 else 3, max(2, len(set(train.texts)) // 2))
    folds = min(folds, max(2, len(set(train.rows.groups)))) if data.group else folds
    fold_of = Partition(data, False, NO_HASHES).folds(train, folds)
    outputs = problem.held_out(frozen.sentence_features(train), fold_of, _STRENGTH)
    records = [example.record for example in train.rows.examples()]
    copies = defaultdict(list)
    for key, record in zip(train.texts, records, strict=True):
        copies[key].append(record)
    suspects = [
        Suspect(
            record["id"],
            "\n".join(texts),
            record["label"],
            suggested,
            score,
            [other["id"] for other in copies[key] if other["label"] != record["label"]],
        )
        for record, key, texts, suggested, score in zip(
            records,
            train.texts,
            frozen.texts(train),
            *_doubts(problem, outputs, frozen.task.head.labels),
            strict=True,
        )
    ]
    return sorted(suspects, key=lambda one: -one.score)


def _doubts(problem: Problem, outputs: np.ndarray, names: Any) -> tuple[list[Any], list[float]]:
    """For each row, the model's own answer, and how far it is from believing the label."""
    if problem.has_scores:
        errors = abs(outputs[:, 0] - problem.targets) / (problem.targets.std() or 1)
        return [float(f"{one:.4g}") for one in outputs[:, 0]], errors.tolist()
    if problem.has_classes:
        chances, rows = softmax(outputs, 1), np.arange(len(outputs))
        own, best = chances[rows, problem.targets], chances.argmax(1)
        chances[rows, problem.targets] = 0
        return [names[one] for one in best], (chances.max(1) / (chances.max(1) + own)).tolist()
    chances = sigmoid(outputs)
    chosen = [[name for name, chance in zip(names, row, strict=True) if chance >= 0.5] for row in chances]
    return chosen, abs(chances - problem.targets).max(1).tolist()


def write_suspects(suspects: list[Suspect], file: Path) -> None:
    text = io.StringIO()
    text.write("\ufeff")  # It makes Excel read the file as UTF-8.
    writer = csv.writer(text)
    writer.writerow(Suspect._fields)
    for one in suspects:
        others = " ".join(map(str, one.conflicts_with))
        cells = str(one.id), one.text, spelled(one.label), spelled(one.suggested), f"{one.score:.4f}", others
        writer.writerow(map(as_text, cells))
    file.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_text(file, text.getvalue())


def describe(suspects: list[Suspect]) -> list[str]:
    lines = [f"Of {counted(len(suspects), 'row')}, these labels look most wrong:"]
    lines += [
        f"  {one.score:.2f}  {one.id}: {spelled(one.label)} -> {spelled(one.suggested)}  {one.text[:70]!r}"
        for one in suspects[:_SHOWN]
    ]
    if conflicting := [one for one in suspects if one.conflicts_with]:
        lines.append(f"{len(conflicting):,} rows have the text of another row, and a different label:")
        lines += [
            f"  {one.id} ({spelled(one.label)}) against {', '.join(map(str, one.conflicts_with[:_SHOWN]))}"
            for one in conflicting[:_SHOWN]
        ]
    return lines
