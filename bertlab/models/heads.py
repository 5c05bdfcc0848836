"""The head that a task needs, and how a stored one is matched to it."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bertlab.errors import UserError
from bertlab.models.io.stored import HEAD_CLASSES, StoredModel
from bertlab.models.kinds import OWN_HEAD, POOLING, HeadKind, Pooling

if TYPE_CHECKING:
    from torch import nn

MULTI_LABEL = "multi_label_classification"  # transformers' problem type.
_ALL_CLASSES = {**HEAD_CLASSES, "masked": "ForMaskedLM", "masked_pairs": "ForPreTraining", "embedding": ""}
# Other architectures have a "ForPreTraining" too, but with another objective.
_WITH_NEXT_SENTENCE = ("bert", "ernie", "megatron-bert")


@dataclass(frozen=True)
class Head:
    """The head that a task needs."""

    kind: HeadKind
    task: str
    labels: Sequence[str] = ()  # Empty for a head that gives scores or spans.
    find_label: Callable[[str], str | None] = lambda name: name  # The task's name for a model's label.
    # From the model's config to a module in place of transformers' head: [rows, hidden] to [rows, outputs].
    # Its rows are the first token of each input or, for the kinds "span" and "tokens", all tokens.
    module: Callable[[Any], nn.Module] | None = None
    multi_label: bool = False  # Whether each output is a yes or no of its own.
    pooling: Pooling | None = None  # For an embedding. None: the stored model's own, or else the mean.
    shared_by: str | None = None  # A family whose tasks all mean the same by this head, whatever their data.

    def other_task_of(self, stored: StoredModel) -> str | None:
        """The task that a model was tuned on, if its outputs meant something else there."""
        if stored.recipe is None or self.kind != "sequence":
            return None
        task = stored.recipe.task
        return None if task["name"] == self.task or task["_target_"] == self.shared_by else task["name"]

    @property
    def has_named_outputs(self) -> bool:
        return self.kind in ("sequence", "tokens")

    def order_in(self, stored_labels: Sequence[str]) -> list[int] | None:
        """For each of the task's labels, the stored output of that name; None unless they pair off."""
        # transformers calls unnamed outputs LABEL_0, LABEL_1: a match only for classes that are numbers.
        for names in (stored_labels, [name.removeprefix("LABEL_") for name in stored_labels]):
            found = [self.find_label(name) for name in names]
            if found == list(self.labels):  # Also where a model from elsewhere has a name twice.
                return list(range(len(found)))
            if sorted(found, key=str) == sorted(self.labels):
                outputs = {name: output for output, name in enumerate(found)}
                return [outputs[label] for label in self.labels]
        return None

    def output_order(self, stored: StoredModel, labels: Sequence[str] | None = None) -> list[int] | None:
        """As `order_in`, for a model that must fit. `labels` names its outputs in place of its own names."""
        if not self.has_named_outputs:
            return None
        if self.kind == "sequence" and stored.config.problem_type == MULTI_LABEL and not self.multi_label:
            raise UserError(f"{stored.location} gives an input several labels. Use task=multilabel.")
        names = labels or stored.labels
        order = self.order_in(names)
        if (len(self.labels) or 1) != len(stored.labels) or (self.labels and order is None):
            wanted = f"the labels {', '.join(self.labels)}" if self.labels else "one score"
            raise UserError(
                f"{stored.location} has the labels {', '.join(names)}, and task={self.task} needs {wanted}. "
                "If these are the same classes under other names, name them in order in id2label in its "
                "config.json or, to evaluate it, with checkpoint_labels=[...]."
            )
        return order


