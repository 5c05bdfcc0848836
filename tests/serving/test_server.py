"""Shared batches, limits, and the life of the process."""

import json
import re
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from random import Random

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import bertlab
from bertlab.serving import dialect
from bertlab.serving.batching import Batcher
from bertlab.tasks import Classification
from tests import tiny
from tests.running import finish, refusal, run, start

TEXT = {"inputs": "a cat"}


def metric(server, name):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return sum(one.value for family in families for one in family.samples if one.name == name)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def held(server, from_tokens=0):
    """The model's passes of at least so many tokens wait until the block ends."""
    release = threading.Event()

    def wait(_, inputs):
        if inputs[0].token_count >= from_tokens:
            release.wait(120)

    with server.service.model.network.register_forward_pre_hook(wait):
        try:
            yield
        finally:
            release.set()


def test_requests_share_batches_and_none_depends_on_its_neighbours(serve, models, cores):
    server, rng = serve("classes"), Random(0)
    texts = [tiny.sentence(rng, 40) for _ in range(16)]
    with ThreadPoolExecutor(17) as pool, held(server):
        replies = [pool.submit(server.post, "/predictions", json={"inputs": [text]}) for text in texts]
        until(
            lambda: metric(server, "bertlab_batch_rows_sum") + len(server.service.workers.short._jobs) == 16
        )
        assert server.post("/predictions", json={"inputs": ["a", 7]}).status_code == 422
    alone = bertlab.load(models["classes"], batch_size=1).predict(texts)
    assert [one.result().json()[0]["scores"] for one in replies] == [
        pytest.approx(one["scores"], abs=1e-5) for one in alone
    ]
    assert metric(server, "bertlab_batch_rows_count") <= 3 * cores


def test_a_row_that_breaks_a_pass_fails_only_its_own_request_and_small_ones_go_first():
    passes, release = [], threading.Event()

    def compute(rows):
        release.wait(120)
        passes.append([row["name"] for row in rows])
        return [1 / row["input_ids"][0] for row in rows]

    def submit(name, *numbers):
        return batcher.submit([{"name": name, "input_ids": [number]} for number in numbers])

    batcher = Batcher(compute, 4)
    large, bad, small = submit("large", *[2] * 40), submit("bad", *[0] * 9), submit("small", 4, 8)
    release.set()
    batcher.close()
    assert (large.result(), small.result()) == ([0.5] * 40, [0.25, 0.125])
    assert isinstance(bad.exception(), ZeroDivisionError)
    assert passes[-3:-1] == [["large"] * 4] * 2


def test_long_rows_make_short_passes():
    passes = []
    batcher = Batcher(lambda rows: passes.append(len(rows)) or rows, 8, tokens_per_core=100)
    batcher.submit([{"input_ids": [0] * length} for length in [300, 60, 60, 60] + [5] * 16])
    batcher.close()
    assert passes == [1, 2, 8, 8, 1]


def test_a_cross_encoder_from_elsewhere_ranks_lists_as_in_python(serve, models):
    inputs = [["a cat", ["red", "dog", "a hill"]], {"query": "a cat", "passage": "red"}]
    ranking, pair = serve("scores").post("/predictions", json={"inputs": inputs}).json()
    own_ranking, own_pair = bertlab.load(models["scores"]).predict(inputs)
    assert ranking == own_ranking | {"scores": pytest.approx(own_ranking["scores"], abs=1e-5)}
    assert pair == pytest.approx(own_pair, abs=1e-5)


@pytest.mark.parametrize("cores", [2], indirect=True)
def test_a_lone_request_has_all_cores_and_several_run_side_by_side(cores, models):
    passes, release, both = [], threading.Event(), threading.Barrier(2, timeout=120)

    def compute(rows):
        passes.append((len(rows), torch.get_num_threads()))
        (release.wait if rows[0]["input_ids"] == [0] else both.wait)(120)
        return [row["input_ids"][0] for row in rows]

    batcher = Batcher(compute, 32, cores, use_cores=bertlab.load(models["classes"]).runner.use_cores)
    lone = batcher.submit([{"input_ids": [0]}] * 6)
    until(lambda: passes)
    several = [batcher.submit([{"input_ids": [number]}]) for number in range(1, 9)]
    release.set()
    batcher.close()
    assert passes == [(6, 2), (4, 1), (4, 1)]
    assert (lone.result(), [one.result() for one in several]) == ([0] * 6, [[n] for n in range(1, 9)])
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == cores


