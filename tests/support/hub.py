"""A stand-in for the Hugging Face Hub, serving one folder under any name."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if "/absent" in path:
            self._send(404, b"{}", {"x-error-code": "RepoNotFound"})
        elif "/tree/" in path:
            self._send(200, json.dumps([*map(_describe, hub.folder.iterdir())]).encode())
        elif path.startswith("/api/"):
            self._send(200, json.dumps({"id": "org/model", "sha": COMMIT}).encode())
        elif "/gated/" in path:
            self._send(401, b"{}", {"x-error-code": "GatedRepo"})
        else:
            self._file(hub, hub.folder / path.rpartition("/")[2])

    do_HEAD = do_GET

    def _file(self, hub, file):
        data = file.read_bytes()
        headers = {"etag": hashlib.sha256(data).hexdigest(), "x-repo-commit": COMMIT}
        if file.suffix != ".safetensors" or self.command == "HEAD":
            self._send(200, data, headers)
            return
        start = int(self.headers.get("range", "bytes=0-").removeprefix("bytes=").strip("-"))
        data = bytes(len(data) - start) if hub.garbles else data[start:]
        hub.sent += len(data[: hub.cuts_at])
        self._send(206, data, headers, hub.cuts_at)

    def _send(self, status, body, headers=None, cut=None):
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


def _describe(file):
    size, digest = file.stat().st_size, hashlib.sha256(file.read_bytes()).hexdigest()
    entry = {"type": "file", "path": file.name, "size": size, "oid": digest}
    large = {"lfs": {"oid": digest, "size": size, "pointerSize": 130}}
    return entry | large if file.suffix == ".safetensors" else entry


@contextlib.contextmanager
def serve_hub(folder):
    """Repos called `gated` and `absent` are so. `sent` counts the bytes of weights; `cuts_at` ends
    each answer of them early, and `garbles` spoils it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.sent, hub.cuts_at, hub.garbles = folder, 0, None, False
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
