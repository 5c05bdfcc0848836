"""The Hub's stand-in, serving models by revision in place of data sets."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

from transformers.utils.hub import hf_api

from tests.hub_standin import HubStandin


class ModelHub(HubStandin):
    def __init__(self, cache):
        super().__init__(cache)
        self.revisions = {}  # (repository, revision) -> commit, and the content of each file.
        self.failing = {}  # A file's name -> the status that it gets.
        self._server.RequestHandlerClass = _Handler

    def connect(self, monkeypatch):
        monkeypatch.setattr(hf_api(), "endpoint", self.endpoint)  # transformers keeps one client for good.
        super().connect(monkeypatch)

    def add_model(self, repo, folder, revision):
        files = {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions |= dict.fromkeys([(repo, revision), (repo, commit)], (commit, files))
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body, headers = self._answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def _answer(self):
        address = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?"
        match = re.fullmatch(address, unquote(urlsplit(self.path).path))
        repo, action, revision, name = match.groups() if match else [None] * 4
        if not (found := self.server.hub.revisions.get((repo, revision or "main"))):
            return 404, b"{}", {"X-Error-Code": "RevisionNotFound"}
        commit, files = found
        if action in (None, "revision"):
            return 200, json.dumps({"id": repo, "sha": commit}).encode(), {}
        if name in self.server.hub.failing:
            return self.server.hub.failing[name], b"{}", {"Retry-After": 0}
        if name not in files:
            return 404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return 200, files[name], {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}

    def log_message(self, *_):
        pass
