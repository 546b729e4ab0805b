"""A Hugging Face hub on loopback, whose `main` is a new commit at every look unless `commit` is set."""

import hashlib
import json
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, cache: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.models: dict[str, dict[str, bytes]] = {}
        self.looks: list[str | None] = []
        """The `Authorization` header of each look at a revision."""
        self.downloads: list[str] = []
        self.commit: str | None = None
        self.checksum = "sha256"
        self.fault: Callable[[str, str], int | str | None] = lambda method, file: None
        """Gives a status, "hang up", "cut", "wrong byte" or None. A look at a revision names no file."""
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
        fault = self.server.fault(self.command, "" if kind == "revision" else file)
        if isinstance(fault, int):
            self.send_response(fault)
            if fault == 429:
                self.send_header("Retry-After", "0")
            self.end_headers()
            return
        if kind == "revision":
            self.server.looks.append(self.headers["Authorization"])
            commit = self.server.commit or f"{len(self.server.looks):040}"
            body = json.dumps({"sha": commit, "siblings": [{"rfilename": name} for name in files]}).encode()
        else:
            self.server.downloads.append(file)
            body = files[file]
        if fault == "hang up":
            return
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").removesuffix("-"))
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body) - start))
        self.send_header("ETag", hashlib.new(self.server.checksum, body).hexdigest())
        self.end_headers()
        body = body[start:]
        if fault == "cut":
            body = body[: len(body) // 2]
        if fault == "wrong byte":
            body = body[:-1] + bytes([body[-1] ^ 1])
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self) -> None:
        self.do_GET()
