"""Uvicorn's HTTP connection, with the deadline for headers that it lacks."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10


class Connection(H11Protocol):
    """Otherwise a client that never ends its headers would hold a descriptor for ever."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._disarm()

    def _watch_headers(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._disarm()
        elif self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def _disarm(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
