"""Start a server on a free loopback port, and stop it afterwards."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from gateway.bench.client import BenchError

SERVE = (sys.executable, "-P", "-m", "gateway", "serve")


@asynccontextmanager
async def launch(command: Sequence[str], log: Path) -> AsyncIterator[tuple[str, int]]:
    """Yield the URL and pid of `command --port N` once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    # A home of its own: the owner's settings and caches neither help it nor are touched by it.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ROOTSTOCK_")}
    with (
        _signals_interrupt(),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        log.open("wb") as output,
    ):
        process = subprocess.Popen(
            [*command, "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment | {"ROOTSTOCK_HOME": home},
        )
        try:
            while not _listening(port):
                if process.poll() is not None:
                    tail = log.read_text(errors="replace")[-2000:].strip()
                    raise BenchError(f"the server exited as it started:\n{tail}")
                await asyncio.sleep(0.02)
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            process.terminate()
            try:
                process.wait(timeout=10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Unwind as Ctrl-C does, at an await, or the server would be left running."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    interrupted = False

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = True
        task.cancel()

    stops = (signal.SIGTERM, signal.SIGHUP)
    heeded = [stop for stop in stops if signal.getsignal(stop) is not signal.SIG_IGN]  # nohup
    for stop in heeded:
        loop.add_signal_handler(stop, interrupt)
    try:
        yield
    finally:
        for stop in heeded:
            loop.remove_signal_handler(stop)
        if interrupted:
            raise KeyboardInterrupt


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
