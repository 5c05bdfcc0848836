"""What a reader sees of a comparison: each ranking as a table with its verdict, and the GLUE table."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from bertlab.reports.bootstrap import CONFIDENCE, RESAMPLES, Lead
from bertlab.reports.ranking import CHALLENGERS, GLUE_TASKS, Entry, Glue, Ranking, Spread
from bertlab.reports.records import RankingMetric, Setting, by_fold
from bertlab.reports.tables import Cell, Table
from bertlab.runs.scores import BASELINES, first_few, format_score

_COSTS = {
    "retained": ("share of teacher's score", "{:.1%}"),
    "flop_speedup": ("speedup in FLOPs", "{:.2f}×"),
    "speedup": ("measured speedup", "{:.2f}×"),
    "examples_per_second": ("examples/s", "{:,.1f}"),
    "audio_seconds_per_second": ("audio seconds/s", "{:,.1f}"),
    "step_seconds_p50": ("median step (s)", "{:.3g}"),
    "step_seconds_p99": ("99th percentile step (s)", "{:.3g}"),
    "utilisation": ("utilisation", "{:.0%}"),
    "peak_memory_mb": ("peak memory (MB)", "{:,.0f}"),
}
_COST_NOTES = {
    "flop_speedup": "The speedup in FLOPs is the teacher's floating-point operations over the student's.",
    "utilisation": "Utilisation is the model's FLOP/s as a share of plain matrix multiplication's FLOP/s.",
}
_UNRANKED_NOTES = {
    "pruned": "A pruned run was stopped early by its search, because it was behind the finished trials.",
    "interrupted": "An interrupted run was stopped before its end, and has no final score yet.",
    "unfinished": "An unfinished run has written no results: it is still running, or it was killed.",
    "no score": "A run with no score has finished, but the metric to rank it by is missing or undefined.",
}
_NAMES_PER_NOTE = 3
_LONGEST_LABEL = 40  # Of a pooled row's settings, which have columns of their own as well.


def format_setting(value: Setting) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def format_settings(values: Sequence[Setting]) -> list[str]:
    """The values of one key. Paths lose the folders that they share."""
    folders = [Path(str(value)).parent for value in values if _is_path(value)]
    shared = os.path.commonpath(folders) + os.sep if folders else ""
    return [format_setting(value).removeprefix(shared) for value in values]


def _is_path(value: Setting) -> bool:
    return isinstance(value, str) and Path(value).is_absolute()


def describe(row: Entry) -> str:
    """Its settings, else its folder, and what it averages: `lr=0.0001 (2 seeds)`."""
    has_paths = any(map(_is_path, row.settings.values()))
    return (row.name if has_paths else _settings_text(row) or row.name) + _pooled(row)


def ranking_table(ranking: Ranking) -> Table:
    rows = ranking.rows
    columns = {
        "rank": [_rank_cell(row) for row in rows],
        "run": [Cell(_label(row)) for row in rows],
        **{label: _setting_cells([row.settings[label] for row in rows]) for label in ranking.settings},
    }
    if any(run.fold for run in ranking.runs):
        columns["folds"] = [_folds_cell(row) for row in rows]
    for key in _score_keys(ranking):
        columns[key] = [score_cell(key, row.measures.get(key)) for row in rows]
        for name, heading in BASELINES.items() if ranking.objective and key == ranking.objective.key else ():
            if any(spreads := [row.measures.get(f"baselines/{name}/{key}") for row in rows]):
                columns[heading] = [score_cell(key, spread) for spread in spreads]
    if ranking.objective and any(row.lead for row in rows):
        columns["gap to the best"] = [_lead_cell(ranking.objective, row.lead) for row in rows]
    for key, (label, template) in _COSTS.items():
        spreads = [row.measures.get(key) for row in rows]
        if any(spreads):
            columns[label] = [
                Cell(template.format(cost.mean), cost.mean) if cost else Cell() for cost in spreads
            ]

    models = {run.model for run in ranking.runs}
    title = f"{ranking.task} with {models.pop()}" if len(models) == 1 else ranking.task
    if ranking.file_name and ranking.objective and ranking.objective.split == "test":
        title += f" on {ranking.file_name}"
    cells = [list(row) for row in zip(*columns.values(), strict=True)]
    notes = [*_verdict(ranking), *_legend(ranking), *_fold_notes(ranking), *_run_notes(ranking)]
    return Table(title, _caption(ranking), list(columns), cells, notes)


def glue_scores_table(glue: Glue) -> Table:
    complete = len(glue.tasks) == len(GLUE_TASKS)
    header = ["model", *(GLUE_TASKS[task][0] for task in glue.tasks)]
    header.append("average" if complete else f"average of {len(glue.tasks)} tasks")
    rows = []
    for row in glue.rows:
        scores = [list(row.scores.get(task, {}).values()) for task in glue.tasks]
        scores.append([] if row.average is None else [row.average])
        rows.append([Cell(row.model), *map(_glue_cell, scores)])
    notes = [
        "Two scores in a cell are F1/accuracy (MRPC, QQP), Pearson/Spearman correlation (STS-B) or "
        "matched/mismatched accuracy (MNLI)."
    ]
    if any(row.average is None for row in glue.rows):
        notes.append("A model that lacks one of these tasks has no average.")
    if not complete:
        missing = ", ".join(name for task, (name, _) in GLUE_TASKS.items() if task not in glue.tasks)
        notes.append(f"The full GLUE average also needs {missing}.")
    caption = "Each method's best dev score on each task, over lr, epochs, batch_size and its sweeps' keys."
    return Table("GLUE", caption, header, rows, notes)


def _score_keys(ranking: Ranking) -> list[str]:
    """Sub-scores and the loss would crowd the screen. The CSV and JSON files have them all."""
    runs = [run for run in ranking.runs if not run.is_benchmark]
    keys = [key for run in runs for key in run.measures if key.partition("/")[2] in run.headline_metrics]
    if ranking.objective and ranking.objective.split == "test":  # Each run may have had another dev set.
        keys = [key for key in keys if key.startswith("test")]
    keys += [key for run in runs for key in run.measures if key.startswith("probe/")]
    return list(dict.fromkeys([ranking.objective.key, *keys] if ranking.objective else keys))


def _settings_text(row: Entry) -> str:
    return " ".join(f"{label}={format_setting(value)}" for label, value in row.settings.items())


def _pooled(row: Entry) -> str:
    runs, folds = len(row.runs), len(by_fold(row.runs))
    if folds == 1:
        return f" ({runs} seeds)" if runs > 1 else ""
    if runs == folds:
        return f" ({folds} folds)"
    each = f"{row.seeds} seeds each" if runs == folds * row.seeds else f"{runs} runs in all"
    return f" ({folds} folds, {each})"


def _label(row: Entry) -> str:
    """One run goes by its folder. Several go by the settings that they share, if those are short."""
    if len(row.runs) == 1:
        return row.name
    return describe(row) if len(_settings_text(row)) <= _LONGEST_LABEL else f"mean{_pooled(row)}"


def _rank_cell(row: Entry) -> Cell:
    if row.rank is None and row.runs[0].score is not None:
        return Cell("incomplete")
    if row.rank is None:
        return Cell("no score" if row.status == "finished" else row.status)
    return Cell("best" if row.rank == 1 else str(row.rank), row.rank)


def _folds_cell(row: Entry) -> Cell:
    if (fold := row.runs[0].fold) is None:
        return Cell()
    present = fold.of - len(row.missing_folds)
    return Cell(f"{present} of {fold.of}" if row.missing_folds else str(present), present)


def _setting_cells(values: Sequence[Setting]) -> list[Cell]:
    return [
        Cell(text, None if isinstance(value, str | bool) else value)
        for value, text in zip(values, format_settings(values), strict=True)
    ]


def score_cell(metric: str, spread: Spread | None) -> Cell:
    if spread is None:
        return Cell()
    deviation = "" if spread.std is None else f" ± {format_score(metric, spread.std)}"
    return Cell(format_score(metric, spread.mean) + deviation, spread.mean)


def _lead_cell(objective: RankingMetric, lead: Lead | None) -> Cell:
    if lead is None:
        return Cell()
    if lead.size == 0:
        return Cell("same score as the best", 0)
    gap, side = format_score(objective.name, lead.size), "below" if objective.maximize else "above"
    return Cell(f"{gap} {side} the best, {_against_noise(lead)}", lead.size)


def _against_noise(lead: Lead) -> str:
    return "beyond noise" if lead.beyond_noise else "within noise"


def _glue_cell(scores: Sequence[float]) -> Cell:
    if not scores:
        return Cell()
    return Cell("/".join(f"{100 * score:.1f}" for score in scores), sum(scores) / len(scores))


def _caption(ranking: Ranking) -> str:
    statuses = Counter(run.status for run in ranking.runs)
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    if ranking.objective is None:
        return f"Runs: {counts}. None has a final score."
    size, digest = ranking.scored_on
    source = f" of {ranking.file_name}" if ranking.file_name else digest and f" (data hash {digest[:8]})"
    examples = (f" on {size:,} examples" if size else "") + source
    direction = "highest" if ranking.objective.maximize else "lowest"
    return f"Runs: {counts}. Ranked by {ranking.objective.key}{examples}, {direction} first."


def _verdict(ranking: Ranking) -> Iterator[str]:
    if ranking.objective is None or len(ranking.ranked) < 2:
        return
    metric = ranking.objective.key
    best, second = ranking.ranked[:2]
    yield f"Best: {describe(best)}, with {metric} {score_cell(metric, best.measures[metric]).text}."
    if len(best.runs) > 1:
        yield f"Its runs are in the folders {first_few([run.name for run in best.runs], _NAMES_PER_NOTE)}."
    if lead := second.lead:
        size, low, high = (format_score(metric, value) for value in (lead.size, lead.low, lead.high))
        yield (
            f"Its lead of {size} over the second row is {_against_noise(lead)} "
            f"({CONFIDENCE:.0%} confidence interval: {low} to {high})."
        )
    if tested := [row for row in ranking.rows if row.lead]:
        yield (
            f"A gap is beyond noise if the best row stays ahead in at least {(1 + CONFIDENCE) / 2:.1%} of "
            f"{RESAMPLES:,} random resamples of the examples and seeds (a paired bootstrap), and within "
            "noise otherwise."
        )
        if any(row.seeds == 1 for row in (best, *tested)):
            yield "Where a row has only one seed, this test cannot see how much another seed would change it."
        if len(ranking.ranked) > CHALLENGERS + 1:
            yield f"Only the {CHALLENGERS} rows after the best are tested."
    for reason in dict.fromkeys(row.untested for row in ranking.rows if row.untested):
        yield f"A gap could not be tested for noise, because {reason}."


def _legend(ranking: Ranking) -> Iterator[str]:
    """What the table's own words mean, for those that it uses."""
    rows = ranking.rows
    if not ranking.is_cross_validation and any(row.seeds > 1 for row in ranking.ranked):
        yield "A row with several seeds shows their mean ± the standard deviation between them."
    if ranking.objective and ranking.objective.split == "holdout":
        yield "The holdout is a part of the training data that was set aside to choose between runs."
    if ranking.objective and any(key.startswith("baselines/") for row in rows for key in row.measures):
        yield f"TF-IDF and frozen encoder are the {ranking.objective.key} of linear models on the same rows."
    yield from (note for key, note in _COST_NOTES.items() if any(key in row.measures for row in rows))
    ranks = {_rank_cell(row).text for row in rows}
    yield from (note for rank, note in _UNRANKED_NOTES.items() if rank in ranks)


