"""Configs that start from an earlier run's: to resume it, to repeat it or to score it.

Hydra never composes a stored config, so a `${` in one is only text. All go through `inherited`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertlab.compose.hydra_settings import with_run_dir
from bertlab.compose.overrides import Override
from bertlab.compose.request import Request, own_part_of, run_at
from bertlab.config.migration import CHANGED_DEFAULTS, migrate_config
from bertlab.config.roles import NOT_LEARNT, Role, keys_with
from bertlab.config.schema import as_list, differences, flatten, is_within, merge, put, validate
from bertlab.config.secrets import without_secrets
from bertlab.config.settings import LENGTH_KEYS, OPEN_SCHEDULES, TrainSettings
from bertlab.errors import UserError
from bertlab.runs.folder import RunFolder, folder_at, read_json
from bertlab.runs.trust import TARGET, check_stored_task, named_code

_NEVER_INHERITED = ("out", "overwrite", "resume", "trust_code")


def stored_config(run: RunFolder) -> dict[str, Any]:
    return {
        key: value for key, value in migrate_config(run.read_config()).items() if key not in _NEVER_INHERITED
    }


def inherited(
    request: Request,
    run: RunFolder,
    base: Mapping[str, Any],
    stored: Mapping[str, Any],
    overrides: Iterable[Override] = (),
) -> dict[str, Any]:
    """`base`, then what is taken from `run`, then `overrides`. Refuses code that only the run names."""
    # Another task or logger has other keys, so these two are replaced whole.
    config = merge({**base, **dict.fromkeys(stored.keys() & {"task", "logger"})}, stored)
    # Options come before the keys within them, a user's own part before its arguments, and a key before
    # what refers to it.
    for override in sorted(
        overrides, key=lambda one: (one.key not in request.groups, not own_part_of(one), one.interpolates)
    ):
        if override.top != "hydra":
            _apply(request, config, override)
    if request.value("trust_code") is not True:
        _check_named_code(request, run, config)
    return config


def run_of(location: str, *, or_compression: bool = False) -> RunFolder | None:
    """The training run that a path is, or whose model, snapshot or checkpoint it is."""
    others = (None, "eval") if or_compression else (None, "eval", "compress")
    path = Path(location).expanduser().absolute()
    candidates = [RunFolder(folder) for folder in (path, *path.parents[:2])]
    for run in candidates if path.exists() else []:
        is_own = path in (run.path, run.model) or path.parent in (run.snapshot(0).parent, run.checkpoints)
        if is_own and run.command() not in others:
            return run
    return None


def resumed_config(request: Request, location: str) -> dict[str, Any]:
    """The run's own config, with only those overrides that leave it the same run, but for its length.

    With another `out` it is a branch, and `resume` may then be one of the run's stable checkpoints.
    """
    run = _run_to_resume(request, location)
    base, stored = request.compose([]), stored_config(run)
    config = inherited(request, run, base, stored, request.overrides)
    if "hydra.run.dir" in request.given:  # A config's is for the runs that it starts.
        config = with_run_dir(request, config | {"resume": None})
    if config["out"] and folder_at(str(config["out"])).resolve() == run.path.resolve():
        config["out"] = None
    if _is_open_ended(stored):
        if "schedule.warmup" not in request.given:  # schedule=wsd would bring its own.
            config["schedule"]["warmup"] = stored["schedule"]["warmup"]
        if config["epochs"] != stored["epochs"]:
            config |= dict.fromkeys({"max_steps", "time_budget"} - request.given.keys())
    elif config["out"]:
        raise UserError("A resumed run stays in its own folder. Leave out out=, or move the folder first.")
    requested = read_json(run.request_file) if run.request_file.is_file() else stored
    if str(config["precision"]) in ("auto", str(requested["precision"])):  # The run has what came of it.
        config["precision"] = stored["precision"]
    _check_same_run(request, run, base | stored, config)
    is_chosen = folder_at(location).match("stable-*.ckpt")
    return config | {"resume": str(folder_at(location) if is_chosen else run.path)}


def started_or_resumed(request: Request, config: dict[str, Any]) -> dict[str, Any]:
    """For `resume=auto`: `config` itself, or that of the run which it began earlier."""
    if not (config := with_run_dir(request, config))["out"]:
        if RunFolder(Path("auto")).exists():
            return resumed_config(request, "auto")
        raise UserError("resume=auto needs out=FOLDER, which is where it looks for the run.")
    if config["overwrite"]:
        raise UserError("resume=auto continues a run, and overwrite=true replaces it. Leave out one.")
    run = RunFolder(folder_at(config["out"]))
    if not run.request_file.is_file():  # The first release wrote none.
        has_begun = run.last_checkpoint.is_file() or run.status() == "finished"
        return resumed_config(request, config["out"]) if has_begun else config | {"resume": None}
    run = _run_to_resume(request, config["out"])
    # The run's config has since been filled in from the data, so requests are compared with each other.
    requested, stored = migrate_config(read_json(run.request_file)), stored_config(run)
    for key, default in CHANGED_DEFAULTS.items():
        if flatten(config).get(key) == default and (default == "auto" or key not in request.given):
            put(config, key, flatten(requested).get(key))
    for key, value in _check_same_run(request, run, requested, config).items():
        put(stored, key, value)
    stored["data"]["mix"] = config["data"].get("mix")  # Its keys are paths, which `put` cuts at dots.
    # Their keys vary and may be secret, so the command's replace them whole.
    del stored["logger"], stored["trainer"], stored["callbacks"]
    return inherited(request, run, config, stored) | {"out": None, "resume": str(run.path)}


def run_to_repeat(request: Request) -> RunFolder | None:
    """The run that --config-path names, if it names one."""
    if (run := request.stored_root) is None:
        return None
    if (maker := run.command()) is None or request.config_name not in (None, "config", "config.yaml"):
        raise UserError(f"{run.path} is a run, but that config is not as a run writes it, so it is not used.")
    if maker != request.command and {maker, request.command} & {"eval", "compress"}:
        raise UserError(f"`bertlab {maker}` made {run.path}, so only that command can repeat it.")
    return run


def repeated_config(request: Request, run: RunFolder) -> dict[str, Any]:
    """A new run with an earlier one's config, and any overrides."""
    for group in request.given.keys() & {"task", "experiment", "distill"}:
        raise UserError(
            f"{group}= would bring settings that {run.path} has decided. Change single keys instead."
        )
    request = request.with_bundled_root()
    return inherited(request, run, request.compose([]), stored_config(run), request.overrides)


