"""Fine-tuning, with or without a teacher."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from bertlab.errors import UserError
from bertlab.models.loading import build_network, starting_model
from bertlab.models.stored import Recipe, save_model
from bertlab.runs.folder import RunFolder
from bertlab.settings import TrainSettings
from bertlab.tasks.building import create_task, input_encoder, task_node
from bertlab.tasks.splits import Splits
from bertlab.training.loop import Problem, Training
from bertlab.training.precision import Precision
from bertlab.training.task import Criterion
from bertlab.training.world import World
from bertlab.workflows.distilling import Lesson
from bertlab.workflows.recording import finished_run, recording
from bertlab.workflows.training import train_and_score

log = logging.getLogger(__name__)


def fine_tune(settings: TrainSettings, world: World) -> RunFolder:
    if run := finished_run(settings):
        return run
    task = create_task(settings.task)
    with recording(settings, world, "train", task.name, settings.model.label) as record:
        precision = Precision.choose(settings.precision, world.device)
        splits = Splits(task, settings.data)
        task = splits.fit_task("train")
        torch.manual_seed(settings.seed)
        model, tokenizer, stored_layout = starting_model(settings.model, task.head)
        encoder = input_encoder(task, tokenizer, model.config, settings.data.max_length)
        settings = settings.but(task=task_node(task), data=settings.data.but(max_length=encoder.max_length))

        lesson = (
            Lesson.plan(settings, task, model, tokenizer, encoder) if settings.distill.requested else None
        )
        layout = lesson.layout if lesson else None
        if stored_layout is not None and layout is None:
            raise UserError(
                f"{settings.model.pretrained} is a decomposed model, whose weights do not work as an ordinary "
                f"one's. To train it further, add distill.sep_layers={stored_layout.sep_layers}."
            )
        encoder = input_encoder(task, tokenizer, model.config, encoder.max_length, layout)
        train = splits.load("train", encoder)
        validation, *others = (splits.load(name, encoder) for name in splits.scored_in_training())
        settings = settings.but(data=splits.anchored())

        network = build_network(model, tokenizer, task.head_kind, layout, settings.model.packed)
        inputs = {
            "train data": train.digest,
            f"{validation.name} data": validation.digest,
            "tokenizer": encoder.fingerprint,
        }
        criterion = Criterion(task)
        if lesson is not None:
            criterion = lesson.prepare(network, splits, world, precision, train_teacher=fine_tune)
            settings = settings.but(distill=lesson.settings)
            inputs |= lesson.inputs
        recipe = Recipe(
            model=settings.model.label,
            model_type=model.config.model_type,
            task=settings.task,
            max_length=encoder.max_length,
            decomposition=layout,
        )

        def write_model(folder: Path, weights: Mapping[str, Tensor]) -> None:
            save_model(folder, model, weights, tokenizer, recipe)

        problem = Problem(
            network, criterion, train.rows, validation.name, validation.rows, inputs, write_model
        )
        training = Training(problem, settings, record.run, world, precision)
        train_and_score(training, record, train, [validation, *others])
        if lesson is not None:
            record.results["distillation"] = lesson.compare(network, validation, record.results["objective"])
    return record.run
