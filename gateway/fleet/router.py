"""Routes requests to models by name, and frames to workers by identity."""

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from pathlib import Path

from gateway.config import Settings
from gateway.errors import Invalid, NoSuchModel, quote
from gateway.fleet.link import Link
from gateway.fleet.model import Model
from gateway.fleet.process import Process
from gateway.fleet.supervisor import supervise, watch
from gateway.fleet.worker import Worker
from protocol import frames

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, link: Link, settings: Settings) -> None:
        self.endpoint = link.endpoint
        self.models: dict[str, Model] = {}
        self._link = link
        self._settings = settings
        self._tasks: set[asyncio.Task[None]] = set()
        self._run(self._listen())

    @property
    def generating(self) -> bool:
        return any(model.worker and model.worker.busy for model in self.models.values())

    def start(self, name: str, folder: Path) -> None:
        model = self.models[name] = Model(name, folder, self._settings.max_context)
        self._run(supervise(model, partial(Process, name, folder, self.endpoint, self._settings)))

    def find(self, name: str | None) -> Model:
        """The model of that name. Where only one is served, it need not be named."""
        if name and name in self.models:
            return self.models[name]
        if not name and len(self.models) == 1:
            return next(iter(self.models.values()))
        served = ", ".join(self.models) or "none"
        if not name:
            raise Invalid(f"`model` is missing; the models served are: {served}", param="model")
        raise NoSuchModel(
            f"there is no model {quote(name)}; the models served are: {served}", param="model"
        )

    async def close(self) -> None:
        """End every request with an error, and stop the gateway's own workers."""
        for model in self.models.values():
            model.withdraw("the gateway is shutting down")
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _run(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _listen(self) -> None:
        while True:
            identity, data = await self._link.receive()
            try:
                self._dispatch(identity, frames.decode_to_gateway(data))
            except frames.BadFrame as error:
                self._refuse(identity, str(error))
            await asyncio.sleep(0)  # `receive` doesn't yield while frames are waiting

    def _dispatch(self, identity: bytes, frame: frames.ToGateway) -> None:
        for model in self.models.values():
            if (worker := model.worker) and worker.identity == identity:
                break
        else:
            if isinstance(frame, frames.Hello):
                self._register(Worker(self._link, identity, frame))
            else:
                self._link.send(identity, frames.Introduce())
            return
        match frame:
            case frames.Step():
                worker.step(frame)
            case frames.Trying():
                worker.trying = frame.attention
            case frames.Ready() if worker.ready is None:
                worker.ready = frame
                model.worker_changed()
                log.info(
                    "%s is ready: context %d, %s attention",
                    model.name,
                    frame.context,
                    frame.attention,
                )
            case frames.Fatal():
                worker.lose(frame.reason)

    def _register(self, worker: Worker) -> None:
        name = worker.hello.model
        model = self.models.get(name)
        if model and model.process and model.process.pid == worker.hello.pid:
            model.worker = worker
        elif model and (model.process or (model.worker and model.worker.connected())):
            self._refuse(worker.identity, f"{name!r} has a worker; rename this one with NAME=MODEL")
        else:
            log.info("a worker started by hand (pid %d) offers %r", worker.hello.pid, name)
            model = self.models[name] = Model(name, Path(worker.hello.folder))
            model.worker = worker
            self._run(self._host(model, worker))

    async def _host(self, model: Model, worker: Worker) -> None:
        await watch(model, worker)
        self._link.send(worker.identity, frames.Refuse(model.failure or ""))  # if it is still there
        if self.models.get(model.name) is model:
            del self.models[model.name]

    def _refuse(self, identity: bytes, reason: str) -> None:
        log.warning("refused a worker: %s", reason)
        self._link.send(identity, frames.Refuse(reason))
