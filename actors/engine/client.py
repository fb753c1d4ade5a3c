"""What the clients of one engine and of several replicas share: streaming, and retried calls."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from ray.exceptions import RayError, RayTaskError

from actors.engine.control import EngineControl
from actors.rpc import ActorHandle
from serving.api.engine_client import UnavailableError
from serving.core.outputs import FinishReason, RequestOutput
from serving.core.request import Request

Actor = TypeVar("Actor", bound=EngineControl, covariant=True)
P = ParamSpec("P")
T = TypeVar("T")

RETRY_SECONDS = 0.5  # before calling an actor again whose process has ended


class RequestStream:
    """The requests of one `generate` call, and the queue of their outputs."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.unfinished = {request.id for request in requests}
        self.outputs: asyncio.Queue[RequestOutput] = asyncio.Queue()
        self.accepted = False  # by an engine, after which no other may have them

    def fail(self, finish: FinishReason, error: str) -> None:
        for request_id in self.unfinished:
            self.outputs.put_nowait(RequestOutput(request_id, finish=finish, error=error))


class StreamingClient(ABC):
    """Keeps track of open requests, and streams their outputs back."""

    def __init__(self) -> None:
        self._closed_reason: str | None = None
        self._down_reason: str | None = "the engine is starting"
        self._streams: dict[str, RequestStream] = {}  # by request id
        self._abort_tasks: set[asyncio.Task[None]] = set()

    @property
    def closed(self) -> bool:
        return self._closed_reason is not None

    @property
    def unavailable_reason(self) -> str | None:
        return self._closed_reason or self._down_reason

    def close(self, reason: str = "the engine has stopped") -> None:
        """Fail every open request, and every later one."""
        self._closed_reason = self._closed_reason or reason
        self.fail_all(self._closed_reason)

    def fail_all(self, reason: str) -> None:
        for stream in set(self._streams.values()):
            stream.fail("lost", reason)

    async def generate(self, requests: list[Request]) -> AsyncGenerator[RequestOutput]:
        """Yield outputs until every request has finished. Closing it early aborts the rest."""
        stream = RequestStream(requests)
        if self._closed_reason:
            stream.fail("lost", self._closed_reason)
        self._streams.update(dict.fromkeys(stream.unfinished, stream))
        submission = asyncio.create_task(self._submit(stream))
        try:
            while stream.unfinished:
                output = await stream.outputs.get()
                if output.finish:
                    stream.unfinished.discard(output.id)
                yield output
        finally:
            for request in requests:
                del self._streams[request.id]
            if stream.unfinished:
                task = asyncio.create_task(self._abort(submission, list(stream.unfinished)))
                stream.unfinished.clear()
                self._abort_tasks.add(task)  # the event loop holds only a weak reference
                task.add_done_callback(self._abort_tasks.discard)

    @abstractmethod
    async def _submit(self, stream: RequestStream) -> None:
        """Give the requests to an engine, or else fail the stream."""

    @abstractmethod
    async def _abort(self, submission: asyncio.Task[None], request_ids: list[str]) -> None:
        """Stop the work on requests whose `_submit` may still be running."""


class RayEngineClient(StreamingClient, Generic[Actor]):
    """The client of one engine or several, which an actor controls.

    Its owner calls `start`, then `run` and `restart` in turn, and at last `close`.
    """

    report_seconds: float  # how long a scrape of the status waits for the actor's report

    def __init__(self, actor: ActorHandle[Actor]) -> None:
        super().__init__()
        self.actor = actor
        self.restarts = 0
        self._up_or_closed = asyncio.Event()

    @property
    def can_report(self) -> bool:
        """Whether the actor is worth asking for its status."""
        return self._up_or_closed.is_set() and not self.closed

    @abstractmethod
    async def start(self) -> None:
        """Load the model."""

    @abstractmethod
    async def run(self) -> None:
        """Serve until the actor's process has ended."""

    @abstractmethod
    async def restart(self) -> None:
        """Bring up the actor's next process, which needs to be given the drafter again."""

    def close(self, reason: str = "the engine has stopped") -> None:
        super().close(reason)
        self._up_or_closed.set()

    async def call(
        self, method: Callable[Concatenate[Actor, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call the actor, retrying across restarts. Raises UnavailableError once closed."""
        while True:
            if not self.closed:
                await self._up_or_closed.wait()
            if self.closed:
                raise UnavailableError(self._closed_reason)
            try:
                return await self.actor.call(method, *args, **kwargs)
            except RayTaskError:  # the method itself raised
                raise
            except RayError:
                await asyncio.sleep(RETRY_SECONDS)