def evaluation_config(request: Request) -> dict[str, Any]:
    """A run brings its own task and data, unless the command names another task."""
    request = _with_keys_of_recipes(request)
    given = request.given.keys()
    if "data.test" in given and "split" not in given:
        if "data.dev" in given:
            raise UserError("eval scores one split. Choose it with split=dev or split=test.")
        request = request.followed_by("split=test")
    if earlier := run_to_repeat(request):
        return repeated_config(request, earlier)
    return _with_task_of_checkpoint(request)


def compression_config(request: Request) -> dict[str, Any]:
    """As for `eval`. A compression that has begun in `out` goes on, if the command is the same."""
    if earlier := run_to_repeat(request):
        return repeated_config(request, earlier)
    if (resume := request.value("resume")) in (None, "auto"):
        config = with_run_dir(request, _with_task_of_checkpoint(request, replaces_data=True)) | {
            "resume": None
        }
        run = RunFolder(folder_at(config["out"])) if config["out"] and not config["overwrite"] else None
        if not (run and run.compression_file.is_file() and (resume or run.status() != "finished")):
            return config
        requested = migrate_config(read_json(run.request_file))
    else:
        if not (run := run_at(str(resume))).compression_file.is_file():
            raise UserError(f"resume={resume} is not the folder of a compression that has begun.")
        if "out" in request.given:
            raise UserError(
                "A resumed run stays in its own folder. Leave out out=, or move the folder first."
            )
        requested = migrate_config(read_json(run.request_file))
        config = inherited(request, run, request.compose([]), requested, request.overrides)
    old, new = (validate(request.schema, one).model_dump(mode="json") for one in (requested, config))
    if refused := differences(old, new, keys_with(request.schema, NOT_LEARNT | Role.DATA)):
        raise UserError(
            f"{run.path} holds a compression with other settings:{''.join([*refused.values()][:8])}\n"
            "Resume without them, choose another out=, or add overwrite=true."
        )
    return config | {"out": None, "resume": str(run.path)}