def _fold_notes(ranking: Ranking) -> Iterator[str]:
    if not ranking.is_cross_validation:
        return
    yield "Cross-validation: a score is the mean over the folds, ± the standard deviation between them."
    scored = [row for row in ranking.rows if row.runs[0].score is not None]
    chosen_on_dev = (row.runs[0].settings for row in scored if not row.runs[0].settings.get("data.holdout"))
    if any(one.get("select") == "best" or one.get("patience") for one in chosen_on_dev):
        yield (
            "Each fold's dev set also chose its best checkpoint, so these scores are optimistic. New runs "
            "avoid that, unless they have data.overlap=allow."
        )
    for row in scored:
        if missing := ",".join(map(str, row.missing_folds)):
            outcome = "its score covers only a part of the examples" if row.rank else "it is not ranked"
            yield f"{describe(row)} has no score for data.fold={missing}, so {outcome}."


def _run_notes(ranking: Ranking) -> Iterator[str]:
    """Errors and warnings, each once however many runs share it."""
    names_by_note = defaultdict(list)
    for run in ranking.runs:
        for note in run.notes:
            names_by_note[" ".join(note.split())].append(run.name)
    for note, names in names_by_note.items():
        yield f"{first_few(names, _NAMES_PER_NOTE)}: {note}"
