"""Carries the replicas' outputs to an HTTP process over TCP, a step's worth in each frame.

Through Ray Serve, each chunk of each request would cost milliseconds in both processes.
"""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Self

from actors import private_tcp
from actors.engine.channel import encode_frame, read_frames
from actors.private_tcp import Address
from serving.core.outputs import RequestOutput

CONNECT_SECONDS = 10


def listen(
    host: str, on_output: Callable[[RequestOutput], None]
) -> AbstractAsyncContextManager[Address]:
    """Accept outputs on a free port, from any sender that has the address's secret."""

    async def receive(reader: asyncio.StreamReader, _: asyncio.StreamWriter) -> None:
        async for outputs in read_frames(reader):
            for output in outputs:
                on_output(output)

    return private_tcp.listen(host, receive)


class RelaySender:
    """A replica's end of the relay to one HTTP process."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._buffer: list[RequestOutput] = []

    @classmethod
    async def connect(cls, address: Address) -> Self:
        return cls(*await asyncio.wait_for(private_tcp.connect(address), CONNECT_SECONDS))

    @property
    def closed(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    def send(self, output: RequestOutput) -> None:
        """Queue an output, to leave in one frame with the rest of its step's."""
        if not self._buffer:
            asyncio.get_running_loop().call_soon(self._flush)
        self._buffer.append(output)

    def close(self) -> None:
        self._writer.close()

    async def wait_closed(self) -> None:
        """Wait until the other end has hung up."""
        with contextlib.suppress(OSError):
            await self._reader.read()

    def _flush(self) -> None:
        outputs, self._buffer = self._buffer, []
        if not self.closed:
            self._writer.write(encode_frame(outputs))


class RelaySenders:
    """A replica's senders, one for each HTTP process that it has answered."""

    def __init__(self) -> None:
        self._senders: dict[Address, RelaySender] = {}

    async def to(self, address: Address) -> RelaySender:
        """Return the sender, which is connected first if need be. Raises OSError."""
        for known, sender in list(self._senders.items()):
            if sender.closed:
                self._senders.pop(known).close()
        if address not in self._senders:
            sender = await RelaySender.connect(address)
            if self._senders.setdefault(address, sender) is not sender:  # another call was quicker
                sender.close()
        return self._senders[address]
