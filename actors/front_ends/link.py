"""Typed calls from a front end to the controller, over one connection.

The controller is the command's own process, which no Ray call can reach. As in actors/rpc.py, a
call names the method itself, so that mypy checks it.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from actors.engine.channel import encode_frame, read_frames
from serving.api.engine_client import UnavailableError

Target = TypeVar("Target")
P = ParamSpec("P")
T = TypeVar("T")

HUNG_UP = "the controller is out of reach"


class Call(NamedTuple):
    number: int | None  # None if no answer is wanted
    method: str
    args: tuple[object, ...]
    kwargs: dict[str, object]


class Cancellation(NamedTuple):
    number: int


class Answer(NamedTuple):
    number: int
    result: object = None
    error: Exception | None = None


class Link(Generic[Target]):
    """The caller's end. Calls start at the other end in the order in which they were made."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    async def run(self) -> None:
        """Take answers until the other end hangs up. Then fail the calls that have none."""
        try:
            async for number, result, error in read_frames(self._reader):
                future = self._pending.get(number)
                if future is None or future.done():  # it was cancelled
                    continue
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(result)
        finally:
            self._writer.close()
            for future in self._pending.values():
                if not future.done():
                    future.set_exception(UnavailableError(HUNG_UP))

    async def call(
        self,
        method: Callable[Concatenate[Target, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Return the method's result or raise its error. Cancelling the call cancels the method."""
        if self._writer.is_closing():
            raise UnavailableError(HUNG_UP)
        number = next(self._numbers)
        self._pending[number] = asyncio.get_running_loop().create_future()
        self._send(Call(number, method.__name__, args, kwargs))
        try:
            return await self._pending[number]
        except asyncio.CancelledError:
            self._send(Cancellation(number))
            raise
        finally:
            del self._pending[number]

    def notify(
        self,
        method: Callable[Concatenate[Target, P], Awaitable[None]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Start a method, and do not wait for it."""
        self._send(Call(None, method.__name__, args, kwargs))

    def _send(self, message: Call | Cancellation) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode_frame(message))


async def answer_calls(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, target: object
) -> None:
    """Run a link's calls on the target until the caller hangs up, and then cancel the rest."""
    running: dict[object, asyncio.Task[None]] = {}

    async def answer(call: Call) -> None:
        result = error = None
        try:
            result = await getattr(target, call.method)(*call.args, **call.kwargs)
        except Exception as failure:
            error = failure
        if call.number is not None and not writer.is_closing():
            writer.write(encode_frame(Answer(call.number, result, error)))

    def start(call: Call) -> None:
        key = object() if call.number is None else call.number
        running[key] = asyncio.create_task(answer(call))
        running[key].add_done_callback(lambda _: running.pop(key))

    try:
        async for message in read_frames(reader):
            if isinstance(message, Call):
                start(message)
            elif task := running.get(message.number):
                task.cancel()
    finally:
        for task in running.values():
            task.cancel()
