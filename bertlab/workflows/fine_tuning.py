"""Fine-tuning, with or without a teacher."""

import torch

from bertlab.errors import UserError
from bertlab.interop.opening import with_converted_weights
from bertlab.models.loading import build_network
from bertlab.models.starting import StartingPoint
from bertlab.models.stored import Recipe
from bertlab.runs.folder import RunFolder
from bertlab.settings import TrainSettings
from bertlab.tasks import TextTask
from bertlab.tasks.building import create_task, input_encoder, task_node
from bertlab.tasks.splits import Splits
from bertlab.training.precision import Precision
from bertlab.training.task import Criterion
from bertlab.training.world import World
from bertlab.workflows.distilling import Lesson
from bertlab.workflows.recording import finished_run, recording
from bertlab.workflows.training import Trainee, train_and_score


def fine_tune(settings: TrainSettings, world: World) -> RunFolder:
    if run := finished_run(settings):
        return run
    task = create_task(settings.task)
    if not isinstance(task, TextTask):
        raise UserError(f"task={task.name} is for pretraining. Use `bertlab pretrain`.")
    with recording(settings, world, "train", task.name, settings.model.label) as record:
        precision = Precision.choose(settings.precision, world.device)
        splits = Splits(task, settings.data)
        task = splits.fit_task("train")
        start = StartingPoint.of(with_converted_weights(settings.model))
        encoder = input_encoder(task, start.tokenizer, start.config, settings.data.max_length)
        settings = settings.but(task=task_node(task), data=settings.data.but(max_length=encoder.max_length))

        lesson = Lesson.plan(settings, task, start, encoder) if settings.distill.requested else None
        layout = lesson.layout if lesson else None
        if start.decomposition is not None and layout is None:
            raise UserError(
                f"{settings.model.pretrained} is a decomposed model, whose weights do not work as an ordinary"
                f" one's. To train it further, add distill.sep_layers={start.decomposition.sep_layers}."
            )
        encoder = input_encoder(task, start.tokenizer, start.config, encoder.max_length, layout)
        train = splits.load("train", encoder)
        scored = [splits.load(name, encoder) for name in splits.scored_in_training()]
        settings = settings.but(data=splits.anchored())

        torch.manual_seed(settings.seed)
        model = start.model(task.head)
        network = build_network(model, start.tokenizer, task.head_kind, layout, settings.model.packed)
        criterion, inputs = Criterion(task), {"tokenizer": encoder.fingerprint}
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
        trainee = Trainee(network, criterion, start.tokenizer, recipe, inputs)
        train_and_score(trainee, settings, record, precision, train, scored)
        if lesson is not None:
            record.results["distillation"] = lesson.compare(network, scored[0], record.results["objective"])
    return record.run
