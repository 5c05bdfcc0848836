"""From settings to a folder with the chosen export, its model, and the figures of all candidates."""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bertlab.config.settings import CompressSettings
from bertlab.data.holdout import NO_HASHES, with_overlap
from bertlab.distill.agreement import AGREEMENT, Agreement
from bertlab.distill.search import Trial, outcome
from bertlab.errors import UserError
from bertlab.interop.hub import MODEL_FILES, MODULE_FILES
from bertlab.interop.load import open_model
from bertlab.interop.onnx.manifest import Manifest
from bertlab.models.io.repository import write_checksums
from bertlab.reports.comparison import REPORT_NAME, Comparison
from bertlab.reports.frontier import describe_interval, write_plot, write_table
from bertlab.reports.page import as_html
from bertlab.reports.recording import Recording, finished_run, recording
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder, folder_at
from bertlab.runs.publishing import public_name
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.workflows.compress.candidates import INT8, ORIGINAL, Candidates
from bertlab.workflows.compress.judge import MARGIN, Judge, can_vouch, rows_to_choose_on
from bertlab.workflows.compress.original import Original
from bertlab.workflows.compress.search import Search, State
from bertlab.workflows.compress.speed import Stopwatch
from bertlab.workflows.compress.students import Students
from bertlab.workflows.history import History

_SHARE_FOR_A_TIMING = 0.002  # Of the time budget, for one pass of the reference.


def compress(settings: CompressSettings, world: World, usual: Mapping[str, Any]) -> RunFolder:
    """`usual` has the defaults of `bertlab train`."""
    run = finished_run(settings) or _search(settings, world, usual)
    if not (report := run.path / REPORT_NAME).exists():  # It is made from the finished results.
        atomic.write_text(report, as_html(Comparison.of([run.path]).rankings, [], []))
    return run


def _search(settings: CompressSettings, world: World, usual: Mapping[str, Any]) -> RunFolder:
    started = time.monotonic()
    _refuse_strangers(settings)
    original = Original.open(settings)
    with recording(settings, world, "compress", original.task.name, public_name(original.location)) as record:
        run, students = record.run, Students(original, settings, on_cpu=world.device.type == "cpu")
        stopwatch = Stopwatch(original, _SHARE_FOR_A_TIMING * settings.budget_seconds)
        inputs = [stopwatch.weights_hash, *(split.digest for split in (*original.taught, original.dev))]
        dev_size = rows_to_choose_on(original, stopwatch.reference_rate * settings.budget_seconds)
        state = (settings.resume and State.read(run)) or State(inputs=inputs, dev_size=dev_size)
        if state.inputs != inputs:
            raise UserError(
                f"The original or the data changed since {run.path} began. Restore them, or give a new out=."
            )
        candidates = Candidates(original, settings, run, world, students.shared_config(usual, state.dev_size))
        # `eval` takes its task and data from here.
        further = settings.distill.but(unlabelled=original.unlabelled)
        resolved = settings.but(task=original.task.as_node(), data=original.anchored_data, distill=further)
        record.begin(resolved, Precision.choose(settings.precision, world.device))
        judge = Judge(original, candidates.export_of(ORIGINAL), "dev", 0, state.dev_size)
        search = Search(settings, run, students, candidates, judge, stopwatch, state, started - state.seconds)
        record.steps = lambda: len(search.trials)
        try:
            _conclude(search, search.fastest(), record)
        finally:
            search.save()
    return run


def _refuse_strangers(settings: CompressSettings) -> None:
    """A folder of the user's own may have files of the names that a compression writes."""
    if settings.out and not (run := RunFolder(folder_at(settings.out))).compression_file.exists():
        for path in filter(Path.exists, run.compression_outputs):
            raise UserError(f"{run.path} already holds {path.name}. Choose another out=FOLDER.")


