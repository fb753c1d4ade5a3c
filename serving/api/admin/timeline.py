"""The speed-up since the server started, in a bounded number of points."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from serving.api.body import Json
from serving.api.engine_client import EngineClient, UnavailableError

SAMPLE_SECONDS = 5
MOST_SPANS = 240
TOTALS = ("seconds", "plain_seconds", "passes", "tokens")


@dataclass
class Span:
    time: float
    version: int | None
    sums: list[float]

    def take(self, later: "Span") -> None:
        self.version = later.version
        self.sums = [a + b for a, b in zip(self.sums, later.sums, strict=True)]


class Timeline:
    """Spans without traffic are left out. When there are too many, they double in length."""

    def __init__(self, service: EngineClient) -> None:
        self._service, self._length = service, SAMPLE_SECONDS * 0.9
        self._spans: list[Span] = []
        self._totals = [0.0] * len(TOTALS)

    async def run(self) -> None:
        with contextlib.suppress(UnavailableError):
            while True:
                await asyncio.sleep(SAMPLE_SECONDS)
                self.add(await self._service.engine_status(), time.time())

    def add(self, status: Json, now: float) -> None:
        before, self._totals = self._totals, [status["speculation"][key] for key in TOTALS]
        sums = [new - old for new, old in zip(self._totals, before, strict=True)]
        if min(sums) <= 0:  # idle, or a new engine has started its counts afresh
            return
        span = Span(now, status["drafter"]["version"], sums)
        if self._spans and now - self._spans[-1].time < self._length:
            self._spans[-1].take(span)
            return
        if len(self._spans) == MOST_SPANS:
            for first, second in zip(self._spans[::2], self._spans[1::2], strict=True):
                first.take(second)
            self._spans, self._length = self._spans[::2], 2 * self._length
        self._spans.append(span)

    def points(self) -> list[Json]:
        return [
            {
                "time": span.time,
                "version": span.version,
                "speed_up": span.sums[1] / span.sums[0],
                "tokens_per_pass": span.sums[3] / span.sums[2],
            }
            for span in self._spans
        ]
