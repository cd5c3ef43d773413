"""One served name. It outlives its workers, and holds the requests that wait for the next."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gateway.config import MAX_QUEUE
from gateway.errors import QueueFull, Unavailable
from gateway.fleet.process import Process
from gateway.fleet.worker import Worker
from gateway.text.checkpoint import Checkpoint, read_checkpoint, trained_context
from protocol.frames import Ready

log = logging.getLogger(__name__)

State = Literal["loading", "ready", "failed"]


@dataclass(frozen=True)
class Serving:
    """All that a request needs of a model that is ready."""

    worker: Worker
    ready: Ready
    checkpoint: Checkpoint


class Model:
    def __init__(self, name: str, folder: Path, max_context: int | None = None) -> None:
        self.name = name
        self.folder = folder
        self.created = int(time.time())
        self.process: Process | None = None  # none for a worker started by hand
        self.worker: Worker | None = None
        self.failure: str | None = None
        self.admitted = 0
        self._expected_context = min(
            filter(None, [max_context, trained_context(folder)]), default=None
        )
        self._checkpoint: Checkpoint | None = None
        self._changed = asyncio.Event()

    @property
    def state(self) -> State:
        if self.failure is not None:
            return "failed"
        return "ready" if self._serving() else "loading"

    @property
    def context(self) -> int | None:
        """What the worker can hold; until it has said, what the checkpoint and the flags allow."""
        if self.worker and self.worker.ready:
            return self.worker.ready.context
        return self._expected_context

    @contextmanager
    def admit(self, choices: int) -> Iterator[None]:
        """Hold places in the queue, from before the model is ready until the reply ends."""
        if self.admitted + choices > MAX_QUEUE:
            raise QueueFull(
                f"{self.name} has {self.admitted} replies running or waiting, and takes at most "
                f"{MAX_QUEUE}; try again shortly"
            )
        self.admitted += choices
        try:
            yield
        finally:
            self.admitted -= choices

    async def serving(self) -> Serving:
        """Wait until the model is ready, or raise if it has failed."""
        while self.failure is None:
            if serving := self._serving():
                return serving
            self._changed.clear()
            await self._changed.wait()
        raise Unavailable(f"{self.name} can't be served: {self.failure}")

    async def read_checkpoint(self) -> None:
        """Load the tokenizer, while the worker loads the weights."""
        try:
            self._checkpoint = await asyncio.to_thread(read_checkpoint, self.folder)
        except Exception as error:  # broken files raise all kinds, down to bare Exception
            cause = str(error).strip().partition("\n")[0]
            self.fail(f"its tokenizer can't be loaded from {self.folder}: {cause}")
        self._changed.set()

    def worker_changed(self) -> None:
        self._changed.set()

    def fail(self, reason: str) -> None:
        if self.failure is None:
            log.error("%s is out of service: %s", self.name, reason)
            self.withdraw(reason)

    def withdraw(self, reason: str) -> None:
        """End its requests, and refuse later ones."""
        self.failure = reason
        if self.worker:
            self.worker.lose(reason)
        self._changed.set()

    def _serving(self) -> Serving | None:
        worker = self.worker
        if worker and worker.ready and worker.lost is None and self._checkpoint:
            return Serving(worker, worker.ready, self._checkpoint)
        return None
