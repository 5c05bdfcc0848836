"""Foreign BERT and ERNIE weights, and their config, as a transformers model that computes the same."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from bertlab.config.schema import Probability, Settings, validate
from bertlab.errors import UserError
from bertlab.interop.convert.naming import DECODER, DECODER_BIAS, POSITIONS, TASKS, TYPES, WORD_BIAS, WORDS
from bertlab.interop.convert.sources import Weights
from bertlab.interop.convert.verify import empty_model, named, stored_shapes, verify_tensors

log = logging.getLogger(__name__)

PADDLE_EPSILON = 1e-5  # Its layer norm's default, which ERNIE's code uses whatever the config says.
_POOLED_HEADS = ("ForPreTraining", "ForSequenceClassification", "ForMultipleChoice")
_ENCODER = ("embeddings.", "encoder.", "pooler.")
# For each size, a tensor and the axis that has it.
_SIZE_AXES = {
    "vocab_size": (WORDS, 0),
    "hidden_size": (WORDS, 1),
    "max_position_embeddings": (POSITIONS, 0),
    "type_vocab_size": (TYPES, 0),
    "intermediate_size": ("encoder.layer.0.intermediate.dense.weight", 0),
}


class _BertSettings(Settings):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt
    max_position_embeddings: PositiveInt
    type_vocab_size: PositiveInt
    hidden_act: str = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_dropout_prob: Probability = 0.1
    attention_probs_dropout_prob: Probability = 0.1
    initializer_range: PositiveFloat = 0.02


def to_bert(
    path: Path, weights: Weights, foreign_config: Mapping[str, Any], tokenizer: Any
) -> tuple[Any, dict[str, Tensor]]:
    """The transformers config and the tensors to save."""
    import transformers

    tensors, is_paddle = weights.tensors, weights.framework == "Paddle"
    values = _read_settings(path, weights, foreign_config).model_dump() | {
        "pad_token_id": tokenizer.pad_token_id
    }
    token_count, rows = max(tokenizer.get_vocab().values()) + 1, len(tensors[WORDS])
    _check_vocabulary(path, token_count, rows)
    if is_paddle:
        values |= _adapt_ernie(path, weights, foreign_config)
    elif rows == -(-token_count // 8) * 8:  # NVIDIA pads the vocabulary for its tensor cores.
        values["vocab_size"] = token_count
        for name in tensors.keys() & {WORDS, DECODER, WORD_BIAS, DECODER_BIAS}:
            if tensors[name].shape[:1] == (rows,):
                tensors[name] = tensors[name][:token_count]
    if weights.framework == "NVIDIA" and values["hidden_act"] == "gelu":
        values["hidden_act"] = "gelu_pytorch_tanh"

    head = _choose_head(tensors, foreign_config)
    values |= _tie_decoder(tensors) | _labels(tensors, foreign_config)
    family = "Ernie" if is_paddle else "Bert"
    config = getattr(transformers, f"{family}Config")(
        **values, architectures=[family + head], dtype="float32"
    )
    prefix = f"{family.lower()}."
    shapes = _expected_shapes(config, prefix, has_pooler=head in _POOLED_HEADS or _has(tensors, "pooler"))
    verify_tensors(path, tensors, shapes, weights.unknown, weights.original_name)
    prefix = "" if head == "Model" else prefix
    return config, {prefix + name if name.startswith(_ENCODER) else name: t for name, t in tensors.items()}


def _read_settings(path: Path, weights: Weights, foreign_config: Mapping[str, Any]) -> _BertSettings:
    """What the config states, and otherwise what the shapes show."""
    from transformers.activations import ACT2CLS

    if (kind := foreign_config.get("model_type")) not in (
        None,
        "bert",
        "ernie",
    ):  # RoBERTa's tensors look the same.
        raise UserError(
            f"The config of {path} is that of a {kind!s:.40} model. Only BERT and ERNIE are converted."
        )
    tensors = weights.tensors
    needed = {name for name, _ in _SIZE_AXES.values()}
    if absent := [name for name in needed if name not in tensors or tensors[name].ndim != 2]:
        raise UserError(
            f"{path} is not a whole BERT or ERNIE model. These are missing or not matrices: "
            f"{named([weights.original_name(name) for name in absent])}."
        )
    layers = {found[1] for name in tensors if (found := re.match(r"encoder\.layer\.(\d+)\.", name))}
    values: dict[str, Any] = {key: tensors[name].shape[axis] for key, (name, axis) in _SIZE_AXES.items()}
    values["num_hidden_layers"] = len(layers)
    foreign_config = {
        **foreign_config,
        "type_vocab_size": foreign_config.get("sent_type_vocab_size")
        or foreign_config.get("type_vocab_size"),
    }
    values |= {
        key: foreign_config[key] for key in _BertSettings.model_fields if foreign_config.get(key) is not None
    }
    if weights.framework == "Paddle":
        if "hidden_act" not in values:  # ERNIE 1.0 has ReLU, and later ones GELU.
            raise UserError(
                f"{path} needs its ernie_config.json or model_config.json, with hidden_act. Put it beside "
                "the weights, or give model.config=FILE."
            )
        values["layer_norm_eps"] = PADDLE_EPSILON
    if "num_attention_heads" not in values:
        raise UserError(
            f"{path} has no bert_config.json beside it, and its shapes do not show the number of attention "
            "heads. Put that there, or give model.num_attention_heads=N: 12 in BERT base, and 16 in large."
        )

    where = f"The config of {path}: "
    settings = validate(_BertSettings, values, prefix=where)
    sizes = settings.model_dump()
    if sizes["hidden_act"] not in ACT2CLS:
        raise UserError(
            f"{where}hidden_act={sizes['hidden_act']} is not an activation that transformers has."
        )
    if sizes["hidden_size"] % sizes["num_attention_heads"]:
        raise UserError(f"{where}hidden_size is not a multiple of num_attention_heads.")
    # Even an empty model of an absurd size takes too long to build, or overflows.
    if sizes["num_hidden_layers"] > len(layers) + 50 or max(sizes[key] for key in _SIZE_AXES) > 10**8:
        raise UserError(f"{where}its sizes are far beyond those of the weights.")
    return settings


def _check_vocabulary(path: Path, token_count: int, rows: int) -> None:
    if token_count > rows:
        raise UserError(
            f"The vocabulary has {token_count:,} tokens, and {path} only {rows:,} embeddings. "
            "Give the model.tokenizer that it was trained with."
        )
    if token_count < 0.98 * rows - 8:
        log.warning(
            "The vocabulary has only %d tokens for %d embeddings. Is it the model's?", token_count, rows
        )


def _adapt_ernie(path: Path, weights: Weights, foreign_config: Mapping[str, Any]) -> dict[str, Any]:
    tensors = weights.tensors
    # ERNIE's second output means "is the next sentence", and transformers' first.
    for name in tensors.keys() & {"cls.seq_relationship.weight", "cls.seq_relationship.bias"}:
        tensors[name] = torch.atleast_1d(tensors[name]).flip(0)
    if not foreign_config.get("use_task_id"):
        if tensors.pop(TASKS, None) is not None:
            weights.left_out.append(weights.original_name(TASKS))
        return {}
    if foreign_config.get("task_id"):
        raise UserError(
            f"The config of {path} has task_id={foreign_config['task_id']}; transformers reads only task 0."
        )
    has_table = TASKS in tensors and tensors[TASKS].ndim == 2
    return {"use_task_id": True, "task_type_vocab_size": len(tensors[TASKS]) if has_table else 1}


def _choose_head(tensors: dict[str, Tensor], foreign_config: Mapping[str, Any]) -> str:
    """The end of the transformers class's name."""
    declared = str(foreign_config.get("architectures") or foreign_config.get("init_class"))
    if (
        _has(tensors, "classifier") and "ForQuestionAnswering" in declared
    ):  # PaddleNLP has one name for every head.
        for name in tensors.keys() & {"classifier.weight", "classifier.bias"}:
            tensors[name.replace("classifier", "qa_outputs")] = tensors.pop(name)
    if _has(tensors, "qa_outputs"):
        return "ForQuestionAnswering"
    if _has(tensors, "classifier"):
        others = ("ForMultipleChoice", "ForTokenClassification")
        return next((head for head in others if head in declared), "ForSequenceClassification")
    if _has(tensors, "cls.seq_relationship"):
        return "ForPreTraining" if _has(tensors, "cls.predictions") else "ForNextSentencePrediction"
    return "ForMaskedLM" if _has(tensors, "cls.predictions") else "Model"


