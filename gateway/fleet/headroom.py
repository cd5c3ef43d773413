"""Whether the machine has memory free now. The budget can't know what other programs hold."""

import asyncio
import logging
import os
import subprocess
import sys
from pathlib import Path

from protocol.sizes import format_size

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10


def installed() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available() -> int:
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "kern.memorystatus_level"]
        percent = int(subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=2))
        return installed() * percent // 100
    _, _, rest = Path("/proc/meminfo").read_text().partition("MemAvailable:")
    return int(rest.partition("kB")[0]) * 1024


async def await_free(size: int) -> None:
    """A killed worker's memory can be slow to come back. Best effort, and never for long."""
    try:
        for waited in range(_PATIENCE_SECONDS):
            if (free := await asyncio.to_thread(available)) >= size:
                return
            if not waited:
                log.warning(
                    "waiting to restart: %s is free, and the weights take %s",
                    format_size(free),
                    format_size(size),
                )
            await asyncio.sleep(1)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        log.warning("can't tell how much memory is free: %s", error)
