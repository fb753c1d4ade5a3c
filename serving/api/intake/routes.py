"""The route by which a tap hands its learner a request and the upstream's response to it."""

import asyncio
import logging

import httpx
from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic_core import from_json

from conf.keys import Tenant
from serving.api.body import Json
from serving.api.errors import ApiError
from serving.api.intake.exchange import INTAKE_ROUTE, Exchange
from serving.api.intake.intake import Intake
from serving.api.intake.replies import LoggedReply, read_reply
from serving.api.intake.requests import PROTOCOL_OF_ROUTE, to_body
from serving.api.served_model import ServedModel

log = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 256
UNLIKELY_TO_WARN = 8  # replies, which must also outnumber the likely ones


def intake_router(intake: Intake, model: ServedModel) -> APIRouter:
    """Serve it only on a private socket: it takes the caller's word for the tenant."""
    router = APIRouter()
    ignored: set[str] = set()

    def on_ignored(name: str, reason: str) -> None:
        if name not in ignored and len(ignored) < MAX_LOGGED_NAMES:
            ignored.add(name)
            log.info("Learning ignores the field %r, which the upstream still gets", name[:64])

    def read(exchange: Exchange) -> tuple[Json, LoggedReply | None]:
        try:
            fields = from_json(exchange.request.removeprefix(b"\xef\xbb\xbf"))
            body = to_body(fields, PROTOCOL_OF_ROUTE[exchange.route], on_ignored)
            if fields.get("model") in model.loras:
                body["model"] = fields["model"]
            headers = {"content-encoding": exchange.encoding}
            text = httpx.Response(200, headers=headers, content=exchange.response).text
            return body, read_reply(from_json(text) if text.lstrip().startswith("{") else text)
        except (ValueError, TypeError, AttributeError, httpx.DecodingError):
            raise ApiError("the request or its response is not understood", "response") from None

    @router.post(INTAKE_ROUTE, include_in_schema=False)
    async def take_in(request: Request) -> Response:
        exchange = Exchange.decode(await request.body())
        body, reply = await asyncio.to_thread(read, exchange)
        if reply is None:
            raise ApiError("the response holds no reply", "response")
        before = intake.counts["unlikely"]
        await intake.learn(body, reply, Tenant(exchange.tenant, exchange.learning))
        counts = intake.counts
        if before < UNLIKELY_TO_WARN <= counts["unlikely"] > counts["logged"]:
            log.warning(
                "%s finds most of the upstream's replies unlikely, and answers again."
                " Does the upstream serve this model? replies=logged takes them as they are",
                model.root,
            )
        return Response(status_code=204)

    @router.get(INTAKE_ROUTE, include_in_schema=False)
    async def counts() -> dict[str, int]:
        return intake.counts

    return router
