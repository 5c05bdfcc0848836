"""What other frameworks call BERT's tensors. Here the encoder's names have no `bert.` or `ernie.` prefix."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

WORDS = "embeddings.word_embeddings.weight"
POSITIONS = "embeddings.position_embeddings.weight"
TYPES = "embeddings.token_type_embeddings.weight"
TASKS = "embeddings.task_type_embeddings.weight"
DECODER, DECODER_BIAS = "cls.predictions.decoder.weight", "cls.predictions.decoder.bias"
WORD_BIAS = "cls.predictions.bias"

# transformers, Paddle fluid, PaddleNLP, ERNIE's dynamic-graph models.
_TENSORS = [
    (WORDS, "word_embedding", WORDS, "word_emb.weight"),
    (POSITIONS, "pos_embedding", POSITIONS, "pos_emb.weight"),
    (TYPES, "sent_embedding", TYPES, "sent_emb.weight"),
    (TASKS, "task_embedding", TASKS, "task_emb.weight"),
    (WORD_BIAS, "mask_lm_out_fc.b_0", "cls.predictions.decoder_bias", "mlm_bias"),
]
_NORMS = [
    ("embeddings.LayerNorm", "pre_encoder_layer_norm", "embeddings.layer_norm", "ln"),
    ("~attention.output.LayerNorm", "~post_att_layer_norm", "~norm1", "~ln1"),
    ("~output.LayerNorm", "~post_ffn_layer_norm", "~norm2", "~ln2"),
    (
        "cls.predictions.transform.LayerNorm",
        "mask_lm_trans_layer_norm",
        "cls.predictions.layer_norm",
        "mlm_ln",
    ),
]
_LINEARS = [
    ("~attention.self.query", "~multi_head_att_query_fc", "~self_attn.q_proj", "~attn.q"),
    ("~attention.self.key", "~multi_head_att_key_fc", "~self_attn.k_proj", "~attn.k"),
    ("~attention.self.value", "~multi_head_att_value_fc", "~self_attn.v_proj", "~attn.v"),
    ("~attention.output.dense", "~multi_head_att_output_fc", "~self_attn.out_proj", "~attn.o"),
    ("~intermediate.dense", "~ffn_fc_0", "~linear1", "~ffn.i"),
    ("~output.dense", "~ffn_fc_1", "~linear2", "~ffn.o"),
    ("pooler.dense", "pooled_fc", "pooler.dense", "pooler"),
    ("cls.predictions.transform.dense", "mask_lm_trans_fc", "cls.predictions.transform", "mlm"),
    ("cls.seq_relationship", "next_sent_fc", "cls.seq_relationship", "pooler_heads.0.nsp"),
    ("classifier", "classifier", "classifier", "classifier"),
]
# The optimizer's and the schedule's variables, fp16 master copies, and buffers that are constants.
_NO_WEIGHT = re.compile(
    r"@.*|.*_(moment\d?|beta\d_pow_acc|velocity)_\d+|.*\.master|(.*\.)?tmp_\d+|.*embeddings\.\w+_ids"
    r"|(scheduled_)?learning_rate(_\d+)?|(loss_scaling|num_(good|bad)_steps)(_\d+)?"
)


class Target(NamedTuple):
    """What a tensor becomes in transformers."""

    name: str
    transposed: bool = False  # Paddle's linear weights are [in, out].


@dataclass(frozen=True)
class PaddleNames:
    """One of Paddle's naming schemes. In the table, `~` stands for the start of a name within a layer."""

    layer: str  # What `~` is, around the layer's number.
    table: Mapping[str, Target]

    def target(self, name: str) -> Target | None:
        name = name.removeprefix("ernie.")
        layer = re.match(re.escape(self.layer).replace("N", r"(\d{1,4})"), name)
        if layer is None:
            return None if name.startswith("~") else self.table.get(name)
        found = self.table.get(f"~{name[layer.end() :]}")
        return found and found._replace(name=f"encoder.layer.{layer[1]}.{found.name[1:]}")

    def original(self, name: str) -> str:
        """The checkpoint's name for a tensor, to tell the user what is missing."""
        layer = re.match(r"encoder\.layer\.(\d+)\.", name)
        key = f"~{name[layer.end() :]}" if layer else name
        own = next((own for own, target in self.table.items() if target.name == key), name)
        return own.replace("~", self.layer.replace("N", layer[1])) if layer else own


def _paddle_table(column: int, linear: tuple[str, str], norm: tuple[str, str]) -> dict[str, Target]:
    table = {row[column]: Target(row[0]) for row in _TENSORS}
    for rows, (weight, bias) in ((_LINEARS, linear), (_NORMS, norm)):
        for row in rows:
            table[row[column] + weight] = Target(f"{row[0]}.weight", transposed=rows is _LINEARS)
            table[row[column] + bias] = Target(f"{row[0]}.bias")
    return table


_WEIGHT_AND_BIAS = (".weight", ".bias")
_FLUID = PaddleNames(
    "encoder_layer_N_",
    _paddle_table(1, (".w_0", ".b_0"), ("_scale", "_bias"))
    | {"mask_lm_out_fc.w_0": Target(DECODER, transposed=True)}
    | {"cls_out_w": Target("classifier.weight", transposed=True), "cls_out_b": Target("classifier.bias")},
)
_PADDLENLP = PaddleNames(
    "encoder.layers.N.",
    _paddle_table(2, _WEIGHT_AND_BIAS, _WEIGHT_AND_BIAS)
    | {"cls.predictions.decoder_weight": Target(DECODER)},
)
_DYNAMIC_GRAPH = PaddleNames("encoder_stack.block.N.", _paddle_table(3, _WEIGHT_AND_BIAS, _WEIGHT_AND_BIAS))
PADDLE_SCHEMES = (_FLUID, _PADDLENLP, _DYNAMIC_GRAPH)


def pytorch_target(name: str) -> Target:
    """NVIDIA's and the early PyTorch ports' names differ from transformers' only in these details."""
    name = name.removeprefix("module.").removeprefix("bert.").replace(".dense_act.", ".dense.")
    return Target(re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)))


def is_weight(name: str) -> bool:
    return not _NO_WEIGHT.fullmatch(name[:300])
