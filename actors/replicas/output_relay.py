"""Carries the replicas' events to the HTTP process over TCP, a step's worth at a time.

Through Ray Serve, each chunk of each request would cost milliseconds in both processes.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from actors.engine.output_channel import frame, read_frames
from serving.core.outputs import RequestOutput

GREETING_SECONDS = 30


@dataclass(frozen=True)
class RelayAddress:
    host: str
    port: int
    secret: bytes = field(repr=False)  # checked first, since what follows it is unpickled


@contextlib.asynccontextmanager
async def listen(
    host: str, deliver: Callable[[RequestOutput], None]
) -> AsyncIterator[RelayAddress]:
    secret, writers = secrets.token_bytes(32), set[asyncio.StreamWriter]()

    async def hear(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            greeting = await asyncio.wait_for(reader.readexactly(len(secret)), GREETING_SECONDS)
            if secrets.compare_digest(greeting, secret):
                async for events in read_frames(reader):
                    for event in events:
                        deliver(event)
        writers.discard(writer)

    with contextlib.closing(await asyncio.start_server(hear, host, 0)) as server:
        try:
            yield RelayAddress(host, server.sockets[0].getsockname()[1], secret)
        finally:
            for writer in writers:
                writer.close()


class Relay:
    async def connect(self, address: RelayAddress) -> None:
        self._reader, self._writer = await asyncio.open_connection(address.host, address.port)
        self._writer.write(address.secret)
        self._waiting: list[RequestOutput] = []

    def send(self, event: RequestOutput) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._flush)  # after the rest of its step's
        self._waiting.append(event)

    async def closed(self) -> None:
        with contextlib.suppress(OSError):
            await self._reader.read()

    def _flush(self) -> None:
        events, self._waiting = self._waiting, []
        self._writer.write(frame(events))
