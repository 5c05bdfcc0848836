"""The types and ranges of the config keys that several layers read. Defaults and meanings are in `conf/`.

A field has a default of its own only for stored configs that lack its key: see `migrate_config`.
"""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from bertlab.config.roles import Role
from bertlab.config.schema import (
    CountOrShare,
    Files,
    Location,
    PartSettings,
    Probability,
    Seed,
    Settings,
    Share,
)
from bertlab.errors import UserError

T = TypeVar("T")

Names = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
Accelerator = Literal["auto", "cpu", "cuda", "gpu", "mps"]
PrecisionName = Annotated[
    Literal[
        "32", "32-true", "tf32", "16", "fp16", "16-mixed", "16-true",
        "bf16", "bf16-mixed", "bf16-true", "64", "64-true", "auto",
    ],
    BeforeValidator(str),
]  # fmt: skip


def _checked_duration(text: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+)?[smhd]", text) or not float(text[:-1]):
        raise ValueError("should be a number and a unit, such as 45s, 90m, 24h or 3d")
    return text


Duration = Annotated[str, AfterValidator(_checked_duration)]

_USUAL_HOLDOUT, _USUAL_EPOCHS = 0.1, 3
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_in(duration: str) -> float:
    return float(duration[:-1]) * _SECONDS[duration[-1]]


def model_label(name: T, base: T | None, origin: T | None) -> T:
    """How results name a model: by its preset, unless other weights or another config replace it."""
    return origin if origin and origin != base else name


class ModelSettings(Settings):
    name: str
    base: Location | None
    pretrained: Annotated[Location | None, Role.MODEL]
    config: Annotated[Location | None, Role.MODEL]
    tokenizer: Annotated[Location | None, Role.MODEL]
    num_hidden_layers: PositiveInt | None
    hidden_size: PositiveInt | None
    num_attention_heads: PositiveInt | None
    intermediate_size: PositiveInt | None
    dropout: Probability | None
    packed: bool
    pre_ln: bool
    ngrams: Annotated[Location | None, Role.MODEL]
    ngram_layers: PositiveInt
    default_lr: PositiveFloat | None = None

    @property
    def label(self) -> str:
        return model_label(self.name, self.base, self.pretrained or self.config)

    @property
    def is_auto(self) -> bool:
        return self.name == "auto"

    def settled(self) -> Self:
        """`model=auto` is MiniLM, unless a better encoder is found for the data."""
        return self.but(name="minilm") if self.is_auto else self

    @property
    def sizes(self) -> dict[str, int]:
        names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


COLLECTION_KEYS = ("corpus", "queries", "run")  # Of `data`: what the judgements of a ranking refer to.


class InputSettings(Settings):
    """How a table is read: the `data.*` keys of `conf/common/input.yaml`."""

    text: Annotated[str | Names | None, Role.READING | Role.TABLES] = None
    text_pair: Annotated[str | Names | None, Role.READING | Role.TABLES] = None
    id: Annotated[str | None, Role.READING | Role.TABLES] = None
    encoding: Annotated[str | None, Role.READING | Role.TABLES] = None
    columns: Annotated[Annotated[list[str], Field(min_length=1)] | None, Role.READING | Role.TABLES] = None
    sheet: Annotated[str | None, Role.READING | Role.TABLES] = None
    max_length: PositiveInt | None = None


