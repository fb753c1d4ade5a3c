"""Takes a generation request of any protocol from its arrival to the last byte of its reply.

A protocol supplies the type of its body, and a `Prepare` function.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from conf.keys import Tenant
from serving.api.admin.metrics import Metrics
from serving.api.admin.shared_state import SharedState
from serving.api.auth import AccessControl
from serving.api.body import BodyT, Json, parse
from serving.api.engine_client import EngineClient
from serving.api.errors import ApiError
from serving.api.http.disconnect import until_disconnect
from serving.api.http.failure_log import log_failure
from serving.api.served_model import ServedModel
from serving.core.outputs import RequestOutput
from serving.core.request import Request

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
STATUS_BY_FINISH = {"refused": 400, "lost": 503}  # any other failure is a 500


class ReplyWriter(Protocol):
    """Writes the engine's outputs for one request as its protocol's reply."""

    stream: bool

    def add(self, output: RequestOutput) -> bytes:
        """Take in an output. For a stream, return the server-sent events that carry it."""

    def end_stream(self, error: ApiError | None) -> bytes:
        """Return a stream's last events."""

    def whole(self) -> Json:
        """Return the reply to a request that is not streamed."""


class Generation(NamedTuple):
    requests: list[Request]  # one for each choice
    writer: ReplyWriter


Prepare = Callable[[BodyT, ServedModel, Tenant], Generation]


@dataclass(frozen=True)
class GenerationHandler:
    engine: EngineClient
    model: ServedModel
    access: AccessControl
    metrics: Metrics
    shared: SharedState

    async def handle(
        self, request: HttpRequest, body_type: type[BodyT], prepare: Prepare[BodyT]
    ) -> Response:
        """Authenticate, admit and tokenize a request. Sending the response then runs it."""
        tenant = self.access.authenticate(request)
        admit = self.shared.admit
        async with AsyncExitStack() as queue_slots:
            await queue_slots.enter_async_context(admit(tenant, 1))  # before the body is even read
            content = await self.access.read_body(request)

            def parse_and_prepare() -> Generation:
                body = parse(body_type, content, strict=self.access.strict)
                return prepare(body, self.model, tenant)

            choices, writer = await asyncio.to_thread(parse_and_prepare)
            if len(choices) > 1:
                await queue_slots.enter_async_context(admit(tenant, len(choices), already_held=1))
            outputs = self.engine.generate(choices)
            return GenerationResponse(outputs, writer, self.metrics, queue_slots.pop_all())


class GenerationResponse(Response):
    """Sends a reply as the engine generates it, and aborts the request if the client disconnects.

    Nothing is sent before the first token, so an early failure still gets its status code.
    """

    def __init__(
        self,
        outputs: AsyncGenerator[RequestOutput],
        writer: ReplyWriter,
        metrics: Metrics,
        queue_slots: AsyncExitStack,
    ) -> None:
        super().__init__()
        self._outputs = outputs
        self._writer = writer
        self._metrics = metrics
        self._queue_slots = queue_slots
        self._stream_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._queue_slots:
            await until_disconnect(self._reply(scope, receive, send), receive)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = await self._generate(send)
        if error:
            self._metrics.observe_error(error.status)
            log_failure(scope, error)
        if self._stream_started:
            await send({"type": "http.response.body", "body": self._writer.end_stream(error)})
        elif error:
            await error.response(scope["path"])(scope, receive, send)
        else:
            await JSONResponse(self._writer.whole())(scope, receive, send)

    async def _generate(self, send: Send) -> ApiError | None:
        """Pass each output to the writer, until the request finishes or fails."""
        last_output_at: dict[str, float] = {}
        async with aclosing(self._outputs) as outputs:
            async for output in outputs:
                if output.error:
                    status = STATUS_BY_FINISH.get(str(output.finish), 500)
                    return ApiError(output.error, status=status)
                now = time.monotonic()
                gap = now - last_output_at[output.id] if output.id in last_output_at else None
                last_output_at[output.id] = now
                self._metrics.observe(output, gap)
                events = self._writer.add(output)
                if self._writer.stream:
                    await self._send_events(send, events)
        return None

    async def _send_events(self, send: Send, events: bytes) -> None:
        if not self._stream_started:
            self._stream_started = True
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await send({"type": "http.response.body", "body": events, "more_body": True})
