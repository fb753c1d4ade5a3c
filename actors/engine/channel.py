"""Carries requests to the engine and its outputs back, over a Unix socket.

A frame holds the requests of one call, or a step's outputs. A Ray call for each would wake several
threads in both processes, on cores that the kernels need.
"""

import asyncio
import contextlib
import pickle
import socket
import struct
import tempfile
from collections.abc import AsyncIterator, Iterator
from typing import Any

from serving.core.outputs import RequestOutput
from serving.core.request import Request

FRAME_LENGTH = struct.Struct("<I")


@contextlib.contextmanager
def listen() -> Iterator[socket.socket]:
    """Listen in a folder that only this user can enter, since what arrives is unpickled."""
    with (
        tempfile.TemporaryDirectory(prefix="draftloop-", dir="/tmp") as folder,
        socket.create_server(f"{folder}/outputs", family=socket.AF_UNIX) as listener,
    ):
        yield listener


def receipt_for(request: Request) -> RequestOutput:
    """Make the empty output by which the engine says that it has queued a request."""
    return RequestOutput(request.id)


def is_receipt(output: RequestOutput) -> bool:
    return not output.tokens and not output.finish


def encode_frame(content: object) -> bytes:
    payload = pickle.dumps(content)
    return FRAME_LENGTH.pack(len(payload)) + payload


async def read_frames(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    """Yield the content of each frame, until the sender's process ends."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            (length,) = FRAME_LENGTH.unpack(await reader.readexactly(FRAME_LENGTH.size))
            yield pickle.loads(await reader.readexactly(length))


class EngineEnd:
    """The engine's end of the channel."""

    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)

    def requests(self) -> Iterator[list[Request]]:
        """Yield the requests in each frame, until the client hangs up."""
        with self._socket.makefile("rb") as file, contextlib.suppress(ConnectionError):
            while header := file.read(FRAME_LENGTH.size):
                (length,) = FRAME_LENGTH.unpack(header)
                yield pickle.loads(file.read(length))

    def send(self, outputs: list[RequestOutput]) -> None:
        try:
            self._socket.sendall(encode_frame(outputs))
        except ConnectionError:
            raise SystemExit from None  # nobody is left to serve, so the engine's thread ends
