"""A Hugging Face hub on loopback, whose `main` is a new commit at every look."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Hub(ThreadingHTTPServer):
    def __init__(self, cache: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.models: dict[str, dict[str, bytes]] = {}
        self.looks: list[str | None] = []
        """The `Authorization` header of each look at a revision."""
        self.downloads: list[str] = []
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "TRANSFORMERS_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        self.offline = self.env | {"HF_HUB_OFFLINE": "1"}

    def publish(self, name: str, folder: Path, changes: dict[str, bytes | None] | None = None) -> None:
        """Serves the folder's files under `name`. A change of None leaves a file out."""
        files = {path.name: path.read_bytes() for path in folder.iterdir()} | (changes or {})
        self.models[name] = {file: content for file, content in files.items() if content is not None}


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        owner, model, kind, *_, file = self.path.removeprefix("/api/models").split("/")[1:]
        files = self.server.models.get(f"{owner}/{model}")
        if files is None:
            self.send_error(404)
            return
        if kind == "revision":
            self.server.looks.append(self.headers["Authorization"])
            listing = {"sha": f"{len(self.server.looks):040}", "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps(listing).encode()
        else:
            self.server.downloads.append(file)
            body = files[file]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self) -> None:
        self.do_GET()
