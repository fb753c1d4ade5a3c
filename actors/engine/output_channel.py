"""Carries the engine's events to the HTTP process over a Unix socket.

A Ray call for every step wakes several threads in both processes, on cores that the kernels need.
"""

import asyncio
import contextlib
import pickle
import socket
import struct
import tempfile
from collections.abc import AsyncIterator, Iterator

from serving.core.outputs import RequestOutput

LENGTH = struct.Struct("<I")


@contextlib.contextmanager
def listen() -> Iterator[socket.socket]:
    """In a folder that only this user can enter, since what arrives is unpickled."""
    with (
        tempfile.TemporaryDirectory(prefix="draftloop-", dir="/tmp") as private,
        socket.create_server(f"{private}/events", family=socket.AF_UNIX) as listener,
    ):
        yield listener


def frame(events: list[RequestOutput]) -> bytes:
    message = pickle.dumps(events)
    return LENGTH.pack(len(message)) + message


async def read_frames(reader: asyncio.StreamReader) -> AsyncIterator[list[RequestOutput]]:
    """Ends when the sender's process does."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
            yield pickle.loads(await reader.readexactly(length))


class Sender:
    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)

    def __call__(self, events: list[RequestOutput]) -> None:
        try:
            self._socket.sendall(frame(events))
        except ConnectionError:
            raise SystemExit from None  # nobody is left to serve, so the engine's thread ends