class DataSettings(InputSettings):
    dir: Annotated[Location | None, Role.DATA | Role.SAMPLING]
    train: Annotated[Files | None, Role.DATA | Role.SAMPLING]
    dev: Annotated[Files | None, Role.DATA]
    test: Annotated[Files | None, Role.DATA]
    mix: Annotated[dict[Location, NonNegativeFloat] | None, Role.DATA | Role.SAMPLING] = None
    corpus: Annotated[Files | None, Role.DATA | Role.TABLES] = None
    queries: Annotated[Files | None, Role.DATA | Role.TABLES] = None
    run: Annotated[Files | None, Role.DATA | Role.TABLES] = None
    retriever: Annotated[Location | None, Role.DATA | Role.TABLES] = None
    made_up: Annotated[PositiveInt | None, Role.SAMPLING | Role.TABLES] = None
    label: Annotated[str | Names | None, Role.READING | Role.TABLES]
    skip_broken: Annotated[bool, Role.TABLES]
    limit: Annotated[PositiveInt | None, Role.SAMPLING]
    train_size: Annotated[CountOrShare | None, Role.SAMPLING | Role.TABLES]
    dev_size: Annotated[PositiveInt | None, Role.SAMPLING | Role.TABLES] = None
    dev_share: Annotated[Share | None, Role.SAMPLING | Role.TABLES]
    holdout: Annotated[Share | None, Role.SAMPLING | Role.TABLES]
    group: Annotated[str | None, Role.SAMPLING | Role.TABLES] = None
    folds: Annotated[Annotated[int, Field(ge=2)] | None, Role.SAMPLING | Role.TABLES] = None
    fold: Annotated[NonNegativeInt | None, Role.SAMPLING | Role.TABLES] = None
    out_of_fold: Annotated[Annotated[int, Field(ge=2)] | None, Role.SAMPLING] = None
    overlap: Annotated[Literal["avoid", "allow"], Role.SAMPLING] = "allow"
    seed: Annotated[Seed, Role.SAMPLING]
    workers: Annotated[NonNegativeInt, Role.PLACEMENT]

    @field_validator("mix", mode="before")
    @classmethod
    def _read_mix(cls, mix: Any) -> Any:
        """Hydra's grammar takes no ~ or accent in a key, so such a mix arrives as text."""
        if not (isinstance(mix, str) and mix.startswith("{") and mix.endswith("}")):
            return mix
        pairs = (pair.rpartition(":") for pair in mix[1:-1].split(","))
        return {folder.strip().strip("'\""): weight.strip() for folder, _, weight in pairs}

    @model_validator(mode="after")
    def _has_one_dev(self) -> Self:
        if self.folds is None and self.fold is None:
            return self
        if self.folds is None:
            raise ValueError("data.fold needs data.folds, the number of folds.")
        if self.fold is None or self.fold >= self.folds:
            raise ValueError(
                f"data.folds={self.folds} needs a data.fold from 0 to {self.folds - 1}. "
                f"To run them all, add -m 'data.fold=range({self.folds})'."
            )
        if self.dev or self.dev_share:
            key = "dev" if self.dev else "dev_share"
            raise ValueError(f"with data.folds, dev is a fold of train. Leave out data.{key}.")
        return self


class DistillSettings(Settings):
    alpha: NonNegativeFloat | None
    beta: NonNegativeFloat | None
    gamma: NonNegativeFloat | None
    temperature: PositiveFloat | None
    sep_layers: NonNegativeInt | Literal["auto", "none"] | None
    positions: Literal["restart", "offset"] | None
    teacher: Annotated[Location | None, Role.MODEL]
    teachers_dir: Annotated[Location | None, Role.PLACEMENT]
    start: Literal["teacher", "pretrained", "upper", "pruned"] | None
    # New runs default to by_task. Stored ones may say null for plain, or auto for match.
    join: Literal["by_task", "auto", "plain", "match", "frozen"] | None = None
    epochs: PositiveInt | PositiveFloat | None = None
    lr: NonNegativeFloat | None = None
    joint_lr_scale: PositiveFloat | None = None
    train_separated: bool | None = None
    keep: PositiveFloat | None = None
    unlabelled: Annotated[Files | None, Role.DATA] = None
    losses: dict[str, dict[str, Any] | None] | None = None
    augment: Annotated[float, Field(gt=0, le=1)] | None = None
    labeller: Annotated[Location | None, Role.MODEL] = None

    @property
    def requested(self) -> bool:
        return any(value is not None for _, value in self)

    @property
    def needs_teacher(self) -> bool:
        return self.alpha != 0 or self.beta != 0 or any((self.losses or {}).values())

    def check_weights(self) -> None:
        """Not a validator, as a search checks the corners of its space, which no trial need hit."""
        if not self.needs_teacher and self.gamma == 0:
            raise UserError("distill.alpha, beta and gamma are all 0, which leaves nothing to learn from.")
        if not self.needs_teacher and (self.unlabelled or self.sep_layers == "auto"):
            key = "unlabelled" if self.unlabelled else "sep_layers=auto"
            raise UserError(f"distill.{key} needs a teacher, and distill.alpha and beta are 0.")
        if self.alpha == 0 and self.temperature is not None:
            raise UserError(
                "distill.temperature softens the term of distill.alpha, which is 0. Leave out one."
            )