def _with_task_of_checkpoint(request: Request, *, replaces_data: bool = False) -> dict[str, Any]:
    """With `replaces_data`, a given data.train stands for all of the run's data, and need not be like it."""
    given = request.given.keys()
    run = run_of(str(request.value("checkpoint")), or_compression=True) if "checkpoint" in given else None
    stored = stored_config(run) if run else {}
    if run is None or "task" not in stored or request.value("task") not in (None, stored["task"]["name"]):
        return request.compose()
    own = [one for one in request.overrides if is_within(one.key, ("task", "data"))]
    base = request.compose([one for one in request.overrides if one not in own])
    if (
        base["task"]
        and "task" not in given
        and base["task"].get("name") not in (None, stored["task"]["name"])
    ):
        return request.compose()  # A recipe has chosen another task.
    taken = {"task": stored["task"], "data": (data := stored["data"] | {"train_size": None})}
    if base.get("split", "dev") not in ("dev", "holdout") or given & {"data.dev", "data.dir"}:
        data["limit"] = data["dev_size"] = None  # They were meant for the splits of training.
    if "data.dev" in given:
        data |= dict.fromkeys(["folds", "fold"])
    if "data.dir" in given:
        data |= dict.fromkeys(["train", "dev", "test", "mix"])
    elif "data.mix" in given:
        data |= dict.fromkeys(["train", "dev", "test", "dir"])
    elif data["dir"] and not Path(data["dir"]).exists():  # The run was moved here from another machine.
        data["dir"] = None
    if replaces_data and "data.train" in given:
        taken = {"task": stored["task"] | {"source": None, "bundled": False}}
    elif replaces_data:
        data |= dict.fromkeys(["dev_size", *["dev_share"] * ("data.dev" in given)])
        taken["distill"] = {"unlabelled": base["distill"]["unlabelled"] or stored["distill"]["unlabelled"]}
    return inherited(request, run, base, taken, own)


def _with_keys_of_recipes(request: Request) -> Request:
    """As if they were typed, so that they win over what the run brings."""
    for option in {"overfit", "profiler"} & set(as_list(request.value("debug"))):
        raise UserError(
            f"debug={option} trains. To profile scoring, run bertlab benchmark mode=eval profile=python."
        )
    outside = [one for one in request.overrides if not one.key.startswith(("task.", "data."))]
    keys = {
        key: value
        for key, value in request.set_by_recipes(outside).items()
        if key.startswith(("task.", "data.")) or key in ("checkpoint", "split")
        if key not in request.given and value is not None
    }
    return replace(request, keywords=keys | dict(request.keywords))


def _run_to_resume(request: Request, location: str) -> RunFolder:
    if not (run := run_at(location)).exists():
        raise UserError(f"resume={location} is not a run folder: it has no config.yaml.")
    if (maker := run.command()) in (None, "eval"):
        raise UserError(f"{run.path} is not a training run, so there is nothing to resume.")
    if maker == "compress":
        raise UserError(f"{run.path} is a compression. Continue it with: bertlab compress resume={location}")
    if (maker == "benchmark") != (request.command == "benchmark"):
        raise UserError(f"Another command made {run.path}. To start from its model, use model.pretrained=.")
    return run


