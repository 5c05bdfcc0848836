"""The zip that the GLUE server takes, from each task's best run on dev."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

from bertlab.errors import UserError
from bertlab.reports.records import RunRecord, Setting, evaluated_run, find_runs
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder

# The examples in each test set. The server refuses a file that lacks one.
TEST_SIZES = {
    "CoLA": 1063, "SST-2": 1821, "MRPC": 1725, "STS-B": 1379, "QQP": 390965, "MNLI-m": 9796,
    "MNLI-mm": 9847, "QNLI": 5463, "RTE": 3000, "WNLI": 146, "AX": 1104,
}  # fmt: skip

Predict = Callable[[Path, Path], None]  # Evaluates a run on its task's test splits, into a folder.


class Source(NamedTuple):
    file: Path
    run: RunRecord | None  # That was chosen on dev.


def write_submission(
    folders: Sequence[Path], out: Path, predict: Predict, *, overwrite: bool
) -> dict[str, Source]:
    """Gather the eleven files from the runs in or under `folders`, and say where each came from."""
    if out.exists() and (out.is_dir() or not overwrite):
        raise UserError(f"{out} exists. Give another out=FILE.zip, or overwrite=true.")
    sources = _choose(folders, out.with_name(f"{out.stem}_predictions"))
    for name, (file, run) in sources.items():
        if run and not file.is_file():
            predict(run.folder.path, file.parent.parent)
        if not file.is_file():
            raise UserError(f"The evaluation in {file.parent.parent} found no test data for {name}.")
        _check_complete([file], name)
    with atomic.atomic_path(out) as aside, ZipFile(aside, "w", ZIP_DEFLATED) as archive:
        for name, source in sources.items():
            archive.write(source.file, f"{name}.tsv")
    return {f"{name}.tsv": source for name, source in sources.items()}


def _choose(folders: Sequence[Path], further: Path) -> dict[str, Source]:
    """A file that is still to be predicted will lie under `further`."""
    written = {name: [*_written(folders, name)] for name in TEST_SIZES}
    trained = [run for run in _runs(folders) if run.settings["command"] == "train"]
    sources = {}
    for name, found in written.items():
        own = [run for run in trained if f"{name}.tsv" in _files_of(run)]
        if not own:
            _check_complete([source.file for source in found], name)
        found = [source for source in found if _rows(source.file) == TEST_SIZES[name]]
        if best := _best(own or [source.run for source in found if source.run]):
            # Predictions that are older than the run's results are of a model that it has replaced.
            since = best.folder.results_file.stat().st_mtime if own else 0
            files = (
                source.file
                for source in (*found, *_written([further], name))
                if _rows(source.file) == TEST_SIZES[name]
                if source.run and source.run.folder.path.samefile(best.folder.path)
                if RunFolder(source.file.parents[1]).results_file.stat().st_mtime >= since
            )
            sources[name] = Source(next(files, None) or _unused(further, best) / f"{name}.tsv", best)
        elif len({source.file.read_bytes() for source in found}) > 1:
            raise UserError(
                f"Several runs have a {name}.tsv, and no dev score to choose by: "
                f"{', '.join(str(source.file) for source in found)}. List one in runs=[...]."
            )
        elif found:
            sources[name] = found[0]
    if missing := [f"{name}.tsv" for name in TEST_SIZES if name not in sources]:
        raise UserError(
            f"No run under {', '.join(map(str, folders))} gives {', '.join(missing)}. Add a finished run of "
            "each task, or its `bertlab eval checkpoint=RUN split=test`; an MNLI run also gives AX."
        )
    return sources


def _unused(further: Path, run: RunRecord) -> Path:
    """Where the run's predictions will be. Those of an earlier submission's runs stay."""
    folders = (RunFolder(further / f"{run.task}_{number}") for number in count(1))
    return next(folder.predictions for folder in folders if not folder.path.exists())


def _runs(folders: Sequence[Path]) -> list[RunRecord]:
    """A folder may have nothing but predictions."""
    with suppress(UserError):
        return [run for run in find_runs(folders)[0] if run.status == "finished"]
    return []


def _written(folders: Sequence[Path], name: str) -> Iterator[Source]:
    """Each file of that name, with the training run whose model wrote it, if that is known."""
    files = {file.resolve() for folder in folders for file in folder.rglob(f"predictions/{name}.tsv")}
    for file in sorted(files):
        runs = (
            run if run.settings["command"] == "train" else evaluated_run(run)
            for run in _runs([file.parents[1]])
        )
        yield Source(file, next(runs, None))


def _files_of(run: RunRecord) -> list[Setting]:
    return [value for key, value in run.settings.items() if key.startswith("task.submission.")]


def _best(runs: Sequence[RunRecord]) -> RunRecord | None:
    """On the largest dev set: a trial on a few examples has no GLUE score, and nor has a fold."""

    def merit(run: RunRecord) -> tuple[bool, int, float]:
        assert run.objective
        score = run.measures.get(f"dev/{run.objective.name}", -math.inf)
        return not run.fold, run.examples.get("dev", 0), score

    return max((run for run in runs if run.objective), key=merit, default=None)


def _rows(file: Path) -> int:
    return len(file.read_bytes().splitlines()) - 1


def _check_complete(files: Sequence[Path], name: str) -> None:
    """A run on other test data, or on a part of it, writes a file of the same name."""
    if files and all(_rows(file) != TEST_SIZES[name] for file in files):
        raise UserError(
            f"{files[0]} has {_rows(files[0]):,} predictions, and GLUE's {name} test set has "
            f"{TEST_SIZES[name]:,} examples. Evaluate the whole official split, without data.limit."
        )
