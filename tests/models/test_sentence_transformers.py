"""Folders that sentence-transformers wrote, against that library's own vectors."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules as st
from tokenizers import Tokenizer

import bertlab
from bertlab.cli import main
from tests import tiny
from tests.running import refusal, run
from tests.serving.conftest import serving

TEXTS = ["a Red CAT", "the dog sleeps under the hill " * 30, "北京", ""]
MODES = ["lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens", "mean"]
PROMPTS = {"query": "where the ", "document": "a river "}
SETTINGS = "config_sentence_transformers.json"


def saved(encoder, mode="mean", layers=(), *, include_prompt=True, **settings):
    pooling = st.Pooling(32, mode, include_prompt=include_prompt)
    chain = [st.Transformer(str(encoder), max_seq_length=24), pooling, *layers]
    SentenceTransformer(modules=chain, device="cpu", **settings).save("model", create_model_card=False)


def theirs():
    return SentenceTransformer("model", device="cpu")


def edit(name, **changes):
    file = Path("model", name)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)


@pytest.fixture(scope="module")
def cased(tmp_path_factory, tiny_bert):
    folder = shutil.copytree(tiny_bert, tmp_path_factory.mktemp("cased") / "bert")
    transformers.AutoTokenizer.from_pretrained(folder, do_lower_case=False).save_pretrained(folder)
    return folder


@pytest.fixture
def everything(cased):
    torch.manual_seed(0)
    norm = st.LayerNorm(16)
    torch.nn.init.normal_(norm.norm.weight)
    layers = [
        st.Dense(6 * 32, 24),
        st.Dropout(0.5),
        st.Dense(24, 16, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        norm,
        st.Dense(16, 16, activation_function=None, use_residual=True),
        st.Normalize(),
    ]
    settings = {"prompts": PROMPTS, "default_prompt_name": "document", "truncate_dim": 12}
    saved(cased, MODES, layers, include_prompt=False, similarity_fn_name="dot", **settings)
    edit("sentence_bert_config.json", do_lower_case=True)
    return theirs()


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("mode", ["cls", MODES])
def test_each_pooling_with_and_without_the_prompt(tiny_bert, mode, include_prompt):
    saved(tiny_bert, mode, include_prompt=include_prompt, prompts=PROMPTS)
    embedder, model = bertlab.Embedder("model", batch_size=3), theirs()
    for name in (None, "query"):
        assert_close(embedder.embed(TEXTS, prompt_name=name), model.encode(TEXTS, prompt_name=name))


def test_the_files_of_its_first_releases(cased):
    saved(cased)
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    Path("model/1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 32, **switches}))
    Path("model/sentence_bert_config.json").unlink()
    Path("model/sentence_roberta_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    assert_close(bertlab.embed("model", TEXTS), theirs().encode(TEXTS))


def test_a_whole_chain_in_python_and_in_files(everything):
    assert_close(bertlab.embed("model", TEXTS), everything.encode(TEXTS))
    assert_close(
        bertlab.embed("model", TEXTS, normalize=True), everything.encode(TEXTS, normalize_embeddings=True)
    )
    Path("lines.txt").write_text("\n".join(TEXTS[:2]))
    assert (
        main(["embed", "checkpoint=model", "input=lines.txt", "out=out", "prompt_name=query", "tokens=true"])
        == 0
    )
    assert_close(np.load("out/cls_emb.npy"), everything.encode_query(TEXTS[:2]))
    tokens = everything.encode_query(TEXTS[:2], output_value="token_embeddings")
    assert_close(np.load("out/top_layer_emb.npy"), torch.cat(tokens))
    with pytest.raises(bertlab.UserError, match="Did you mean query"):
        bertlab.embed("model", TEXTS, prompt_name="querry")


def test_a_whole_chain_is_served(everything):
    with serving("model") as server:
        reply = server.post("/embed", json={"inputs": TEXTS, "prompt_name": "query", "normalize": False})
        assert_close(reply.json(), everything.encode_query(TEXTS))
        data = server.post("/v1/embeddings", json={"input": TEXTS, "truncate": True}).json()["data"]
        assert_close([one["embedding"] for one in data], everything.encode(TEXTS, normalize_embeddings=True))
        reply = server.post("/", json={"inputs": {"source_sentence": TEXTS[0], "sentences": TEXTS}})
        vectors = everything.encode(TEXTS)
        assert_close(reply.json(), everything.similarity(vectors[:1], vectors)[0])
        assert server.post("/embed", json={"inputs": TEXTS, "prompt_name": "other"}).status_code == 422


@pytest.mark.slow
def test_a_whole_chain_is_exported(everything):
    assert main(["export", "checkpoint=model", "out=served"]) == 0
    about = json.loads(Path("served/export.json").read_bytes())
    prompt = about["embedding"]["prompts"]["query"]
    tokenizer = Tokenizer.from_file("served/tokenizer.json")
    tokenizer.enable_truncation(about["max_length"])
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([prompt["text"] + text for text in TEXTS])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(one, field) for one in encoded]) for name, field in fields.items()}
    inputs["pooling_mask"] = inputs["attention_mask"].copy()
    inputs["pooling_mask"][:, : prompt["unpooled_tokens"]] = 0
    (vectors,) = onnxruntime.InferenceSession("served/model.onnx").run(["sentence_embedding"], inputs)
    assert_close(vectors, everything.encode_query(TEXTS))


def their_scores(model, query, passages):
    return model.similarity(model.encode_query([query]), model.encode_document(passages))[0]


def own_scores(checkpoint, query, passages):
    answers = bertlab.load(checkpoint).ask(query, passages, top_k=None)
    return [one["prediction"] for one in sorted(answers, key=lambda one: one["id"])]


@pytest.mark.parametrize("measure", ["cosine", "dot", "euclidean", "manhattan"])
def test_ranking_applies_the_prompts_the_layers_the_width_and_the_similarity(cased, measure):
    torch.manual_seed(0)
    saved(cased, "cls", [st.Dense(32, 16)], prompts=PROMPTS, truncate_dim=12, similarity_fn_name=measure)
    edit("sentence_bert_config.json", do_lower_case=True)
    expected = their_scores(theirs(), TEXTS[0], TEXTS[1:3])
    assert_close(own_scores("model", TEXTS[0], TEXTS[1:3]), expected)
    tiny.write_lines(Path("dev.jsonl"), [{"query": TEXTS[0], "passages": TEXTS[1:3], "labels": [1, 0]}])
    scored = run(
        "eval", "out", "checkpoint=model", "task=embedding", "data.dev=dev.jsonl", "data.max_length=24"
    )
    (line,) = tiny.read_lines(scored.predictions_file("dev"))
    assert_close(line["scores"], expected.sort(descending=True).values)
    assert line["query"] == TEXTS[0]


@pytest.mark.parametrize("kind", ["rank", "regress"])
def test_fine_tuning_uses_and_keeps_the_prompts_the_width_and_the_similarity(cased, own_task, kind):
    settings = {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 12}
    saved(cased, similarity_fn_name="dot", **settings)
    edit("sentence_bert_config.json", do_lower_case=True)
    folder = run("train", "out", *own_task(kind), "task=embedding", "model.pretrained=model")
    tuned = SentenceTransformer(str(folder.model), device="cpu")
    assert {key: getattr(tuned, key) for key in settings} == settings
    for checkpoint in (folder.path, folder.last_checkpoint):
        assert_close(bertlab.embed(checkpoint, TEXTS), tuned.encode(TEXTS))
    row, line = tiny.examples(kind, 7, seed=1)[0], tiny.read_lines(folder.predictions_file("dev"))[0]
    if kind == "rank":
        found, expected = line["scores"], their_scores(tuned, row["query"], row["passages"])
    else:
        found, expected = [line["prediction"]], [np.dot(*tuned.encode([row["text"], row["text_pair"]]))]
    assert min(expected) > 1
    assert_close(found, sorted(expected, reverse=True))


def test_training_drops_no_part_of_a_chain_unless_it_is_told_to(tiny_bert, own_task, capsys):
    keys = [*own_task("regress"), "task=embedding", "model.pretrained=model", "max_steps=1"]
    for chain, part in [
        ({"mode": "max"}, "the pooling max"),
        ({"include_prompt": False, "prompts": PROMPTS}, "leaves out the prompt"),
        ({"layers": [st.Dense(32, 8)]}, "a layer after its pooling"),
    ]:
        saved(tiny_bert, **chain)
        assert part in refusal(capsys, "train", *keys)
    assert bertlab.Embedder(run("train", "bare", *keys, "task.pooling=mean").path).width == 32


@pytest.mark.parametrize(("has_dense", "pooling"), [(False, "first"), (True, "mean")])
def test_a_run_of_an_earlier_release_resumes_on_the_bare_encoder(tiny_bert, own_task, has_dense, pooling):
    """Those took only a chain's pooling, or the mean if it had other layers, and stored no choice."""
    saved(tiny_bert, "cls", [st.Dense(32, 8)] * has_dense, prompts=PROMPTS)
    keys = [*own_task("regress"), "task=embedding", "model.pretrained=model", f"task.pooling={pooling}"]
    folder = run("train", "out", *keys)
    expected, config = folder.predictions_file("dev").read_text(), folder.read_config()
    added = ("prompts", "default_prompt", "lower_case")
    config["task"] = {key: one for key, one in config["task"].items() if key not in added}
    config["task"] |= {"pooling": None, "negatives": 5}
    folder.write_config(config, "train")
    for _ in range(2):  # The first resume writes the config anew.
        folder.results_file.unlink()
        assert main(["train", "resume=out"]) == 0
        assert folder.predictions_file("dev").read_text() == expected


