"""Closes connections that send no request, or only a part of its headers, as uvicorn does not."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.auto import AutoHTTPProtocol


def protocol_with_timeout(seconds: float) -> type[asyncio.Protocol]:
    """Make a protocol for uvicorn that gives a client this long for each request's headers."""

    class Protocol(cast(Any, AutoHTTPProtocol)):  # type: ignore[misc]
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self._deadline = self.loop.call_later(seconds, transport.close)

        def data_received(self, data: bytes) -> None:
            cycle = self.cycle
            super().data_received(data)
            if self.cycle is not cycle:  # the headers are complete
                self._cancel_deadline()
            elif self._deadline is None and cycle.response_complete:
                self._deadline = self.loop.call_later(seconds, self.transport.close)

        def connection_lost(self, error: Exception | None) -> None:
            self._cancel_deadline()
            super().connection_lost(error)

        def _cancel_deadline(self) -> None:
            if self._deadline:
                self._deadline.cancel()
            self._deadline = None

    return Protocol
