"""A paper's main table: a row for each value of the user's keys, a column for each task, all else tuned."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from bertlab.config.roles import NOT_LEARNT, keys_with
from bertlab.config.schema import is_within
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError, counted, did_you_mean
from bertlab.reports.leaderboard import format_setting, format_settings, score_cell
from bertlab.reports.ranking import GLUE_TASKS, Entry, Spread, comparable_sets, pool_seeds
from bertlab.reports.records import RankingMetric, RunRecord, Setting, differing_settings, with_evaluations
from bertlab.reports.tables import Cell, Table
from bertlab.runs.parameters import count_parameters
from bertlab.runs.scores import first_few, is_percentage

TEACHER = "teacher"
_BARE = re.compile(r"[-+.e\d]+|true|false|unset")

Values = tuple[Setting, ...]  # One for each key of `by`.


class Column(NamedTuple):
    task: str
    metric: RankingMetric
    scored_on: tuple[int, str]

    @property
    def is_averaged(self) -> bool:
        return self.metric.maximize and is_percentage(self.metric.name)


class Cost(NamedTuple):
    heading: str
    measure: Callable[[Sequence[RunRecord]], Sequence[float | None]]  # One run of each row, on one task.
    note: str = ""


def _millions_of_parameters(runs: Sequence[RunRecord]) -> list[float | None]:
    counts = (run.measures.get("parameters") or count_parameters(Path(run.model_location)) for run in runs)
    return [count and count / 1e6 for count in counts]


PARAMETERS = Cost("parameters (millions)", _millions_of_parameters)


@dataclass
class Row:
    names: list[str]  # One for each key of `by`.
    cells: dict[Column, Entry] = field(default_factory=dict)
    is_teacher: bool = False
    costs: dict[Column, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return ", ".join(filter(None, self.names))

    def score(self, column: Column) -> Spread | None:
        return self.cells[column].measures[column.metric.key] if column in self.cells else None

    def average(self, columns: Sequence[Column]) -> Spread | None:
        """Its spread is that of each seed's own average, so it needs the same seeds on every task."""
        if not columns or not all(column in self.cells for column in columns):
            return None
        by_seed = [
            {run.draw: run.measures[one.metric.key] for run in self.cells[one].runs} for one in columns
        ]
        if all(scores.keys() == by_seed[0].keys() for scores in by_seed):
            return Spread.of([fmean(scores[seed] for scores in by_seed) for seed in by_seed[0]])
        return Spread(fmean(self.cells[one].measures[one.metric.key].mean for one in columns), None, 1)


