"""Masked language modelling, with or without next-sentence prediction."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import Share
from bertlab.config.settings import DataSettings, ModelSettings, TrainSettings
from bertlab.data.batch import Batch
from bertlab.data.corpus import shards
from bertlab.data.corpus.dataset import Corpus, open_corpus
from bertlab.data.corpus.masking import Masking
from bertlab.data.corpus.mix import Mix
from bertlab.data.corpus.vocabulary import Vocabulary
from bertlab.errors import UserError
from bertlab.interop.load import with_converted_weights
from bertlab.models.architectures.base import MaskedLogits
from bertlab.models.heads import Head, has_head
from bertlab.models.io.initialise import StartingPoint
from bertlab.models.io.load import (
    build_network,
    has_trained_pair_head,
    listed,
    longest_input,
    trained_model,
    weights_beside,
)
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import Task
from bertlab.tasks.metrics import defined
from bertlab.tasks.mlm.rows import CorpusSplit, CorpusStream, MixedRows, MixedStream, sample_shards
from bertlab.tasks.setup import Evaluation
from bertlab.tasks.splits import USUAL_SPLITS
from bertlab.training.criterion import Criterion, Objective, Scores
from bertlab.training.setup import TrainingSetup

log = logging.getLogger(__name__)

_USUAL_RATE = 0.15
_SYNTHETIC_LENGTH = 128


class MaskedLM(Task):
    """A batch's targets are the original ids of its predicted tokens, then any next-sentence labels."""

    command = "pretrain"

    masking: Literal["stored", "token", "word", "span"] = "token"
    mask_rate: Share = _USUAL_RATE
    next_sentence: bool | None = None  # None: where the data has labels and the model a head for them.
    negatives: bool = False
    ngrams: bool = True
    validation_rows: PositiveInt | None = 20_000
    bundled: bool = False

    @property
    def objective(self) -> Objective:
        return Objective("mlm_loss", maximize=False, beside=["perplexity"])

    @property
    def head(self) -> Head:
        return Head("masked_pairs" if self.next_sentence else "masked", self.name)

    def set_up(self, settings: TrainSettings, seen: np.ndarray) -> TrainingSetup:
        start, data = StartingPoint.of(with_converted_weights(settings.model)), settings.data
        if start.decomposition is not None:
            raise UserError(f"{settings.model.pretrained} is a decomposed model, which cannot be pretrained.")
        names = ["train", "dev", *(["test"] if data.test else [])]
        corpora = {name: self._open(name, data, start.tokenizer, start.config) for name in names}
        task = self.fitted(corpora, has_head(start.config, "masked_pairs"))
        corpus = corpora.pop("train")
        if not data.dev and set(corpus.files) & set(corpora["dev"].files):
            given = "data.mix" if data.mix else f"data.dir={data.dir}"
            raise UserError(f"{given} gives train and dev the same rows. Name the latter with data.dev=.")
        if corpus.ngrams and task.ngrams and not settings.model.ngrams:
            start = start.with_ngrams(corpus.ngrams, corpus.ngram_limit)
        train = CorpusSplit.of("train", task.training_rows(corpus, data.limit), corpus)
        limits = {
            "dev": min(filter(None, [data.limit, task.validation_rows]), default=None),
            "test": data.limit,
        }
        scored = [
            CorpusSplit.of(name, task.scored_rows(one, limits[name]), one) for name, one in corpora.items()
        ]

        torch.manual_seed(settings.seed)
        network = build_network(
            start.model(task.head), start.tokenizer, task.head.kind, None, settings.model.packed
        )
        settings = settings.but(task=task.as_node())
        kept = weights_beside(network.model, start.stored) if start.stored else {}
        if kept:
            log.info("These weights are not trained, and are kept as they are: %s.", listed(kept))
        return TrainingSetup(
            settings,
            network,
            Criterion(task),
            train,
            scored,
            corpus.max_length,
            start.tokenizer,
            kept_weights=kept,
        )

    def set_up_evaluation(
        self,
        stored: StoredModel,
        data: DataSettings,
        split: str,
        labels: Sequence[str] | None,
        seen: np.ndarray,
    ) -> Evaluation:
        tokenizer = stored.tokenizer()
        corpus = self._open(split, data, tokenizer, stored.config)
        task = self.fitted({split: corpus}, has_trained_pair_head(stored))
        network = build_network(trained_model(stored, task.head), tokenizer, task.head.kind)
        scored = CorpusSplit.of(split, task.scored_rows(corpus, data.limit), corpus)
        return Evaluation(task, network, [scored], data)

    def synthetic_file(self, model: ModelSettings, max_length: int | None, count: int, folder: Path) -> Path:
        vocabulary = Vocabulary.of(StartingPoint.of(with_converted_weights(model)).tokenizer)
        length = max_length or _SYNTHETIC_LENGTH
        first = length // 2 if self.next_sentence else length
        words = vocabulary.ordinary_ids[~vocabulary.is_unused[vocabulary.ordinary_ids]]
        ids = np.random.default_rng(0).choice(words, (count, length))
        ids[:, 0], ids[:, [first - 1, -1]] = vocabulary.cls_id, vocabulary.sep_id

        spread = np.linspace(1, length - 2, max(1, round(self.mask_rate * length))).astype(np.int32)
        positions = np.tile(spread - (spread == first - 1), (count, 1))
        masks = {"masked_lm_positions": positions, "masked_lm_ids": np.take_along_axis(ids, positions, 1)}
        np.put_along_axis(ids, positions, vocabulary.mask_id, 1)
        columns = (
            shards.text_columns(ids.ravel(), np.tile([first, length - first], (count, 1)), length) | masks
        )
        if self.next_sentence:
            columns["next_sentence_labels"] = np.zeros(count, dtype=np.int8)
        shards.write_shard(folder / "synthetic.hdf5", [columns], {})
        return folder / "synthetic.hdf5"

    def _open(self, split: str, data: DataSettings, tokenizer: Any, config: Any) -> Corpus | Mix:
        """In a folder, the test shards are both `dev` and `test`."""
        if unused := [key for key in keys_with(DataSettings, Role.TABLES) if getattr(data, key)]:
            raise UserError(
                f"data.{unused[0]} does not apply to shards, whose rows `bertlab prepare` has fixed."
            )
        if split not in USUAL_SPLITS:
            raise UserError(f"Shards have no {split} split. Use train, dev or test.")
        limit = min(filter(None, [data.max_length, longest_input(config)]), default=None)
        part: Any = "train" if split == "train" else "test"
        opened = partial(open_corpus, split=part, vocabulary=Vocabulary.of(tokenizer), max_length=limit)
        if data.mix is not None:
            if data.dir or data.train:
                raise UserError(f"data.mix replaces data.{'dir' if data.dir else 'train'}. Leave out one.")
            if not any(data.mix.values()):
                raise UserError("data.mix needs a weight above 0, as in 'data.mix={wiki:0.7,news:0.3}'.")
            if split == "train":  # A corpus without weight is only scored.
                return Mix(
                    {folder: opened(folder) for folder, weight in data.mix.items() if weight}, data.mix
                )
            if not getattr(data, split):
                return Mix({folder: opened(folder) for folder in data.mix})
        location = getattr(data, split) or data.dir
        if location is None and self.bundled and not data.train:
            location = sample_shards(tokenizer)
        if location is None:
            raise UserError(
                f"task={self.name} has no {split} data. Give data.dir=SHARDS, made by `bertlab prepare`, "
                f"or data.{split}=FILES."
            )
        return opened(location)

    def fitted(self, corpora: Mapping[str, Corpus | Mix], has_head: bool) -> Self:
        """Settle `next_sentence`, which needs labels in every split and a head in the model."""
        unpaired = [name for name, corpus in corpora.items() if not corpus.has_pairs]
        if self.next_sentence and unpaired:
            raise UserError(f"task.next_sentence=true, but the {unpaired[0]} shards have no labels for it.")
        if self.next_sentence and not has_head:
            raise UserError("task.next_sentence=true, but this model has no next-sentence head.")
        if self.next_sentence is None and not unpaired and not has_head:
            log.info("The shards have next-sentence labels, but the model has no head for them.")
        chosen = (not unpaired and has_head) if self.next_sentence is None else self.next_sentence
        if self.negatives and not chosen and "train" in corpora:
            raise UserError("task.negatives=true makes examples for the next-sentence loss, which is off.")
        return self.but(next_sentence=chosen)

    def training_rows(self, corpus: Corpus | Mix, limit: int | None) -> Any:
        if isinstance(corpus, Mix):
            return MixedStream(
                [self.training_rows(one, limit) for one in corpus.corpora.values()], corpus.shares
            )
        if self.masking == "stored" and self.mask_rate != _USUAL_RATE:
            raise UserError("task.mask_rate applies to fresh masks, and task.masking is stored.")
        masking = Masking(self.masking, self.mask_rate, self.negatives)
        corpus.check(masking)
        return CorpusStream(corpus, masking, bool(self.next_sentence), limit)

    def scored_rows(self, corpus: Corpus | Mix, limit: int | None) -> Any:
        """With masks that no seed, epoch or setting changes: the stored ones, where there are any."""
        streams = {}
        for name, one in (corpus.corpora if isinstance(corpus, Mix) else {"": corpus}).items():
            mode: Any = "stored" if one.has_stored_masks else "span" if one.has_spans else "token"
            streams[name] = CorpusStream(one, Masking(mode, _USUAL_RATE), bool(self.next_sentence), limit)
        for mode in sorted({stream.masking.mode for stream in streams.values()}):
            if self.masking not in ("token", mode) or self.mask_rate != _USUAL_RATE:
                log.info("Scores use fixed %s masks. task.masking and mask_rate apply to training.", mode)
        rows = {name: stream.sample(len(stream)) for name, stream in streams.items()}
        return MixedRows.of(rows) if isinstance(corpus, Mix) else rows[""]

    def counts(self, batch: Batch) -> Mapping[str, int]:
        counts = dict.fromkeys(["mlm", "mlm_accuracy"], len(_predicted(batch)))
        return counts | dict.fromkeys(["nsp", "nsp_accuracy"] if self.next_sentence else [], len(batch))

    def losses(self, logits: MaskedLogits, batch: Batch) -> Mapping[str, Tensor]:
        terms: dict[str, Tensor] = {}
        for name, (losses, hits) in _graded(logits, batch).items():
            terms |= {name: losses.sum(), f"{name}_accuracy": hits.sum().to(losses.dtype)}
        return terms

    def per_row(self, logits: MaskedLogits, batch: Batch) -> Sequence[np.ndarray]:
        """Not the logits, which are as wide as the vocabulary: each term's summed loss, hits and count."""
        owners = {"mlm": np.searchsorted(np.cumsum(batch.inputs.lengths), _predicted(batch), side="right")}
        owners["nsp"] = np.arange(len(batch))
        sums = [
            [np.bincount(owners[name], values, len(batch)) for values in (losses.cpu(), hits.cpu(), None)]
            for name, (losses, hits) in _graded(logits, batch).items()
        ]
        return list(np.moveaxis(np.array(sums, dtype=np.float64), 2, 0))  # [rows][terms, 3]

    def score(self, rows: Any, outputs: Sequence[np.ndarray], split: str) -> Scores:
        metrics: dict[str, float | None] = {}
        for name, (loss, hits, count) in zip(["mlm", "nsp"], np.sum(outputs, axis=0), strict=False):
            metrics |= {f"{name}_loss": defined(loss / count), f"{name}_accuracy": defined(hits / count)}
        losses = [value for name, value in metrics.items() if name.endswith("loss")]
        if None not in losses:
            metrics |= {"perplexity": perplexity(metrics["mlm_loss"] or 0), "loss": sum(filter(None, losses))}
        predictions: list[dict[str, Any]] = [
            {"id": row, "targets": int(count), "correct": int(hits), "summed_loss": float(loss)}
            for row, ((loss, hits, count), *_) in enumerate(outputs)
        ]
        if isinstance(rows, MixedRows) and rows.names:
            totals, _, counts = (np.bincount(rows.owners, one) for one in np.array(outputs)[:, 0].T)
            for name, loss, count in zip(rows.names, totals, counts, strict=False):
                metrics[f"{name}/mlm_loss"] = defined(loss / count)
            for line, owner in zip(predictions, rows.owners, strict=True):
                line["corpus"] = rows.names[owner]
        return Scores(predictions, metrics)

    def derived(self, means: Mapping[str, float]) -> Mapping[str, float]:
        return {"perplexity": perplexity(means["mlm_loss"])} if "mlm_loss" in means else {}


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Above that, a float overflows.


def _predicted(batch: Batch) -> np.ndarray:
    assert batch.inputs.predicted is not None
    return batch.inputs.predicted


def _graded(logits: MaskedLogits, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
    """For each term, every item's loss and whether it was right."""
    targets = batch.targets.to(logits.tokens.device)
    count = len(logits.tokens)
    parts = {"mlm": (logits.tokens, targets[:count]), "nsp": (logits.pairs, targets[count:])}
    return {
        name: (cross_entropy(scores, true, reduction="none"), _is_top(scores.detach(), true))
        for name, (scores, true) in parts.items()
        if scores is not None
    }


def _is_top(scores: Tensor, true: Tensor) -> Tensor:
    """`amax` is vectorised on a CPU and `argmax` is not, which tells over a whole vocabulary."""
    if scores.device.type != "cpu":  # There, logits come from 16 bits, in which ties are common.
        return scores.argmax(1) == true
    return scores.gather(1, true[:, None])[:, 0] == scores.amax(1)
