"""With few rows none is set aside: each is scored by a model of the other folds, and the last fit has all."""

import logging
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from bertlab.config.settings import LENGTH_KEYS
from bertlab.data.holdout import NO_HASHES, Partition, Split
from bertlab.errors import UserError
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.tasks.sequence.linear import Linear
from bertlab.training.evaluation import Evaluator
from bertlab.training.loggers import Loggers
from bertlab.training.loop import Training
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.training.setup import TrainingSetup
from bertlab.workflows.own_data.start import Start, outputs_and_states, set_head

log = logging.getLogger(__name__)

_PARTS = 5  # Of a fold, each left out in turn.


@dataclass(frozen=True)
class OutOfFold:
    """For each row of dev, what came from the model that had not seen it."""

    texts: np.ndarray  # [rows]: hashes.
    outputs: np.ndarray  # [rows, outputs]
    familiarity: np.ndarray  # [rows]
    origin: str  # The data and the length of those models' training, which a resume may extend.

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        try:
            with np.load(run.out_of_fold_file) as arrays:
                return cls(arrays["texts"], arrays["outputs"], arrays["familiarity"], str(arrays["origin"]))
        except FileNotFoundError:
            return None
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            raise UserError(
                f"{run.out_of_fold_file} is damaged ({error}). Restore it, or delete it."
            ) from error

    def of_rows(self, split: Split) -> Self | None:
        """None if the split has a text that was in no fold."""
        if np.array_equal(split.texts, self.texts):
            return self
        places = {text: place for place, text in enumerate(self.texts)}
        if not all(text in places for text in split.texts):
            return None
        rows = [places[text] for text in split.texts]
        return replace(
            self, texts=split.texts, outputs=self.outputs[rows], familiarity=self.familiarity[rows]
        )

    def write(self, run: RunFolder) -> None:
        with atomic.atomic_path(run.out_of_fold_file) as aside, aside.open("wb") as file:
            np.savez(file, **vars(self))

    def evaluator(self, usual: Evaluator, dev_rows: Any) -> Evaluator:
        """One that gives these outputs for dev, whatever the network."""
        given = {one.name: getattr(usual, one.name) for one in fields(Evaluator)}
        return _Remembering(**given, rows=dev_rows, remembered=self.outputs)


@dataclass(frozen=True, kw_only=True)
class _Remembering(Evaluator):
    rows: Any
    remembered: np.ndarray

    def outputs(self, network: Any, rows: Any, *others: Any, **options: Any) -> list[np.ndarray]:
        return (
            list(self.remembered) if rows is self.rows else super().outputs(network, rows, *others, **options)
        )


@dataclass(frozen=True)
class Folds:
    """Of the rows of train. Iterating gives two masks for each fold: the rows that train, and its own."""

    fold_of: np.ndarray  # -1 for a row that trained the starting model, and so only trains.
    texts: np.ndarray | None  # Each row's hash, unless equal texts may stand on both sides.

    @classmethod
    def of(cls, train: Split, setup: TrainingSetup) -> Self | None:
        """None unless dev is scored out of fold."""
        data, dev = setup.settings.data, setup.scored[0]
        if not (data.out_of_fold and isinstance(dev, Split)):
            return None
        fold_of = np.full(train.example_count, -1)
        fold_of[np.isin(train.texts, dev.texts)] = Partition(data, False, NO_HASHES).folds(
            dev, data.out_of_fold
        )
        return cls(fold_of, train.texts if data.overlap == "avoid" else None)

    @property
    def is_scored(self) -> np.ndarray:
        return self.fold_of >= 0

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for is_own in (self.fold_of == fold for fold in range(self.fold_of.max() + 1)):
            # A text that many groups share is in several folds.
            trains = ~is_own if self.texts is None else ~np.isin(self.texts, self.texts[is_own])
            if not trains.any():
                raise UserError(
                    "Every text stands in several groups, so no fold has new ones. To score on repeated "
                    "texts, add data.overlap=allow."
                )
            yield trains, is_own


def cross_validate(
    start: Start,
    setup: TrainingSetup,
    folds: Folds,
    run: RunFolder,
    world: World,
    precision: Precision,
) -> tuple[OutOfFold, np.ndarray]:
    """Also the outputs of the fitted heads alone, before any update. `setup.network` stays as it is."""
    train, task, settings = start.frozen.train, start.frozen.task, setup.settings
    tuned, untuned = np.zeros((2, train.example_count, task.output_count), np.float32)
    familiarity = np.zeros(train.example_count, np.float32)
    plain = settings.but(resume=None, trainer={}, progress_bar=False, cuda_graphs=False, compile=False)
    for number, (trains, is_own) in enumerate(folds, 1):
        log.info("Fold %d of %d", number, settings.data.out_of_fold)
        network = deepcopy(setup.network)
        head, untuned[is_own] = world.on_first(partial(_head_and_outputs, start, trains, is_own))
        set_head(network, head)
        rest, own = train.subset(trains, "train"), train.subset(is_own, "dev")
        part = replace(setup, settings=plain, network=network, train=rest, scored=[own], training_rows=None)
        training = Training(part.with_weights_to_train(), run, world, precision)
        with world.signals.deferred():
            training.make_updates(Loggers())
        outputs, states = outputs_and_states(training.evaluator, network, train.rows)
        tuned[is_own] = outputs[is_own]
        # The last model's groups have all rows. With only two thirds, the thresholds would come out too low.
        for is_left_out in (is_own & (train.texts % _PARTS == n) for n in range(_PARTS)):
            if is_left_out.any() and (
                familiar := start.familiar(states, ~np.isin(train.texts, train.texts[is_left_out]))
            ):
                familiarity[is_left_out] = familiar.familiarity(states[is_left_out])
    scored = folds.is_scored
    found = OutOfFold(train.texts[scored], tuned[scored], familiarity[scored], origin_of(setup))
    return found, untuned[scored]


def origin_of(setup: TrainingSetup) -> str:
    return setup.scored[0].digest + setup.settings.model_dump_json(include=set(LENGTH_KEYS))


def _head_and_outputs(start: Start, trains: np.ndarray, is_own: np.ndarray) -> tuple[Linear, np.ndarray]:
    head = start.head(trains)
    return head, head(start.inputs[is_own])
