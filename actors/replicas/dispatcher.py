"""Sends an HTTP process's requests to a replica, and to another if that one is lost."""

import asyncio
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Literal

from actors.engine.client import RETRY_SECONDS, RequestStream
from serving.core.outputs import RequestOutput
from serving.core.request import Request

MAX_ATTEMPTS = 2  # replicas tried for one request; few, in case the request is what kills them
RELAY_LAG_SECONDS = 30  # by which a call's outputs may trail its return
RETURN_SECONDS = 0.1  # for which a call's last output waits for its return

Outcome = Literal["answered", "lost", "rejected"]
# Has some replica serve the requests, and returns when it has. Cancelling it aborts them.
Send = Callable[[list[Request]], Coroutine[None, None, Outcome]]


class ReplicaError(Exception):
    """A replica's call raised an error, which another replica's would too."""


class Dispatcher:
    """Requests go out by `send`, and their outputs come from the relay to `on_output`."""

    def __init__(self, send: Send) -> None:
        self._send = send
        # By the request's id in its current attempt. None ends the attempt.
        self._queues: dict[str, asyncio.Queue[RequestOutput | None]] = {}

    def on_output(self, output: RequestOutput) -> None:
        """Take an output from the relay. One from an attempt that has ended is dropped."""
        if queue := self._queues.get(output.id):
            queue.put_nowait(output)

    async def submit(self, stream: RequestStream) -> None:
        """Serve a stream. If a replica is lost, requests with no output yet go to another."""
        unstarted = {request.id: request for request in stream.requests}
        attempts_left = MAX_ATTEMPTS
        while unstarted and attempts_left:
            unfinished = set(unstarted)
            try:
                outcome = await self._attempt(stream, unstarted, unfinished)
            except ReplicaError as error:
                stream.fail("error", str(error))
                return
            if outcome != "rejected":
                attempts_left -= 1
            lost = unfinished - unstarted.keys() if attempts_left else unfinished
            for request_id in lost:
                message = "a replica ended during this request; it is being restarted"
                stream.outputs.put_nowait(RequestOutput(request_id, finish="lost", error=message))
            if unstarted:
                await asyncio.sleep(RETRY_SECONDS)

    async def _attempt(
        self, stream: RequestStream, unstarted: dict[str, Request], unfinished: set[str]
    ) -> Outcome:
        """Send the unstarted requests to one replica, and pass its outputs to the stream.

        A request leaves `unstarted` with its first output, and `unfinished` with its last.
        """
        # New ids, so that what a lost replica still sends is not taken for the next one's.
        originals = {uuid.uuid4().hex: request for request in unstarted.values()}
        queue: asyncio.Queue[RequestOutput | None] = asyncio.Queue()
        self._queues.update(dict.fromkeys(originals, queue))
        renamed = [replace(request, id=id_) for id_, request in originals.items()]
        outcome = asyncio.create_task(self._send(renamed))

        def end_queue(_: object) -> None:
            failed = outcome.cancelled() or outcome.exception() or outcome.result() != "answered"
            delay = 0 if failed else RELAY_LAG_SECONDS
            outcome.get_loop().call_later(delay, queue.put_nowait, None)

        outcome.add_done_callback(end_queue)
        try:
            while unfinished:
                output = await queue.get()
                if output is None:
                    return await outcome
                request_id = originals[output.id].id
                unstarted.pop(request_id, None)
                if output.finish:
                    unfinished.discard(request_id)
                if not unfinished:  # the router must know before the client can ask again
                    await asyncio.wait([outcome], timeout=RETURN_SECONDS)
                stream.outputs.put_nowait(replace(output, id=request_id))
            return "answered"
        except asyncio.CancelledError:
            outcome.cancel()
            raise
        finally:
            for id_ in originals:
                del self._queues[id_]
