"""What happens when a worker goes: the gateway's own are replaced, and others are let go."""

import asyncio
import logging
from collections.abc import Callable

from gateway.fleet.model import Model
from gateway.fleet.process import Process
from gateway.fleet.worker import Worker
from protocol.frames import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.1  # a `Fatal` frame can arrive just after the exit that it explains


async def supervise(model: Model, spawn: Callable[[], Process]) -> None:
    """Keep a worker running for `model` until cancelled, or until one fails to load."""
    try:
        model.process = spawn()  # first, so that weights and tokenizer load side by side
        await model.read_checkpoint()
        while model.failure is None:
            reason = await model.process.wait()
            await asyncio.sleep(_LAST_WORDS_SECONDS)
            worker, model.worker = model.worker, None
            if worker:
                worker.lose(reason)
                reason = worker.lost or reason
            if worker and worker.ready:
                log.warning("restarting %s: %s", model.name, reason)
                model.process = spawn()
            else:
                model.fail(reason)
    except OSError as error:
        model.fail(f"its worker can't be started: {error}")
    finally:
        if model.process:
            await model.process.stop()
        model.process = model.worker = None


async def watch(model: Model, worker: Worker) -> None:
    """Follow a worker that was started by hand, until it goes."""
    await model.read_checkpoint()
    while worker.lost is None and worker.connected():
        await asyncio.sleep(HEARTBEAT_SECONDS)
    model.fail(worker.lost or "its worker, which was started by hand, has gone")
