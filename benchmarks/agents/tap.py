"""A relay between an agent and the gateway, which notes each turn's counts as they pass."""

import contextlib
import json
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx2


@dataclass(frozen=True)
class Exchange:
    path: str
    status: int
    request: bytes
    response: bytes

    @property
    def is_turn(self) -> bool:
        """Requests on the side, as for a title, have no tools."""
        return bool(self.request and json.loads(self.request).get("tools"))

    @property
    def counts(self) -> tuple[int, int]:
        """The prompt's tokens, and how many of them were cached."""
        events = re.findall(rb"^data: (\{.*)$", self.response, re.MULTILINE)
        last = json.loads(next(event for event in reversed(events) if b'"usage":{' in event))
        usage = last.get("response", last)["usage"]
        if (cached := usage.get("cache_read_input_tokens")) is not None:
            return usage["input_tokens"] + cached, cached
        side = "input" if "input_tokens" in usage else "prompt"
        return usage[f"{side}_tokens"], usage[f"{side}_tokens_details"]["cached_tokens"]


@contextlib.contextmanager
def tap(url: str) -> Iterator[tuple[str, list[Exchange]]]:
    """Yield an address that stands for `url`, and the list of what has passed."""
    passed: list[Exchange] = []

    class Relay(BaseHTTPRequestHandler):
        def relay(self) -> None:
            request = self.rfile.read(int(self.headers.get("content-length", 0)))
            chunks = []
            with upstream.stream(
                self.command, self.path, content=request, headers=self.headers.items()
            ) as response:
                self.send_response(response.status_code)
                self.send_header("content-type", response.headers["content-type"])
                self.end_headers()
                with contextlib.suppress(ConnectionError):  # an agent may exit mid-reply
                    for chunk in response.iter_bytes():
                        chunks.append(chunk)
                        self.wfile.write(chunk)
            passed.append(Exchange(self.path, response.status_code, request, b"".join(chunks)))

        do_GET = do_HEAD = do_POST = relay

        def log_message(self, *_: Any) -> None:
            pass

    with (
        httpx2.Client(base_url=url, timeout=None, trust_env=False) as upstream,
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server,
    ):
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", passed
        finally:
            server.shutdown()
