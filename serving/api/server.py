"""Serves the routes on a socket that was reserved earlier."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from conf.errors import UserError
from serving.api.app import create_app
from serving.api.ports import Service
from serving.api.translate import ServedModel

DRAIN_SECONDS = 10


class Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the workflow owns the signals, as it has more than this server to stop


@asynccontextmanager
async def serve_http(
    service: Service, model: ServedModel, reserved: socket.socket
) -> AsyncIterator[None]:
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reserved.listen()
    except OSError as error:
        raise UserError(f"cannot listen on port {reserved.getsockname()[1]}: {error}") from None
    config = uvicorn.Config(
        create_app(service, model),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = Server(config)
    serving = asyncio.create_task(server.serve([reserved]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving
