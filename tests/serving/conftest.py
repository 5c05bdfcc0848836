import socket
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import torch
import transformers

from bertlab.commands.serve import COMMAND, service_for
from bertlab.compose.request import Request
from bertlab.config.schema import validate
from bertlab.serving.app import server_for
from bertlab.serving.gate import Limits
from tests import tiny


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")


@pytest.fixture(params=[1, 2])
def cores(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def models(tmp_path_factory, tiny_bert):
    folder, classifier = tmp_path_factory.mktemp("served"), transformers.AutoModelForSequenceClassification
    labels, tags = dict(enumerate(["no", "maybe", "yes"])), dict(enumerate(["O", "B-PET", "I-PET"]))
    kinds = {
        "classes": (classifier, {"id2label": labels}),
        "labels": (classifier, {"id2label": labels, "problem_type": "multi_label_classification"}),
        "scores": (classifier, {"num_labels": 1}),
        "stars": (classifier, {"num_labels": 1, "problem_type": "regression"}),
        "entities": (transformers.AutoModelForTokenClassification, {"id2label": tags}),
        "answers": (transformers.AutoModelForQuestionAnswering, {}),
        "choice": (transformers.AutoModelForMultipleChoice, {}),
    }
    saved = {
        name: tiny.save_model(folder / name, "bert", kind, **keys) for name, (kind, keys) in kinds.items()
    }
    return {name: str(path) for name, path in (saved | {"vectors": tiny_bert}).items()}


@contextmanager
def serving(checkpoint, *overrides, key=None):
    request = Request("serve", COMMAND.schema, (f"checkpoint={checkpoint}", "accelerator=cpu", *overrides))
    settings = validate(COMMAND.schema, request.compose())
    service = service_for(settings)
    server = server_for(
        service, Limits(settings.max_body_bytes, settings.max_requests, settings.timeout, key)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                client.address, client.service, client.server = address, service, server
                yield client
        finally:
            server.should_exit = True
            thread.join(120)
            service.workers.close()


@pytest.fixture
def serve(models):
    """Starts a server on loopback in this process, and returns a client of it."""
    with ExitStack() as stack:
        yield lambda model, *keys, **key: stack.enter_context(serving(models.get(model, model), *keys, **key))