class LoraSettings(Settings):
    rank: PositiveInt | None = None
    alpha: PositiveFloat | None = None
    targets: str | Annotated[list[str], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _needs_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.targets):
            raise ValueError("is off without lora.rank, so give one or leave out lora.alpha and lora.targets")
        return self


class LossScaleSettings(Settings):
    initial: PositiveFloat
    growth: Annotated[float, Field(gt=1)]
    growth_interval: PositiveInt
    backoff: Share
    max_overflows: PositiveInt


class OptimSettings(PartSettings):
    name: Literal["adamw", "lamb", "novograd"]
    betas: tuple[Probability, Probability]
    eps: PositiveFloat
    weight_decay: NonNegativeFloat
    clip_norm: NonNegativeFloat | None
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None
    loss_scale: LossScaleSettings


_UpdatesOrShare = Annotated[NonNegativeInt, Field(strict=True)] | Annotated[float, Field(ge=0, le=1)]
# Until a last decay, these schedules' rates do not depend on the run's length. So a resume may change it.
OPEN_SCHEDULES = ("wsd", "constant", "noam")
LENGTH_KEYS = ("max_steps", "epochs", "time_budget", "schedule")


class ScheduleSettings(Settings):
    name: Literal["linear", "polynomial", "cosine", "noam", "constant", "wsd"]
    power: PositiveFloat | None = None
    from_start: bool = False
    floor: NonNegativeFloat = 0
    warmup: _UpdatesOrShare
    decay: _UpdatesOrShare | None = None
    shape: Literal["linear", "cosine", "1-sqrt"] | None = None

    @model_validator(mode="after")
    def _decays_by_name(self) -> Self:
        if self.name != "wsd" and (self.decay is not None or self.shape):
            raise ValueError("has a decay and a shape only with schedule=wsd")
        return self


class LoggerSettings(PartSettings):
    name: str | None = None
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    run_name: str | None = None
    tags: str | list[str] | dict[str, Any] | None = None  # Some of Lightning's loggers take a dict.
    notes: str | None = None
    texts: bool | None = None
    dir: Location | None = None

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if not self.own_part and self.name not in ("wandb", "tensorboard", "csv", "none"):
            raise ValueError("should be wandb, tensorboard, csv or none, or have a _target_")
        return self


class CheckpointSettings(Settings):
    every: PositiveInt | None
    minutes: PositiveFloat | None
    snapshot_every: PositiveInt | None
    keep_every: PositiveInt | None = None


class RunSettings(Settings):
    """What every command that writes a run folder takes. Further keys are the user's own, only recorded."""

    model_config = ConfigDict(extra="allow")

    data: DataSettings
    logger: Annotated[LoggerSettings, Role.REPORTING]
    batch_size: PositiveInt
    precision: PrecisionName
    accelerator: Annotated[Accelerator, Role.PLACEMENT]
    devices: Annotated[PositiveInt | Literal["auto"], Role.PLACEMENT]
    nodes: Annotated[PositiveInt, Role.PLACEMENT]
    progress_bar: Annotated[bool, Role.FOLDER]
    out: Annotated[Location | None, Role.FOLDER]
    overwrite: Annotated[bool, Role.FOLDER]
    trust_code: Annotated[bool, Role.FOLDER] = False
    # Only names: their keys stand in the config.
    experiment: Annotated[str | list[str] | None, Role.READING] = None
    debug: Annotated[str | list[str] | None, Role.READING] = None


