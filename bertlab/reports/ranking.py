"""Sort runs into rankings of like with like, pool their seeds and folds, and build the GLUE table."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from bertlab.config.migration import migrate_config
from bertlab.config.roles import NOT_LEARNT, Role, keys_with
from bertlab.config.schema import flatten, is_within
from bertlab.config.settings import TrainSettings
from bertlab.reports.bootstrap import Contender, Lead, Untestable, leads
from bertlab.reports.records import RankingMetric, RunRecord, Setting, by_fold, differing_settings
from bertlab.runs.folder import SWEEP_FILE

# Reading predictions is the slow part of a comparison, and only the rows near the top are in contention.
CHALLENGERS = 10
# By task: its usual spelling, and the scores that the benchmark averages within it.
GLUE_TASKS = {
    "cola": ("CoLA", ("dev/matthews",)),
    "sst2": ("SST-2", ("dev/accuracy",)),
    "mrpc": ("MRPC", ("dev/f1", "dev/accuracy")),
    "stsb": ("STS-B", ("dev/pearson", "dev/spearman")),
    "qqp": ("QQP", ("dev/f1", "dev/accuracy")),
    "mnli": ("MNLI", ("dev/accuracy", "dev_mismatched/accuracy")),
    "qnli": ("QNLI", ("dev/accuracy",)),
    "rte": ("RTE", ("dev/accuracy",)),
    "wnli": ("WNLI", ("dev/accuracy",)),
}
# In the GLUE table, these set a method apart even if each task has only one value, and no sweep tunes them.
_METHOD_KEYS = (
    *("lora.rank", "lora.targets", "freeze_layers", "optim.name", "data.train_size", "distill.sep_layers"),
    *(
        f"model.{size}"
        for size in ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    ),
)
_TUNED_KEYS = ("lr", "epochs", "batch_size")  # For each task, as in BERT's paper.
_IDLE_KEYS = (
    *keys_with(TrainSettings, NOT_LEARNT | Role.READING | Role.DATA | Role.MODEL),
    *("seed", "precision", "command", "data.overlap", "model.name", "model.base", "model.default_lr"),
)


class Spread(NamedTuple):
    mean: float
    std: float | None
    runs: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        mean, count = fmean(values), len(values)
        return cls(
            mean, math.dist(values, [mean] * count) / math.sqrt(count - 1) if count > 1 else None, count
        )


@dataclass
class Entry:
    """A row of a ranking: runs that differ only in their seed or their fold, and ended the same way."""

    runs: list[RunRecord]
    settings: dict[str, Setting]
    measures: dict[str, Spread]
    rank: int | None = None
    lead: Lead | None = None  # Of the best row over this one.
    untested: str | None = None  # Why the predictions gave no lead.

    @property
    def status(self) -> str:
        return self.runs[0].status

    @property
    def seeds(self) -> int:
        """Of the fold that has fewest."""
        return min(map(len, by_fold(self.runs)))

    @property
    def missing_folds(self) -> list[int]:
        folds = [run.fold for run in self.runs if run.fold]
        return sorted({*range(folds[0].of)} - {fold.number for fold in folds}) if folds else []

    @property
    def name(self) -> str:
        """By the folder of its first run."""
        return self.runs[0].name + (f" and {len(self.runs) - 1} more" if len(self.runs) > 1 else "")


@dataclass(frozen=True)
class Ranking:
    """The runs of one task that were scored on the same examples by the same metric, best first."""

    task: str
    objective: RankingMetric | None
    settings: list[str]
    rows: list[Entry]

    @property
    def runs(self) -> list[RunRecord]:
        return [run for row in self.rows for run in row.runs]

    @property
    def ranked(self) -> list[Entry]:
        return [row for row in self.rows if row.rank]

    @property
    def is_cross_validation(self) -> bool:
        return any(run.fold for run in self.runs if run.score is not None)

    @property
    def file_name(self) -> str:
        """What the file with its examples is called, wherever it lies. Copies may have other names."""
        names = {run.file_name(run.objective.split) for run in self.runs if run.objective}
        return " = ".join(sorted(filter(None, names)))

    @property
    def scored_on(self) -> tuple[int, str]:
        if self.objective is None:
            return 0, ""
        split, folds = self.objective.split, by_fold([run for run in self.runs if run.score is not None])
        return sum(runs[0].examples.get(split, 0) for runs in folds), folds[0][0].scored_on(split)[1]


def rank(runs: Sequence[RunRecord]) -> list[Ranking]:
    sets = [*comparable_sets(runs)]
    shared = _sharing_a_test_set(sets)
    # Evaluations are then ranked there, and a run that is alone on its dev set needs no table for that.
    joined = {run.name: run.objective for own in shared for run in own}
    rest = [
        own
        for own in sets
        if own[0].name not in joined or (own[1:] and own[0].objective != joined[own[0].name])
    ]
    return sorted(map(_ranking, [*shared, *rest]), key=lambda ranking: ranking.task)


def _sharing_a_test_set(sets: Sequence[Sequence[RunRecord]]) -> list[list[RunRecord]]:
    """Runs that nothing but their test set compares. Those with one dev set are not to be chosen on test."""
    tested, origins = [], {}
    for number, own in enumerate(sets):
        for run in own:
            if run.objective and run.score is not None and not (run.fold or run.is_benchmark):
                tested.append(replace(run, objective=run.objective._replace(split="test")))
                origins[run.name] = number
    shared = [
        own
        for own in comparable_sets([run for run in tested if run.score is not None])
        if len({origins[run.name] for run in own}) > 1
    ]
    unscored = [run for own in sets for run in own if run.score is None]
    for own in shared:  # A failed evaluation stays with its kin.
        whole = {origins[run.name] for run in own if run.settings["command"] == "eval"}
        own += [run for run in unscored if any(run in sets[number] for number in whole)]
    return shared


def comparable_sets(runs: Sequence[RunRecord]) -> Iterable[list[RunRecord]]:
    sets: dict[Hashable, list[RunRecord]] = defaultdict(list)
    set_of_kin: dict[Hashable, Hashable] = {}
    for run in runs:
        if run.objective and run.score is not None:
            key = (run.task, run.objective, run.scored_on(run.objective.split))
            sets[key].append(run)
            for kin in _kinships(run):
                set_of_kin.setdefault(kin, key)
    # A run without a score does not say what it would have been scored on, so it joins its nearest kin.
    for run in runs:
        if run.score is None:
            sets[next((set_of_kin[kin] for kin in _kinships(run) if kin in set_of_kin), run.task)].append(run)
    return sets.values()


def _kinships(run: RunRecord) -> list[Hashable]:
    data = tuple(item for item in run.settings.items() if item[0].startswith("data."))
    sweep = run.folder.path.parent
    return [(run.task, sweep, data), (run.task, sweep), (run.task,)]


def _ranking(runs: list[RunRecord]) -> Ranking:
    settings = differing_settings(runs)
    rows = pool_seeds(runs, settings)
    objective = next((run.objective for run in runs if run.score is not None), None)
    if objective:
        sign = -1 if objective.maximize else 1
        # Some folds are easier than others, so rows compare only if they have the same ones.
        scored = [row for row in rows if row.runs[0].score is not None]
        folds = {run.fold for row in scored for run in row.runs}
        ranked = [row for row in scored if {run.fold for run in row.runs} == folds]
        ranked.sort(key=lambda row: sign * row.measures[objective.key].mean)
        rank_of_score: dict[float, int] = {}
        for place, row in enumerate(ranked, start=1):
            row.rank = rank_of_score.setdefault(row.measures[objective.key].mean, place)
        if len(ranked) > 1 and not ranked[0].runs[0].is_benchmark:
            _test_leads(ranked[0], ranked[1 : CHALLENGERS + 1], objective)
    rows.sort(key=lambda row: (row.rank or math.inf, row.status))
    return Ranking(runs[0].task, objective, list(settings), rows)


def pool_seeds(runs: Sequence[RunRecord], settings: dict[str, str]) -> list[Entry]:
    pools: dict[Hashable, list[RunRecord]] = defaultdict(list)
    repeats: Counter[Hashable] = Counter()
    is_one_sample = len({run.draw[1:] for run in runs}) == 1
    for run in runs:
        trained_on = is_one_sample and run.data_hashes.get("train")  # A file may have been replaced.
        kind = (run.status, run.score is None, trained_on, *map(run.settings.get, settings.values()))
        # A repeat of the same seed is no new evidence, and would shrink the spread: it starts another row.
        seeded = (kind, run.draw)
        pools[kind, repeats[seeded]].append(run)
        repeats[seeded] += 1
    return [
        Entry(
            pool, {label: pool[0].settings.get(key) for label, key in settings.items()}, _pool_measures(pool)
        )
        for pool in pools.values()
    ]


def _pool_measures(runs: Sequence[RunRecord]) -> dict[str, Spread]:
    """Over seeds or, where there are folds, over each fold's mean."""
    if runs[0].fold is None:
        return _spreads(run.measures for run in runs)
    folds = [_spreads(run.measures for run in own) for own in by_fold(runs)]
    return _spreads({key: spread.mean for key, spread in fold.items()} for fold in folds)


