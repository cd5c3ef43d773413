"""One OpenAI-style server, seen from outside: what it offers, and timed streamed replies."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import httpx2
import msgspec

Message = dict[str, str]


class BenchError(Exception):
    """The benchmark can't go on; the message says why."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


@dataclass
class Reply:
    """Times are `time.perf_counter` readings."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # one for each piece of text
    pieces: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    finished: bool = False
    error: str | None = None

    def read(self, data: bytes, now: float) -> None:
        chunk = _CHUNK.decode(data)
        if chunk.error:
            self.error = f"error event: {chunk.error!r:.200}"
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            self.finished |= choice.finish_reason is not None
            delta = choice.delta
            if delta and (text := delta.content or delta.reasoning_content or delta.reasoning):
                self.pieces.append(text)
                self.arrivals.append(now)

    def fault(self) -> str | None:
        if not self.finished:
            return "the stream ended without a finish reason"
        if not self.pieces:
            return "the reply was empty"
        if self.usage.completion_tokens <= 0:
            return "the stream carried no usage"
        return None


class Client:
    def __init__(self, url: str, model: str = "", api_key: str | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = model
        try:
            address = httpx2.URL(self.url)
        except httpx2.InvalidURL:
            address = httpx2.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise BenchError(f"{url!r} is not a server's URL; write it like http://127.0.0.1:8000")
        self._http = httpx2.AsyncClient(
            base_url=address,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            # A connection a request, so that none is reused just as the server closes it.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=None,
            trust_env=False,  # a proxy would be measured too
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def get(self, path: str) -> dict[str, Any]:
        """An optional route's JSON: empty if the server lacks it."""
        try:
            response = await self._http.get(path, timeout=10)
            body = response.json() if response.is_success else {}
        except httpx2.ConnectError as error:
            raise BenchError(f"can't connect to {self.url}; is the server running?") from error
        except (httpx2.HTTPError, ValueError):
            return {}
        return body if isinstance(body, dict) else {}

    async def peak_memory(self) -> int | None:
        """MLX's peak in the model's worker, weights included. Only Rootstock reports it."""
        try:
            workers = (await self.get("/status")).get("workers")
        except BenchError:
            return None
        peaks = (
            worker.get("peak_memory_bytes")
            for worker in (workers if isinstance(workers, list) else [])
            if isinstance(worker, dict) and worker.get("model") == self.model
        )
        return next(peaks, None)

    async def chat(
        self,
        messages: list[Message],
        options: dict[str, float],
        on_text: Callable[[Reply], None] = lambda reply: None,
    ) -> Reply:
        """Stream one reply. Whatever goes wrong becomes the reply's `error`."""
        # No seed: mlx_lm.server would take a seeded request out of its batch.
        body = {
            "model": self.model,
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        reply = Reply()
        try:
            async with self._http.stream("POST", "/v1/chat/completions", json=body) as response:
                if not response.is_success:
                    await response.aread()
                    reply.error = f"HTTP {response.status_code}: {response.text!r:.200}"
                    return reply
                rest = b""
                async for received in response.aiter_bytes():
                    now = time.perf_counter()
                    *lines, rest = (rest + received).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                            reply.read(data, now)
                    on_text(reply)
        except (httpx2.HTTPError, msgspec.DecodeError) as error:
            reply.error = reply.error or f"{type(error).__name__}: {error}"
        reply.error = reply.error or reply.fault()
        return reply
