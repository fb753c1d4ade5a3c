"""TCP connections between a server's own processes, each of which begins with a secret."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import cast

HANDSHAKE_SECONDS = 30
CLOSE_SECONDS = 1

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: bytes = field(repr=False)  # checked first, since what follows it is unpickled


@contextlib.asynccontextmanager
async def listen(host: str, handle: Handler) -> AsyncIterator[Address]:
    """Accept connections on a free port, and handle those that begin with the address's secret."""
    secret = secrets.token_bytes(32)
    connections: dict[asyncio.StreamWriter, asyncio.Task[object]] = {}

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections[writer] = cast(asyncio.Task[object], asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            offered = await asyncio.wait_for(reader.readexactly(len(secret)), HANDSHAKE_SECONDS)
            if secrets.compare_digest(offered, secret):
                await handle(reader, writer)
        del connections[writer]

    server = await asyncio.start_server(accept, host, 0)
    try:
        yield Address(host, server.sockets[0].getsockname()[1], secret)
    finally:
        server.close()
        for writer in connections:
            writer.close()
        if connections:  # asyncio logs an error for a handler that it has to cancel
            await asyncio.wait(connections.values(), timeout=CLOSE_SECONDS)


async def connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(address.secret)
    return reader, writer