@dataclass(frozen=True)
class PaperTable:
    keys: list[str]  # As they are headed.
    columns: dict[Column, str]  # With their headings.
    rows: list[Row]
    notes: list[str]
    cost: Cost | None = None

    @classmethod
    def of(
        cls, runs: Sequence[RunRecord], by: Sequence[str], labels: Mapping[str, str], split: str | None = None
    ) -> Self:
        runs = [run for run in with_evaluations(runs) if not run.is_benchmark]
        _check_keys(runs, by)
        scored, label = [run for run in runs if run.score is not None], _Labels(labels)
        if not scored:
            raise UserError("No run has a final score, so there is no table to make. Leave out by=.")
        cells: dict[Values, dict[Column, Entry]] = defaultdict(dict)
        notes: list[str] = []
        for values, column, entry in _cells(scored, by, split, notes):
            if all(column.metric.key in run.measures for run in entry.runs):
                if other := cells[values].get(column):
                    notes.append(f"{other.name}: left out for {entry.name}, which had another dev set.")
                cells[values][column] = entry
            else:
                notes.append(f"{entry.name}: chosen, but not every run has a score on {column.metric.split}.")
        if not cells:
            raise UserError(
                f"No chosen run has a score on split={split}. Score them with `bertlab eval checkpoint=RUN "
                f"split={split}`, and add the results to runs=."
            )
        named = [label.in_order(key, {values[at] for values in cells}) for at, key in enumerate(by)]
        order = sorted(
            cells, key=lambda values: [list(named[at]).index(one) for at, one in enumerate(values)]
        )
        rows = [Row([named[at][one] for at, one in enumerate(values)], cells[values]) for values in order]
        rows[:0] = _teacher_rows(rows, runs, label(TEACHER))
        table = cls([label(key) for key in by], _headed(rows, label), rows, notes)
        label.refuse_unused()
        if left_out := [run.name for run in runs if run.score is None]:
            notes.append(f"Left out, for lack of a final score: {first_few(left_out, 5)}.")
        return table

    def with_cost(self, cost: Cost) -> Self:
        rows = [replace(row, costs={}) for row in self.rows]
        for column in self.columns:
            own = [row for row in rows if column in row.cells]
            for row, value in zip(own, cost.measure([row.cells[column].runs[0] for row in own]), strict=True):
                if not value:
                    raise UserError(f"{row.cells[column].runs[0].model_location} has no model to measure.")
                row.costs[column] = value
        return replace(self, rows=rows, cost=cost)

    def describe(self, row: Row) -> str:
        """Away from its heading, a number or a switch needs its key."""
        return ", ".join(
            f"{key} {name}" if _BARE.fullmatch(name) else name
            for key, name in zip(self.keys, row.names, strict=True)
        )

    @property
    def averaged(self) -> list[Column]:
        columns = [column for column in self.columns if column.is_averaged]
        return columns if len(columns) > 1 else []

    @property
    def tables(self) -> list[Table]:
        """The scores, then the settings that were chosen, if there was a choice."""
        scores = {
            heading: _best_marked(column.metric, [row.score(column) for row in self.rows], self.rows)
            for column, heading in self.columns.items()
        }
        if averaged := self.averaged:
            averages = [row.average(averaged) for row in self.rows]
            scores["average"] = _best_marked(averaged[0].metric, averages, self.rows)
        if self.cost:
            means = [fmean(row.costs.values()) for row in self.rows]
            scores[self.cost.heading] = [Cell(f"{mean:,.{2 if mean < 100 else 0}f}", mean) for mean in means]
        scores["seeds"] = [_seeds_cell(row) for row in self.rows]
        tables = [self._table("Results", " ".join(self._caption()), scores, self.rows, self.notes)]
        if tuned := [row for row in self.rows if any(entry.settings for entry in row.cells.values())]:
            settings = {
                heading: [
                    Cell(_spelt(row.cells[column].settings if column in row.cells else {})) for row in tuned
                ]
                for column, heading in self.columns.items()
            }
            caption = "Of the settings that were tried, those with the best mean over seeds."
            tables.append(self._table(f"Settings chosen on {self._chosen_on}", caption, settings, tuned, []))
        return tables

    def records(self) -> Iterator[dict[str, Any]]:
        """One for each row, with unrounded fractions."""
        for row in self.rows:
            record: dict[str, Any] = dict(zip(self.keys, row.names, strict=True))
            for column, heading in self.columns.items():
                entry, score = row.cells.get(column), row.score(column)
                record[heading], record[f"{heading} std"] = score[:2] if score else (None, None)
                if self.cost:
                    record[f"{heading} {self.cost.heading}"] = row.costs.get(column)
                record[f"{heading} seeds"] = entry and entry.seeds
                record[f"{heading} settings"] = entry and _spelt(entry.settings)
                record[f"{heading} runs"] = entry and " | ".join(run.name for run in entry.runs)
            if self.averaged:
                record["average"], record["average std"] = (row.average(self.averaged) or (None, None))[:2]
            yield record

    def _table(
        self, title: str, caption: str, columns: Mapping[str, list[Cell]], rows: list[Row], notes: list[str]
    ) -> Table:
        cells = [[*map(Cell, row.names), *own] for row, *own in zip(rows, *columns.values(), strict=True)]
        return Table(title, caption, [*self.keys, *columns], cells, notes)

    @property
    def _choices(self) -> list[tuple[str, str]]:
        """For each cell that had a choice: the split that made it, and the one that is shown."""
        return [
            (objective.split, column.metric.split)
            for row in self.rows
            for column, entry in row.cells.items()
            if entry.settings and (objective := entry.runs[0].objective)
        ]

    @property
    def _chosen_on(self) -> str:
        return " or ".join(sorted({chosen_on for chosen_on, _ in self._choices}))

    def _caption(self) -> Iterator[str]:
        entries = [entry for row in self.rows for entry in row.cells.values()]
        splits = " or ".join(sorted({column.metric.split for column in self.columns}))
        over = "folds" if any(entry.runs[0].fold for entry in entries) else "seeds"
        has_spread = any(len(entry.runs) > 1 for entry in entries)
        yield f"Scores on {splits}" + f", as the mean ± standard deviation over {over}" * has_spread + "."
        if self._choices:
            is_optimistic = any(chosen_on == shown for chosen_on, shown in self._choices)
            yield f"Other settings were chosen on {self._chosen_on}" + (
                ", which makes these scores optimistic." if is_optimistic else "."
            )
        if 0 < len(self.averaged) < len(self.columns):
            yield "The average leaves out losses and error rates."
        if self.cost and self.cost.note:
            yield self.cost.note


