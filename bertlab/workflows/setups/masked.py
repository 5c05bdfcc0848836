"""Masked-LM pretraining on shards, from scratch or from a checkpoint."""

from pathlib import Path

import numpy as np
import torch

from bertlab.data.corpus import shards
from bertlab.data.corpus.vocabulary import Vocabulary
from bertlab.errors import UserError
from bertlab.interop.opening import with_converted_weights
from bertlab.models.heads import has_head
from bertlab.models.loading import build_network, has_trained_pair_head, longest_input, trained_model
from bertlab.models.starting import StartingPoint
from bertlab.models.stored import StoredModel
from bertlab.settings import EvalSettings, TrainSettings
from bertlab.tasks import MaskedLM
from bertlab.tasks.building import task_node
from bertlab.tasks.corpus_splits import CorpusSplit, open_split
from bertlab.training.precision import Precision
from bertlab.training.task import Criterion
from bertlab.training.world import World
from bertlab.workflows.setups.job import Examination, Job

COMMAND = "pretrain"

_SYNTHETIC_LENGTH = 128


def for_training(task: MaskedLM, settings: TrainSettings, world: World, precision: Precision) -> Job:
    if settings.distill.requested:
        raise UserError("distill.* applies to fine-tuning. Use `bertlab train`.")
    start, data = StartingPoint.of(with_converted_weights(settings.model)), settings.data
    if start.decomposition is not None:
        raise UserError(f"{settings.model.pretrained} is a decomposed model, which cannot be pretrained.")
    names = ["train", "dev", *(["test"] if data.test else [])]
    corpora = {
        name: open_split(task, data, name, start.tokenizer, longest_input(start.config)) for name in names
    }
    task = task.fitted(corpora, has_head(start.config, "masked_pairs"))
    corpus = corpora.pop("train")
    if not data.dev and set(corpus.files) & set(corpora["dev"].files):
        raise UserError(
            f"data.dir={data.dir} gives train and dev the same rows. Name the latter with data.dev=."
        )
    if corpus.ngrams and task.ngrams and not settings.model.ngrams:
        start = start.with_ngrams(corpus.ngrams, corpus.ngram_limit)
    train = CorpusSplit.of("train", task.training_rows(corpus, data.limit), corpus)
    limits = {"dev": min(filter(None, [data.limit, task.validation_rows]), default=None), "test": data.limit}
    scored = [CorpusSplit.of(name, task.scored_rows(one, limits[name]), one) for name, one in corpora.items()]

    torch.manual_seed(settings.seed)
    network = build_network(
        start.model(task.head), start.tokenizer, task.head.kind, None, settings.model.packed
    )
    settings = settings.but(task=task_node(task))
    return Job(settings, network, Criterion(task), train, scored, corpus.max_length, start.tokenizer)


def for_scoring(task: MaskedLM, stored: StoredModel, settings: EvalSettings) -> Examination:
    tokenizer, split = stored.tokenizer(), settings.split
    corpus = open_split(task, settings.data, split, tokenizer, longest_input(stored.config))
    task = task.fitted({split: corpus}, has_trained_pair_head(stored))
    network = build_network(trained_model(stored, task.head), tokenizer, task.head.kind)
    scored = CorpusSplit.of(split, task.scored_rows(corpus, settings.data.limit), corpus)
    return Examination(task, network, [scored], settings.data)


def write_synthetic(task: MaskedLM, settings: TrainSettings, count: int, folder: Path) -> Path:
    vocabulary = Vocabulary.of(StartingPoint.of(with_converted_weights(settings.model)).tokenizer)
    length = settings.data.max_length or _SYNTHETIC_LENGTH
    first = length // 2 if task.next_sentence else length
    words = vocabulary.ordinary_ids[~vocabulary.is_unused[vocabulary.ordinary_ids]]
    ids = np.random.default_rng(0).choice(words, (count, length))
    ids[:, 0], ids[:, [first - 1, -1]] = vocabulary.cls_id, vocabulary.sep_id

    spread = np.linspace(1, length - 2, max(1, round(task.mask_rate * length))).astype(np.int32)
    positions = np.tile(spread - (spread == first - 1), (count, 1))
    masks = {"masked_lm_positions": positions, "masked_lm_ids": np.take_along_axis(ids, positions, 1)}
    np.put_along_axis(ids, positions, vocabulary.mask_id, 1)
    columns = shards.text_columns(ids.ravel(), np.tile([first, length - first], (count, 1)), length) | masks
    if task.next_sentence:
        columns["next_sentence_labels"] = np.zeros(count, dtype=np.int8)
    shards.write_shard(folder / "synthetic.hdf5", [columns], {})
    return folder / "synthetic.hdf5"
