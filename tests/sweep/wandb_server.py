"""A loopback stand-in for W&B that knows just enough to start a run, and can be told to break down."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PROJECT = {"id": "p", "name": "bertlab", "entity": {"id": "e", "name": "someone"}}
_ANSWER = {
    "data": {
        "viewer": {"id": "v", "entity": "someone", "username": "someone", "teams": {"edges": []}},
        "model": {**_PROJECT, "bucket": None},
        "upsertBucket": {"bucket": {"id": "b", "name": "run", "project": _PROJECT}, "inserted": True},
    }
}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        body = json.dumps({} if self.server.is_down else _ANSWER).encode()
        self.send_response(500 if self.server.is_down else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.is_down, server.requests = False, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