class _Labels:
    """The user's names for keys, values, tasks and metrics. `KEY/VALUE` names a value of one key only."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given, self._offered = given, dict[str, None]()

    def __call__(self, *names: str, usual: str | None = None) -> str:
        self._offered |= dict.fromkeys(names)
        return next((self._given[name] for name in names if name in self._given), usual or names[-1])

    def in_order(self, key: str, values: Iterable[Setting]) -> dict[Setting, str]:
        """Each value's name. They are sorted, unless the user has named them all, and so ordered them."""
        values = sorted(values, key=_sort_key)
        spellings = {
            one: (f"{key}/{text}", text) for one, text in zip(values, format_settings(values), strict=True)
        }
        listed = [one for name in self._given for one in values if name in spellings[one]]
        return {one: self(*spellings[one]) for one in (listed if {*listed} == {*values} else values)}

    def refuse_unused(self) -> None:
        for name in self._given.keys() - self._offered.keys():
            raise UserError(
                f"labels renames {name}, which is not in the table. {did_you_mean(name, list(self._offered))}"
            )


def _check_keys(runs: Sequence[RunRecord], by: Sequence[str]) -> None:
    known = {key for run in runs for key in run.settings}
    for key in by:
        if runs and not any(is_within(one, [key]) for one in known):
            raise UserError(f"by={key}, but no run has that key. {did_you_mean(key, sorted(known))}")


def _value(run: RunRecord, key: str) -> Setting:
    """A group goes by its name, or else by all that is set in it, as in `wiki 0.7, news 0.3`."""
    if key == "model":
        return run.model
    if (value := run.settings.get(key, run.settings.get(f"{key}.name"))) is not None:
        return value
    within = {
        name.removeprefix(f"{key}."): one for name, one in run.settings.items() if is_within(name, [key])
    }
    parts = [f"{Path(name).name} {format_setting(one)}" for name, one in within.items() if one is not None]
    return ", ".join(parts) or None


def _sort_key(value: Setting) -> tuple[int, float, str]:
    return (0, 0, "") if value is None else (2, 0, value) if isinstance(value, str) else (1, value, "")


def _cells(
    runs: Sequence[RunRecord], by: Sequence[str], split: str | None, notes: list[str]
) -> Iterator[tuple[Values, Column, Entry]]:
    """Where a row has several dev sets for one column, the largest comes last, and so counts."""
    by_task: dict[str, list[tuple[Values, Entry]]] = defaultdict(list)
    for comparable in sorted(comparable_sets(runs), key=lambda own: sum(own[0].examples.values())):
        by_values = defaultdict(list)
        for run in comparable:
            by_values[tuple(_value(run, key) for key in by)].append(run)
        by_task[comparable[0].task] += [(values, _best(own, notes)) for values, own in by_values.items()]
    for task, chosen in by_task.items():
        shown = split or _usual_split([run for _, entry in chosen for run in entry.runs])
        for values, entry in chosen:
            run = entry.runs[0]
            assert run.objective
            metric = run.objective._replace(split=shown or run.objective.split)
            if len({one.scored_on(metric.split) for one in entry.runs if metric.key in one.measures}) > 1:
                raise UserError(
                    f"{entry.name} were scored on different {metric.split} data. List fewer runs."
                )
            yield values, Column(task, metric, run.scored_on(metric.split)), entry


def _usual_split(runs: Sequence[RunRecord]) -> str | None:
    """The one furthest from the choice that all runs have."""
    for split in ("test", "dev"):
        if all(run.objective and f"{split}/{run.objective.name}" in run.measures for run in runs):
            return split
    return None