# The arguments of Lightning's Trainer that would contradict a key of bertlab's, and what to use.
_DECIDED_BY = {
    **dict.fromkeys(["max_epochs", "min_epochs"], "epochs"),
    **dict.fromkeys(["max_steps", "min_steps", "fast_dev_run", "limit_train_batches"], "max_steps"),
    **dict.fromkeys(["limit_val_batches", "limit_test_batches", "overfit_batches"], "data.limit"),
    **dict.fromkeys(["check_val_every_n_epoch", "val_check_interval"], "validate_every"),
    **dict.fromkeys(["gradient_clip_algorithm", "gradient_clip_val"], "optim.clip_norm"),
    **dict.fromkeys(["devices", "use_distributed_sampler"], "devices"),
    **{key: key for key in ("precision", "logger", "accelerator", "strategy")},
    "accumulate_grad_batches": "batch_size and micro_batch_size",
    "num_nodes": "nodes",
    "max_time": "time_budget",
    "enable_checkpointing": "checkpoints.*",
    "enable_progress_bar": "progress_bar",
    "log_every_n_steps": "log_every",
    "default_root_dir": "out",
}


class TrainSettings(RunSettings):
    task: dict[str, Any]  # The task's own class checks these.
    model: ModelSettings
    distill: DistillSettings
    lora: LoraSettings = Field(default_factory=LoraSettings)
    optim: OptimSettings
    schedule: ScheduleSettings
    checkpoints: Annotated[CheckpointSettings, Role.REPORTING]
    lr: NonNegativeFloat
    epochs: PositiveInt | PositiveFloat | Literal["auto"]
    fit_head: bool = False
    max_steps: PositiveInt | None
    time_budget: Duration | None
    batch_tokens: PositiveInt | None
    seed: Seed
    micro_batch_size: Annotated[PositiveInt | Literal["auto"] | None, Role.PLACEMENT]
    strategy: Annotated[Literal["ddp", "fsdp"], Role.PLACEMENT]
    gradient_checkpointing: Annotated[bool, Role.PLACEMENT]
    compile: Annotated[bool, Role.PLACEMENT]
    flash_attention: Annotated[bool | None, Role.PLACEMENT]
    cuda_graphs: Annotated[bool | None, Role.PLACEMENT] = None
    freeze_layers: NonNegativeInt | None
    select: Literal["auto", "best", "last"]
    validate_every: CountOrShare | None
    patience: PositiveInt | None
    log_every: Annotated[PositiveInt, Role.REPORTING]
    trainer: Annotated[dict[str, Any], Role.PLACEMENT]
    resume: Annotated[Location | None, Role.FOLDER]
    callbacks: dict[str, Any] = {}
    probes: Annotated[list[str] | None, Role.REPORTING] = None
    probing: Annotated[dict[str, Any] | None, Role.REPORTING] = None
    # Each probe's whole config, which `compose/probes.py` makes of those two. It is never stored.
    probe_configs: Annotated[dict[str, dict[str, Any]], Role.FOLDER] = Field({}, exclude=True)

    @property
    def budget_seconds(self) -> float | None:
        return seconds_in(self.time_budget) if self.time_budget else None

    def with_selection(self) -> Self:
        """A fold is only scored. Its last weights are taken, unless a holdout chooses or is needed to."""
        data = self.data
        has_own_dev = (
            data.dev or data.dev_share or data.holdout or data.folds or data.train_size or data.dev_size
        )
        follows_dev = self.select == "best" or self.patience or self.validate_every or self.callbacks
        if has_own_dev or follows_dev or self.time_budget or not self.fit_head:
            data = data.but(out_of_fold=None)
        if data.folds and not data.holdout and data.overlap == "avoid":
            if not (self.select == "best" or self.patience or self.distill.sep_layers == "auto"):
                return self.but(data=data, select="last")
            data = data.but(holdout=_USUAL_HOLDOUT)
        # Made-up queries are so easy that their score peaks long before the student does.
        has_queries = data.train or data.dev or self.task.get("source") or self.distill.unlabelled
        usual = "last" if data.corpus and not has_queries else "best"
        return self.but(data=data, select=usual if self.select == "auto" else self.select)

    def without_recipe(self) -> Self:
        """For a student, which starts from its teacher, and for a benchmark, which times the usual loop."""
        epochs = _USUAL_EPOCHS if self.epochs == "auto" else self.epochs
        data = self.data.but(out_of_fold=None)
        return self.but(fit_head=False, epochs=epochs, model=self.model.settled(), data=data)

    def with_students_schedule(self) -> Self:
        """In a distillation, `lr` and `epochs` are the teacher's wherever the student has its own."""
        lr, epochs = self.distill.lr, self.distill.epochs
        own = self if lr is None else self.but(lr=lr)
        return own if epochs is None else own.but(epochs=epochs, max_steps=None, time_budget=None)

    @field_validator("trainer")
    @classmethod
    def _leaves_the_loop_alone(cls, trainer: dict[str, Any]) -> dict[str, Any]:
        for key in trainer.keys() & _DECIDED_BY.keys():
            raise ValueError(f"bertlab decides trainer.{key} itself. Use {_DECIDED_BY[key]}.")
        return trainer

    @model_validator(mode="after")
    def _adapts_stored_weights(self) -> Self:
        if self.lora.rank and self.model.pretrained is None:
            raise ValueError(
                "lora.rank adapts the weights of a pretrained text encoder, and model.pretrained is null. "
                "Leave out lora.rank to train from random weights."
            )
        return self


