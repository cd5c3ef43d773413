"""Race Rootstock against mlx_lm.server, one server at a time, on FOLDER.

FOLDER is a checkpoint from `python -m benchmarks.checkpoint`, in which a word is a token.
Ratios are to the best mlx-lm entry for each figure. Rootstock's peak memory is the highest since
its launch; mlx-lm's is the row's own.
"""

import asyncio
import json
import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path

import click
import psutil  # type: ignore[import-untyped, unused-ignore]

from gateway.bench import report
from gateway.bench.client import BenchError, Client
from gateway.bench.compare import count_prompt
from gateway.bench.launch import SERVE, launch
from gateway.bench.measure import Row, measure
from gateway.bench.workloads import TASK, WORKLOADS, Size
from protocol.models import weight_bytes
from protocol.sizes import format_size

_PEER = "mlx-lm"
_COMMANDS = {
    # Its default of 10 cached prompts is too few for eight agents. An entry's own flags win.
    _PEER: [
        *(sys.executable, str(Path(__file__).with_name("peer.py"))),
        *("--decode-concurrency=32", "--prompt-concurrency=8", "--prefill-step-size=2048"),
        *("--prompt-cache-size=32", "--log-level=WARNING", "--model"),
    ],
    "rootstock": list(SERVE),
}
# mlx-lm pads the prompts that it prefills together, so on ragged ones it can do better singly.
_SINGLY = f"{_PEER} --prompt-concurrency 1"
# Each entry of its prompt cache can hold a whole batch's memory, and only the agents gain from it.
_DEFAULT_SERVERS = (_PEER, _SINGLY, f"{_SINGLY} --prompt-cache-size 1", "rootstock --speculate off")
_SEED = 0  # each server is new, so no cache has seen it


@dataclass
class Start:
    server: str
    first_answer_seconds: float | None = None
    rss_bytes: int | None = None  # of the HTTP process, the most seen after any workload
    status: object = None
    error: str | None = None


@dataclass
class Race:
    model: Path
    workloads: Sequence[str]
    size: Size
    timeout: float
    out: Path
    rows: list[Row] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)

    @property
    def weights(self) -> int:
        return weight_bytes(self.model)

    async def enter(self, server: str, timeout: float) -> None:
        start = Start(server)
        self.starts.append(start)
        try:
            async with asyncio.timeout(timeout):
                await self._run(start)
        except TimeoutError:
            start.error = f"stopped after {timeout:g} s"
        except (BenchError, psutil.Error) as error:
            start.error = str(error)
        if start.error:
            click.echo(f"{server}: {start.error}")
        self._save()

    async def _run(self, start: Start) -> None:
        kind, *flags = shlex.split(start.server)
        command = [*_COMMANDS[kind], str(self.model), *flags]
        log = self.out / f"{len(self.starts)}-{kind}.log"
        launched = time.perf_counter()
        async with (
            launch(command, log) as (url, pid),
            aclosing(Client(url, str(self.model))) as client,
        ):
            await count_prompt(client, TASK, self.timeout * 2)
            start.first_answer_seconds = time.perf_counter() - launched
            click.echo(f"{start.server}: first answer after {start.first_answer_seconds:.1f} s")
            for name in self.workloads:
                row = await measure(client, start.server, name, self.size, _SEED, self.timeout)
                self.rows.append(row)
                click.echo(report.table([row]))
                start.rss_bytes = max(start.rss_bytes or 0, psutil.Process(pid).memory_info().rss)
                start.status = await client.get("/status")
                self._save()
                if row.failures == row.requests:
                    raise BenchError(f"every {name} request failed; see {log}")

    def _save(self) -> None:
        results = report.as_json(
            self.rows, _SEED, model=str(self.model), weight_bytes=self.weights, starts=self.starts
        )
        (self.out / "race.json").write_text(results)

    def summary(self) -> str:
        lines = [["", *(start.server for start in self.starts)]]
        for label, values, higher_wins in self._figures():
            peers = [
                value
                for start, value in zip(self.starts, values, strict=True)
                if value and start.server.startswith(_PEER)
            ]
            best = (max if higher_wins else min)(peers, default=None)
            ratios = [f" ({value / best:.2f}x)" if value and best else "" for value in values]
            cells = [report.number(v) + ratio for v, ratio in zip(values, ratios, strict=True)]
            if any(values):
                lines.append([label, *cells])
        rss = [format_size(start.rss_bytes) if start.rss_bytes else "-" for start in self.starts]
        return report.columns([*lines, ["HTTP process RSS", *rss]])

    def _figures(self) -> Iterator[tuple[str, list[float | None], bool]]:
        """A label, each server's value, and whether higher is better."""
        whole = {(row.workload, row.server): row for row in self.rows if not row.failures}
        for name in self.workloads:
            rows = [whole.get((name, start.server)) for start in self.starts]
            yield f"{name}: tokens/s", [r.tokens_per_second if r else None for r in rows], True
            later = [r.later_turns_first_token_ms if r else None for r in rows]
            yield f"{name}: later first token, ms", later, False
            pauses = [r.longest_pause_ms if r and not r.stream_ended_early else None for r in rows]
            yield f"{name}: longest pause, ms", pauses, False
            peaks = [r.peak_memory_bytes if r else None for r in rows]
            above = [(peak - self.weights) / 2**20 if peak else None for peak in peaks]
            yield f"{name}: peak above weights, MB", above, False
        yield "launch to first answer, s", [s.first_answer_seconds for s in self.starts], False


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", required=True, type=Path, help="A folder for race.json and the logs.")
@click.option(
    "--server",
    "servers",
    multiple=True,
    default=_DEFAULT_SERVERS,
    help="mlx-lm or rootstock, then any flags, as one argument; repeatable.",
)
@click.option("--workload", "workloads", multiple=True, type=click.Choice(WORKLOADS))
@click.option("--num-prompts", default=Size.prompts)
@click.option("--max-tokens", default=Size.max_tokens)
@click.option("--scale", default=Size.scale, help="Multiplies every prompt's length.")
@click.option("--timeout", default=75, help="Seconds for each run of a workload.")
@click.option("--server-timeout", default=240, help="Seconds for all of one server's work.")
def main(
    folder: Path,
    out: Path,
    servers: tuple[str, ...],
    workloads: tuple[str, ...],
    num_prompts: int,
    max_tokens: int,
    scale: float,
    timeout: int,
    server_timeout: int,
) -> None:
    for server in servers:
        if server.partition(" ")[0] not in _COMMANDS:
            raise click.UsageError(f"--server {server!r} must start with mlx-lm or rootstock")
    # MLX's CUDA caches are too small for this many shapes, and it raises once they thrash.
    for cache in ("GRAPH", "SDPA", "CONV"):
        os.environ.setdefault(f"MLX_CUDA_{cache}_CACHE_SIZE", "8192")
    context = json.loads((folder / "config.json").read_text())["max_position_embeddings"]
    size = Size(num_prompts, max_tokens, scale, context=context, template_tokens=3)
    out.mkdir(parents=True, exist_ok=True)
    race = Race(folder.resolve(), workloads or WORKLOADS, size, timeout, out)
    for server in dict.fromkeys(servers):
        asyncio.run(race.enter(server, server_timeout))
    click.echo(f"\n{race.summary()}\n{report.machine()['hardware']}")
    if any(start.error for start in race.starts) or any(row.failures for row in race.rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
