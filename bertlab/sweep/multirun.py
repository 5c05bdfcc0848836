"""`-m`: from a command line to a sweep, its table and its exit status."""

import logging
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bertlab.compose import hydra_settings
from bertlab.compose.application import RECIPES
from bertlab.compose.overrides import Override, escaped
from bertlab.compose.request import Request
from bertlab.config.schema import is_within, validate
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
_OF_EACH_JOB = ("hydra.searchpath", "hydra.job.name", "hydra.job.config")


def multirun(request: Request, configure: Configure) -> int:
    """Run the sweep that `request` describes, and return the exit status."""
    make_importable()
    try:
        whole = _with_declared_params(request)
        _check(whole)
        sweep, launcher = _plan(whole, configure)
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


def _with_declared_params(request: Request) -> Request:
    """`hydra.sweeper.params`, as if typed. The command line can replace the values of a key, or fix it."""
    params = request.hydra_setting("sweeper.params") or {}
    declared = [
        f"{key}={values}"
        for key, values in params.items()
        if key == "+experiment" or key.lstrip("+") not in request.given
    ]
    return replace(request, arguments=(*request.arguments, *declared))


def _check(request: Request) -> None:
    if not issubclass(request.schema, RunSettings):
        raise UserError(f"bertlab {request.command} writes no run folder, so it cannot sweep. Leave out -m.")
    hydra_settings.check_supported(request)
    if "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise UserError("Each process would run a sweep of its own. Start -m once, and add devices=N.")
    # A sweep always starts or continues what is in its folder, which is all that resume=auto asks for.
    has_folder = {"out", "hydra.sweep.dir"} & request.chosen
    if "resume" in request.given and (request.value("resume") != "auto" or not has_folder):
        raise UserError("To continue a sweep, repeat its command with out=ITS_FOLDER in place of resume=.")
    for override in request.overrides:
        if override is not request.given[override.key] and override.key not in RECIPES:
            raise UserError(f"{override.key} is given twice. To sweep it, write {override.key}=A,B.")
        if override.is_sweep and override.top in _OF_THE_SWEEP:
            raise UserError(f"{override.key} is a setting of the whole sweep, so it takes one value.")


def _plan(request: Request, configure: Configure) -> tuple["Grid | Search", Launcher]:
    swept = [one for one in request.overrides if one.is_sweep]
    fixed = tuple(
        typed
        for typed, one in zip(request.arguments, request.overrides, strict=True)
        if (one.top not in _OF_THE_SWEEP or is_within(one.key, _OF_EACH_JOB)) and not one.is_sweep
    )
    single = replace(request, arguments=fixed, multirun=False)
    choices = [[] if one.is_interval else one.choices(request.groups) for one in swept]
    recipes = [one for some in choices for one in some if one.key in RECIPES]
    jobs = Template(_running_once(single, recipes), configure, template.PROGRAM, {})
    first = jobs.request_at(tuple(some[0] for some in choices if some))
    config = configure(first)
    hydra_settings.check_own_keys(first, config)
    launcher = Launcher(request, config)

    out, overwrite = _folder(request, config, swept), request.value("overwrite")
    if out:
        jobs = replace(jobs, defaults=SweepFolder(folder_at(out)).read_state().get("defaults", {}))
    if not isinstance(overwrite, bool | None):
        raise UserError(f"overwrite={overwrite}: should be true or false")
    if overwrite and "resume" in request.given:
        raise UserError("resume=auto continues a sweep, and overwrite=true replaces it. Leave out one.")

    is_search = any(is_within(key, ["search"]) for key in request.chosen) or any(
        one.is_interval for one in swept
    )
    if launcher.processes_per_task > 1 and (is_search or not launcher.is_slurm):
        raise UserError("Only a grid on SLURM can give a job several tasks. Use one task, and devices=N.")
    subdir = request.hydra_setting("sweep.subdir")
    if not is_search:
        return Grid.plan(jobs, swept, out, bool(overwrite), subdir), launcher
    if overwrite:
        raise UserError("A search is never overwritten. Leave out overwrite=, and choose another out=FOLDER.")
    if subdir:
        log.warning("hydra.sweep.subdir has no effect on a search, whose trials are numbered by its study.")
    from bertlab.sweep.search import Search  # Optuna is slow to import, and grids do without it.
    from bertlab.sweep.space import Space

    settings = validate(SearchSettings, launcher.search_config(), prefix="search.")
    if settings.workers > 1 and launcher.is_serial:
        raise UserError(f"search.workers={settings.workers} needs a launcher. Add hydra/launcher=joblib.")
    space = Space.of(request, swept, settings.space, settings.start)
    return Search.plan(jobs, space, out, settings), launcher


def _running_once(job: Request, recipes: Sequence[Override]) -> Request:
    """A job reads the sweep's configs too, and must not start the sweep again."""
    params = job.hydra_setting("sweeper.params")
    for recipe in recipes:
        if (own := job.followed_by(recipe)).hydra_setting("sweeper.params") != params:
            raise UserError(f"{recipe} is a sweep itself. Run it with a command of its own.")
        if own.hydra_setting("mode"):
            return job.followed_by("hydra.mode=RUN")
    return job.followed_by("hydra.mode=RUN") if params or job.hydra_setting("mode") else job


def _folder(request: Request, config: Mapping[str, Any], swept: Sequence[Override]) -> str | None:
    """`out`, or else `hydra.sweep.dir`, with `config` for what they refer to."""
    typed = request.given.get("out")
    text: Any = (
        typed.parsed.value() if typed else escaped(config["out"]) or request.hydra_setting("sweep.dir")
    )
    for key in re.findall(r"(?<!\\)\$\{([\w.]+)", text or ""):
        if is_within(key, [one.key for one in swept]):
            raise UserError(f"A sweep has one folder, and {key} varies. Name it in hydra.sweep.subdir.")
    return str(request.interpolated(text, config)) if text and "${" in text else text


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
