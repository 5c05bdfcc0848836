from pathlib import Path

from bertlab.commands import Command
from bertlab.commands import eval as evaluation
from bertlab.compose.request import Request
from bertlab.config.schema import Files, Location, Settings, paths_of, validate
from bertlab.config.settings import EvalSettings


class SubmissionSettings(Settings):
    runs: Files
    out: Location
    overwrite: bool


def run(settings: SubmissionSettings) -> None:
    from bertlab.reports.submission import write_submission
    from bertlab.runs.scores import format_score

    out = Path(settings.out)
    sources = write_submission(paths_of(settings.runs), out, _predict, overwrite=settings.overwrite)
    for name, (file, chosen) in sources.items():
        origin = str(file)
        if chosen and chosen.objective:
            metric = f"dev/{chosen.objective.name}"
            origin = (
                f"{chosen.folder.path}, with {metric} {format_score(metric, chosen.measures.get(metric))}"
            )
        print(f"{name:<12} {origin}")
    print(f"Wrote {out}")


def _predict(checkpoint: Path, out: Path) -> None:
    keys = {"checkpoint": str(checkpoint), "out": str(out), "data.test": None}
    request = Request("eval", EvalSettings, ("split=test", "logger=none"), keywords=keys)
    evaluation.run(validate(EvalSettings, evaluation.COMMAND.configure(request)))


COMMAND = Command(
    SubmissionSettings, run, examples=["runs=SWEEP out=glue.zip", "runs=[SWEEP,RUN] out=glue.zip"]
)
