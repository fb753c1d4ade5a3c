"""Runs an app on uvicorn, on a socket that was bound earlier, and drains it at the end."""

import asyncio
import logging
import math
import socket
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from conf.errors import UserError
from conf.schema import ApiConfig
from serving.api.http.connections import protocol_with_timeout
from serving.api.http.request_id import RequestIdMiddleware

FLUSH_SECONDS = 2  # after the drain, for the errors that end open requests to reach their clients
MAX_UNSENT_BYTES = 128 << 10
KEEP_ALIVE_SECONDS = 75


@asynccontextmanager
async def run_app(
    app: ASGIApp,
    listener: socket.socket,
    config: ApiConfig,
    *,
    after_drain: Callable[[], None] = lambda: None,
    own_headers: bool = True,
) -> AsyncIterator[None]:
    """Serve for the length of the block. Open requests then get `api.drain_seconds` to finish.

    Without `own_headers`, no Server, Date or request id header is added to the app's.
    """
    _listen(listener, config)
    if config.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    if own_headers:
        app = RequestIdMiddleware(app)
    server = _ServerWithoutSignals(
        uvicorn.Config(
            app,
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            http=protocol_with_timeout(config.client_seconds),
            log_config=None,
            access_log=False,
            lifespan="off",
            server_header=own_headers,
            date_header=own_headers,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(config.drain_seconds + FLUSH_SECONDS),
        )
    )
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([serving], timeout=config.drain_seconds)
        after_drain()
        await serving


def _listen(listener: socket.socket, config: ApiConfig) -> None:
    if listener.family == socket.AF_UNIX:
        listener.listen()
        return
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
