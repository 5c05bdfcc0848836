"""The config of a training command, with the defaults that depend on what else the command says."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bertlab.compose import from_run
from bertlab.compose.request import Request
from bertlab.config.schema import is_within, put
from bertlab.errors import UserError

# An optimizer's usual rate, as a multiple of AdamW's. The other two size a step by the whole tensor.
_LR_SCALES = {"adamw": 1, "lamb": 25, "novograd": 50}
_LORA_LR_SCALE = 10
_OWN_DATA_TASKS = ("classify", "multilabel", "regress", "tag")  # Their model is `auto`.


def training_config(request: Request) -> dict[str, Any]:
    if (resume := request.value("resume")) not in (None, "auto"):
        return from_run.resumed_config(request, str(resume))
    if earlier := from_run.run_to_repeat(request):
        request = request.with_bundled_root()
        config = _without_overruled(request, from_run.repeated_config(request, earlier))
    else:
        config = _new_config(_with_preset_of_start(request))
    if (resume := config.get("resume")) not in (None, "auto"):  # Nothing would compare it with the run.
        raise UserError(f"A config sets resume. Give resume={resume} in the command, or set it to auto.")
    return from_run.started_or_resumed(request, config) if config.get("resume") == "auto" else config


def _new_config(request: Request) -> dict[str, Any]:
    config = request.compose()
    if _has_another_start(config["model"]):
        request = replace(
            request, arguments=("model=bert_base", *(one for one in request.arguments if one != "model=auto"))
        )
        config = request.compose()
    config = _with_usual_lr(request, _without_overruled(request, config))
    if config["model"]["name"] == "auto" and "lr" in request.chosen:
        config["model"]["default_lr"] = None  # So the rate stays, whichever encoder is chosen.
    distill = config.get("distill", {})
    if any(value is not None for value in distill.values()):
        distill["join"] = distill.get("join") or "by_task"
        if _asks_only_for_fewer_layers(request, config):
            distill["sep_layers"] = "none"
    if not (teacher := distill.get("teacher")):
        return config
    of_recipe = _keys_of_recipe(request)
    chosen = request.given.keys() | of_recipe
    if distill.get("unlabelled") and "task" not in chosen:
        config = _with_teachers_task(request, config, str(teacher))
    # A recipe's rate was tuned for the recipe's model.
    if chosen & {"model", "model.pretrained", "model.config"} or "lr" in of_recipe:
        return config
    return _with_teachers_model(request, config, str(teacher))


def _has_another_start(model: Mapping[str, Any]) -> bool:
    """Then there is no encoder to choose, and a sentence encoder's high rate might wreck the user's."""
    return model["name"] == "auto" and bool(
        model["pretrained"] != model["base"] or model["config"] or model["tokenizer"] or model["ngrams"]
    )


def _asks_only_for_fewer_layers(request: Request, config: Mapping[str, Any]) -> bool:
    """Without a teacher, separating is all that a distillation does."""
    distill = config["distill"]
    return bool(
        (config["model"]["num_hidden_layers"] or distill["start"] == "pruned")
        and "distill.sep_layers" not in request.given
        and all(distill.get(key) is None for key in ("sep_layers", "positions", "joint_lr_scale"))
        and distill["join"] == "by_task"
        and (distill["alpha"] != 0 or distill["beta"] != 0 or distill.get("losses"))
    )


def _with_preset_of_start(request: Request) -> Request:
    """`model.pretrained=RUN` means that run's kind of model, and so its name and its default lr."""
    if "model.pretrained" not in request.given or request.given.keys() & {"model", "experiment"}:
        return request
    run = from_run.run_of(str(request.value("model.pretrained")))
    if run and (name := run.read_config()["model"]["name"]) in request.groups["model"]:
        return replace(request, arguments=(f"model={name}", *request.arguments))
    # `_has_another_start` would find the same, after composing the config once in vain.
    is_own_data = request.value("task") in _OWN_DATA_TASKS and not (
        request.config_dirs or request.config_path
    )
    return replace(request, arguments=("model=bert_base", *request.arguments)) if is_own_data else request


