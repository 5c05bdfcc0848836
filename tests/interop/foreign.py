"""Checkpoints as Paddle and NVIDIA's BERT write them, made from a transformers model without bertlab."""

import json
import pickle
import re
import struct

import torch
import transformers

from bertlab.cli import main
from tests.tiny import config_and_tokenizer

# transformers, Paddle fluid, PaddleNLP, ERNIE's dynamic-graph models.
_MODULES = """
bert.embeddings.word_embeddings word_embedding ernie.embeddings.word_embeddings word_emb
bert.embeddings.position_embeddings pos_embedding ernie.embeddings.position_embeddings pos_emb
bert.embeddings.token_type_embeddings sent_embedding ernie.embeddings.token_type_embeddings sent_emb
bert.embeddings.LayerNorm pre_encoder_layer_norm ernie.embeddings.layer_norm ln
attention.self.query multi_head_att_query_fc self_attn.q_proj attn.q
attention.self.key multi_head_att_key_fc self_attn.k_proj attn.k
attention.self.value multi_head_att_value_fc self_attn.v_proj attn.v
attention.output.dense multi_head_att_output_fc self_attn.out_proj attn.o
attention.output.LayerNorm post_att_layer_norm norm1 ln1
intermediate.dense ffn_fc_0 linear1 ffn.i
output.dense ffn_fc_1 linear2 ffn.o
output.LayerNorm post_ffn_layer_norm norm2 ln2
bert.pooler.dense pooled_fc ernie.pooler.dense pooler
cls.predictions.transform.dense mask_lm_trans_fc cls.predictions.transform mlm
cls.predictions.transform.LayerNorm mask_lm_trans_layer_norm cls.predictions.layer_norm mlm_ln
cls.seq_relationship next_sent_fc cls.seq_relationship pooler_heads.0.nsp
classifier classifier classifier classifier
qa_outputs classifier classifier classifier
"""
SCHEMES = ["fluid", "paddlenlp", "dynamic"]
_LAYER = ["encoder_layer_{}_", "ernie.encoder.layers.{}.", "encoder_stack.block.{}."]
_WORD_BIAS = ["mask_lm_out_fc.b_0", "cls.predictions.decoder_bias", "mlm_bias"]


def original(model_class=transformers.BertForPreTraining, **changes):
    """A random BERT and its vocabulary. No two tensors are alike, so a mix-up changes the outputs."""
    config, tokenizer = config_and_tokenizer("bert", **changes)
    torch.manual_seed(0)
    model = model_class(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model, sorted(tokenizer.get_vocab(), key=tokenizer.get_vocab().get)


def ernie(model_class=transformers.BertForPreTraining, **changes):
    return original(model_class, hidden_act="relu", layer_norm_eps=1e-5, **changes)


def paddle_arrays(model, scheme):
    column = SCHEMES.index(scheme)
    names = {row.split()[0]: row.split()[column + 1] for row in _MODULES.strip().splitlines()}
    arrays = {}
    for path, module in model.named_modules():
        layer, rest = re.fullmatch(r"(?:bert\.encoder\.layer\.(\d+)\.)?(.*)", path).groups()
        if rest not in names:
            continue
        name = (_LAYER[column].format(layer) if layer else "") + names[rest]
        fluid_endings = {"Linear": [".w_0", ".b_0"], "LayerNorm": ["_scale", "_bias"], "Embedding": [""]}
        endings = fluid_endings[type(module).__name__] if scheme == "fluid" else [".weight", ".bias"]
        for ending, tensor in zip(endings, module.parameters(), strict=False):
            array = tensor.numpy()[::-1] if rest == "cls.seq_relationship" else tensor.numpy()
            arrays[name + ending] = (array.T if isinstance(module, torch.nn.Linear) else array).copy()
    if hasattr(model, "cls"):
        arrays[_WORD_BIAS[column]] = model.cls.predictions.decoder.bias.numpy()
    return arrays


def fluid_bytes(array, shape=None):
    description = bytes([8, {"int64": 3, "float16": 4, "float32": 5}[array.dtype.name]])
    for size in shape or array.shape:
        description += b"\x10"
        while size > 127:
            description, size = description + bytes([size % 128 + 128]), size // 128
        description += bytes([size])
    return struct.pack("<IQIi", 0, 0, 0, len(description)) + description + array.tobytes()


def write_paddle(folder, scheme, arrays, words, protocol=4, **config):
    folder.mkdir()
    if scheme == "fluid":
        (folder / "params").mkdir()
        for name, array in arrays.items():
            (folder / "params" / name).write_bytes(fluid_bytes(array))
    else:
        entries = arrays | {"StructuredToParameterName@@": dict.fromkeys(arrays, "linear_0.w_0")}
        (folder / "model_state.pdparams").write_bytes(pickle.dumps(entries, protocol))
    settings = {"hidden_act": "relu", "num_attention_heads": 4, "hidden_size": 32, "num_hidden_layers": 3}
    if scheme == "paddlenlp":
        (folder / "model_config.json").write_text(json.dumps({"init_args": [settings], **config}))
    else:
        (folder / "ernie_config.json").write_text(json.dumps(settings | config))
    lines = [f"{word}\t{number}\n" for number, word in enumerate(words)]
    (folder / "vocab.txt").write_text("".join(reversed(lines)), encoding="utf-8")  # The ids count, not lines.
    return folder


def nvidia_state(model):
    state = {}
    for name, tensor in model.state_dict().items():
        if len(tensor) == model.config.vocab_size:
            tensor = torch.cat([tensor, torch.ones(-len(tensor) % 8, *tensor.shape[1:])])
        name = re.sub(r"(intermediate|pooler|transform)\.dense", r"\1.dense_act", name)
        name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        state[name] = tensor
    state.pop("cls.predictions.decoder.bias", None)
    return state


def write_nvidia(folder, state, words, **options):
    folder.mkdir()
    torch.save({"model": state, "optimizer": {"state": {}}, "epoch": 1}, folder / "ckpt_8601.pt", **options)
    config = {"hidden_act": "gelu", "num_attention_heads": 4, "vocab_size": len(words)}
    (folder / "bert_config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(words) + "\n", encoding="utf-8")
    return folder / "ckpt_8601.pt"


def convert(source, *overrides, out="converted"):
    """The result as transformers loads it, with no weight missing or left over."""
    assert main(["convert", f"input={source}", f"out={out}", *overrides]) == 0
    architecture = transformers.AutoConfig.from_pretrained(out).architectures[0]
    model, report = getattr(transformers, architecture).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(out)
