"""Configs that start from an earlier run's: to resume it, to score it, or to learn from it."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertlab.compose.overrides import Override
from bertlab.compose.request import Request, own_part_of
from bertlab.config.roles import NOT_LEARNT, Role, keys_with
from bertlab.config.schema import flatten, is_within, put, validate
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError
from bertlab.runs.folder import RunFolder, folder_at, read_json
from bertlab.runs.trust import check_stored_task, named_code

# An optimizer's usual rate, as a multiple of AdamW's. The other two size a step by the whole tensor.
_LR_SCALES = {"adamw": 1, "lamb": 25, "novograd": 50}
_LORA_LR_SCALE = 10


def resumed_config(request: Request) -> dict[str, Any]:
    """The run's own config, with only those overrides that leave it the same run."""
    return _overridden(request, _run_to_resume(request, str(request.given["resume"].value)))


def started_or_resumed(request: Request, config: dict[str, Any]) -> dict[str, Any]:
    """For `resume=auto`: `config` itself, or that of the run which it began earlier."""
    if not config["out"]:
        if RunFolder(Path("auto")).exists():
            return _overridden(request, _run_to_resume(request, "auto"))
        raise UserError("resume=auto needs out=FOLDER, which is where it looks for the run.")
    if config["overwrite"]:
        raise UserError("resume=auto continues a run, and overwrite=true replaces it. Leave out one.")
    run = RunFolder(folder_at(config["out"]))
    if not (run.last_checkpoint.is_file() or run.request_file.is_file() or run.status() == "finished"):
        return config | {"resume": None}
    run = _run_to_resume(request, config["out"])
    if not run.request_file.is_file():
        return _overridden(request, run)
    # The run's config has since been filled in from the data, so requests are compared with each other.
    config |= {"out": None, "resume": None}
    requested = _with_defaults(request, read_json(run.request_file))
    if config["precision"] == "auto":  # A run goes on in the precision that it has.
        config["precision"] = requested["precision"]
    changes = _allowed_changes(request, run, requested, config)
    resumed = _with_defaults(request, run.read_config())
    for group in ("logger", "trainer"):  # Their keys vary, so they are replaced whole.
        resumed[group] = config[group]
    for key, value in changes.items():
        if not is_within(key, ("logger", "trainer")):
            put(resumed, key, value)
    return _trusted(request, run, resumed | {"resume": str(run.path)})


def _run_to_resume(request: Request, location: str) -> RunFolder:
    run = RunFolder(folder_at(location))
    if run.path.name == "last.ckpt":
        run = RunFolder(run.path.parent.parent)
    if not run.exists():
        raise UserError(f"resume={location} is not a run folder: it has no config.yaml.")
    if (maker := run.command()) in (None, "eval"):
        raise UserError(f"{run.path} is not a training run, so there is nothing to resume.")
    if (maker == "benchmark") != (request.command == "benchmark"):
        raise UserError(f"Another command made {run.path}. To start from its model, use model.pretrained=.")
    return run


def _overridden(request: Request, run: RunFolder) -> dict[str, Any]:
    saved = _with_defaults(request, run.read_config()) | {"resume": str(run.path)}
    config = deepcopy(saved)
    _apply(request, config, [one for one in request.overrides if one.key not in ("resume", "out")])
    if "out" in request.given and folder_at(str(request.given["out"].value)).resolve() != run.path.resolve():
        raise UserError("A resumed run stays in its own folder. Leave out out=, or move the folder first.")
    requested = read_json(run.request_file) if run.request_file.is_file() else saved
    if str(config["precision"]) in ("auto", str(requested["precision"])):  # `saved` has what came of it.
        config["precision"] = saved["precision"]
    _allowed_changes(request, run, saved, config)
    return _trusted(request, run, config)


def _allowed_changes(
    request: Request, run: RunFolder, old: Mapping[str, Any], new: Mapping[str, Any]
) -> dict[str, Any]:
    """The keys that differ, with their new values. Refuses those that would make it another run."""
    before, after = (flatten(validate(request.schema, one).model_dump(mode="json")) for one in (old, new))
    changes = {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}
    may_change = [*keys_with(TrainSettings, NOT_LEARNT | Role.DATA)]
    if run.last_checkpoint.is_file():  # It has the weights, and a hash of the tokenizer and the teacher.
        may_change += [key for key in keys_with(TrainSettings, Role.MODEL) if _is_gone(before[key])]
    refused = [
        f"\n  {key}: {before.get(key)} -> {value}"
        for key, value in changes.items()
        if not is_within(key, may_change)
    ]
    if refused:
        raise UserError(
            f"These settings would make {run.path} a different run:{''.join(refused[:8])}\n"
            "Resume without them, or start a new run."
        )
    return changes


