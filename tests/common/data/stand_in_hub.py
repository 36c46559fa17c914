"""A stand-in for the Hugging Face hub on loopback, with the routes for a data set's description, listing and files."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def route(self):
        """The status, the hub's error code, and the body."""
        words = unquote(urlparse(self.path).path).split("/")[1:]
        name = "/".join(words[2:4] if words[0] == "api" else words[1:3])
        files = self.server.repositories.get(name)
        if files is None:
            return 401, "RepoNotFound", "{}"
        if words[0] == "api":
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": COMMIT} for file in files]
            return 200, "", json.dumps(tree if "tree" in words else {"id": name, "sha": COMMIT})
        file = "/".join(words[5:])
        if name.startswith("gated/"):
            return 401, "GatedRepo", "{}"
        return (403, "", "{}") if file in self.server.missing else (200, "", files[file])

    def do_HEAD(self):
        self.server.requests.append(self.path)
        self.server.answers.wait()
        status, code, text = self.route()
        body = text.encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub(repositories, folder):
    """The server. `env` points a command at it. It refuses the `missing` files, and is silent without `answers`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories = repositories
    server.requests = []
    server.missing = set()
    server.answers = threading.Event()
    server.answers.set()
    server.handle_error = lambda *_: None  # a client that has stopped waiting
    server.env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(folder / "home"),
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    try:
        yield server
    finally:
        server.answers.set()
        server.shutdown()
        server.server_close()