def _spreads(measures: Iterable[Mapping[str, float]]) -> dict[str, Spread]:
    values = defaultdict(list)
    for one in measures:
        for key, value in one.items():
            values[key].append(value)
    return {key: Spread.of(numbers) for key, numbers in values.items()}


def _test_leads(best: Entry, challengers: Sequence[Entry], objective: RankingMetric) -> None:
    try:
        leader = Contender.load(best.runs, objective)
    except Untestable as reason:
        for row in challengers:
            row.untested = str(reason)
        return
    others = []
    for row in challengers:
        try:
            others.append(Contender.load(row.runs, objective, rival=leader))
        except Untestable as reason:
            row.untested = str(reason)
    tested = [row for row in challengers if not row.untested]
    for row, lead in zip(tested, leads(leader, others, objective.maximize), strict=True):
        row.lead = lead


@dataclass(frozen=True)
class GlueRow:
    model: str
    scores: dict[str, dict[str, float]]
    average: float | None  # None when a task of the table is missing, since the tasks differ in difficulty.


@dataclass(frozen=True)
class Glue:
    tasks: list[str]
    rows: list[GlueRow]


def glue_table(rankings: Sequence[Ranking]) -> Glue | None:
    """Each method's best row on each task; None unless some model was scored on several tasks."""
    chosen = [(task, row) for task in GLUE_TASKS for row in _candidates(task, rankings)]
    by_model: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    for (task, row), label in zip(chosen, _method_labels([row.runs[0] for _, row in chosen]), strict=True):
        scores = {key: row.measures[key].mean for key in GLUE_TASKS[task][1]}
        by_model[label].setdefault(task, scores)
    if all(len(by_task) < 2 for by_task in by_model.values()):
        return None

    tasks = list(dict.fromkeys(task for task, _ in chosen))
    rows = []
    for model, by_task in by_model.items():
        average = fmean(fmean(scores.values()) for scores in by_task.values())
        rows.append(GlueRow(model, by_task, average if len(by_task) == len(tasks) else None))
    return Glue(tasks, sorted(rows, key=lambda row: (row.average is None, -(row.average or 0))))


