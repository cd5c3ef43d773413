"""What the prefix cache costs and saves."""

import random
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import click

from protocol.frames import Generate, Output
from protocol.models import ModelRef
from worker.cache.geometry import Footprint, Geometry
from worker.cache.store import Store
from worker.engine.pace import Pace
from worker.engine.scheduler import Scheduler
from worker.options import Options


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model", type=ModelRef.parse)
@click.option("--tokens", default=1000)
def restore(model: ModelRef, tokens: int) -> None:
    """Time a prompt's first token cold, and in a fresh engine that has it only on disk."""
    from worker.startup import start

    folder = model.locate(download=True)
    prompt = random.Random(0).choices(range(100, 300), k=tokens)
    with tempfile.TemporaryDirectory() as home, patch.dict("os.environ", ROOTSTOCK_HOME=home):
        for label in ("cold", "from disk", "from disk"):
            outputs: list[Output] = []
            engine, _ = start(folder, Options(), lambda _: None, outputs.extend)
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
def scheduling() -> None:
    """Time hashing, planning and publishing for long prompts, with no model."""
    for tokens in (10_000, 100_000):
        runs = [_schedule(tokens) for _ in range(5)]
        cold, hit = (statistics.median(column) * 1e6 / tokens for column in zip(*runs, strict=True))
        click.echo(f"{tokens:,} tokens: {cold:.2f} µs a token cold, {hit:.2f} on a hit")


def _schedule(tokens: int) -> list[float]:
    geometry = Geometry.fit(Footprint(1, 1, 1024, 1), 2 * tokens, 8 * tokens, 256)
    scheduler = Scheduler(Store(geometry), Pace(512, 512, 1 << 62))
    prompt = random.Random(0).choices(range(150_000), k=tokens)
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        sequence = scheduler.add(Generate(1, prompt, 1))
        while not sequence.unread:
            for work in scheduler.plan({}).prefills:
                scheduler.commit(*work)
        scheduler.remove(sequence)
        seconds.append(time.perf_counter() - began)
    return seconds


if __name__ == "__main__":
    main()
