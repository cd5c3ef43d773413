"""What the prefix cache costs and saves."""

import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import click
import httpx2

from gateway.bench.launch import SERVE, launch
from protocol.frames import Generate, Output
from protocol.refs import ModelRef
from worker import environment
from worker.cache.geometry import Footprint, Geometry
from worker.cache.store import Store
from worker.engine.pacing import Pacer
from worker.engine.scheduler import Scheduler
from worker.files import ModelFiles
from worker.model.batch import Limits
from worker.options import Options

_ADVICE = (
    "Its rootstock may be a dwarfing one, or its soil may drain badly. Water it deeply once a "
    "week, keep the grass from its trunk, and prune it in winter."
)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model", type=ModelRef.parse)
@click.option("--tokens", default=1000)
def restore(model: ModelRef, tokens: int) -> None:
    """Time a prompt's first token cold, and in a fresh engine that has it only on disk."""
    environment.prepare(wired=False)  # as a worker does, before MLX is imported
    from worker.startup import start

    folder = model.locate(download=True)
    prompt = random.Random(0).choices(range(100, 300), k=tokens)
    with tempfile.TemporaryDirectory() as home, patch.dict("os.environ", ROOTSTOCK_HOME=home):
        for label in ("cold", "from disk", "from disk"):
            outputs: list[Output] = []
            engine, _ = start(ModelFiles.of(folder), Options(), lambda _: None, outputs.extend)
            size = sum(file.stat().st_size for file in Path(home).glob("cache/*/*"))
            began = time.perf_counter()
            engine.add(Generate(1, prompt, 1))
            while not outputs:
                engine.step()
            line = f"{label}: first token after {time.perf_counter() - began:.3f} s"
            if size:
                rate = size / 1e9 / engine.load().restore_seconds
                line += f"; {outputs[0].restored} tokens, {size / 1e9:.2f} GB at {rate:.2f} GB/s"
            click.echo(line)
            engine.close()


@main.command()
@click.argument("model")
@click.option("--turns", default=16, help="Questions and answers before the last question.")
@click.option("--restarts", default=3)
def restart(model: str, turns: int, restarts: int) -> None:
    """Time a conversation's first token over HTTP: cold, and after each restart of the gateway."""
    talk = []
    for tree in range(turns):
        talk += [
            {"role": "user", "content": f"Tree {tree} of the orchard has grown little. Why?"},
            {"role": "assistant", "content": _ADVICE},
        ]
    with tempfile.TemporaryDirectory() as home:
        for run, label in enumerate(["cold", *["after a restart"] * restarts]):
            # As when a conversation goes on, no run has seen the last question.
            question = {"role": "user", "content": f"{run + 2} more are ill. What now?"}
            result = asyncio.run(_first_token(model, Path(home), [*talk, question]))
            click.echo(f"{label}: {result}")


async def _first_token(model: str, home: Path, messages: list[dict[str, str]]) -> str:
    command = ["env", f"ROOTSTOCK_HOME={home}", *SERVE, f"timed={model}"]
    async with (
        launch(command, home / "log") as (url, _),
        httpx2.AsyncClient(base_url=url, timeout=900, trust_env=False) as http,
    ):
        listening = time.perf_counter()
        (await http.post("/v1/models/timed/load")).raise_for_status()
        began = time.perf_counter()
        reply = await http.post(
            "/v1/chat/completions", json={"messages": messages, "max_tokens": 1}
        )
        seconds, usage = time.perf_counter() - began, reply.raise_for_status().json()["usage"]
    return (
        f"loaded in {began - listening:.1f} s, then the first token in {seconds:.2f} s; "
        f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']} cached"
    )


@main.command()
def scheduling() -> None:
    """Time hashing, planning and publishing for long prompts, with no model."""
    for tokens in (10_000, 100_000):
        runs = [_schedule(tokens) for _ in range(5)]
        cold, hit = (statistics.median(column) * 1e6 / tokens for column in zip(*runs, strict=True))
        click.echo(f"{tokens:,} tokens: {cold:.2f} µs a token cold, {hit:.2f} on a hit")


def _schedule(tokens: int) -> list[float]:
    geometry = Geometry.fit(Footprint(1, 1, 1024, 1), 2 * tokens, 8 * tokens, 256)
    scheduler = Scheduler(Store(geometry), Pacer(Limits(512, 512, 1 << 62, 1, packs=True), 0))
    prompt = random.Random(0).choices(range(150_000), k=tokens)
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        sequence = scheduler.sequences.add(Generate(1, prompt, 1))
        while not sequence.emitted:
            for span in scheduler.plan().spans:
                scheduler.commit(span, [0] * span.logits)
        scheduler.sequences.remove(sequence)
        seconds.append(time.perf_counter() - began)
    return seconds


if __name__ == "__main__":
    main()