def run_to_repeat(request: Request) -> RunFolder | None:
    """The run that --config-path names. Hydra never composes its config, so a `${` in it is only text."""
    if request.config_path is None or not (run := RunFolder(request.config_path)).exists():
        return None
    if not ((maker := run.command()) or run.results_file.exists() or run.model.exists()):
        return None
    if maker is None or request.config_name not in (None, "config", "config.yaml"):
        raise UserError(f"{run.path} is a run, but that config is not as a run writes it, so it is not used.")
    if (maker == "eval") != (request.command == "eval"):
        raise UserError(f"`bertlab {maker}` made {run.path}, so only that command can repeat it.")
    return run


def repeated_config(request: Request, run: RunFolder) -> dict[str, Any]:
    """A new run with an earlier one's config, and any overrides."""
    for group in request.given.keys() & {"task", "experiment", "distill"}:
        raise UserError(
            f"{group}= would bring settings that {run.path} has decided. Change single keys instead."
        )
    request = replace(request, config_path=None, config_name=None)
    config = _with_defaults(request, run.read_config())
    _apply(request, config, request.overrides)
    return _trusted(request, run, _without_overruled(request, config))


def evaluation_config(request: Request) -> dict[str, Any]:
    """A run brings its own task and data, unless the command names another task."""
    given = request.given.keys()
    if "data.test" in given and "split" not in given:
        if "data.dev" in given:
            raise UserError("eval scores one split. Choose it with split=dev or split=test.")
        request = replace(request, arguments=(*request.arguments, "split=test"))
    if earlier := run_to_repeat(request):
        return repeated_config(request, earlier)
    checkpoint = request.given.get("checkpoint")
    run = run_of(str(checkpoint.value)) if checkpoint else None
    saved = run.read_config() if run else {}
    task = request.given.get("task")
    if run is None or "task" not in saved or (task and task.value != saved["task"]["name"]):
        return request.compose()
    own = [one for one in request.overrides if is_within(one.key, ("task", "data"))]
    config = request.compose([one for one in request.overrides if one not in own])
    data = _merged(config["data"], saved["data"]) | {"train_size": None}
    if config["split"] not in ("dev", "holdout") or given & {"data.dev", "data.dir"}:
        data["limit"] = None  # It was meant for the splits of training.
    if "data.dev" in given:
        data |= dict.fromkeys(["folds", "fold"])
    if "data.dir" in given:
        data |= dict.fromkeys(["train", "dev", "test"])
    elif data["dir"] and not Path(data["dir"]).exists():  # The run was moved here from another machine.
        data["dir"] = None
    config |= {"task": saved["task"], "data": data}
    _apply(request, config, own)
    return _trusted(request, run, config)


def new_config(request: Request) -> dict[str, Any]:
    """Unless the command chooses a model, a student has its teacher's architecture."""
    request = _with_preset_of_start(request)
    config = _with_usual_lr(request, _without_overruled(request, request.compose()))
    distill = config.get("distill", {})
    if any(value is not None for value in distill.values()):
        distill["join"] = distill.get("join") or "auto"  # Null is how the first release's runs say plain.
    if not (teacher := distill.get("teacher")):
        return config
    of_recipe = _keys_of_recipe(request)
    if distill.get("unlabelled") and "task" not in {*request.given, *of_recipe}:
        config = _with_teachers_task(request, config, str(teacher))
    if request.given.keys() & {"model", "model.pretrained", "model.config"} or of_recipe & {"model", "lr"}:
        return config
    if run := run_of(str(teacher)):
        saved = run.read_config()
        model = saved["model"]
        origin = {key: model.get(key) for key in ("name", "base", "pretrained", "config", "tokenizer")}
        if "lr" not in request.given and config["optim"]["name"] == saved["optim"]["name"]:
            config["lr"] = _rescaled(saved["lr"], _lr_scale(config) / _lr_scale(saved))
        sizes = {key: model.get(key) for key, value in config["model"].items() if value is None}
        config["model"] |= {
            key: one for key, one in (sizes | origin).items() if f"model.{key}" not in request.given
        }
    elif config["distill"]["start"] in (None, "teacher"):
        config["model"]["pretrained"] = teacher
    return config


def run_of(location: str) -> RunFolder | None:
    """The training run that a path is, or whose model, snapshot or checkpoint it is."""
    path = Path(location).expanduser().absolute()
    candidates = [RunFolder(folder) for folder in (path, *path.parents[:2])]
    for run in candidates if path.exists() else []:
        is_own = path in (run.path, run.model) or path.parent in (run.snapshot(0).parent, run.checkpoints)
        if is_own and run.command() not in (None, "eval"):
            return run
    return None


def _without_overruled(request: Request, config: dict[str, Any]) -> dict[str, Any]:
    """A recipe's or an earlier run's keys must not undo the command line under another name."""
    given, overruled = request.given, []
    if "epochs" in given:
        overruled += ["max_steps", "time_budget"]
    if "distill" in config:
        overruled += ["distill.lr"] * ("lr" in given)
        overruled += ["distill.epochs"] * bool(given.keys() & {"epochs", "max_steps", "time_budget"})
    if "distill" in given and given["distill"].value == "none":
        overruled += [f"distill.{key}" for key in config["distill"]]
    _apply(request, config, [Override("~", key, None) for key in overruled if key not in given])
    return config