def _conclude(search: Search, chosen: Trial, record: Recording) -> None:
    """The chosen one is timed anew and scored on other rows, as the figures that made it win flatter it."""
    original, judge = search.candidates.original, search.judge.with_other_rows()
    export, trials = search.candidates.export_of(chosen.name), list(search.trials.values())
    scores = judge.reference if chosen.name == ORIGINAL else judge.scores(export)
    kept, (speedup, rate) = judge.kept(scores), search.stopwatch.speedup(export)
    if chosen.name == ORIGINAL:
        kept = kept._replace(share=1.0, interval=(1.0, 1.0))
    task: Any = original.task
    seen = [split.texts for split in original.taught]
    if kept.metric == AGREEMENT:
        task, scores.metrics[AGREEMENT] = Agreement(task), kept.share
    else:
        seen.append(original.history.seen)
    split = with_overlap(judge.rows(original.task, original.encoder), np.concatenate(seen), NO_HASHES)
    for one in (*original.taught, split):
        record.add_split(one)
    record.add_scores(split.name, scores)
    record.conclude(split.name, task, 1, round(split.rows.lengths.sum() / split.example_count), 1 / rate)

    about = {"metric": kept.metric, "reference": search.stopwatch.reference_name}
    compression = outcome(trials, chosen, search.settings.keep, examples=search.state.dev_size, **about) | {
        "kept": kept.share,
        "interval": kept.interval,
        "speedup": speedup,
        "reported_on": split.example_count,
        "original": judge.reference.metrics,
        "needs_cache": Manifest.read(export).decomposition is not None,
    }
    record.results |= {"compression": compression, "seconds": search.seconds}
    record.results["warnings"] += [*original.warnings, *_warnings(search, compression)]
    _adopt(search.candidates, chosen.name)
    rows = [trial.model_dump() | {"interval": describe_interval(trial.interval)} for trial in trials]
    write_table(rows, search.run.path / "compression.csv")
    title = f"{record.results['task']} with {record.results['model']}"
    write_plot(compression, title, search.run.path / "compression.png")


def _warnings(search: Search, compression: Mapping[str, Any]) -> list[str]:
    keep, examples, trials = search.settings.keep, search.state.dev_size, search.trials.values()
    warnings = [f"{one.name} failed: {one.error}" for one in trials if one.error]
    if not can_vouch(examples, keep) or any(one.verdict == "too few rows" for one in trials):
        has_more = search.students.original.dev.example_count > 2 * examples + 1
        remedy = (
            "a longer time_budget, in which more can be scored" if has_more else "more rows as data.dev=FILE"
        )
        warnings.append(
            f"{examples:,} examples are too few to tell {keep:.0%} from {keep - MARGIN:.0%}, so the safer "
            f"candidate was taken. Give {remedy}."
        )
    elif len(trials) == len([ORIGINAL, INT8]) and search.students.gains:
        warnings.append(f"time_budget={search.settings.time_budget} left no time to train a smaller model.")
    if compression["chosen"] == ORIGINAL:
        warnings.append(
            f"No faster candidate keeps {keep:.1%} of the score, so this is the original, exported."
        )
    if compression["kept"] < keep:
        warnings.append(
            f"On rows that had no say in the choice it keeps {compression['kept']:.1%}, less than "
            f"keep={keep}. The safer candidates open as checkpoint=OUT/candidates/NAME/export."
        )
    return warnings


def _adopt(candidates: Candidates, name: str) -> None:
    run = candidates.run
    with atomic.atomic_path(run.export) as aside:
        shutil.copytree(candidates.export_of(name), aside)
    # The original's folder may hold much else, and a Hub model's is a snapshot of links.
    config = open_model(candidates.model_of(name)).repository.file("config.json")
    assert config is not None
    patterns = [*MODEL_FILES, *(f"[0-9]*_*/{one}" for one in MODULE_FILES), "pytorch_model*.bin*"]
    with atomic.atomic_path(run.model) as aside:
        for file in {file for pattern in patterns for file in config.parent.glob(pattern)}:
            (copy := aside / file.relative_to(config.parent)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        write_checksums(aside)
    (History.read(run.candidate(name)) or candidates.original.history).write(run)
