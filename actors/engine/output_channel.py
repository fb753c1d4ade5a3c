"""Carries the engine's outputs to its client over a Unix socket, a step's worth in each frame.

A Ray call for every step would wake several threads in both processes, on cores that the kernels
need.
"""

import asyncio
import contextlib
import pickle
import socket
import struct
import tempfile
from collections.abc import AsyncIterator, Iterator

from serving.core.outputs import RequestOutput

FRAME_LENGTH = struct.Struct("<I")


@contextlib.contextmanager
def listen() -> Iterator[socket.socket]:
    """Listen in a folder that only this user can enter, since what arrives is unpickled."""
    with (
        tempfile.TemporaryDirectory(prefix="draftloop-", dir="/tmp") as folder,
        socket.create_server(f"{folder}/outputs", family=socket.AF_UNIX) as listener,
    ):
        yield listener


def encode_frame(outputs: list[RequestOutput]) -> bytes:
    payload = pickle.dumps(outputs)
    return FRAME_LENGTH.pack(len(payload)) + payload


async def read_frames(reader: asyncio.StreamReader) -> AsyncIterator[list[RequestOutput]]:
    """Yield the outputs in each frame, until the sender's process ends."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            (length,) = FRAME_LENGTH.unpack(await reader.readexactly(FRAME_LENGTH.size))
            yield pickle.loads(await reader.readexactly(length))


class OutputSender:
    """The engine's end of the channel."""

    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)

    def send(self, outputs: list[RequestOutput]) -> None:
        try:
            self._socket.sendall(encode_frame(outputs))
        except ConnectionError:
            raise SystemExit from None  # nobody is left to serve, so the engine's thread ends
