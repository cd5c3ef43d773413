"""Fit the workloads to the servers at hand, and run them on one server after another."""

import asyncio
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.bench.client import BenchError, Client
from gateway.bench.launch import SERVE, launch
from gateway.bench.measure import Row, measure
from gateway.bench.workloads import TASK, Size, build, words
from protocol.models import ModelRef

_CONTEXT_FIELDS = ("context_length", "max_model_len")  # Rootstock's, and vLLM's
_SAMPLE_WORDS = 32


@dataclass(frozen=True)
class Comparison:
    workloads: Sequence[str]
    size: Size
    seed: int
    timeout: float
    progress: Callable[[str], None]

    async def on_own_gateway(self, model: str, flags: Sequence[str], *, offline: bool) -> list[Row]:
        reference = ModelRef.parse(model)
        reference.locate(download=not offline)  # here, where its progress can be seen
        self.progress(f"Starting a gateway for {reference.name}")
        with tempfile.TemporaryDirectory() as folder:
            async with launch([*SERVE, *flags, model], Path(folder, "gateway.log")) as (url, _):
                return await self.on_servers({"rootstock": url}, reference.name)

    async def on_servers(
        self, urls: dict[str, str], model: str | None, api_key: str | None = None
    ) -> list[Row]:
        """`urls` maps the name of each server's rows to its address."""
        async with AsyncExitStack() as stack:
            clients = {}
            for server, url in urls.items():
                clients[server] = Client(url, model or "", api_key)
                stack.push_async_callback(clients[server].aclose)
            size = await self._fit(list(clients.values()))
            for name in self.workloads:
                build(name, size, "")  # refuse a size that can't fit before spending any time
            rows: list[Row] = []
            for server, client in clients.items():
                for name in self.workloads:
                    total = len(clients) * len(self.workloads)
                    self.progress(f"[{len(rows) + 1}/{total}] {name} on {server}")
                    rows.append(await measure(client, server, name, size, self.seed, self.timeout))
            return rows

    async def _fit(self, clients: list[Client]) -> Size:
        """One size for all, so that all get the same prompts."""
        for client in clients:
            await _choose_model(client)
        bare = await count_prompt(clients[0], TASK, self.timeout)
        sample = f"{words(_SAMPLE_WORDS, 'sample')} {TASK}"
        longer = await count_prompt(clients[0], sample, self.timeout)
        per_word = max((longer - bare) / _SAMPLE_WORDS, 1)
        # Only now: a model that is still loading may not know its context yet.
        contexts = [self.size.context, *[await _context(client) for client in clients]]
        return replace(
            self.size,
            context=min(filter(None, contexts), default=None),
            tokens_per_word=per_word,
            template_tokens=max(round(bare - per_word * len(TASK.split())), 0),
        )


async def count_prompt(client: Client, prompt: str, timeout: float) -> int:
    """Get a short answer, waiting for the model to load, and return its prompt's tokens."""
    try:
        async with asyncio.timeout(timeout):
            options = {"max_tokens": 4, "temperature": 0.0}
            reply = await client.chat([{"role": "user", "content": prompt}], options)
    except TimeoutError:
        raise BenchError(f"{client.url} gave no answer in {timeout:g} s; raise --timeout") from None
    if reply.error:
        raise BenchError(f"{client.url} failed a first short request: {reply.error}")
    return reply.usage.prompt_tokens


async def _models(client: Client) -> dict[str, dict[str, object]]:
    listed = (await client.get("/v1/models")).get("data")
    entries = listed if isinstance(listed, list) else []
    return {str(entry.get("id")): entry for entry in entries if isinstance(entry, dict)}


async def _choose_model(client: Client) -> None:
    models = await _models(client)
    if client.model:
        return
    if len(models) != 1:
        raise BenchError(
            f"{client.url} lists {len(models)} models {list(models)}; "
            "name the one to measure as MODEL, and give --api-key if the server has one"
        )
    (client.model,) = models


async def _context(client: Client) -> int | None:
    entry = (await _models(client)).get(client.model, {})
    return next((n for key in _CONTEXT_FIELDS if isinstance(n := entry.get(key), int)), None)