def _candidates(task: str, rankings: Sequence[Ranking]) -> list[Entry]:
    """The task's rows, best first, on its largest dev set: a trial on a few examples is no GLUE score."""
    rows = [
        row
        for ranking in rankings
        if ranking.task == task and not ranking.is_cross_validation
        if ranking.objective and ranking.objective.split != "test"
        for row in ranking.ranked
        if all(key in row.measures for key in GLUE_TASKS[task][1]) and not row.runs[0].is_benchmark
    ]
    largest = max((row.runs[0].scored_on("dev") for row in rows), default=None)
    return [row for row in rows if row.runs[0].scored_on("dev") == largest]


def _method_labels(runs: Sequence[RunRecord]) -> list[str]:
    """Each run's model, and the settings that tell it from the model's other runs and that nothing tuned."""
    # An evaluation's config lacks the keys of training.
    settings = [flatten(migrate_config(run.settings)) if "lr" in run.settings else {} for run in runs]
    by_model, by_task, by_sweep = (defaultdict[Hashable, list[dict[str, Any]]](list) for _ in range(3))
    for run, own in zip(runs, settings, strict=True):
        own["distill.sep_layers"] = own.get("distill.sep_layers") or None
        by_model[_model_label(run)].append(own)
        by_task[_model_label(run), run.task].append(own)
        if (run.folder.path.parent / SWEEP_FILE).is_file():
            by_sweep[_model_label(run), run.task, run.folder.path.parent].append(own)
    tuned = [key for key in _differing(by_sweep.values()) if not is_within(key, ("data", *_METHOD_KEYS))]
    keys = [
        key for key in _differing(by_task.values()) if not is_within(key, (*tuned, *_TUNED_KEYS, *_IDLE_KEYS))
    ]
    keys += [key for key in _differing(by_model.values()) if key in _METHOD_KEYS and key not in keys]
    differing, labels = {model: _differing([own]) for model, own in by_model.items()}, []
    for run, own in zip(runs, settings, strict=True):
        shown = (key for key in keys if key in differing[_model_label(run)])
        named = [f"{key}={own[key]}" for key in shown if own.get(key) is not None]
        labels.append(", ".join([_model_label(run), *named]))
    return labels


def _differing(sets: Iterable[Sequence[Mapping[str, Any]]]) -> list[str]:
    """The keys that have several values within any of these sets of settings."""
    found = set()
    for own in sets:
        found |= {key for key in set().union(*own) if len({str(one.get(key)) for one in own}) > 1}
    return sorted(found)


def _model_label(run: RunRecord) -> str:
    is_from_scratch = run.settings["command"] == "train" and not run.settings.get("model.pretrained")
    label = f"{run.model} from random weights" if is_from_scratch else run.model
    distilled = any(value is not None for key, value in run.settings.items() if key.startswith("distill."))
    return f"{label}, distilled" if distilled else label
