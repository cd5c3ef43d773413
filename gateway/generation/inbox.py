"""Where a request's outputs wait until its client is ready for them."""

import asyncio
from collections import deque

from gateway.fleet.worker import Lost
from protocol.frames import Output

QUIET_SECONDS = 5
_BATCH = 256  # so that working off a backlog doesn't hold up other streams


class Inbox:
    def __init__(self) -> None:
        self._items: deque[Output | Lost] = deque()
        self._woken = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        # One slow timer, because a timeout around each wait would cost one for every token.
        self._timer = self._loop.call_later(QUIET_SECONDS, self._tick)

    def put(self, item: Output | Lost) -> None:
        self._items.append(item)
        self._woken.set()

    async def take(self) -> list[Output | Lost]:
        """What has arrived. While nothing does, this returns empty every `QUIET_SECONDS`."""
        if self._items:
            await asyncio.sleep(0)
        else:
            self._woken.clear()
            await self._woken.wait()
        return [self._items.popleft() for _ in range(min(len(self._items), _BATCH))]

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._woken.set()
        self._timer = self._loop.call_later(QUIET_SECONDS, self._tick)
