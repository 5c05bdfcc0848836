"""Reranking: a cross-encoder scores each of a query's candidates, and the scores order them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import PositiveInt

from bertlab.config.settings import COLLECTION_KEYS, DataSettings, TrainSettings
from bertlab.data.batch import Batch, pad, starts_of
from bertlab.data.columns import Columns, Given
from bertlab.data.features import Encoded, Features
from bertlab.data.reader import SplitReader
from bertlab.data.sampler import Drawable
from bertlab.data.sources import Source, SplitNotFound, open_files
from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.models.heads import Head
from bertlab.models.io.stored import StoredModel
from bertlab.models.kinds import HeadKind
from bertlab.runs.scores import excerpt
from bertlab.tasks.base import EXCLUDED, RankingKey, TextTask, passage_key, with_outputs, without_label
from bertlab.tasks.metrics import defined
from bertlab.tasks.ranking.collection import beir_judgements, beir_part, open_corpus, read_corpus
from bertlab.tasks.ranking.made_up import made_up_file
from bertlab.tasks.ranking.metrics import METRICS, best_first, measures, run_lines
from bertlab.tasks.ranking.reader import Candidate, RankExample, read_rankings, unread_keys
from bertlab.tasks.ranking.sampler import CandidateLists
from bertlab.tasks.setup import Evaluation
from bertlab.tasks.splits import MADE_UP, USUAL_SPLITS, given_files, locate_split, with_columns
from bertlab.training.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor

    from bertlab.training.setup import TrainingSetup

log = logging.getLogger(__name__)


class Rank(TextTask):
    """A stored row is one pair. A row of a training batch is a list, with its best passage first."""

    head_kind: ClassVar[HeadKind] = "sequence"
    input_keys = ("query", "passage")
    row_columns = {"target": np.float32, "is_candidate": np.int8}
    row_name = "pairs"
    has_classes = False
    splits_by_passage = True  # Its key is the query.

    max_length: PositiveInt = 512
    cached: Literal["second"] = "second"
    metric: Literal["map", "mrr", "ndcg_at_10"] = "ndcg_at_10"  # Selects the best weights.
    loss: Literal["listwise", "pointwise"] = "listwise"
    candidates: PositiveInt = 100  # For each query, from BM25 or `data.run`.
    negatives: PositiveInt = 7  # In each list of training.

    @property
    def objective(self) -> Objective:
        return Objective(self.metric, beside=["map", "mrr", "ndcg_at_10"])

    @property
    def head(self) -> Head:
        return Head(self.head_kind, self.name, shared_by="bertlab.tasks.Rank")

    def locate(self, split: str, data: DataSettings) -> Source:
        """A BEIR folder stands for its judgements of that split. As train, it brings its dev split along."""
        if data.group:
            raise UserError(f"task={self.name} keeps each query on one side by itself. Leave out data.group.")
        if split == MADE_UP:
            return self._made_up(data)
        given = given_files(split, data)
        folder = given or (data.train if split == "dev" else None)
        file = beir_judgements(Path(folder), split) if isinstance(folder, str) else None
        if isinstance(given, str) and file is None and Path(given, "qrels").is_dir():
            raise UserError(f"{given} has no qrels/{split}.tsv. Give data.{split} the file of judgements.")
        source = locate_split(self, split, data.but(**{split: str(file)}) if file else data)
        parts = {key: getattr(data, key) or beir_part(source.files[0], key) for key in COLLECTION_KEYS}
        beside = {
            key: (open_corpus if key == "corpus" else open_files)(files, encoding=data.encoding)
            for key, files in parts.items()
            if files
        }
        if data.retriever and data.run:
            raise UserError("data.run is a first stage's result, and retriever= would make one. Give either.")
        return replace(source, beside=beside, retriever=data.retriever)

    def _made_up(self, data: DataSettings) -> Source:
        corpus = open_corpus(data.corpus, data.encoding) if data.corpus else None
        if corpus is None and (data.train or self.source):
            corpus = self.locate("train", data).beside.get("corpus")
        if corpus is None or not data.made_up:
            raise UserError("Made-up queries need data.made_up=COUNT, and passages as data.corpus=FILE.")
        idle = [key for key in ("queries", "run", "retriever") if getattr(data, key)]
        if idle and not (data.train or data.dev or data.test or self.source):
            raise UserError(
                f"data.{idle[0]} has no effect, as all queries are made up and BM25 finds their passages. "
                "Leave it out, or give queries of your own as distill.unlabelled=FILE."
            )
        file = made_up_file(corpus, data.made_up, 1 + self.negatives, data.seed)
        return Source((file,), f"queries made up from {corpus.description}")

    def set_up(self, settings: TrainSettings, seen: np.ndarray) -> TrainingSetup:
        data = settings.data
        if data.made_up or (data.corpus and not (data.train or self.source)):
            raise UserError(
                "Queries that are made up from data.corpus need a teacher to label them. Give "
                "distill.teacher=MODEL, or your own labelled queries alone as data.train=FILE."
            )
        if not settings.resume:  # An older run may have such a key, and must go on.
            self._refuse_unread_keys(data, USUAL_SPLITS)
        return super().set_up(settings, seen)

    def set_up_evaluation(
        self,
        stored: StoredModel,
        data: DataSettings,
        split: str,
        labels: Sequence[str] | None,
        seen: np.ndarray,
    ) -> Evaluation:
        if stored.recipe is None:  # A run brings its own keys along, which only its train split may need.
            self._refuse_unread_keys(data, ("train", split))
        return super().set_up_evaluation(stored, data, split, labels, seen)

    def _refuse_unread_keys(self, data: DataSettings, splits: Sequence[str]) -> None:
        """One split may list its candidates while another takes them from the corpus."""
        unread = {key for key in ("corpus", "queries") if getattr(data, key)}
        task = with_columns(self, text=data.text, text_pair=data.text_pair, label=data.label, id=data.id)
        sources = {}
        for split in splits if unread else ():
            with suppress(SplitNotFound):
                sources[split] = self.locate(split, data).laid_out(data.columns, data.sheet)
        for split, source in sources.items():
            if unread:
                labelled = split != "test" or None
                unread &= unread_keys(SplitReader(source, task.columns, labelled, data.skip_broken))
        if unread and sources:
            has = "each query's candidates" if "corpus" in unread else "the queries' texts"
            raise UserError(f"No split reads data.{min(unread)}, since their files have {has}. Leave it out.")

    def read(self, reader: SplitReader) -> Iterator[RankExample]:
        return read_rankings(reader, self.candidates)

    def passages_in(self, source: Source, column: Given, id: str | None = None) -> Iterator[tuple[Any, str]]:
        columns = Columns(text=[]).named(text=column or self.columns.text_pair_parts, id=id)
        return read_corpus(SplitReader(source, columns, labelled=False, needs_id=bool(id)))

    def example_from(self, given: Any, number: int) -> RankExample:
        match given:
            case (
                [str(query), str(text)]
                | {"query": str(query), "passage": str(text)}
                | {"text": str(query), "text_pair": str(text)}
            ):
                return RankExample(number, query.strip(), (Candidate(0, text.strip()),), is_pair=True)
            case [str(query), texts] | {"query": str(query), "candidates": texts}:
                by_id = dict(enumerate(texts)) if isinstance(texts, list | tuple) else texts
                if isinstance(by_id, Mapping) and by_id and all(isinstance(t, str) for t in by_id.values()):
                    candidates = tuple(Candidate(own, text.strip()) for own, text in by_id.items())
                    return RankExample(number, query.strip(), candidates)
        raise UserError(
            f"Input {number} should be (query, passage) or (query, candidates), where the candidates are a "
            f"list of texts or a dict of them by id, not {given!r:.80}."
        )

    def synthetic_record(self, number: int, words: Callable[[int], str], room: int) -> dict[str, Any]:
        asked = min(self.query_length, room // 2)
        passages = [words(room - asked) for _ in range(1 + self.negatives)]
        return {
            "id": number,
            "query": words(asked),
            "passages": passages,
            "labels": [1] + [0] * self.negatives,
        }

    def input_count(self, example: RankExample) -> int:
        return len(example.candidates)

    def encode(self, examples: Sequence[RankExample], encoder: InputEncoder) -> list[Encoded]:
        queries = encoder.tokenize_starts([example.query for example in examples])
        passages = iter(encoder.tokenize_starts([one.text for each in examples for one in each.passages]))
        encoded = []
        for example, query in zip(examples, queries, strict=True):
            rows, is_cut = self.rows_for(example, query, [next(passages) for _ in example.passages], encoder)
            key = passage_key(" ".join(example.query.casefold().split()))
            encoded.append(Encoded(_record(example), rows, is_cut, key))
        return encoded

    def rows_for(
        self, example: RankExample, query: list[int], passages: Sequence[list[int]], encoder: InputEncoder
    ) -> tuple[list[dict[str, Any]], bool]:
        """They end with one for each passage. The flag says whether any text was cut."""
        rows, is_cut = [], False
        for place, (one, passage) in enumerate(zip(example.passages, passages, strict=True)):
            kept = encoder.fit(len(query), len(passage))
            is_cut |= kept != (len(query), len(passage))
            own = {"target": one.grade, "is_candidate": int(place < len(example.candidates))}
            rows.append({**encoder.join(query[: kept[0]], passage[: kept[1]])._asdict(), **own})
        return rows, is_cut

    def training_rows(self, rows: Features, *, reads_labels: bool, is_taught: bool) -> Drawable:
        starts = starts_of(rows.rows_per_example)  # The first stage may have found nothing for a query.
        rows = rows.select(np.flatnonzero(np.add.reduceat(rows.column("is_candidate") > 0, starts)))
        is_pointwise = reads_labels and self.loss == "pointwise"
        lists = CandidateLists(
            rows, 1 + self.negatives, reads_grades=reads_labels, keeps_ungraded=is_taught or is_pointwise
        )
        if not is_pointwise and (not lists or len(rows) == rows.example_count):
            raise UserError(
                "No query has two passages to tell apart. Give each several, or give only the relevant ones "
                "and data.corpus=FILE for BM25 to find others, or learn from single pairs with "
                "task.loss=pointwise."
            )
        if lists.unused_queries:
            log.info(
                "%s queries give all their passages one label, so they teach only with task.loss=pointwise.",
                f"{lists.unused_queries:,}",
            )
        return lists

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        from torch.nn.functional import binary_cross_entropy_with_logits

        scores, grades, sizes = logits[:, 0], batch.targets.to(logits.dtype), batch.sequences_per_row
        if self.loss == "pointwise":
            errors = binary_cross_entropy_with_logits(scores, grades.clamp(max=1), reduction="none")
            return {"label": list_means(errors, sizes).sum()}
        # The first of a list should win the softmax, unless it is no better than the others.
        has_leader = pad(grades, sizes, float("inf")).amin(1) < pad(grades, sizes, 0)[:, 0]
        return {"label": -(pad(scores, sizes, EXCLUDED).log_softmax(1)[:, 0] * has_leader).sum()}

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        """The variance of a list's errors: half the mean squared error of the margins between any two."""
        errors, sizes = (logits - teacher)[:, 0], batch.sequences_per_row
        return (list_means(errors.square(), sizes) - list_means(errors, sizes).square()).sum()

    def row_output(self, logits: np.ndarray) -> np.ndarray:
        return logits[0, :1]  # A regression that abstains follows its score with a state.

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        record = example.record
        ids = record["candidates"]
        scores = self.scores_of(outputs)[: len(ids)]
        if record["is_pair"]:
            return {"id": record["id"], "prediction": float(scores[0])}
        order = best_first(ids, scores)
        ranking = {"prediction": [ids[place] for place in order], "scores": scores[order].tolist()}
        return {"id": record["id"], **ranking, "query": record["query"]}

    def ranking_key(self, label: str | None) -> RankingKey:
        return without_label(itemgetter("prediction"), label)

    def agreement(self, own: Sequence[Any], taught: Sequence[Any]) -> float | None:
        """The mean reciprocal rank of the teacher's best passage."""
        return fmean(
            1 / (1 + ranked.index(best[0])) for ranked, best in zip(own, taught, strict=True) if best
        )

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        import torch

        predictions, judged, losses, unanswerable = [], [], [], 0
        run: list[str] = []
        for example, logits in with_outputs(rows, outputs):
            record = example.record
            predictions.append(line := self.decode(example, logits))
            run += run_lines(line["id"], line["prediction"], line["scores"])
            if record["relevant"] is None:
                continue
            line |= {"relevant": [passage for passage, _ in record["relevant"]], **dict.fromkeys(METRICS)}
            relevant = dict(record["relevant"])
            if not (relevant or record["is_by_ids"]):  # trec_eval scores 0 for such a query in its own files.
                unanswerable += 1
                continue
            line |= (own := measures(line["prediction"], relevant))
            first = measures(record["candidates"], relevant)
            judged.append(own | {f"first_stage_{name}": value for name, value in first.items()})
            found = torch.from_numpy(self.scores_of(logits)).double()
            grades = found.new_tensor([row["target"] for row in example.rows[-len(found) :]])
            if grades.any():
                losses.append(self.loss_of(found, grades))
        scores = Scores(predictions, files={f"{split}.trec": "\n".join(run)})
        if judged:
            scores.metrics = {name: fmean(one[name] for one in judged) for name in judged[0]}
            scores.metrics["loss"] = defined(fmean(losses)) if losses else None
        elif unanswerable:
            scores.metrics = dict.fromkeys((*METRICS, "loss"))
        if unanswerable:
            scores.warnings.append(
                f"{unanswerable:,} of {len(predictions):,} {split} queries have no relevant passage. They "
                "are ranked, and left out of the scores."
            )
        return scores

    def scores_of(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """[passages], from the outputs of one example's rows."""
        return np.concatenate(outputs)

    def loss_of(self, scores: Tensor, grades: Tensor) -> float:
        """As in training, but over all of a query's passages."""
        from torch.nn.functional import binary_cross_entropy_with_logits

        if self.loss == "pointwise":
            return float(binary_cross_entropy_with_logits(scores, grades.clamp(max=1)))
        return float(scores.logsumexp(0) - scores[grades > 0].logsumexp(0))


def _record(example: RankExample) -> dict[str, Any]:
    relevant = [(one.id, one.grade) for one in (*example.passages, *example.absent) if one.grade]
    return {
        "id": example.id,
        "query": excerpt(example.query),
        "candidates": [one.id for one in example.candidates],
        "relevant": relevant if example.is_labelled else None,
        "is_pair": example.is_pair,
        "is_by_ids": example.is_by_ids,
    }


def list_means(values: Tensor, sizes: np.ndarray) -> Tensor:
    """[pairs] to [lists]."""
    return pad(values, sizes, 0).sum(1) / pad(values.new_ones(len(values)), sizes, 0).sum(1)
