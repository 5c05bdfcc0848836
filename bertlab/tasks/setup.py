"""Setting up any text task: its network, its splits, and the length and layout of its inputs."""

from __future__ import annotations

import json
import logging
import math
import string
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from bertlab.config.settings import BenchmarkSettings, DataSettings, ModelSettings, TrainSettings
from bertlab.data.tokenizer import Budgets, InputEncoder
from bertlab.errors import UserError
from bertlab.interop.load import with_converted_weights
from bertlab.models.decomposed.layout import Decomposition
from bertlab.models.io.stored import StoredModel
from bertlab.runs import atomic
from bertlab.tasks.calibration import Calibration
from bertlab.tasks.splits import Splits

if TYPE_CHECKING:
    from bertlab.models.io.initialise import StartingPoint
    from bertlab.models.network import Network
    from bertlab.tasks.base import TextTask
    from bertlab.training.setup import NamedSplit, TrainingSetup

log = logging.getLogger(__name__)

_USUAL_LENGTH = 512
_LENGTH_STEP = 64


class Evaluation(NamedTuple):
    """A trained network and what to score it on, with the task and data settings that follow from both."""

    task: Any
    network: Network
    splits: Sequence[NamedSplit]
    data: DataSettings


def training_setup(
    settings: TrainSettings,
    splits: Splits,
    start: StartingPoint,
    layout: Decomposition | None = None,
    teacher: StoredModel | None = None,
) -> TrainingSetup:
    """For `splits.task`, which is fitted to its data by now."""
    import torch

    from bertlab.models.io.load import build_network
    from bertlab.models.mean_layer import add_mean_layer, has_mean_layer
    from bertlab.training.criterion import Criterion
    from bertlab.training.setup import TrainingSetup

    if start.decomposition is not None and layout is None:
        raise UserError(
            f"{settings.model.pretrained} is a decomposed model, whose weights do not work as an "
            "ordinary one's. To train it further, add distill.teacher=RUN or distill=labels_only."
        )
    task, tokenizer = splits.task, start.tokenizer
    if not settings.resume:
        splits.refuse_idle_keys()
    encoder = input_encoder(task, tokenizer, start.config, training_length(settings, splits, start), layout)
    splits.settle_folds(encoder)
    train = splits.load("train", encoder)
    scored = [splits.load(name, encoder) for name in splits.scored_in_training()]
    data = splits.anchored().but(max_length=encoder.max_length, train=settings.data.train)
    torch.manual_seed(settings.seed)
    model = start.model(task.head)
    # A student needs its teacher's mean layer for their layers to correspond, and peft could not add one.
    wants_mean = has_mean_layer(teacher.config) if teacher else settings.fit_head and not settings.lora.rank
    if wants_mean and start.averages_tokens:
        add_mean_layer(model)
    network = build_network(model, tokenizer, task.head_kind, layout, settings.model.packed)
    settings, inputs = settings.but(task=task.as_node(), data=data), {"tokenizer": encoder.fingerprint}
    setup = TrainingSetup(
        settings, network, Criterion(task), train, scored, encoder.max_length, tokenizer, layout, inputs
    )
    return task.adjusted(setup, start.stored, has_labels=splits.has_labels)


def evaluation_setup(
    task: TextTask,
    stored: StoredModel,
    data: DataSettings,
    split: str,
    labels: Sequence[str] | None,
    seen: np.ndarray,
) -> Evaluation:
    splits = Splits(task.for_model(stored, labels).calibrated(Calibration.of(stored)), data, seen=seen)
    task, tokenizer = splits.fit_task(split), stored.tokenizer()
    network = stored.network(task.head, tokenizer, labels)
    names, length = splits.with_companions(split), data.max_length
    if length is None and stored.recipe is None:
        length = _length_for_data(splits, names, tokenizer, [stored.longest_input])
    encoder = stored_input_encoder(task, stored, tokenizer, length)
    scored = [splits.load(name, encoder) for name in names]
    return Evaluation(task, network, scored, splits.anchored().but(max_length=encoder.max_length))


def training_length(
    settings: TrainSettings, splits: Splits, start: StartingPoint, teacher: StoredModel | None = None
) -> int | None:
    """The user's, or else what the data needs. None stands for the task's."""
    from bertlab.models.io.load import longest_input

    is_synthetic = isinstance(settings, BenchmarkSettings) and settings.synthetic  # It is made to be cut.
    if settings.data.max_length or start.decomposition or is_synthetic:
        return settings.data.max_length
    limits = [longest_input(start.config), *([teacher.longest_input] if teacher else [])]
    return _length_for_data(splits, ["train", *splits.scored_in_training()], start.tokenizer, limits)


