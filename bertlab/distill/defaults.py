"""What the `distill` keys resolve to for a task and a starting model, before any teacher is loaded."""

from bertlab.config.settings import CompressSettings, DataSettings, DistillSettings, TrainSettings
from bertlab.data.tokenizer import InputEncoder
from bertlab.distill.loss import LossWeights
from bertlab.errors import UserError
from bertlab.models.decomposed.layout import Decomposition
from bertlab.models.io.initialise import StartingPoint
from bertlab.models.kinds import PER_TOKEN
from bertlab.tasks.base import TextTask
from bertlab.tasks.ranking.task import Rank
from bertlab.tasks.setup import decomposition_for

_PAPER_WEIGHTS = LossWeights(alpha=1.1, beta=0.5, gamma=0.7, temperature=2.0)  # DeFormer's, for SQuAD.
# With join=match, the joint layers have a new job to learn, and the teacher's states show them how. With
# join=frozen they add nothing to its logits, which are worked out once.
_BETAS: dict[str | None, float] = {"match": 4.0, "frozen": 0.0}
_JOINT_LR_SCALE = 5.0  # At that rate, the separated layers would learn the labels by heart.
_DEFAULT_POSITIONS = "offset"
_USUAL_START = 16  # Of a pair's second text. Layers that stay as the teacher's work best with it there.
_MADE_UP_QUERIES = 2000


def resolve(
    settings: TrainSettings, task: TextTask, start: StartingPoint, encoder: InputEncoder
) -> tuple[DistillSettings, LossWeights, Decomposition | None]:
    given, earlier = settings.distill, start.decomposition
    if earlier is not None:  # Training goes on from its weights and layout.
        given = given.but(
            sep_layers=earlier.sep_layers if given.sep_layers in (None, "none") else given.sep_layers,
            positions=given.positions or ("offset" if earlier.second_position else "restart"),
            join=earlier.join if given.join in (None, "auto", "by_task") else given.join,
            start=given.start or "pretrained",
        )
        if earlier.join == given.join == "frozen" and given.teacher and given.train_separated is None:
            given = given.but(train_separated=False)
    resolved = _with_layout(given, task, start.config.num_hidden_layers)
    chosen = given.model_dump(include=set(LossWeights._fields), exclude_none=True)
    beta = _BETAS.get(resolved.join, _PAPER_WEIGHTS.beta)
    if given.alpha == 0:  # Then the states are all that the teacher could give.
        beta = beta or _PAPER_WEIGHTS.beta
    weights = _PAPER_WEIGHTS._replace(**{"beta": beta} | chosen)
    resolved, needs_teacher = resolved.but(**weights._asdict()), given.needs_teacher
    if not (weights.alpha and task.has_classes):
        resolved = resolved.but(temperature=given.temperature)
        if given.temperature is not None and not settings.resume:
            raise UserError(f"distill.temperature softens classes, and task={task.name} has none.")
    if earlier is not None and needs_teacher and not given.teacher:
        raise UserError(
            f"{settings.model.pretrained} is decomposed, so no teacher can be trained from it. Give "
            "distill.teacher=RUN, or distill=labels_only."
        )
    if given.keep is not None:
        raise UserError("distill.keep is the share that distill.sep_layers=auto looks for. Add that.")
    if resolved.join in ("match", "frozen") and needs_teacher:
        resolved = resolved.but(joint_lr_scale=given.joint_lr_scale or _JOINT_LR_SCALE)
    layout = None
    if resolved.positions:
        layout = decomposition_for(task, encoder, int(resolved.sep_layers or 0), resolved.positions)
        layout = layout.but(join=resolved.join)
        if resolved.join == "frozen":
            usual = (earlier and earlier.second_position) or _USUAL_START
            layout = layout.but(second_position=min(layout.second_position, usual))
    return resolved, weights, layout


def with_queries(settings: TrainSettings | CompressSettings, task: TextTask) -> DataSettings:
    """A corpus that comes without any queries gets made-up ones."""
    data = settings.data
    has_inputs = data.train or task.source or settings.distill.unlabelled or data.made_up
    return data.but(made_up=_MADE_UP_QUERIES) if data.corpus and not has_inputs else data


def _with_layout(given: DistillSettings, task: TextTask, depth: int) -> DistillSettings:
    """With `sep_layers` decided, and `positions` and `join` too if any layer is separated."""
    usual = 3 * depth // 4 if task.has_pairs and given.sep_layers != "none" else 0
    sep_layers = given.sep_layers if isinstance(given.sep_layers, int) else usual
    if not sep_layers:
        if given.positions:
            raise UserError("distill.positions numbers separated texts, and distill.sep_layers is 0.")
        if given.join in ("match", "frozen") or given.joint_lr_scale or given.train_separated is not None:
            raise UserError(
                "distill.join, joint_lr_scale and train_separated are for separated texts, and "
                "distill.sep_layers is 0."
            )
        return given.but(sep_layers=0, join=None)
    if not task.has_pairs:
        raise UserError(f"task={task.name} has one text, so nothing to separate. Use distill.sep_layers=0.")
    if sep_layers >= depth:
        raise UserError(
            f"distill.sep_layers={sep_layers}, but the two texts must meet in one of the model's "
            f"{depth} layers."
        )
    defaults = {None: "plain", "auto": "match", "by_task": "frozen" if isinstance(task, Rank) else "match"}
    join = defaults.get(given.join, given.join)
    if join == "frozen" and task.head_kind in PER_TOKEN:
        raise UserError(
            f"task={task.name} finds its answer among the passage's tokens, and distill.join=frozen never "
            "updates those. Use distill.join=match."
        )
    return given.but(sep_layers=sep_layers, positions=given.positions or _DEFAULT_POSITIONS, join=join)


def without_states(settings: TrainSettings, translates: bool) -> TrainSettings:
    """States can be compared only token for token, and an export gives none."""
    given = settings.distill
    if not (translates or given.labeller):
        return settings
    if given.beta or any((given.losses or {}).values()) or given.alpha == 0:
        cause = "The teacher has another vocabulary" if translates else "distill.labeller is an export"
        raise UserError(
            f"{cause}, so only its logits can teach. Leave out distill.beta and distill.losses, and keep "
            "distill.alpha above 0."
        )
    return settings.but(distill=given.but(beta=0.0))


def in_layout_of(start: StartingPoint, task: TextTask, *, is_new: bool) -> TextTask:
    """A decomposed model that goes on with the same kind of task keeps the layout that it has learnt."""
    stored = start.stored
    if not (stored and stored.recipe and stored.decomposition and stored.head == task.head_kind):
        return task
    kept = {key: stored.recipe.task[key] for key in ("cached", "query_length")}
    for key, value in kept.items():
        if is_new and getattr(task, key) not in (value, type(task).model_fields[key].default):
            raise UserError(
                f"The decomposed model has learnt its layout, so task.{key}={getattr(task, key)} cannot "
                f"apply. Give task.{key}={value}."
            )
    return task.but(max_length=stored.recipe.max_length, **kept)
