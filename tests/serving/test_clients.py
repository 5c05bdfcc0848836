"""The routes through the clients that people have, against transformers' pipelines and the Python API."""

import cohere
import numpy as np
import openai
import pytest
import transformers
from huggingface_hub import InferenceClient

import bertlab
from tests import tiny
from tests.running import run

TEXTS = ["a red cat", "the dog sleeps under the hill", "北京"]
QUERY = "where the dog sleeps"


def hub_client(server):
    return InferenceClient(server.address, token="none")


def roughly(rows):
    return [pytest.approx(row, abs=1e-5) for row in rows]


def test_vectors_through_openai_and_huggingface_hub(serve, models):
    server, raw = (
        serve("vectors", "pooling=mean", key="sesame"),
        bertlab.embed(models["vectors"], TEXTS, pooling="mean"),
    )
    unit = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    embeddings = openai.OpenAI(base_url=f"{server.address}/v1", api_key="sesame").embeddings
    for options in ({}, {"encoding_format": "float"}):
        reply = embeddings.create(model="any", input=TEXTS, **options)
        np.testing.assert_allclose([one.embedding for one in reply.data], unit, atol=1e-5)
    assert reply.usage.prompt_tokens == sum(map(len, tiny.wordpiece()(TEXTS).input_ids))
    (short,) = embeddings.create(model="any", input=TEXTS[0], dimensions=4).data
    np.testing.assert_allclose(short.embedding, raw[0, :4] / np.linalg.norm(raw[0, :4]), atol=1e-5)
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length"):
        embeddings.create(model="any", input=[[1, 2]])
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{server.address}/v1", api_key="wrong").embeddings.create(
            model="any", input="a"
        )

    hub = InferenceClient(server.address, token="sesame")
    np.testing.assert_allclose(hub.feature_extraction(TEXTS, normalize=False), raw, atol=1e-5)
    np.testing.assert_allclose(hub.sentence_similarity(TEXTS[0], TEXTS[1:]), unit[1:] @ unit[0], atol=1e-5)
    tei = InferenceClient(f"{server.address}/embed", token="sesame")
    np.testing.assert_allclose(tei.feature_extraction(TEXTS[0], truncate=True), unit[:1], atol=1e-5)


def test_reranking_through_cohere(serve, models):
    server, theirs = serve("scores"), transformers.pipeline("text-classification", models["scores"])

    def scores(texts):
        return [one["score"] for one in theirs([{"text": QUERY, "text_pair": text} for text in texts])]

    expected = scores(TEXTS)
    order = np.argsort(expected)[::-1].tolist()
    client = cohere.ClientV2("none", base_url=server.address)
    results = client.rerank(
        model="any", query=QUERY, documents=TEXTS, top_n=2, max_tokens_per_doc=4096
    ).results
    assert [(one.index, one.relevance_score) for one in results] == roughly(
        (n, expected[n]) for n in order[:2]
    )
    (cut,) = client.rerank(model="any", query=QUERY, documents=TEXTS[1:2], max_tokens_per_doc=2).results
    assert [cut.relevance_score] == roughly(scores(["the dog"]))
    documents = [{"text": text} for text in TEXTS]
    older = cohere.Client("none", base_url=server.address).rerank(
        query=QUERY, documents=documents, return_documents=True
    )
    assert [one.document.text for one in older.results] == [TEXTS[n] for n in order]
    reply = server.post(
        "/rerank", json={"query": QUERY, "texts": TEXTS, "raw_scores": True, "return_text": True}
    )
    logits = np.log(expected) - np.log1p(-np.array(expected))
    assert reply.json() == roughly({"index": n, "score": logits[n], "text": TEXTS[n]} for n in order)


@pytest.mark.parametrize("kind", ["classes", "labels"])
def test_classes_are_the_pipelines(serve, models, kind):
    server, theirs = serve(kind), transformers.pipeline("text-classification", models[kind], top_k=None)
    expected = theirs([*TEXTS[:2], {"text": TEXTS[0], "text_pair": TEXTS[1]}])
    assert list(map(dict, hub_client(server).text_classification(TEXTS[0], top_k=2))) == roughly(
        expected[0][:2]
    )
    assert server.post("/predict", json={"inputs": TEXTS[0]}).json() == roughly(expected[0])
    assert server.post("/predict", json={"inputs": TEXTS[:2]}).json() == roughly(expected[2])
    batch = server.post("/predict", json={"inputs": [TEXTS[:1], TEXTS[1:2], TEXTS[:2]]}).json()
    assert batch == list(map(roughly, expected))


def test_answers_through_huggingface_hub(serve, models):
    text = "the cat and a dog sleeps near the red river"
    answer = hub_client(serve("answers")).question_answering(QUERY, text, top_k=1)
    (expected,) = bertlab.load(models["answers"]).predict([(QUERY, text)])
    assert answer.answer == text[answer.start : answer.end] == expected["prediction"]
    brief = hub_client(serve("answers")).question_answering(QUERY, text, max_answer_len=1)
    assert len(brief.answer.split()) == 1 < len(answer.answer.split())


@pytest.mark.parametrize("ignored", [None, [], ["PET", "B-PET"]])
def test_entities_by_each_strategy_are_the_pipelines(serve, models, ignored):
    text = "the cat and a zebra of 1984 sleeps near the bigger river, whose quick foxes jump over lazy dogs"
    client, pipeline = hub_client(serve("entities")), transformers.pipeline("ner", models["entities"])
    found = set()
    for strategy in ("none", "simple", "first", "average", "max"):
        options = {"aggregation_strategy": strategy, "ignore_labels": ignored}
        keys = ("entity", "index") if strategy == "none" else ("entity_group",)
        own, theirs = (
            [tuple(one[key] for key in (*keys, "start", "end", "score")) for one in entities]
            for entities in (client.token_classification(text, **options), pipeline(text, **options))
        )
        assert own == roughly(theirs)
        found.add(tuple(own))
    assert len(found) == 5


