"""Time decoding with a random MTP head whose acceptance is CONTROLLED, against speculation off.

FOLDER is a Qwen3.5 shape from `benchmarks.checkpoint`. The head really runs. At a very high
temperature the noise alone decides each token, and the head draws the same noise, so it is nearly
always right. Its guesses are then spoilt at random, down to the acceptance that is asked for.

A host's pace can drift by a fifth between runs, so the two engines take short turns within each.
Their pools are at full size throughout, as in a worker that has been busy for a while.
"""

import gc
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import mlx.core as mx
from mlx.nn.layers.quantized import quantize
from mlx.utils import tree_flatten
from mlx_lm.models.qwen3_5 import TextModelArgs

from benchmarks.sweep.build import save
from protocol.files.folder import read_json
from protocol.frames import ATTENTION_PATHS, Generate, Output, Sampling
from protocol.sizes import parse_size
from worker import garbage, startup
from worker.cache import store
from worker.engine.pipeline import Pipeline
from worker.engine.speculation.policy import Policy
from worker.files import ModelFiles
from worker.model import device
from worker.model.drafters.qwen_mtp import Head
from worker.options import Options

_ROWS = [(1, 0.8), (4, 0.8), (16, 0.8), (1, 0.3), (16, 0.3)]  # streams, and acceptance
_LONE_RUNS = 3  # One stream gets this many times the runs, as it has the fewest guesses to average.
_TEMPERATURE = 1e4
_WARM_UP_TOKENS = 16
_TURN_SECONDS = 1.0  # A turn's first step has none to overlap, so a turn must hold many.


class Timed:
    """An engine, and a clock that runs only during its turns."""

    def __init__(self, folder: Path, options: Options) -> None:
        self._arrivals: list[tuple[float, Output]] = []
        self._away = 0.0  # seconds between its turns
        self._left = time.perf_counter()
        self.engine, _ = startup.start(ModelFiles.of(folder), options, lambda _: None, self._note)

    @property
    def said(self) -> int:
        return sum(len(output.tokens) for _, output in self._arrivals)

    def _note(self, outputs: list[Output]) -> None:
        self._arrivals += [(time.perf_counter() - self._away, output) for output in outputs]

    def ask(self, requests: list[Generate]) -> None:
        self._arrivals.clear()
        for request in requests:
            self.engine.add(request)

    def take_turn(self) -> None:
        began, pipeline = time.perf_counter(), self.engine._pipeline
        self._away += began - self._left
        if pipeline._ended:  # or its policy would count the other engine's turn
            pipeline._ended += began - self._left
        while self.engine.busy and time.perf_counter() < began + _TURN_SECONDS:
            garbage.collect_if_due()
            self.engine.step()
        pipeline.settle()
        device.wait()
        self._left = time.perf_counter()

    def window(self) -> tuple[int, float]:
        """The tokens and seconds from when the last stream begins until the first ends."""
        begun = max(at for at, output in self._arrivals if output.start == 0)
        ended = min(at for at, output in self._arrivals if output.finish)
        return sum(len(o.tokens) for at, o in self._arrivals if begun < at <= ended), ended - begun


def race(
    engines: list[Timed], streams: int, tokens: int, rng: random.Random
) -> list[tuple[int, float]]:
    """Each engine gets the same requests, and the one that is behind takes the next turn."""
    requests = []
    for at in range(streams):
        sampling = Sampling(_TEMPERATURE, seed=rng.getrandbits(32))
        prompt = rng.choices(range(100, 300), k=32)
        requests.append(Generate(1 + at, prompt, tokens, sampling, ignore_eos=True))
    for each in engines:
        each.ask(requests)
    while busy := [each for each in engines if each.engine.busy]:
        min(busy, key=lambda each: each.said).take_turn()
    return [each.window() for each in engines]


def rate(*windows: tuple[int, float]) -> float:
    return sum(tokens for tokens, _ in windows) / sum(seconds for _, seconds in windows)


def write_head(target: Path, folder: Path) -> Path:
    config = read_json(target / "config.json")
    text = config.get("text_config") or config
    head: Any = Head(TextModelArgs.from_dict(json.loads(json.dumps(text))))
    if packing := config.get("quantization"):
        quantize(head, packing["group_size"], packing["bits"])
    weights: dict[str, mx.array] = dict(tree_flatten(head.parameters()))
    return save(folder, {"model_type": "qwen3_5_mtp", "text_config": text}, weights)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--tokens", default=256, show_default=True, help="Of each reply.")
@click.option("--runs", default=3, show_default=True, help="After a warm-up; 3x for one stream.")
@click.option("--memory", default="8GB", type=parse_size, help="For pages, and again for state.")
@click.option("--attention", type=click.Choice(ATTENTION_PATHS))
def controlled(folder: Path, tokens: int, runs: int, memory: int, attention: Any) -> None:
    rng, draft, wanted = random.Random(0), Pipeline._draft, [1.0]

    def spoilt(*arguments: Any) -> Any:
        return {
            stream: [token if rng.random() < wanted[0] else token ^ 1 for token in guesses]
            for stream, guesses in draft(*arguments).items()
        }

    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(Pipeline, "_draft", spoilt),
        patch.object(store, "_MIN_GROWTH_BYTES", memory),
    ):
        common = {"kv_memory": memory, "state_memory": memory, "disk_cache": 0}
        options: dict[str, Any] = common | {"attention": attention}
        off = Timed(folder, Options(speculate="off", **options))
        on = Timed(folder, Options(draft=write_head(folder, Path(scratch)), **options))
        # MLX has one memory limit a process, which each engine set for itself alone. So double it.
        device.raise_limit(mx.get_memory_limit())
        garbage.freeze()
        gc.disable()  # as in a worker's main loop
        heading = "Streams | Controlled acceptance | Off, tokens/s | On | Ratio | In each run"
        click.echo(f"| {heading} | Guesses a token |\n{'|---' * 7}|")
        for streams, wanted[0] in _ROWS:
            assert on.engine._speculation
            on.engine._speculation.policy = Policy()  # so that no row lives on another's balance
            race([off], streams, _WARM_UP_TOKENS, rng)
            race([on], streams, tokens, rng)  # in full, as it has costs to learn
            before = on.engine.load().guessed
            count = runs * (_LONE_RUNS if streams == 1 else 1)
            pairs = [race([off, on], streams, tokens, rng) for _ in range(count)]
            plain, ours = (rate(*windows) for windows in zip(*pairs, strict=True))
            ratios = ", ".join(f"{rate(own) / rate(other):.2f}" for other, own in pairs)
            guesses = (on.engine.load().guessed - before) / (streams * tokens * count)
            figures = f"{plain:.1f} | {ours:.1f} | {ours / plain:.2f} | {ratios} | {guesses:.2f}"
            click.echo(f"| {streams} | {wanted[0]:.0%} | {figures} |")
