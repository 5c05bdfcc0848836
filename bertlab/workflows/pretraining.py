"""Masked-LM pretraining, from scratch or from a checkpoint."""

import torch

from bertlab.errors import UserError
from bertlab.interop.opening import with_converted_weights
from bertlab.models.heads import has_head
from bertlab.models.loading import build_network, longest_input
from bertlab.models.starting import StartingPoint
from bertlab.models.stored import Recipe
from bertlab.runs.folder import RunFolder
from bertlab.settings import TrainSettings
from bertlab.tasks.building import create_task, task_node
from bertlab.tasks.corpus_splits import CorpusSplit, open_split
from bertlab.tasks.masked_lm import MaskedLM
from bertlab.training.precision import Precision
from bertlab.training.task import Criterion
from bertlab.training.world import World
from bertlab.workflows.recording import finished_run, recording
from bertlab.workflows.training import Trainee, train_and_score


def pretrain(settings: TrainSettings, world: World) -> RunFolder:
    task = create_task(settings.task)
    if not isinstance(task, MaskedLM):
        raise UserError(f"task={task.name} is for fine-tuning. Use `bertlab train`.")
    if settings.distill.requested:
        raise UserError("distill.* applies to fine-tuning. Use `bertlab train`.")
    if run := finished_run(settings):
        return run
    with recording(settings, world, "pretrain", task.name, settings.model.label) as record:
        precision = Precision.choose(settings.precision, world.device)
        start, data = StartingPoint.of(with_converted_weights(settings.model)), settings.data
        if start.decomposition is not None:
            raise UserError(f"{settings.model.pretrained} is a decomposed model, which cannot be pretrained.")
        names = ["train", "dev", *(["test"] if data.test else [])]
        corpora = {
            name: open_split(task, data, name, start.tokenizer, longest_input(start.config)) for name in names
        }
        task = task.fitted(corpora, has_head(start.config, "masked_pairs"))
        corpus = corpora.pop("train")
        if corpus.ngrams and not settings.model.ngrams:
            start = start.with_ngrams(corpus.ngrams, corpus.ngram_limit)
        train = CorpusSplit.of("train", task.training_rows(corpus, data.limit), corpus)
        scored = [
            CorpusSplit.of(name, task.scored_rows(one, data.limit), one) for name, one in corpora.items()
        ]

        torch.manual_seed(settings.seed)
        model = start.model(task.head)
        network = build_network(model, start.tokenizer, task.head.kind, packed=settings.model.packed)
        settings = settings.but(task=task_node(task))
        recipe = Recipe(
            model=settings.model.label,
            model_type=model.config.model_type,
            task=settings.task,
            max_length=corpus.max_length,
            decomposition=None,
        )
        trainee = Trainee(network, Criterion(task), start.tokenizer, recipe)
        train_and_score(trainee, settings, record, precision, train, scored)
    return record.run
