"""The servers that a benchmark times, behind one interface."""

import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from conf.errors import UserError, redact
from pipeline.launch.server import RunningServer
from pipeline.learning.playback import DEFAULT_CLIENTS, send_requests
from pipeline.progress import ProgressBar
from pipeline.traffic.http_client import TimedReply, send, stream
from pipeline.traffic.request_log import LoggedRequest, OnSkip

WARM_UP = LoggedRequest("the warm-up", {"prompt": "One, two,", "max_tokens": 8, "temperature": 0})


class Contestant(ABC):
    name: str
    can_batch = True  # it can serve several requests at once

    @abstractmethod
    async def run(self, request: LoggedRequest) -> TimedReply: ...

    async def counts(self) -> Counter[str]:
        """Return the engine's running totals of passes, tokens and drafts, if it is draftloop's."""
        return Counter()

    async def pid(self) -> int | None:
        """Return the id of the process that holds the model, if that is known."""
        return None


def _eval_fields() -> dict[str, object]:
    """Return the fields that keep draftloop from learning, and from its prefix cache."""
    return {"learn": False, "cache_salt": uuid.uuid4().hex}


class DraftloopServer(Contestant):
    """One of our own servers, with or without speculation. It learns nothing from the requests."""

    def __init__(
        self, name: str, server: RunningServer, client: httpx.AsyncClient, *, speculation: bool
    ) -> None:
        self.name = name
        self._runtime = server.runtime
        self._client = client
        self._fields = {"speculation": speculation}

    async def run(self, request: LoggedRequest) -> TimedReply:
        body = request.body | self._fields | _eval_fields()
        return await stream(self._client, request.route, body)

    async def counts(self) -> Counter[str]:
        totals = (await self._runtime.engine_status())["speculation"]
        return Counter(passes=totals["passes"], tokens=totals["tokens"], drafted=totals["drafted"])

    async def pid(self) -> int | None:
        return await self._runtime.engine_pid()


class PeerServer(Contestant):
    """Any OpenAI-compatible server. If it is a draftloop, it learns only while it is warmed."""

    def __init__(self, url: str, client: httpx.AsyncClient) -> None:
        self.name = redact(url)
        self._client = client
        self._model = ""
        self._is_draftloop = False

    async def fetch_model_name(self) -> None:
        """Ask which model it serves. Call this before any request."""
        try:
            response = await self._client.get("/v1/models", timeout=10)
            card = response.json()["data"][0]
            self._model = card["id"]
            self._is_draftloop = card.get("owned_by") == "draftloop"
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise UserError(redact(f"the peer {self.name} lists no model: {error!r}")) from None

    async def warm(self, train_set: Iterator[LoggedRequest], count: int, on_skip: OnSkip) -> None:
        """Send it the learning traffic, in case it learns too."""

        async def play(request: LoggedRequest) -> None:
            await send(self._client, request.route, request.body | {"model": self._model})

        with self._reporting_errors(), ProgressBar("Warming a peer", count) as bar:
            await send_requests(play, train_set, DEFAULT_CLIENTS, on_skip, bar)

    async def run(self, request: LoggedRequest) -> TimedReply:
        body = request.body | {"model": self._model}
        if self._is_draftloop:
            body |= _eval_fields()
        with self._reporting_errors():
            return await stream(self._client, request.route, body)

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise UserError(redact(f"the peer {self.name} failed: {error!r}")) from None