def _without_overruled(request: Request, config: dict[str, Any]) -> dict[str, Any]:
    """A recipe's or an earlier run's keys must not undo the command line under another name."""
    given, overruled = request.given.keys(), []
    if "epochs" in given:
        overruled += ["max_steps", "time_budget"]
    if "lr" in given:
        overruled += ["distill.lr"]
    if given & {"epochs", "max_steps", "time_budget"}:
        overruled += ["distill.epochs"]
    if request.value("distill") == "none":
        overruled += [f"distill.{key}" for key in config["distill"]]
    for key in overruled:
        if key not in given:
            put(config, key, None)
    return config


def _with_usual_lr(request: Request, config: dict[str, Any]) -> dict[str, Any]:
    """Unless it is chosen, the rate is that of the task and model, adapted to the optimizer and to LoRA."""
    if request.given.keys() & {"optim", "lora", "lora.rank"} and "lr" not in request.given:
        usual = request.compose(
            [one for one in request.overrides if not is_within(one.key, ["optim", "lora"])]
        )
        if config["lr"] == usual["lr"]:
            config["lr"] = _adapted_lr(usual, config)
    return config


def _adapted_lr(source: Mapping[str, Any], target: Mapping[str, Any]) -> float:
    """The rate of one config, for the optimizer and the adapters of another."""

    def scale(config: Mapping[str, Any]) -> int:
        uses_lora = isinstance(lora := config.get("lora"), Mapping) and lora.get("rank")
        return _LR_SCALES.get(config["optim"]["name"], 1) * (_LORA_LR_SCALE if uses_lora else 1)

    factor = scale(target) / scale(source)
    return source["lr"] if factor == 1 else float(f"{source['lr'] * factor:.3g}")


def _keys_of_recipe(request: Request) -> set[str]:
    """The top-level keys that an experiment, or the user's own root config, decides."""
    if request.config_path or request.config_name:
        return set(request.schema.model_fields)
    if "experiment" not in request.given:
        return set()
    plain = request.compose([one for one in request.overrides if one.key != "experiment"])
    return {key for key, value in request.compose().items() if value != plain.get(key)}


def _with_teachers_task(request: Request, config: dict[str, Any], teacher: str) -> dict[str, Any]:
    """Without its data, which the command did not ask for."""
    if (run := from_run.run_of(teacher)) is None:
        raise UserError(f"{teacher} is not a run, so say what it does, as in task=classify or task=qa.")
    stored = from_run.stored_config(run)
    taken = {
        "task": stored["task"] | {"source": None, "bundled": False},
        "data": {"max_length": stored["data"]["max_length"]},
        "epochs": (config if "epochs" in request.given else stored)["epochs"],
    }
    own = [one for one in request.overrides if is_within(one.key, ("task", "data"))]
    return from_run.inherited(request, run, config, taken, own)


def _with_teachers_model(request: Request, config: dict[str, Any], teacher: str) -> dict[str, Any]:
    """A student for which no model is chosen has its teacher's architecture and rate."""
    start, run = config["distill"]["start"], from_run.run_of(teacher)
    if run is None:
        if start in (None, "teacher", "pruned"):
            config["model"]["pretrained"] = teacher
        return config
    stored = from_run.stored_config(run)
    if "lr" not in request.given and config["optim"]["name"] == stored["optim"]["name"]:
        config["lr"] = _adapted_lr(stored, config)
    unset = [key for key, value in config["model"].items() if value is None]
    for key in ("name", "base", "pretrained", "config", "tokenizer", *unset):
        if f"model.{key}" not in request.given:
            config["model"][key] = stored["model"].get(key)
    if start == "pruned":
        config["model"] |= {"pretrained": teacher, "config": None, "tokenizer": None}
    return config