def for_head(config: Any, head: Head, stored: StoredModel | None = None) -> Any:
    from bertlab.models.io.sentence_transformers import sentence_recipe

    config = deepcopy(config)
    vars(config).pop(POOLING, None)
    if head.kind == "embedding":
        own = None if head.pooling or stored is None else sentence_recipe(stored)
        setattr(config, POOLING, head.pooling or (own.pooling if own else "mean"))
    vars(config).pop(OWN_HEAD, None)
    if head.module is not None:
        setattr(config, OWN_HEAD, True)
    if head.kind not in HEAD_CLASSES:
        return config
    scores = ["start", "end"] if head.kind == "span" else ["score"]
    config.id2label = dict(enumerate(head.labels or scores))
    config.label2id = {name: index for index, name in config.id2label.items()}
    if head.multi_label:
        config.problem_type = MULTI_LABEL
    elif head.kind == "sequence":
        config.problem_type = "single_label_classification" if head.labels else "regression"
    return config


def has_head(config: Any, kind: HeadKind) -> bool:
    if kind == "masked_pairs":
        return config.model_type in _WITH_NEXT_SENTENCE
    return type(config) in _auto_class(kind)._model_mapping


def model_class(config: Any, head: Head) -> Any:
    if not has_head(config, head.kind):
        raise UserError(f"transformers has no {head.kind} head for {config.model_type} models.")
    return _auto_class(head.kind)._model_mapping[type(config)]


def _auto_class(kind: HeadKind) -> Any:
    import transformers

    return getattr(transformers, f"AutoModel{_ALL_CLASSES[kind]}")


def why_head_differs(stored: StoredModel, head: Head) -> str | None:
    if stored.head is None:
        return f"it belongs to {' and '.join(stored.config.architectures or ['an unnamed architecture'])}"
    if bool(getattr(stored.config, OWN_HEAD, None)) != (head.module is not None):
        return "one of the two tasks has a head of its own"
    if head.module is not None and head.labels and stored.labels != list(head.labels):
        return f"its labels are {', '.join(stored.labels)}"
    if stored.head != head.kind:
        return f"it is a {stored.head} head"
    if task := head.other_task_of(stored):
        return f"it was tuned on another task, {task}"
    if head.has_named_outputs:
        fits = head.order_in(stored.labels) is not None if head.labels else len(stored.labels) == 1
        if not fits:
            return f"its labels are {', '.join(stored.labels)}"
    return None


def attach_own_head(model: Any, head: Head, stored: StoredModel | None) -> None:
    """In place of transformers' head and pooler; with the weights of `stored`, if given."""
    assert head.module is not None
    for name in [name for name, child in model.named_children() if child is not model.base_model]:
        delattr(model, name)
    model.base_model.pooler = None
    module = head.module(model.config).train(model.training)
    try:
        if stored is not None:
            module.load_state_dict(stored.module_weights(OWN_HEAD))
    except RuntimeError as error:
        raise UserError(f"The stored head does not fit that of task={head.task}: {error}") from error
    model.base_model.add_module(OWN_HEAD, module)


def drop_idle_pooler(model: Any) -> None:
    """An embedding model never runs it."""
    if getattr(model.config, POOLING, None) and model is model.base_model and hasattr(model, "pooler"):
        model.pooler = None


def reset_head(model: Any) -> None:
    from torch import nn

    for module in _head_modules(model):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=getattr(model.config, "initializer_range", 0.02))
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif isinstance(module, nn.LayerNorm):
            module.reset_parameters()


def reorder_outputs(model: Any, order: list[int] | None) -> None:
    if order:
        for parameter in output_layer(model).parameters():
            parameter.detach().copy_(parameter.detach()[order])


def has_stored_outputs(model: Any, new_weights: Container[str]) -> bool:
    """Weights load by name and shape, so a tagger's `classifier` lands in a classifier of texts."""
    last = output_layer(model)
    return any(
        module is last and f"{name}.weight" not in new_weights for name, module in model.named_modules()
    )


def output_layer(model: Any) -> nn.Linear:
    from torch import nn

    *_, last = (module for module in _head_modules(model) if isinstance(module, nn.Linear))
    return last


def _head_modules(model: Any) -> list[nn.Module]:
    return [
        module for child in model.children() if child is not model.base_model for module in child.modules()
    ]
