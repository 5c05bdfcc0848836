import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from bertlab.commands import Command
from bertlab.config.schema import Files, Location, Settings, as_list, paths_of
from bertlab.config.settings import Accelerator, Names, PrecisionName
from bertlab.errors import counted

if TYPE_CHECKING:
    from bertlab.reports.paper import Cost

log = logging.getLogger(__name__)


class CompareSettings(Settings):
    runs: Files
    out: Location | None
    format: Literal["table", "markdown", "latex", "csv", "json"]
    by: str | Names | None
    labels: dict[str, str] | None
    split: str | None
    figure: Literal["latency", "parameters"] | None
    batch_size: PositiveInt
    precision: PrecisionName
    accelerator: Accelerator

    @field_validator("labels", mode="before")
    @classmethod
    def _as_the_table_spells_them(cls, labels: Any) -> Any:
        """Hydra reads 1e-5 as a number, and true as a switch."""
        if not isinstance(labels, dict):
            return labels
        from bertlab.reports.leaderboard import format_setting

        return {format_setting(name): label for name, label in labels.items()}

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        for key in ("labels", "split", "figure"):
            if getattr(self, key) and not self.by:
                raise ValueError(f"{key} is for a paper's table. Say what makes a row, as in by=[model].")
        return self


def run(settings: CompareSettings) -> None:
    from bertlab.reports.comparison import REPORT_NAME, Comparison, render, write

    folders, by = paths_of(settings.runs), list(dict.fromkeys(as_list(settings.by)))
    out = Path(settings.out) if settings.out else folders[0]
    comparison = Comparison.of(folders, by, settings.labels, settings.split)
    if settings.figure and comparison.paper:
        comparison = replace(comparison, paper=comparison.paper.with_cost(_cost(settings)))
    write(comparison, out)
    print(render(comparison, settings.format))
    if by:
        log.info("Table: %s, .md and .csv", out / "table.tex")
    if settings.figure and comparison.paper:
        from bertlab.reports.figure import write_figure

        write_figure(comparison.paper, stem := out / f"score_against_{settings.figure}")
        log.info("Figure: %s.pdf and .png", stem)
    log.info("Report: %s", out / REPORT_NAME)


def _cost(settings: CompareSettings) -> "Cost":
    from bertlab.reports.paper import PARAMETERS, Cost

    if settings.figure == "parameters":
        return PARAMETERS
    import torch

    from bertlab.distill.timing import measured_latencies
    from bertlab.training.runtime.precision import Precision
    from bertlab.training.runtime.process import tune_for_work
    from bertlab.training.runtime.world import choose_device

    tune_for_work()
    precision = Precision.choose(settings.precision, device := choose_device(settings.accelerator))
    hardware = counted(torch.get_num_threads(), "CPU thread") if device.type == "cpu" else device.type
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else hardware
    return Cost(
        "latency (ms per example)",
        partial(measured_latencies, batch_size=settings.batch_size, precision=precision),
        f"Latency is for batches of {settings.batch_size} on {hardware}, at precision {precision.key}.",
    )


COMMAND = Command(
    CompareSettings,
    run,
    examples=[
        "runs=outputs",
        "runs=[sweep1,sweep2] format=markdown",
        "runs=SWEEP by=[model,distill.alpha] format=latex",
        "runs=SWEEP by=model.num_hidden_layers figure=latency",
    ],
)