def _best(runs: Sequence[RunRecord], notes: list[str]) -> Entry:
    """The seeds of the settings with the best mean. No other split than the objective's has a say."""
    tried = {label: key for label, key in differing_settings(runs).items() if _can_be_tuned(key)}
    entries: dict[Hashable, Entry] = {}
    for entry in pool_seeds(runs, tried):  # A repeated seed starts a second entry, which is no rival.
        if (first := entries.setdefault(tuple(entry.settings.values()), entry)) is not entry:
            notes.append(f"{entry.name}: left out for {first.name}, which had the same settings.")
    objective = runs[0].objective
    assert objective
    if len(entries) > 1 and objective.split == "test":
        raise UserError(
            f"{first_few([run.name for run in runs], 3)} would share a row, and have no dev score to choose "
            f"by. Add what tells them apart to by=: {', '.join(tried)}."
        )
    sign = 1 if objective.maximize else -1

    def scores(entry: Entry) -> dict[Hashable, float]:
        return {run.draw: sign * run.measures[objective.key] for run in entry.runs}

    # Seeds differ in luck, so each entry meets the best of the most complete ones on the seeds of both.
    fullest = max(entries.values(), key=lambda one: (len(one.runs), fmean(scores(one).values())))

    def merit(entry: Entry) -> tuple[int, float, int]:
        own, other = scores(entry), scores(fullest)
        shared = own.keys() & other.keys()
        lead = fmean(own[one] for one in shared or own) - fmean(other[one] for one in shared or other)
        return -len(entry.missing_folds), lead, len(own)

    return max(entries.values(), key=merit)


def _can_be_tuned(key: str) -> bool:
    """A sample of the data is as much luck as a seed, and a key of the user's own is only recorded."""
    idle = (*keys_with(TrainSettings, NOT_LEARNT), "data.test", "data.seed")
    return is_within(key, (*TrainSettings.model_fields, "checkpoint")) and not is_within(key, idle)


def _teacher_rows(rows: Sequence[Row], runs: Sequence[RunRecord], name: str) -> list[Row]:
    """One for each set of teachers, unless they have a row already. Their students recorded the scores."""
    listed = {run.folder.path.resolve() for run in runs}
    found: list[tuple[Row, list[str]]] = []
    for row in rows:
        cells = {}
        for column, entry in row.cells.items():
            teachers = {one.name: one for run in entry.runs if (one := run.teacher)}
            own = [one for one in teachers.values() if Path(one.name).resolve() not in listed]
            if own and all(column.metric.key in one.measures for one in own):
                cells[column] = pool_seeds(own, {})[0]
        for other, students in found:
            if all(
                _names(other.cells.get(column, entry)) == _names(entry) for column, entry in cells.items()
            ):
                other.cells |= cells
                students += [row.name] * bool(cells)
                break
        else:
            if cells:
                found.append((Row([name, *[""] * (len(row.names) - 1)], cells, is_teacher=True), [row.name]))
    for row, students in found if len(found) > 1 else ():
        row.names[0] += f" of {first_few(students, 2)}"
    return [row for row, _ in found]


def _names(entry: Entry) -> set[str]:
    return {run.name for run in entry.runs}


def _headed(rows: Sequence[Row], label: _Labels) -> dict[Column, str]:
    """GLUE's tasks come in their usual order. A task that was scored on several data sets names each."""
    runs = {column: entry.runs[0] for row in rows for column, entry in row.cells.items()}
    places = {task: place for place, task in enumerate(GLUE_TASKS)}
    headings: dict[Column, str] = {}
    for column in sorted(runs, key=lambda one: (places.get(one.task, len(places)), one.task)):
        details = [label(column.metric.name)]
        if len({one.metric.split for one in runs}) > 1:
            details.append(column.metric.split)
        if len({one.scored_on for one in runs if one.task == column.task}) > 1:
            details.append(
                runs[column].file_name(column.metric.split) or counted(column.scored_on[0], "example")
            )
        task = label(column.task, usual=GLUE_TASKS.get(column.task, [None])[0])
        if f"{task} ({', '.join(details)})" in headings.values():
            details.append(column.scored_on[1][:8])
        headings[column] = f"{task} ({', '.join(details)})"
    return headings


def _best_marked(metric: RankingMetric, scores: Sequence[Spread | None], rows: Sequence[Row]) -> list[Cell]:
    """A teacher is the yardstick, and no contender."""
    means = [score.mean for score, row in zip(scores, rows, strict=True) if score and not row.is_teacher]
    best = (max if metric.maximize else min)(means) if len(means) > 1 else None
    cells = [score_cell(metric.name, score) for score in scores]
    return [
        cell._replace(is_best=best is not None and cell.number == best and not row.is_teacher)
        for cell, row in zip(cells, rows, strict=True)
    ]


def _seeds_cell(row: Row) -> Cell:
    fewest, *_, most = sorted([entry.seeds for entry in row.cells.values()] * 2)
    return Cell(str(most) if fewest == most else f"{fewest} to {most}", fewest)


def _spelt(settings: Mapping[str, Setting]) -> str:
    return ", ".join(f"{key}={format_setting(value)}" for key, value in settings.items())