@pytest.mark.parametrize("seed", range(5))
def test_every_request_gets_its_own_outputs_or_its_own_error(seed):
    def compute(rows):
        time.sleep(0.0005)
        return [1 / row["input_ids"][0] for row in rows]

    rng = Random(seed)
    batcher = Batcher(compute, rng.randint(1, 8), cores=seed + 1, most_lanes=4)
    requests = [[rng.randrange(15) for _ in range(rng.randrange(12))] for _ in range(40)]

    def ask(numbers):
        reply = batcher.submit([{"input_ids": [number]} for number in numbers])
        return type(reply.exception(120)) if 0 in numbers else reply.result(120)

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(ask, requests))
    assert batcher.is_alive
    batcher.close()
    assert replies == [ZeroDivisionError if 0 in one else [1 / n for n in one] for one in requests]


def counts_of(server, name, **options):
    families = text_string_to_metric_families(server.get("/metrics", **options).text)
    samples = (one for family in families for one in family.samples if one.name == name)
    return {next(iter(one.labels.values()), None): one.value for one in samples}


@pytest.mark.parametrize("kind", ["classes", "labels", "entities"])
def test_the_metrics_count_what_was_predicted(serve, kind):
    server, rng = serve(kind, "max_length=16"), Random(0)
    texts = [tiny.sentence(rng, 30) for _ in range(12)]
    lines = server.post("/predictions", json={"inputs": texts}).json()
    answers = [[line["prediction"]] if kind == "classes" else line["prediction"] for line in lines]
    expected = Counter(one["type"] if kind == "entities" else one for some in answers for one in some)
    assert +Counter(counts_of(server, "bertlab_predictions_total")) == expected != {}
    assert metric(server, "bertlab_confidence_sum") == pytest.approx(sum(one["confidence"] for one in lines))
    assert metric(server, "bertlab_truncated_inputs_total") == sum(one["truncated"] for one in lines)
    assert metric(server, "bertlab_input_tokens_count") == len(texts)


def test_an_abstention_is_passed_on_and_counted_for_those_with_the_key(serve, monkeypatch):
    server, key = serve("classes", key="sesame"), {"headers": {"Authorization": "Bearer sesame"}}
    texts = ["a cat", "the dog runs under a hill"]
    unsure, sure = sorted(server.service.model.predict(texts), key=lambda one: one["confidence"])
    least = (unsure["confidence"] + sure["confidence"]) / 2
    monkeypatch.setattr(Classification, "least_confidence", lambda task, calibration: least)
    replies = server.post("/predict", json={"inputs": [[texts[one["id"]]] for one in (sure, unsure)]}, **key)
    assert [best.get("abstain") for best, *_ in replies.json()] == [None, True]
    assert counts_of(server, "bertlab_abstentions_total", **key) == {None: 1}
    assert "maybe" in server.get("/metrics", **key).text and "maybe" not in server.get("/metrics").text


def test_info_tells_models_apart_by_their_weights(serve):
    first, again, other = (serve(kind).get("/info").json() for kind in ("classes", "classes", "scores"))
    assert first["model_sha"] == again["model_sha"] != other["model_sha"]
    assert (first["labels"], other["labels"]) == (["no", "maybe", "yes"], [])


def test_each_bad_request_gets_its_status_and_cause(serve):
    server = serve("classes", "max_inputs=2", "max_body_bytes=300", "max_length=8")
    as_json = {"headers": {"Content-Type": "application/json"}}
    for route, request, status, cause in [
        ("/predict", {"json": {"inputs": []}}, 400, "no inputs"),
        ("/predict", {"json": {"inputs": [["a"]] * 3}}, 413, "max_inputs=2"),
        ("/predict", {"json": {"inputs": "a" * 300}}, 413, "max_body_bytes=300"),
        ("/predict", {"content": iter([b" " * 200] * 2), **as_json}, 413, "max_body_bytes=300"),
        ("/predict", {"json": {"inputs": "a " * 9, "truncate": False}}, 413, "does not fit 8 tokens"),
        ("/predict", {"json": {"inputs": ["a"] * 3}}, 422, "one pair"),
        ("/predict", {"json": TEXT | {"raw": True}}, 422, "raw: this server has no such field"),
        ("/predict", {"json": TEXT | {"truncation_direction": "up"}}, 422, "truncation_direction"),
        ("/predictions", {"json": {"inputs": ["a", "a " * 9], "truncate": False}}, 413, "Input 1 does not"),
        ("/predictions", {"content": b'{"inputs": [{"id": NaN, "text": "a"}]}', **as_json}, 422, "NaN"),
        ("/", {"json": {"inputs": ["a", "b"]}}, 422, "both texts and pairs"),
        ("/predict", {"content": rb'{"inputs": "\ud800"}', **as_json}, 422, "surrogate|unicode"),
        ("/predict", {"content": b'{"inputs": NaN', **as_json}, 422, "JSON"),
        ("/predict", {"data": TEXT}, 422, "Content-Type"),
        ("/", {"json": TEXT | {"parameters": {"speed": 3}}}, 422, "parameters.speed"),
        ("/", {"json": TEXT | {"normalize": True}}, 422, "normalize does not apply"),
        ("/embed", {"json": TEXT}, 424, "Use /predict"),
        ("/rerank", {"json": {"query": "a", "texts": ["b"]}}, 424, "which text is better"),
        ("/ask", {"json": {"question": "a"}}, 424, "index=CACHE"),
        ("/nowhere", {"json": TEXT}, 404, "Not Found"),
    ]:
        reply = server.post(route, **request)
        assert (reply.status_code, reply.json().keys()) == (status, {"error", "error_type"}), reply.text
        assert re.search(cause, reply.json()["error"]), reply.text
    assert "nowhere" not in server.get("/metrics").text
    assert server.post("/predict", json=TEXT).is_success