def rename_module(number, **changes):
    modules = json.loads(Path("model/modules.json").read_text())
    modules[number] |= changes
    Path("model/modules.json").write_text(json.dumps(modules))


def as_pickle():
    Path("model/2_Dense/model.safetensors").rename("model/2_Dense/pytorch_model.bin")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: edit("2_Dense/config.json", activation_function="mine.Swish"), "activation mine.Swish"),
        (lambda: edit("2_Dense/config.json", module_input_name="token_embeddings"), "module_input_name"),
        (lambda: edit("2_Dense/config.json", out_features=9), "does not fit"),
        (as_pickle, "2_Dense/model.safetensors is missing"),
        (lambda: edit("1_Pooling/config.json", pooling_mode="median"), "unknown 'median'"),
        (lambda: Path("model/1_Pooling/config.json").unlink(), "1_Pooling/config.json is missing"),
        (lambda: edit("sentence_bert_config.json", query_length=8), "query_length"),
        (lambda: edit(SETTINGS, default_prompt_name="title"), "no such prompt"),
        (lambda: rename_module(2, type="mine.Dense"), "mine.Dense is code of its own"),
        (lambda: rename_module(2, type="sentence_transformers.models.LSTM"), "LSTM module"),
        (lambda: rename_module(2, path="../2_Dense"), "outside the model"),
        (lambda: rename_module(1, type="sentence_transformers.models.CNN"), "Transformer, CNN, Dense"),
    ],
)
def test_what_cannot_be_applied_is_refused(tiny_bert, change, cause):
    saved(tiny_bert, layers=[st.Dense(32, 8)])
    change()
    with pytest.raises(bertlab.UserError, match=cause):
        bertlab.Embedder("model")
    assert bertlab.Embedder("model", pooling="mean").width == 32


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"activation_fn": torch.nn.Tanh()}, "Tanh"),
        ({"prompts": PROMPTS, "default_prompt_name": "query"}, "default prompt"),
    ],
)
def test_a_cross_encoder_is_scored_as_there_or_refused(settings, cause):
    tiny.save_model("start", "bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    plain, pair = CrossEncoder("start", device="cpu"), ("a cat", "the dog")
    plain.save("plain", create_model_card=False)
    assert_close(bertlab.load("plain").predict([pair])[0]["prediction"], plain.predict([pair])[0])
    CrossEncoder("start", device="cpu", **settings).save("model", create_model_card=False)
    with pytest.raises(bertlab.UserError, match=cause):
        bertlab.load("model")
