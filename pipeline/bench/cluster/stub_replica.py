"""Stands in for the replicas behind a controller: it writes one token for each request a step."""

import asyncio

from actors.private_tcp import Address
from actors.replicas.dispatcher import Outcome
from actors.replicas.output_relay import RelaySenders
from serving.core.outputs import RequestOutput, Timing
from serving.core.request import Request

TOKEN, TEXT = 100, " word"


class StubReplica:
    def __init__(self, step_seconds: float) -> None:
        self.running = 0  # calls
        self._step_seconds = step_seconds
        self._relays = RelaySenders()
        self._step = asyncio.Event()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._step_seconds)
            self._step.set()
            self._step.clear()

    async def route(self, requests: list[Request], relay: Address) -> Outcome:
        sender = await self._relays.to(relay)
        self.running += 1
        try:
            for remaining in range(requests[0].sampling.max_tokens, 0, -1):
                await self._step.wait()
                for request in requests:
                    sender.send(_output(request, is_last=remaining == 1))
        finally:
            self.running -= 1
        return "answered"


def _output(request: Request, *, is_last: bool) -> RequestOutput:
    if not is_last:
        return RequestOutput(request.id, [TOKEN], TEXT)
    return RequestOutput(request.id, [TOKEN], TEXT, finish="length", timing=Timing(0, 0, 0, 0))