def test_the_gate_and_the_routes_refuse_in_the_form_of_the_routes_own_api(serve):
    server = serve("classes", key="sesame")
    for headers, status in (({}, 401), ({"Authorization": "Bearer sesame"}, 422)):
        replies = [
            server.post(path, json={}, headers=headers) for path in ("/v2/rerank", "/embeddings", "/embed")
        ]
        assert {reply.status_code for reply in replies} == {status}
        cohere, openai, own = (reply.json() for reply in replies)
        assert (cohere.keys(), openai["error"].keys()) == ({"message"}, {"message", "type"})
        assert own.keys() == {"error", "error_type"}


def test_a_full_queue_refuses_at_once_and_stays_healthy(serve):
    server = serve("classes", "max_requests=2")
    with ThreadPoolExecutor(2) as pool, held(server):
        replies = [pool.submit(server.post, "/predict", json=TEXT) for _ in range(2)]
        until(lambda: metric(server, "bertlab_requests_in_flight") == 2)
        assert server.post("/predict", json=TEXT).status_code == 429
        assert server.get("/health").is_success
    assert [one.result().status_code for one in replies] == [200, 200]


def test_the_key_guards_all_but_the_probes_the_metrics_and_the_manual(serve):
    server = serve("vectors", key="sesame")
    for header in (
        {},
        {"Authorization": "Bearer sesam"},
        {"Authorization": "sesame"},
        {"Authorization": b"Bearer \xe9"},
    ):
        assert server.post("/embed", json=TEXT, headers=header).status_code == 401
    assert (server.get("/info").status_code, server.post("/", json=TEXT).status_code) == (401, 401)
    assert {server.get(path).status_code for path in ("/metrics", "/docs")} == {200}
    probes = (
        server.request(method, path) for method in ("GET", "HEAD") for path in ("/health", "/ping", "/")
    )
    assert {reply.status_code for reply in probes} == {200}
    assert {"/embed", "/v1/embeddings", "/v2/rerank"} < server.get("/openapi.json").json()["paths"].keys()
    assert server.get("/info", headers={"Authorization": "Bearer sesame"}).json()["gives"] == "vectors"


@contextmanager
def sending(server, body, share=1):
    """A request to /predictions, of whose body only that share is sent."""
    content = json.dumps(body).encode()
    head = "POST /predictions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(content)}"
    with socket.create_connection(("127.0.0.1", server.base_url.port), timeout=120) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode() + content[: int(share * len(content))])
        yield connection


@pytest.mark.parametrize("kind", ["classes", "entities"])
def test_a_short_request_is_answered_while_long_ones_stand_still(serve, models, kind, cores):
    server, rng = serve(kind), Random(0)
    texts = [f"{tiny.sentence(rng, 200)} {'cat ' * 20}" for _ in range(60)]
    with ThreadPoolExecutor(3) as pool, held(server, from_tokens=20):
        long = [pool.submit(server.post, "/predictions", json={"inputs": texts}) for _ in range(3)]
        until(lambda: metric(server, "bertlab_batch_rows_count"))
        assert server.post("/predictions", json={"inputs": ["a cat"]}).is_success
        assert not any(one.done() for one in long)
    expected = bertlab.load(models[kind]).predict(texts)
    assert {one["truncated"] for one in expected} == {False, kind == "classes"}
    for reply in long:
        for own, one in zip(reply.result().json(), expected, strict=True):
            assert (own["id"], own["truncated"]) == (one["id"], one["truncated"])
            assert own["confidence"] == pytest.approx(one["confidence"], abs=1e-5)


def test_a_text_over_the_cap_is_refused_only_where_all_of_it_would_be_read(serve):
    at_cap, over = ({"inputs": ["cat " * count]} for count in (300, 301))
    tagger = serve("entities", "max_tokens=300")
    assert tagger.post("/predictions", json=at_cap).is_success
    reply = tagger.post("/predictions", json=over)
    assert (reply.status_code, "max_tokens=300" in reply.text) == (413, True)
    assert serve("classes", "max_tokens=300").post("/predictions", json=over).json()[0]["truncated"]


