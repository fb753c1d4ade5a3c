"""Runs the app on uvicorn, on a socket that was bound earlier, and drains it at the end."""

import asyncio
import logging
import math
import socket
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from conf.errors import UserError
from conf.keys import Keyring
from conf.schema import ApiConfig
from serving.api.admin.routes import Admin
from serving.api.app import create_app
from serving.api.auth import AccessControl
from serving.api.engine_client import EngineClient
from serving.api.http.connections import protocol_with_timeout
from serving.api.http.request_id import RequestIdMiddleware
from serving.api.served_model import ServedModel

FLUSH_SECONDS = 2  # after the drain, for the errors that end open requests to reach their clients
MAX_UNSENT_BYTES = 128 << 10
KEEP_ALIVE_SECONDS = 75


@asynccontextmanager
async def serve_http(
    engine: EngineClient,
    model: ServedModel,
    listener: socket.socket,
    config: ApiConfig,
    keys: Keyring | None,
) -> AsyncIterator[None]:
    """Serve for the length of the block. Open requests then get `api.drain_seconds` to finish."""
    _listen(listener, config)
    access = AccessControl(config, keys)
    admin = Admin(engine, model.name, access)
    app: ASGIApp = create_app(engine, model, access, admin)
    if config.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    server = _ServerWithoutSignals(
        uvicorn.Config(
            RequestIdMiddleware(app),
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            http=protocol_with_timeout(config.client_seconds),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(config.drain_seconds + FLUSH_SECONDS),
        )
    )
    serving = asyncio.create_task(server.serve([listener]))
    sampling = asyncio.create_task(admin.timeline.run())
    try:
        yield
    finally:
        sampling.cancel()
        server.should_exit = True
        await asyncio.wait([serving], timeout=config.drain_seconds)
        engine.fail_all("the server is shutting down")
        await serving


def _listen(listener: socket.socket, config: ApiConfig) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Connections inherit these. The kernel then drops a client that has stopped reading, or has
    # vanished, and the request ends as after any disconnect.
    timeout_ms = int(config.client_seconds * 1000)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES)
    try:
        listener.listen()
    except OSError as error:
        raise UserError(f"cannot listen on port {listener.getsockname()[1]}: {error}") from None


class _ServerWithoutSignals(uvicorn.Server):
    """Leaves the signals to the command, which has more than this server to stop."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _hide_error_message(record: logging.LogRecord) -> bool:
    """Log only an unexpected error's type and traceback, since its message may quote a prompt."""
    if record.exc_info and (error := record.exc_info[1]):
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        frames = "".join(traceback.format_tb(error.__traceback__))
        record.exc_info = None
        record.exc_text = f"Traceback of {type(error).__name__}:\n{frames}"
    return True


logging.getLogger("uvicorn.error").addFilter(_hide_error_message)
