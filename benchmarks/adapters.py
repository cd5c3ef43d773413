"""What adapters that share a base cost: their memory, and a mixed batch's rate against the base's.

MODEL is a Hub id or a folder, such as one from benchmarks.checkpoint. The adapters are random, and
have the shape that mlx_lm.lora trains by default. `gateway reload` adds them to the running worker.
"""

import asyncio
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import click
import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from benchmarks.harness.server import MB, ROOT, Server, serve
from gateway.bench.client import Client
from protocol.files.adapters import CONFIG, WEIGHTS
from protocol.frames import ATTENTION_PATHS
from protocol.refs import ModelRef


def write_adapter(
    folder: Path,
    base: Path,
    *,
    seed: int = 0,
    rank: int = 8,
    scale: float = 20.0,
    layers: int = 16,
    keys: list[str] | None = None,
    dtype: mx.Dtype = mx.float32,
    spread: float = 0.01,
) -> Path:
    """As mlx-lm would leave it after training. `spread` is that of the matrix that starts at 0."""
    parameters: dict[str, Any] = {"rank": rank, "scale": scale, "dropout": 0.0, "keys": keys}
    model, _ = load_model(base, lazy=True)
    mx.random.seed(seed)
    linear_to_lora_layers(model, layers, parameters)
    weights = {
        name: (mx.random.normal(each.shape) * spread if name[-1] == "b" else each).astype(dtype)
        for name, each in dict(tree_flatten(model.parameters())).items()
        if name.endswith((".lora_a", ".lora_b"))
    }
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / WEIGHTS), weights)
    config = {"fine_tune_type": "lora", "num_layers": layers, "lora_parameters": parameters}
    (folder / CONFIG).write_text(json.dumps(config))
    return folder


async def _rate(server: Server, names: list[str], tokens: int) -> float:
    """Tokens a second, from when the last reply has begun until the first has ended."""
    clients = [Client(f"http://127.0.0.1:{server.client.port}", name) for name in names]
    options: dict[str, float] = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    turns = ([{"role": "user", "content": f"Tell story {at}."}] for at in range(len(names)))
    replies = await asyncio.gather(*map(Client.chat, clients, turns, [options] * len(names)))
    await asyncio.gather(*(client.aclose() for client in clients))
    if error := next((reply.error for reply in replies if reply.error), None):
        raise click.ClickException(error)
    start, end = max(r.arrivals[0] for r in replies), min(r.arrivals[-1] for r in replies)
    # A piece of text can hold more than one token.
    pieces = [sum(start < at <= end for at in reply.arrivals) for reply in replies]
    shares = (count / len(reply.arrivals) for count, reply in zip(pieces, replies, strict=True))
    return tokens * sum(shares) / (end - start)


async def _run(
    base: Path, folder: Path, names: list[str], tokens: int, rounds: int, flags: list[str]
) -> None:
    config = folder / "config.toml"
    settings = f'speculate = "off"\ndisk_cache = 0\nmodels.base.source = {json.dumps(str(base))}\n'
    config.write_text(settings)
    batches = {
        "the base": ["base"] * len(names),
        "one adapter": [names[0]] * len(names),
        "an adapter each": names,
    }
    async with serve(ROOT, folder, *flags, quick=False) as server:
        await _rate(server, batches["the base"], tokens)  # Kernels compile at their first use.
        alone = [await _rate(server, batches["the base"], tokens) for _ in range(rounds)]
        before = await server.worker("base")
        tables = (f'models.{name} = {{base = "base", adapter = "{name}"}}\n' for name in names)
        config.write_text(settings + "".join(tables))
        await server.client.post("/reload")
        for batch in batches.values():
            await _rate(server, batch, tokens)
        rates: dict[str, list[float]] = {label: [] for label in batches}
        for _ in range(rounds):  # They take turns, so that drift falls on all alike.
            for label, batch in batches.items():
                rates[label].append(await _rate(server, batch, tokens))
        after = await server.worker("base")
    if (after["pid"], after["adapters"]) != (before["pid"], len(names)):
        raise click.ClickException("the adapters were not all served by the base's first worker")
    added, weights = after["adapter_bytes"], after["weight_bytes"]
    click.echo(
        f"{len(names)} adapters hold {added / MB:.0f} MB, {added / weights:.1%} of the base's "
        f"{weights / MB:.0f} MB of weights ({after['attention']} attention)"
    )
    was, now = before["footprint_bytes"], after["footprint_bytes"]
    click.echo(f"the worker: {was / MB:.0f} MB, then {now / MB:.0f} MB ({now / was - 1:+.1%})")
    usual = statistics.median(rates["the base"])
    for label, own in ({"the base, before any adapter": alone} | rates).items():
        rate = statistics.median(own)
        click.echo(
            f"{len(names)} streams of {label}: {rate:.1f} tokens/s "
            f"({min(own):.1f} to {max(own):.1f}), {rate / usual:.2f}x"
        )


@click.command(help=__doc__)
@click.argument("model", type=ModelRef.parse)
@click.option("--adapters", default=8, show_default=True, help="Also the number of streams.")
@click.option("--rank", default=8, show_default=True)
@click.option("--layers", default=16, show_default=True, help="Adapt so many of the last layers.")
@click.option("--key", "keys", multiple=True, help="Adapt only these, as self_attn.q_proj.")
@click.option("--tokens", default=128, show_default=True, help="Of each reply.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--attention", type=click.Choice(ATTENTION_PATHS))
def main(
    model: ModelRef,
    adapters: int,
    rank: int,
    layers: int,
    keys: list[str],
    tokens: int,
    rounds: int,
    attention: str | None,
) -> None:
    base, names = model.locate(download=True), [f"adapter{at}" for at in range(adapters)]
    with tempfile.TemporaryDirectory() as scratch:
        shape: dict[str, Any] = {"rank": rank, "layers": layers, "keys": [*keys] or None}
        for seed, name in enumerate(names):
            write_adapter(Path(scratch) / name, base, seed=seed, spread=1e-4, **shape)
        mx.clear_cache()
        flags = [f"--attention={attention}"] if attention else []
        asyncio.run(_run(base, Path(scratch), names, tokens, rounds, flags))


if __name__ == "__main__":
    main()
