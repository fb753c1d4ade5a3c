"""The servers that a benchmark times, behind one call."""

import json
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import httpx

from conf.errors import UserError, redact
from pipeline.launch.server import RunningServer
from pipeline.learning.playback import DEFAULT_CLIENTS, send_requests
from pipeline.progress import ProgressBar
from pipeline.traffic.http_client import TimedReply, stream
from pipeline.traffic.request_log import LoggedRequest, OnSkip
from serving.api.body import parse
from serving.api.openai.protocol import ChatCompletionRequest, CompletionRequest
from serving.api.openai.translate import translate
from serving.api.served_model import ServedModel
from serving.core.request import Request


def as_engine_request(request: LoggedRequest, model: ServedModel) -> Request:
    """As the endpoint would make it, or ApiError."""
    body = json.dumps(request.body).encode()
    parsed = (
        parse(ChatCompletionRequest, body)
        if "messages" in request.body
        else parse(CompletionRequest, body)
    )
    return translate(parsed, model)[0]


class Contestant(ABC):
    name: str
    batches = True  # can serve several requests at once

    @abstractmethod
    async def run(self, request: LoggedRequest) -> TimedReply: ...

    async def counts(self) -> Counter[str]:
        """The engine's running totals, if it is ours."""
        return Counter()

    async def pid(self) -> int | None:
        """Of the process that holds the model, if that is known."""
        return None


class Ours(Contestant):
    def __init__(
        self, name: str, server: RunningServer, client: httpx.AsyncClient, speculation: bool
    ) -> None:
        self.name, self._team, self._client = name, server.runtime, client
        self._own = {"speculation": speculation, "learn": False}

    async def run(self, request: LoggedRequest) -> TimedReply:
        # A new salt, so that no contestant finds another's prompt in the prefix cache.
        body = request.body | self._own | {"cache_salt": uuid.uuid4().hex}
        return await stream(self._client, request.route, body)

    async def counts(self) -> Counter[str]:
        totals = (await self._team.engine_status())["speculation"]
        return Counter({key: totals[key] for key in ("passes", "tokens", "drafted")})

    async def pid(self) -> int | None:
        return await self._team.engine_pid()


class Peer(Contestant):
    """Any OpenAI-compatible server."""

    def __init__(self, url: str, client: httpx.AsyncClient) -> None:
        self.name, self._client, self._model = redact(url), client, ""

    async def introduce(self) -> None:
        try:
            self._model = (await self._client.get("/v1/models", timeout=10)).json()["data"][0]["id"]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise UserError(redact(f"the peer {self.name} lists no model: {error!r}")) from None

    async def warm(self, lessons: Iterator[LoggedRequest], count: int, skip: OnSkip) -> None:
        named = (replace(each, body=each.body | {"model": self._model}) for each in lessons)
        with self._blamed(), ProgressBar("Warming a peer", count) as bar:
            await send_requests(self._client, named, DEFAULT_CLIENTS, skip, bar)

    async def run(self, request: LoggedRequest) -> TimedReply:
        with self._blamed():
            return await stream(self._client, request.route, request.body | {"model": self._model})

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise UserError(redact(f"the peer {self.name} failed: {error!r}")) from None
