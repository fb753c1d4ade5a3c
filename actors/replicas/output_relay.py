"""Carries the replicas' outputs to the HTTP process over TCP, a step's worth in each frame.

Through Ray Serve, each chunk of each request would cost milliseconds in both processes.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Self

from actors.engine.channel import encode_frame, read_frames
from serving.core.outputs import RequestOutput

HANDSHAKE_SECONDS = 30


@dataclass(frozen=True)
class RelayAddress:
    host: str
    port: int
    secret: bytes = field(repr=False)  # checked first, since what follows it is unpickled


@contextlib.asynccontextmanager
async def listen(
    host: str, on_output: Callable[[RequestOutput], None]
) -> AsyncIterator[RelayAddress]:
    """Accept outputs on a free port, from any sender that begins with the address's secret."""
    secret = secrets.token_bytes(32)
    connections: set[asyncio.StreamWriter] = set()

    async def receive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(writer)
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            offered = await asyncio.wait_for(reader.readexactly(len(secret)), HANDSHAKE_SECONDS)
            if secrets.compare_digest(offered, secret):
                async for outputs in read_frames(reader):
                    for output in outputs:
                        on_output(output)
        connections.discard(writer)

    server = await asyncio.start_server(receive, host, 0)
    try:
        yield RelayAddress(host, server.sockets[0].getsockname()[1], secret)
    finally:
        for writer in connections:
            writer.close()
        server.close()


class RelaySender:
    """A replica's end of the relay."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._buffer: list[RequestOutput] = []

    @classmethod
    async def connect(cls, address: RelayAddress) -> Self:
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(address.secret)
        return cls(reader, writer)

    def send(self, output: RequestOutput) -> None:
        """Queue an output, to leave in one frame with the rest of its step's."""
        if not self._buffer:
            asyncio.get_running_loop().call_soon(self._flush)
        self._buffer.append(output)

    async def wait_closed(self) -> None:
        """Wait until the other end has hung up."""
        with contextlib.suppress(OSError):
            await self._reader.read()

    def _flush(self) -> None:
        outputs, self._buffer = self._buffer, []
        self._writer.write(encode_frame(outputs))