class BenchmarkSettings(TrainSettings):
    mode: Literal["train", "eval"]
    steps: PositiveInt
    warmup_steps: NonNegativeInt
    synthetic: bool
    scored_examples: PositiveInt
    profile: Literal["torch", "python"] | None


class EvalSettings(RunSettings):
    checkpoint: Annotated[Location, Role.MODEL]
    checkpoint_labels: list[str] | None
    task: dict[str, Any] | None
    split: str
    micro_batch_size: PositiveInt | None


class FurtherInputs(Settings):
    unlabelled: Annotated[Files | None, Role.DATA]


class CompressSettings(RunSettings):
    checkpoint: Annotated[Location, Role.MODEL]
    task: dict[str, Any] | None
    model: ModelSettings
    distill: FurtherInputs
    keep: Annotated[float, Field(gt=0, le=1)]
    time_budget: Annotated[Duration, Role.PLACEMENT]
    cache: bool | None
    seed: Seed
    resume: Annotated[Location | None, Role.FOLDER]

    @property
    def budget_seconds(self) -> float:
        return seconds_in(self.time_budget)

    @model_validator(mode="after")
    def _suits_a_search(self) -> Self:
        if self.devices != 1 or self.nodes != 1:
            raise ValueError("compress runs in one process. Leave out devices and nodes.")
        if self.data.dev_size or self.model.sizes:
            key = "data.dev_size" if self.data.dev_size else f"model.{min(self.model.sizes)}"
            raise ValueError(f"compress chooses {key} itself. Leave it out.")
        return self


class LoadSettings(Settings):
    """What every command that runs a trained model on new input takes."""

    checkpoint: Location
    batch_size: PositiveInt
    precision: PrecisionName
    accelerator: Accelerator


class InferenceSettings(LoadSettings):
    input: Files


class Hints(Settings):
    """The `model.*` keys that supply what a foreign checkpoint lacks."""

    config: Location | None = None
    tokenizer: Location | None = None
    num_attention_heads: PositiveInt | None = None
