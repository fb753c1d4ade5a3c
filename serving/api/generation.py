"""Runs one chat or completion request, streamed or not, for as long as its client stays."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from serving.api.admin.metrics import Metrics
from serving.api.body import Json
from serving.api.errors import ApiError
from serving.api.openai.protocol import GenerationRequest
from serving.api.openai.replies import Reply
from serving.core.outputs import RequestOutput

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
STATUSES = {"refused": 400, "lost": 503}


class GenerationResponse(Response):
    """Nothing is sent before the first token, so an early failure still gets its status code."""

    def __init__(
        self,
        body: GenerationRequest,
        events: AsyncGenerator[RequestOutput],
        reply: Reply,
        metrics: Metrics,
        places: ExitStack,
    ) -> None:
        super().__init__()
        self._body, self._events, self._reply, self._metrics = body, events, reply, metrics
        self._places, self._streaming = places, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._places:
            async with asyncio.TaskGroup() as group:
                answer = group.create_task(self._answer(scope, receive, send))
                watch = group.create_task(hang_up())
                answer.add_done_callback(lambda _: watch.cancel())
                watch.add_done_callback(lambda _: answer.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        options, choices = self._body.stream_options, []
        last: dict[str, float] = {}
        try:
            async with aclosing(self._events) as events:
                async for event in events:
                    if event.error:
                        raise ApiError(event.error, status=STATUSES.get(str(event.finish), 500))
                    before, last[event.id] = last.get(event.id), time.monotonic()
                    self._metrics.observe(event, before and last[event.id] - before)
                    choices.append(self._reply.choice(event))
                    if self._body.stream:
                        chunk = self._reply.wrap([choices.pop()], options.continuous_usage_stats)
                        await self._send_event(send, chunk)
        except ApiError as error:
            self._metrics.observe_error(error.status)
            if not self._streaming:
                return await error.response()(scope, receive, send)
            await self._send_event(send, error.body())
        else:
            if not self._body.stream:
                return await JSONResponse(self._reply.wrap(choices, True))(scope, receive, send)
            if options.include_usage:
                await self._send_event(send, self._reply.wrap([], True))
        return await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _send_event(self, send: Send, content: Json) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        line = f"data: {json.dumps(content, separators=(',', ':'))}\n\n"
        await send({"type": "http.response.body", "body": line.encode(), "more_body": True})