def _check_same_run(
    request: Request, run: RunFolder, old: Mapping[str, Any], new: Mapping[str, Any]
) -> dict[str, Any]:
    """Refuses changes that would make it another run, and returns the new values of the others."""
    may_change = [*keys_with(TrainSettings, NOT_LEARNT | Role.DATA)]
    if _is_open_ended(old):  # `workflows/extension.py` checks that the rates so far stay the same.
        may_change += LENGTH_KEYS
    old, new = (
        flatten(without_secrets(validate(request.schema, one).model_dump(mode="json"))) for one in (old, new)
    )
    own_keys = {key.partition(".")[0] for key in old | new} - request.schema.model_fields.keys()
    may_change += own_keys
    if run.last_checkpoint.is_file():  # It has the weights, and a hash of the tokenizer and the teacher.
        may_change += [key for key in keys_with(TrainSettings, Role.MODEL) if _is_gone(old[key])]
    if refused := differences(old, new, may_change):
        hint = " Only a run with schedule=wsd, constant or noam, and no teacher, can change its length."
        raise UserError(
            f"These settings would make {run.path} a different run:{''.join([*refused.values()][:8])}\n"
            "Resume without them, or start a new run." + hint * bool(refused.keys() & LENGTH_KEYS)
        )
    return {key: new.get(key) for key in differences(old, new) if key in new or not is_within(key, own_keys)}


def _is_open_ended(config: Mapping[str, Any]) -> bool:
    distils = any(value is not None for value in config["distill"].values())
    return config["schedule"]["name"] in OPEN_SCHEDULES and not distils


def _is_gone(location: str | None) -> bool:
    return location is not None and Path(location).is_absolute() and not Path(location).exists()


def _apply(request: Request, config: dict[str, Any], override: Override) -> None:
    key, value = override.key, None if override.prefix == "~" else override.value
    if own_part_of(override) == "logger" and key.removeprefix("logger.") not in config["logger"]:
        config["logger"] = {}
    if key == "experiment":
        names = as_list(config.get(key)) if override.prefix == "+" else []
        names += [name for name in as_list(value) if name not in names]
        config[key] = names if len(names) > 1 else value
    elif key == "debug" or (key in request.groups and key not in request.schema.model_fields):
        folders = tuple(request.search_path)
        plain = replace(request.with_bundled_root(), config_dirs=folders)
        for name, setting in plain.set_by_recipes([replace(override, prefix="+")]).items():
            put(config, name, setting)
        config |= {"debug": value} if key == "debug" else {}
    elif key not in request.groups:
        if override.interpolates:
            value = request.interpolated(override.parsed.value(), config)
        # A stored task may lack its younger keys, so the task's class checks them.
        if not override.prefix.startswith("+") and key.rpartition(".")[0] != "task":
            request.check_key(key, config)
        put(config, key, value)
    elif config[key].get("name") != value:
        chosen = request.compose([override])[key]
        given = {name: setting for name, setting in chosen.items() if setting is not None}
        config[key] = chosen if "name" in chosen else config[key] | given


def _check_named_code(request: Request, run: RunFolder, config: Mapping[str, Any]) -> None:
    naming = [
        one for one in request.overrides if one.key in request.groups or TARGET in f"{one.key}{one.value}"
    ]
    for key, target in named_code({key: config[key] for key in config if key in request.schema.model_fields}):
        if key == "task._target_" and str(target).rpartition(".")[0] == "bertlab.tasks":
            continue
        if (key, target) in named_code(request.with_bundled_root().compose(naming)):
            continue
        if key != "task._target_":
            raise UserError(
                f"{run.config_file} names {key}={target}, and using it would run that code. If you trust it, "
                "add trust_code=true, or name it in the command."
            )
        check_stored_task(target, run.path)