def _tie_decoder(tensors: dict[str, Tensor]) -> dict[str, Any]:
    if DECODER_BIAS in tensors:  # Where both are stored, this is the one that the logits use.
        tensors[WORD_BIAS] = tensors.pop(DECODER_BIAS)
    if DECODER not in tensors or torch.equal(tensors[DECODER], tensors[WORDS]):
        tensors.pop(DECODER, None)
        return {"tie_word_embeddings": True}
    if WORD_BIAS in tensors:
        tensors[DECODER_BIAS] = tensors[WORD_BIAS]
    return {"tie_word_embeddings": False}


def _labels(tensors: Mapping[str, Tensor], foreign_config: Mapping[str, Any]) -> dict[str, Any]:
    weight, names = tensors.get("classifier.weight"), foreign_config.get("id2label")
    if weight is None or weight.ndim != 2:
        return {}
    given = {str(index): str(name) for index, name in names.items()} if isinstance(names, Mapping) else {}
    labels = {index: given.get(str(index), f"LABEL_{index}") for index in range(len(weight))}
    return {"id2label": labels, "label2id": {name: index for index, name in labels.items()}}


def _expected_shapes(config: Any, prefix: str, *, has_pooler: bool) -> dict[str, tuple[int, ...]]:
    """Not every class has a pooler, and not every checkpoint; embeddings use one wherever it is."""
    shapes = {name.removeprefix(prefix): shape for name, shape in stored_shapes(empty_model(config)).items()}
    pooler = {"pooler.dense.weight": (config.hidden_size,) * 2, "pooler.dense.bias": (config.hidden_size,)}
    return shapes | pooler if has_pooler else {name: shapes[name] for name in shapes.keys() - pooler.keys()}


def _has(tensors: Mapping[str, Tensor], module: str) -> bool:
    return any(name.startswith(f"{module}.") for name in tensors)