def _length_for_data(
    splits: Splits, names: list[str], tokenizer: Any, limits: Sequence[int | None]
) -> int | None:
    """Enough for the longest input of these splits, as far as all models have positions.

    None if the task's own length will do, or is one that a benchmark or the user's preset has set.
    """
    task, limit = splits.task, min(one or _USUAL_LENGTH for one in limits)
    is_set = task.source is not None or task.max_length != type(task).model_fields["max_length"].default
    if is_set or task.has_windows or limit <= task.max_length:
        return None
    if not any(
        rows.truncated_share for rows in splits.whole(names, InputEncoder(tokenizer, task.max_length))
    ):
        return None
    longest = max(rows.lengths.max() for rows in splits.whole(names, InputEncoder(tokenizer, limit)))
    # A step more for a pair, since separated layers set that much aside for even the shortest question.
    length = min(limit, _LENGTH_STEP * (math.ceil(longest / _LENGTH_STEP) + task.has_pairs))
    log.info("Some texts are long, so inputs have up to %d tokens (data.max_length).", length)
    return length


def write_synthetic_texts(
    task: TextTask, model: ModelSettings, max_length: int | None, count: int, file: Path
) -> Path:
    from bertlab.models.io.initialise import StartingPoint

    start, rng = StartingPoint.of(with_converted_weights(model)), Random(0)
    room = input_encoder(task, start.tokenizer, start.config, max_length).room(pair=True)

    def words(tokens: int) -> str:  # A lone letter is one token in any vocabulary.
        return " ".join(rng.choices(string.ascii_lowercase, k=tokens))

    atomic.write_lines(file, (json.dumps(task.synthetic_record(n, words, room)) for n in range(count)))
    return file


def own_length(stored: StoredModel, stated: int | None = None) -> int:
    """How many tokens a model from elsewhere takes: as stated, by default by its tokenizer, if it can."""
    stated = stated or stored.repository.read_json("tokenizer_config.json", {}).get("model_max_length")
    limit = stored.longest_input or _USUAL_LENGTH
    return min(stated, limit) if isinstance(stated, int) and stated > 0 else limit


def input_encoder(
    task: TextTask, tokenizer: Any, config: Any, max_length: int | None, layout: Decomposition | None = None
) -> InputEncoder:
    """`max_length` is the user's; by default it is the task's, as far as the model has positions."""
    from bertlab.models.io.load import longest_input

    return _encoder_within(longest_input(config), task, tokenizer, max_length, layout)


def _encoder_within(
    limit: int | None, task: TextTask, tokenizer: Any, max_length: int | None, layout: Decomposition | None
) -> InputEncoder:
    if max_length and limit and max_length > limit:
        raise UserError(f"data.max_length={max_length}, but this model takes at most {limit} tokens.")
    budgets = Budgets(layout.first_budget, layout.second_budget) if layout else None
    return InputEncoder(tokenizer, max_length or min(task.max_length, limit or task.max_length), budgets)


def stored_input_encoder(
    task: TextTask, stored: StoredModel, tokenizer: Any, max_length: int | None
) -> InputEncoder:
    """Inputs as a trained model had them in training, unless the user gives another length."""
    trained_length = stored.recipe.max_length if stored.recipe else None
    if stored.decomposition and max_length not in (None, trained_length):
        raise UserError(f"A decomposed model keeps its layout: data.max_length must be {trained_length}.")
    length = max_length or trained_length
    return _encoder_within(stored.longest_input, task, tokenizer, length, stored.decomposition)


def decomposition_for(
    task: TextTask, encoder: InputEncoder, sep_layers: int, positions: Literal["restart", "offset"]
) -> Decomposition:
    """Give the live text its `query_length`, but no more than half the room, and the cached text the rest."""
    room = encoder.room(pair=True)
    live = min(task.query_length, room // 2)
    first, second = (room - live, live) if task.cached == "first" else (live, room - live)
    return Decomposition(
        sep_layers=sep_layers,
        cached=task.cached,
        first_budget=first,
        second_budget=second,
        second_position=0 if positions == "restart" else first + encoder.special_counts[0],
    )
