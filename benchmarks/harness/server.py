"""A gateway from any checkout, with a settings file and a home of its own."""

import asyncio
import contextlib
import json
import os
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import psutil

from benchmarks.harness.client import Client, Json
from gateway.bench.launch import SERVE, launch

MB = 2**20
ROOT = Path(__file__).parents[2]

_QUICK = Path(__file__).parent / "quick"

checkout_option = click.option(
    "--checkout",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default=ROOT,
    help="Run the gateway of this checkout. Default: the one that holds this benchmark.",
)


@dataclass(frozen=True)
class Server:
    client: Client
    process: psutil.Process

    async def workers(self) -> list[Json]:
        """The entries in /status of the models that are not unloaded."""
        return list((await self.client.get("/status"))["workers"])

    async def worker(self, model: str) -> Json:
        status = await self.client.get("/status")
        entries: list[Json] = status["workers"] + status["unloaded"]
        return next(entry for entry in entries if entry["model"] == model)

    def cpu_seconds(self) -> dict[str, float]:
        """A worker's time is counted once it has exited."""
        times = self.process.cpu_times()
        return {
            "clients": time.process_time(),
            "gateway": times.user + times.system,
            "workers": times.children_user + times.children_system,
        }

    async def load(self, model: str) -> Json:
        return await self.client.post(f"/v1/models/{model}/load")

    async def unload(self, model: str) -> None:
        await self.client.post(f"/v1/models/{model}/unload")


@contextlib.asynccontextmanager
async def serve(
    checkout: Path, folder: Path, *flags: str, through: Sequence[str] = (), quick: bool = True
) -> AsyncIterator[Server]:
    """Serve `folder`'s config.toml, and log to its `log`. `through` is a command that execs it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    folders = [checkout, quick and _QUICK, os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(str(each) for each in folders if each)
    exact = "MLX_ENABLE_TF32=0"  # Replies are compared exactly.
    command = [*through, "env", f"PYTHONPATH={path}", exact, *SERVE, "--offline", *flags]
    async with launch([*command, f"--config={folder}/config.toml"], folder / "log") as (url, pid):
        yield Server(Client(int(url.rpartition(":")[2])), psutil.Process(pid))


def write_settings(folder: Path, models: dict[str, Json], **top: Any) -> None:
    """Each model is in the folder of its name, unless its table gives a source."""
    lines = [f"{key} = {json.dumps(value)}" for key, value in top.items() if value is not None]
    for name, table in models.items():
        lines.append(f"[models.{name}]")
        lines += [f"{k} = {json.dumps(v)}" for k, v in ({"source": f"./{name}"} | table).items()]
    (folder / "config.toml").write_text("\n".join(lines) + "\n")


async def until(condition: Callable[[], Awaitable[object]], seconds: float) -> bool:
    """Whether it came true in that time."""
    deadline = time.monotonic() + seconds
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.05)
    return True


def log_tail(folder: Path) -> str:
    """The end of the log, without stacks and the line that each request has."""
    lines = (folder / "log").read_text(errors="replace").splitlines()
    return "\n".join([x for x in lines if " id=" not in x and " line " not in x][-80:])
