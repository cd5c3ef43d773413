"""The gateway's view of one connected worker: what it has said, and the requests it holds."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.fleet.link import Link
from protocol.frames import Attention, Cancel, Generate, Hello, Load, Output, Ready, Step


@dataclass(frozen=True)
class Lost:
    """Comes in place of a request's next output when its worker is gone."""

    id: int
    reason: str


Deliver = Callable[[Output | Lost], None]


class Worker:
    def __init__(self, link: Link, identity: bytes, hello: Hello) -> None:
        self.identity = identity
        self.hello = hello
        self.trying: Attention | None = None
        self.ready: Ready | None = None
        self.load = Load()
        self.lost: str | None = None  # why, once it is
        self._link = link
        self._requests: dict[int, Deliver] = {}

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def connected(self) -> bool:
        """Ask the socket, with a frame that does nothing: request ids start at 1."""
        return self._link.send(self.identity, Cancel(0))

    def submit(self, frame: Generate, deliver: Deliver) -> None:
        """Unless it is cancelled, `deliver` is sure to get a finish or a `Lost`."""
        if self.lost is not None:
            deliver(Lost(frame.id, self.lost))
            return
        self._requests[frame.id] = deliver
        self._link.send(self.identity, frame)  # if the peer has just gone, `lose` will follow

    def cancel(self, request_id: int) -> None:
        if self._requests.pop(request_id, None):
            self._link.send(self.identity, Cancel(request_id))

    def step(self, step: Step) -> None:
        self.load = step.load
        for output in step.outputs:
            if deliver := self._requests.get(output.id):
                if output.finish:
                    del self._requests[output.id]
                deliver(output)

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        requests, self._requests = self._requests, {}
        for request_id, deliver in requests.items():
            deliver(Lost(request_id, self.lost))
