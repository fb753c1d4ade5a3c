"""Serves the routes on a socket that was reserved earlier."""

import asyncio
import logging
import math
import socket
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from conf.errors import UserError
from conf.keys import Keyring
from conf.schema import ApiConfig
from serving.api.admin.routes import Admin
from serving.api.app import create_app
from serving.api.auth import AccessControl
from serving.api.engine_client import EngineClient
from serving.api.served_model import ServedModel

GOODBYE_SECONDS = 2  # for the errors that end a drain to reach their clients
UNSENT_BYTES = 128 << 10


def _without_message(record: logging.LogRecord) -> bool:
    """An unforeseen error's message may quote a prompt, so the log gets only its type and place."""
    if record.exc_info and (error := record.exc_info[1]):
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        place = "".join(traceback.format_tb(error.__traceback__))
        record.exc_info, record.exc_text = None, f"Traceback of {type(error).__name__}:\n{place}"
    return True


logging.getLogger("uvicorn.error").addFilter(_without_message)


class Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the workflow owns the signals, as it has more than this server to stop


@asynccontextmanager
async def serve_http(
    service: EngineClient,
    model: ServedModel,
    reserved: socket.socket,
    config: ApiConfig,
    keys: Keyring | None,
) -> AsyncIterator[None]:
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Connections inherit these. The kernel then drops a client that has stopped reading, or has
    # vanished, and the request ends as after any hang-up.
    patience = int(config.client_seconds * 1000)
    reserved.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
    reserved.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    try:
        reserved.listen()
    except OSError as error:
        raise UserError(f"cannot listen on port {reserved.getsockname()[1]}: {error}") from None
    access = AccessControl(config, keys)
    admin = Admin(service, model.name, access)
    server = Server(
        uvicorn.Config(
            create_app(service, model, access, admin),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=math.ceil(config.drain_seconds + GOODBYE_SECONDS),
        )
    )
    serving = asyncio.create_task(server.serve([reserved]))
    following = asyncio.create_task(admin.timeline.run())
    try:
        yield
    finally:
        following.cancel()
        server.should_exit = True
        await asyncio.wait([serving], timeout=config.drain_seconds)
        service.fail_all("the server is shutting down")
        await serving
