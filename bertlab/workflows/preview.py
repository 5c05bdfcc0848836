"""The values that a training run fills in before its first step, for `--cfg job`."""

import logging
from typing import Any

from bertlab.config.schema import merge, validate
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError, first_line

log = logging.getLogger(__name__)


def preview(config: dict[str, Any]) -> dict[str, Any]:
    """Only a distillation and the user's own data take the time to open the model's config and the files."""
    try:
        settings = validate(TrainSettings, config)
        if settings.distill.requested or settings.data.train:
            return merge(config, _planned(settings))
    except UserError as error:
        log.warning("Some values are not filled in. %s", first_line(error))
        return config
    return merge(
        config, {"data": {"max_length": settings.data.max_length or settings.task.get("max_length")}}
    )


def _planned(settings: TrainSettings) -> dict[str, Any]:
    from bertlab.distill.student import Student
    from bertlab.interop.load import open_model, with_converted_weights
    from bertlab.models.io.initialise import StartingPoint
    from bertlab.tasks.base import TextTask
    from bertlab.tasks.registry import create_task
    from bertlab.tasks.setup import input_encoder, training_length
    from bertlab.tasks.splits import Splits

    task, distill = create_task(settings.task), settings.distill
    if not isinstance(task, TextTask):
        return {}
    splits = Splits(task.starting_from(settings.model), settings.data, distill.unlabelled)
    if settings.data.train:  # A benchmark's settings are known without a download.
        splits.task = splits.fit_task("train")
    start = StartingPoint.of(with_converted_weights(settings.model))
    teacher = open_model(distill.teacher) if distill.teacher else None
    length = (
        training_length(settings, splits, start, teacher) if settings.data.train else settings.data.max_length
    )
    encoder = input_encoder(splits.task, start.tokenizer, start.config, length)
    if distill.requested and distill.sep_layers != "auto":
        distill = Student.plan(settings, splits.task, start, encoder).settings
    return {
        "task": splits.task.as_node(),
        "data": {"max_length": encoder.max_length},
        "distill": distill.model_dump(mode="json"),
    }
