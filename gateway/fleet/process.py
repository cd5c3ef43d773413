"""A worker process that the gateway started."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gateway.config import API_KEY_VARIABLE, Settings

_GRACE_SECONDS = 3


class Process:
    def __init__(self, name: str, folder: Path, endpoint: str, settings: Settings) -> None:
        # The worker exits when this pipe closes, so it can't outlive even a killed gateway.
        theirs, self._lifeline = os.pipe()
        options = {
            "model": f"{name}={folder}",
            "connect": endpoint,
            "kv-memory": settings.kv_memory,
            "max-context": settings.max_context,
            "attention": settings.attention,
            "lifeline": theirs,
        }
        flags = [f"--{flag}={value}" for flag, value in options.items() if value is not None]
        # Ctrl-C goes to the whole process group. The child inherits this mask and so never sees
        # it, which lets the gateway drain first.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "worker", *flags],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs],
                env={key: value for key, value in os.environ.items() if key != API_KEY_VARIABLE},
            )
        except OSError:
            os.close(self._lifeline)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(theirs)
        self.pid = self._child.pid
        waiter = ThreadPoolExecutor(1)  # its own, so as not to hold a thread that tokenises
        self._exit = asyncio.wrap_future(waiter.submit(self._child.wait))
        self._exit.add_done_callback(lambda _: os.close(self._lifeline))
        waiter.shutdown(wait=False)

    async def wait(self) -> str:
        """Wait for the exit, and say how it came."""
        status = await asyncio.shield(self._exit)
        if status < 0:
            return f"the worker was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the worker exited with status {status}"

    async def stop(self) -> None:
        """Ask first: on macOS a killed process can leave its memory wired."""
        self._child.terminate()
        await asyncio.wait([self._exit], timeout=_GRACE_SECONDS)
        self._child.kill()
        await self.wait()