def test_the_rows_of_a_client_that_hung_up_are_dropped(serve):
    server = serve("classes", "batch_size=2")
    with held(server):
        with sending(server, {"inputs": ["a cat " * 50] * 1000}):
            until(lambda: metric(server, "bertlab_batch_rows_count"))
        until(
            lambda: (
                metric(server, "bertlab_requests_in_flight") == 0 and not server.service.workers.long._jobs
            )
        )
        begun = metric(server, "bertlab_batch_rows_sum")
    assert server.post("/predictions", json={"inputs": ["a cat " * 50] * 10}).is_success
    assert metric(server, "bertlab_batch_rows_sum") == begun + 10


def test_a_stalled_upload_loses_its_place(serve):
    server = serve("classes", "timeout=0.05")
    with sending(server, {"inputs": ["a cat"]}, share=0.5) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_stopping_server_does_not_wait_for_ever(serve, caplog):
    server = serve("classes", "timeout=1")
    with held(server), sending(server, {"inputs": ["a cat"]}) as connection:
        until(lambda: metric(server, "bertlab_batch_rows_count"))
        server.server.should_exit = True
        assert connection.recv(12) == b"HTTP/1.1 503"
    assert "Traceback" not in caplog.text


def test_two_texts_for_a_model_of_lone_texts_get_the_hint_of_three(serve, own_task):
    rows = [{"text": row["text"], "label": row["label"]} for row in tiny.examples("classify", 6)]
    file = tiny.write_lines(Path("rows.jsonl"), rows)
    run("train", "run", *own_task(), f"data.train={file}", f"data.dev={file}")
    server = serve("run")
    assert "Write a batch as" in server.post("/predict", json={"inputs": ["a", "b"]}).text
    assert len(server.post("/", json={"inputs": ["a", "b"]}).json()) == 2


def test_other_machines_need_a_key_unless_that_is_meant(capsys, monkeypatch):
    def refuse(*_, **__):  # So that no test listens beyond loopback.
        raise OSError("it got as far as listening")

    monkeypatch.setattr(socket, "create_server", refuse)
    monkeypatch.delenv("BERTLAB_API_KEY", raising=False)
    command = ["serve", "checkpoint=any", "host=0.0.0.0"]
    assert "auth=false" in refusal(capsys, *command)
    assert "as far as listening" in refusal(capsys, *command, "auth=false")
    monkeypatch.setenv("BERTLAB_API_KEY", "sesame")
    assert "as far as listening" in refusal(capsys, *command)


@pytest.mark.slow
def test_sigterm_finishes_what_is_in_flight(models):
    process = start("-m", "bertlab", "serve", f"checkpoint={models['classes']}", "port=0", "batch_size=1")
    try:
        address = next(
            found[0] for line in process.stdout if (found := re.search(r"http://127.0.0.1:\d+", line))
        )
        with (
            httpx.Client(base_url=address, timeout=120, trust_env=False) as client,
            ThreadPoolExecutor(1) as pool,
        ):
            reply = pool.submit(client.post, "/predict", json={"inputs": [["a cat " * 60]] * 512})
            until(lambda: metric(client, "bertlab_batch_rows_count"))
            process.send_signal(signal.SIGTERM)
            assert len(reply.result().json()) == 512
        assert finish(process) == (0, "")
    finally:
        process.kill()


def test_a_port_in_use_and_an_empty_key_are_named(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"port={taken.getsockname()[1]}"
        assert f"Cannot listen at host=127.0.0.1 {port}" in refusal(capsys, "serve", "checkpoint=any", port)
    monkeypatch.setenv("BERTLAB_API_KEY", "")
    assert "BERTLAB_API_KEY is empty" in refusal(capsys, "serve", "checkpoint=any")


def test_a_large_reply_is_written_beside_the_event_loop(serve, monkeypatch):
    server, threads = serve("vectors"), []

    def as_json(content):
        threads.append(threading.current_thread().name)
        return plain(content)

    plain, texts = dialect._as_json, ["cat " * 50] * 400
    monkeypatch.setattr(dialect, "_as_json", as_json)
    (one,) = server.post("/tokenize", json={"inputs": texts[0]}).json()
    assert server.post("/tokenize", json={"inputs": texts}).json() == [one] * 400
    assert sum(name.startswith("bertlab-text") for name in threads) > 0.75 * len(threads)
    assert [token["special"] for token in server.post("/tokenize", json={"inputs": ""}).json()[0]] == [
        True
    ] * 2