def test_a_regression_is_its_own_number_on_every_route(serve, models):
    server, pair = serve("stars"), [QUERY, TEXTS[0]]
    stars = transformers.pipeline("text-classification", models["stars"])(
        {"text": QUERY, "text_pair": TEXTS[0]}
    )
    documents = {"query": QUERY, "documents": TEXTS[:1]}
    found = [
        server.post("/predict", json={"inputs": pair}).json()[0]["score"],
        server.post("/", json={"inputs": pair}).json()[0]["score"],
        server.post("/rerank", json={"query": QUERY, "texts": TEXTS[:1]}).json()[0]["score"],
        server.post("/v2/rerank", json=documents).json()["results"][0]["relevance_score"],
        server.post("/predictions", json={"inputs": [pair]}).json()[0]["prediction"],
    ]
    assert found == roughly([stars["score"]] * 5)


def test_a_long_document_has_the_score_of_its_best_chunk(serve, models):
    server, words = serve("scores", "max_length=15"), [*tiny.WORDS, "a", "b"][::-1]
    # Beside the query's 4 tokens and 3 special ones, 8 fit.
    pairs = [{"text": QUERY, "text_pair": " ".join(words[start : start + 8])} for start in (0, 6, 12)]
    scores = [one["score"] for one in transformers.pipeline("text-classification", models["scores"])(pairs)]
    assert max(scores) > scores[0] + 1e-3
    request = {"query": QUERY, "documents": [" ".join(words)]}
    (whole,) = (
        cohere.ClientV2("none", base_url=server.address).rerank(model="a", priority=0, **request).results
    )
    (first,) = cohere.Client("none", base_url=server.address).rerank(max_chunks_per_doc=1, **request).results
    assert [whole.relevance_score, first.relevance_score] == roughly([max(scores), scores[0]])
    request["max_tokens_per_doc"] = 9
    assert server.post("/v2/rerank", json=request).headers["X-Truncated-Inputs"] == "1"
    assert server.post("/v2/rerank", json=request | {"truncate": False}).status_code == 413


def test_openai_sends_as_many_texts_as_it_may_and_none_is_cut_unasked(serve):
    server = serve("vectors", "max_length=8", "batch_size=256")
    embeddings = openai.OpenAI(base_url=f"{server.address}/v1", api_key="none").embeddings
    assert len(embeddings.create(model="any", input=["cat"] * 2048).data) == 2048
    with pytest.raises(openai.APIStatusError, match="Input 1 does not fit 8 tokens"):
        embeddings.create(model="any", input=["cat", "cat " * 7])
    assert embeddings.create(model="any", input="cat " * 7, extra_body={"truncate": True}).data


def test_the_other_routes_and_fields_of_text_embeddings_inference(serve, models):
    server, raw = (
        serve("vectors", "max_length=5"),
        bertlab.embed(models["vectors"], ["under the hill", "cat"]),
    )
    options = {"truncation_direction": "left", "encoding_format": "float", "normalize": False}
    np.testing.assert_allclose(hub_client(server).feature_extraction(TEXTS[1], **options), raw[:1], atol=1e-5)
    reply = server.post(
        "/similarity", json={"inputs": {"source_sentence": "under the hill", "sentences": ["cat"]}}
    )
    assert reply.json() == roughly([raw[0] @ raw[1] / np.linalg.norm(raw, axis=1).prod()])
    (tokens,) = server.post("/tokenize", json={"inputs": "北 Cat"}).json()
    assert [one.pop("id") for one in tokens] == tiny.wordpiece()("北 Cat").input_ids
    assert [tuple(one.values()) for one in tokens] == [
        ("[CLS]", True, None, None), ("北", False, 0, 3), ("Cat", False, 4, 7), ("[SEP]", True, None, None),
    ]  # fmt: skip
    reranker, request = serve("scores"), {"query": QUERY, "texts": TEXTS}
    assert reranker.post("/", json=request).json() == reranker.post("/rerank", json=request).json()


def test_any_task_gives_the_predictions_of_the_python_api(serve, models):
    inputs = [{"id": "a", "context": TEXTS[1], "question": QUERY, "options": ["hill", "river", "cat"]}]
    (own,) = serve("choice").post("/predictions", json={"inputs": inputs}).json()
    (expected,) = bertlab.load(models["choice"]).predict(inputs)
    assert own == expected | {"scores": pytest.approx(expected["scores"], abs=1e-5)}


def test_a_cache_is_asked_and_reranks(serve, own_task):
    run("train", "student", *own_task("rank"), "distill=labels_only", "distill.sep_layers=2")
    model = bertlab.load("student")
    model.index(dict(zip("abc", TEXTS, strict=True)), "cache")
    server = serve("student", "index=cache", "max_inputs=3")
    reply = server.post("/ask", json={"question": "red dog", "candidates": 2})
    assert reply.json() == roughly(model.ask("red dog", candidates=2))
    assert server.post("/ask", json={"question": "zebra", "candidates": 2}).json() == []
    assert server.post("/rerank", json={"query": QUERY, "texts": TEXTS}).is_success
    assert (server.service.model.cache.hits, server.service.model.cache.misses) == (5, 0)
    assert server.post("/predictions", json={"inputs": [[QUERY, TEXTS * 2]]}).status_code == 413
