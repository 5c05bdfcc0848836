"""From a config node or a stored model to a task."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bertlab.config.schema import validate
from bertlab.errors import UserError
from bertlab.models.heads import MULTI_LABEL
from bertlab.models.io.stored import StoredModel
from bertlab.runs.trust import check_stored_task
from bertlab.tasks import Choice, Classification, Embedding, MultiLabel, Regression, Span, Tag
from bertlab.tasks.base import Task, TextTask
from bertlab.tasks.setup import own_length

if TYPE_CHECKING:
    from bertlab.tasks import Speech


def create_task(node: Mapping[str, Any]) -> Task:
    values = dict(node)
    target = str(values.pop("_target_", ""))
    module, _, name = target.rpartition(".")
    try:
        family = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import task._target_={target}: {error}. Install its package, or set PYTHONPATH."
        ) from error
    if not (isinstance(family, type) and issubclass(family, Task)):
        raise UserError(f"task._target_={target} is not a subclass of bertlab.tasks.TextTask.")
    return validate(family, values, prefix="task.")


def task_of(stored: StoredModel, given: str) -> "TextTask | Speech":
    """The task that a model was trained on or, for a model from elsewhere, the one that its head implies.

    `given` is where the user has it. A checkpoint is read from a converted copy elsewhere.
    """
    if stored.recipe is not None:
        check_stored_task(stored.recipe.task.get("_target_"), Path(given).expanduser())
    task = stored.recipe and create_task(stored.recipe.task)
    if type(task) is Regression and task.pairs is None:  # The export of a model from elsewhere.
        return Regression.or_reranking(task.max_length)
    if isinstance(task, TextTask):
        return task
    if stored.is_for_speech:
        from bertlab.tasks import Speech

        return task if isinstance(task, Speech) else Speech(name="asr")
    if stored.head == "span":
        return Span(name="qa")
    if stored.head == "choice":
        return Choice(name="choice")
    if stored.head == "tokens":
        return Tag(name="tag", max_length=own_length(stored))
    if stored.head is None:
        from bertlab.models.io.sentence_transformers import sentence_recipe

        if own := sentence_recipe(stored):
            return Embedding(name="embedding", max_length=own_length(stored, own.max_length))
        raise UserError(
            f"{stored.location} has no task head. Fine-tune it first: bertlab train model.pretrained=MODEL"
        )
    if len(stored.labels) == 1:
        return Regression.or_reranking(own_length(stored))
    if stored.config.problem_type == MULTI_LABEL:
        return MultiLabel(name="multilabel", max_length=own_length(stored))
    return Classification(name="classify", max_length=own_length(stored))
