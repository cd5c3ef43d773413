"""Keep a Mac from idle sleep while there is work. Using the GPU doesn't."""

import asyncio
import logging
import os
import shutil
import subprocess
from collections.abc import Callable

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1


async def keep_awake(busy: Callable[[], bool]) -> None:
    """Until cancelled. Best effort: after a failure the Mac sleeps as it otherwise would."""
    if not (program := shutil.which("caffeinate")):
        return
    try:
        while True:
            if busy():
                await _hold(program, busy)
            await asyncio.sleep(_CHECK_SECONDS)
    except OSError as error:
        log.warning("can't keep this Mac awake while busy: %s", error)


async def _hold(program: str, busy: Callable[[], bool]) -> None:
    command = [program, "-i", "-w", str(os.getpid())]  # -w: it ends even if the gateway is killed
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as child:
        try:
            while busy():
                if (status := child.poll()) is not None and status >= 0:
                    raise OSError(f"caffeinate exited with status {status}")
                if status is not None:  # a signal, such as the Ctrl-C that starts a drain
                    return
                await asyncio.sleep(_CHECK_SECONDS)
        finally:
            child.kill()
