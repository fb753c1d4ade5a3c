"""Gives every response an id, which is the client's own if it sent one."""

import re
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

VALID_ID = re.compile(rb"[!-~]{1,200}")
HEADERS = (b"x-request-id", b"request-id")  # OpenAI's and Anthropic's


class RequestIdMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", [])).get(HEADERS[0], b"")
        request_id = given if VALID_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}".encode()
        scope["request_id"] = request_id.decode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(name, request_id) for name in HEADERS]
                message["headers"] = [*message.get("headers", []), *added]
            await send(message)

        await self._app(scope, receive, send_with_id)
