"""Time decoding with a random MTP head whose acceptance is CONTROLLED, against speculation off.

FOLDER is a Qwen3.5 shape from `benchmarks.checkpoint`. The head really runs. At a very high
temperature the noise alone decides each token, and the head draws the same noise, so it is nearly
always right. Its guesses are then spoilt at random, down to the acceptance that is asked for.
"""

import json
import random
import statistics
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
from worker import startup
from worker.engine.pipeline import Pipeline
from worker.engine.speculation.policy import Policy
from worker.files import ModelFiles
from worker.model import device
from worker.model.drafters.qwen_mtp import Head
from worker.options import Options

_ROWS = [(1, 0.8), (4, 0.8), (16, 0.8), (1, 0.3), (16, 0.3)]  # streams, and acceptance
_TEMPERATURE = 1e4
_WARM_UP_TOKENS = 16


class Timed:
    def __init__(self, folder: Path, options: Options) -> None:
        self._arrivals: list[tuple[float, Output]] = []
        self.engine, _ = startup.start(ModelFiles.of(folder), options, lambda _: None, self._note)

    def _note(self, outputs: list[Output]) -> None:
        self._arrivals += [(time.perf_counter(), output) for output in outputs]

    def rate(self, streams: int, tokens: int, rng: random.Random) -> float:
        """Tokens a second, from when the last stream begins until the first ends."""
        self._arrivals.clear()
        for at in range(streams):
            sampling = Sampling(_TEMPERATURE, seed=rng.getrandbits(32))
            prompt = rng.choices(range(100, 300), k=32)
            self.engine.add(Generate(1 + at, prompt, tokens, sampling, ignore_eos=True))
        while self.engine.busy:
            self.engine.step()
        begun = max(at for at, output in self._arrivals if output.start == 0)
        ended = min(at for at, output in self._arrivals if output.finish)
        said = sum(len(o.tokens) for at, o in self._arrivals if begun < at <= ended)
        return said / (ended - begun)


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
@click.option("--runs", default=3, show_default=True, help="After one that learns the costs.")
@click.option("--memory", default="8GB", type=parse_size, help="For pages, and again for state.")
@click.option("--attention", type=click.Choice(ATTENTION_PATHS))
def controlled(folder: Path, tokens: int, runs: int, memory: int, attention: Any) -> None:
    rng, draft, wanted = random.Random(0), Pipeline._draft, [1.0]

    def spoilt(*arguments: Any) -> Any:
        return {
            stream: [token if rng.random() < wanted[0] else token ^ 1 for token in guesses]
            for stream, guesses in draft(*arguments).items()
        }

    with tempfile.TemporaryDirectory() as scratch, patch.object(Pipeline, "_draft", spoilt):
        common = {"kv_memory": memory, "state_memory": memory, "disk_cache": 0}
        options: dict[str, Any] = common | {"attention": attention}
        off = Timed(folder, Options(speculate="off", **options))
        on = Timed(folder, Options(draft=write_head(folder, Path(scratch)), **options))
        # MLX has one memory limit a process, which each engine set for itself alone. So double it.
        device.raise_limit(mx.get_memory_limit())
        heading = "Streams | Controlled acceptance | Off, tokens/s | On | Ratio | Guesses a token"
        click.echo(f"| {heading} |\n{'|---' * 6}|")
        for streams, wanted[0] in _ROWS:
            assert on.engine._speculation
            on.engine._speculation.policy = Policy()  # so that no row lives on another's balance
            off.rate(streams, _WARM_UP_TOKENS, rng)
            on.rate(streams, tokens, rng)  # in full, as it has costs to learn
            before = on.engine.load().guessed
            pairs = [[e.rate(streams, tokens, rng) for e in (off, on)] for _ in range(runs)]
            plain, ours = map(statistics.median, zip(*pairs, strict=True))
            guesses = (on.engine.load().guessed - before) / (streams * tokens * runs)
            figures = f"{plain:.1f} | {ours:.1f} | {ours / plain:.2f} | {guesses:.2f}"
            click.echo(f"| {streams} | {wanted[0]:.0%} | {figures} |")
