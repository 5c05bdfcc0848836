"""`-m`: from a command line to a sweep, its table and its exit status."""

import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from bertlab.compose.overrides import Override
from bertlab.compose.request import Request
from bertlab.config.schema import validate
from bertlab.config.secrets import masked
from bertlab.config.settings import RunSettings
from bertlab.errors import UserError
from bertlab.runs.folder import folder_at
from bertlab.sweep import template
from bertlab.sweep.folder import SweepFolder
from bertlab.sweep.grid import Grid
from bertlab.sweep.launcher import Launcher, make_importable
from bertlab.sweep.settings import STORAGE_VARIABLE, SearchSettings, without_credentials
from bertlab.sweep.supervision import StopSignal
from bertlab.sweep.template import Configure, Template

if TYPE_CHECKING:
    from bertlab.sweep.search import Search

log = logging.getLogger(__name__)

_OF_THE_SWEEP = ("hydra", "search", "out", "overwrite", "resume")


def multirun(request: Request, configure: Configure) -> int:
    """Run the sweep that `request` describes, and return the exit status."""
    make_importable()
    try:
        _check(request)
        launcher = Launcher(request, _under(request, "hydra"))
        sweep = _plan(request, configure, launcher)
    except UserError as error:  # Messages quote what was typed.
        raise UserError(without_credentials(str(error))) from None

    if os.environ.get("WANDB_RUN_ID"):
        log.warning("WANDB_RUN_ID names one run, so each job of the sweep gets an id of its own.")
    with StopSignal.held(sweep.folder.locks) as stop:
        errors = launcher.launch(sweep, stop) if sweep.tasks else []
    if stop.signals:
        log.info("The sweep was interrupted. %s", _how_to_continue(request, sweep.folder))
        return 128 + stop.signals[0]

    for cause in errors:
        log.error("A worker of the sweep failed. %s", cause)
    _report(sweep.folder)
    outcome = sweep.outcome()
    print(outcome.summary, flush=True)
    for failure in outcome.failures:
        log.error("[%s] %s", failure.job, failure.cause)
    if outcome.has_work_left:
        log.info("%s", _how_to_continue(request, sweep.folder))
    if outcome.failures and not outcome.finished and all(one.is_mistake for one in outcome.failures):
        return 2
    return 1 if errors or outcome.failures or outcome.has_work_left or not outcome.finished else 0


def _check(request: Request) -> None:
    if not issubclass(request.schema, RunSettings):
        raise UserError(f"bertlab {request.command} writes no run folder, so it cannot sweep. Leave out -m.")
    if "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise UserError("Each process would run a sweep of its own. Start -m once, and add devices=N.")
    # A sweep always starts or continues what is in its folder, which is all that resume=auto asks for.
    if "resume" in request.given and (request.value("resume") != "auto" or "out" not in request.given):
        raise UserError("To continue a sweep, repeat its command with out=ITS_FOLDER in place of resume=.")
    for override in request.overrides:
        if override is not request.given[override.key]:
            raise UserError(f"{override.key} is given twice. To sweep it, write {override.key}=A,B.")
        if override.is_sweep and override.top in _OF_THE_SWEEP:
            raise UserError(f"{override.key} is a setting of the whole sweep, so it takes one value.")


def _plan(request: Request, configure: Configure, launcher: Launcher) -> "Grid | Search":
    swept = [one for one in request.given.values() if one.is_sweep]
    fixed = tuple(
        typed
        for typed, one in zip(request.arguments, request.overrides, strict=True)
        if one.top not in _OF_THE_SWEEP and not one.is_sweep
    )
    out, overwrite = request.value("out"), request.value("overwrite")
    defaults = SweepFolder(folder_at(str(out))).read_state().get("defaults", {}) if out else {}
    jobs = Template(replace(request, arguments=fixed, multirun=False), configure, template.PROGRAM, defaults)
    if not isinstance(overwrite, bool | None):
        raise UserError(f"overwrite={overwrite}: should be true or false")
    if overwrite and "resume" in request.given:
        raise UserError("resume=auto continues a sweep, and overwrite=true replaces it. Leave out one.")

    search = _under(request, "search")
    is_search = bool(search) or any(one.is_interval for one in swept)
    if launcher.processes_per_task > 1 and (is_search or not launcher.is_slurm):
        raise UserError("Only a grid on SLURM can give a job several tasks. Use one task, and devices=N.")
    if not is_search:
        return Grid.plan(jobs, swept, out, bool(overwrite))
    if overwrite:
        raise UserError("A search is never overwritten. Leave out overwrite=, and choose another out=FOLDER.")
    from bertlab.sweep.search import Search  # Optuna is slow to import, and grids do without it.
    from bertlab.sweep.space import Space

    settings = validate(SearchSettings, launcher.search_config(search), prefix="search.")
    if settings.workers > 1 and launcher.is_serial:
        raise UserError(f"search.workers={settings.workers} needs a launcher. Add hydra/launcher=joblib.")
    return Search.plan(jobs, Space.of(request, swept, settings.space, settings.start), out, settings)


def _report(folder: SweepFolder) -> None:
    from bertlab.reports.comparison import REPORT_NAME, compare, render

    try:
        print(render(compare([folder.path], folder.path), "table"), flush=True)
    except UserError as error:  # The other workers of a search may have run all trials elsewhere.
        log.warning("There is no report. %s", error)
    else:
        log.info("Report: %s", folder.path / REPORT_NAME)


def _how_to_continue(request: Request, folder: SweepFolder) -> str:
    arguments, condition = [], ""
    for argument, override in zip(request.arguments, request.overrides, strict=True):
        if override.key == "search.storage" and without_credentials(argument) != argument:
            condition = f"the storage URL in ${STORAGE_VARIABLE} and "
        elif override.key not in ("out", "overwrite"):
            arguments.append(masked(argument))
    command = ["bertlab", request.command, "-m", *request.flags, *arguments, f"out={folder.path}"]
    return f"Continue with {condition}this command:\n  {shlex.join(command)}"


def _under(request: Request, top: str) -> Sequence[Override]:
    return [override for override in request.given.values() if override.top == top]