def _with_teachers_task(request: Request, config: dict[str, Any], teacher: str) -> dict[str, Any]:
    """Without its data, which the command did not ask for."""
    if (run := run_of(teacher)) is None:
        raise UserError(f"{teacher} is not a run, so say what it does, as in task=classify or task=qa.")
    saved = run.read_config()
    config["task"] = saved["task"] | {"source": None, "bundled": False}
    config["data"]["max_length"] = saved["data"]["max_length"]
    config["epochs"] = config["epochs"] if "epochs" in request.given else saved["epochs"]
    _apply(request, config, [one for one in request.overrides if is_within(one.key, ("task", "data"))])
    return _trusted(request, run, config)


def _trusted(request: Request, run: RunFolder, config: dict[str, Any]) -> dict[str, Any]:
    """`config`, unless it would import code that only the stored run names."""
    if "trust_code" in request.given and request.given["trust_code"].value is True:
        return config
    naming = [one for one in request.overrides if one.key in request.groups or "_target_" in str(one)]
    for key, target in named_code(config):
        if key == "task._target_" and str(target).rpartition(".")[0] == "bertlab.tasks":
            continue
        if (key, target) in named_code(replace(request, config_path=None, config_name=None).compose(naming)):
            continue
        if key != "task._target_":
            raise UserError(
                f"{run.config_file} names {key}={target}, and using it would run that code. If you trust it, "
                "add trust_code=true, or name it in the command."
            )
        check_stored_task(target, run.path)
    return config


def _with_usual_lr(request: Request, config: dict[str, Any]) -> dict[str, Any]:
    """Unless it is chosen, the rate is that of the task and model, adapted to the optimizer and to LoRA."""
    if request.given.keys() & {"optim", "lora", "lora.rank"} and "lr" not in request.given:
        usual = request.compose(
            [one for one in request.overrides if not is_within(one.key, ["optim", "lora"])]
        )
        if config["lr"] == usual["lr"]:
            config["lr"] = _rescaled(config["lr"], _lr_scale(config) / _lr_scale(usual))
    return config


def _lr_scale(config: Mapping[str, Any]) -> int:
    lora = config.get("lora")
    uses_lora = isinstance(lora, Mapping) and lora.get("rank")
    return _LR_SCALES.get(config["optim"]["name"], 1) * (_LORA_LR_SCALE if uses_lora else 1)


def _rescaled(rate: float, factor: float) -> float:
    return rate if factor == 1 else float(f"{rate * factor:.3g}")


def _with_preset_of_start(request: Request) -> Request:
    """`model.pretrained=RUN` means that run's kind of model, and so its name and its default lr."""
    given = request.given
    if "model.pretrained" in given and not given.keys() & {"model", "experiment"}:
        run = run_of(str(given["model.pretrained"].value))
        if run and (name := run.read_config()["model"]["name"]) in request.groups["model"]:
            return replace(request, arguments=(f"model={name}", *request.arguments))
    return request


def _keys_of_recipe(request: Request) -> set[str]:
    """The top-level keys that an experiment, or the user's own root config, decides."""
    if request.config_path or request.config_name:
        return set(request.schema.model_fields)
    if "experiment" not in request.given:
        return set()
    plain = request.compose([one for one in request.overrides if one.key != "experiment"])
    return {key for key, value in request.compose().items() if value != plain.get(key)}


def _is_gone(location: str | None) -> bool:
    return location is not None and Path(location).is_absolute() and not Path(location).exists()


def _with_defaults(request: Request, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Keys that were added since the run began take their defaults, and so do those such as `out`."""
    own = set(keys_with(TrainSettings, Role.FOLDER)) - {"progress_bar"}
    saved = {key: value for key, value in saved.items() if key not in own}
    defaults = {key: value for key, value in request.compose([]).items() if key != "task"}
    return _merged(defaults, saved) | {"logger": dict(saved.get("logger", defaults["logger"]))}


def _apply(request: Request, config: dict[str, Any], overrides: Iterable[Override]) -> None:
    for override in sorted(overrides, key=lambda one: (one.key not in request.groups, not own_part_of(one))):
        key, value = override.key, None if override.prefix == "~" else override.value
        if own_part_of(override) == "logger" and key.removeprefix("logger.") not in config["logger"]:
            config["logger"] = {}
        if key == "experiment":
            config[key] = value
        elif key in request.groups:
            if config[key].get("name") != value:
                chosen = request.compose([override])[key]
                given = {name: setting for name, setting in chosen.items() if setting is not None}
                config[key] = chosen if "name" in chosen else config[key] | given
        else:
            # A stored task leaves out its younger keys while they are unset, so the task checks its own.
            if not override.prefix.startswith("+") and key.rpartition(".")[0] != "task":
                request.check_key(key, config)
            put(config, key, value)


def _merged(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overlay.items():
        both_nodes = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if both_nodes else value
    return merged
