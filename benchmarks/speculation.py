"""What prompt lookup gains on a reply that copies, and loses on one that doesn't."""

import asyncio
import inspect
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import click
import httpx2

from gateway.bench.launch import SERVE, launch
from protocol import sizes
from protocol.models import ModelRef
from worker.engine.lookup import Lookup

_TOKENS = 256
_RUNS = 5


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def speed(folder: Path) -> None:
    """Time one stream over HTTP, on FOLDER from `benchmarks.checkpoint --puppet`."""
    off, on = (asyncio.run(_rates(folder, mode)) for mode in ("off", "lookup"))
    for case, without in off.items():
        click.echo(
            f"{case}: {without:.0f} tokens/s off, {on[case]:.0f} on, {on[case] / without:.2f}x"
        )


async def _rates(folder: Path, mode: str) -> dict[str, float]:
    reply = list(range(600, 600 + _TOKENS))  # what the puppet says after token 599
    edited = [token if token % 50 else 300 for token in reply]
    prompts = {"copies, but for every 50th token": edited, "matches nothing": reply[::-1]}
    rates = {}
    with tempfile.TemporaryDirectory() as scratch:
        command = [*SERVE, str(folder), "--speculate", mode]
        async with (
            launch(command, Path(scratch, "log")) as (url, _),
            httpx2.AsyncClient(base_url=url, timeout=300, trust_env=False) as client,
        ):
            for (case, prompt), runs in zip(prompts.items(), itertools.count(0, 10), strict=False):
                seconds = []
                for run in range(runs, runs + 1 + _RUNS):
                    # Its own first token, so that no run finds its prompt cached.
                    body = {"prompt": [301 + run, *prompt, 599], "max_tokens": _TOKENS}
                    began = time.perf_counter()
                    answer = await client.post("/v1/completions", json=body | {"temperature": 0})
                    seconds.append(time.perf_counter() - began)
                    if answer.raise_for_status().json()["usage"]["completion_tokens"] != _TOKENS:
                        raise click.ClickException(f"{folder} is not a puppet")
                rates[case] = _TOKENS / statistics.median(seconds[1:])
    return rates


@main.command()
@click.argument("model", type=ModelRef.parse)
def acceptance(model: ModelRef) -> None:
    """Have MODEL edit a function, and count how many of the guesses at its reply are right."""
    import mlx_lm

    module, tokenizer, *_ = mlx_lm.load(str(model.locate(download=True)))
    source = inspect.getsource(sizes.format_size)
    task = f"```python\n{source}```\nRewrite this function with `power` renamed to `exponent`."
    tokens = list(
        tokenizer.apply_chat_template(
            [{"role": "user", "content": task}], add_generation_prompt=True
        )
    )
    reply = [step.token for step in mlx_lm.stream_generate(module, tokenizer, tokens, 200)]
    click.echo(tokenizer.decode(reply))
    lookup, whole, guessed, accepted, steps = Lookup(), tokens + reply, 0, 0, 0
    while len(tokens) < len(whole):
        guess, truth = lookup.guess(tokens), whole[len(tokens) :]
        pairs = zip(guess, truth[:-1], strict=False)
        right = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        tokens += truth[: right + 1]
        if guess:
            lookup.judged(tokens, right)
        guessed, accepted, steps = guessed + len(guess), accepted + right, steps + 1
    click.echo(f"{accepted} of {guessed} guesses right; {len(reply)} tokens in {steps} steps")


if __name__ == "__main__":
    main()
