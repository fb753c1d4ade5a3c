"""The speed-up since the server started, in a bounded number of points."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from serving.api.engine_client import EngineClient, UnavailableError
from serving.core.status import EngineStatus

SAMPLE_SECONDS = 5
MAX_SPANS = 240


class Point(TypedDict):
    """One item of /admin/timeline."""

    time: float
    until: float
    decode_seconds: float  # the point's weight in an average
    version: int | None
    speed_up: float
    tokens_per_pass: float


class _Totals(NamedTuple):
    """The counters of the same names in `SpeculationStatus`."""

    seconds: float = 0
    plain_seconds: float = 0
    passes: float = 0
    tokens: float = 0

    def plus(self, other: "_Totals") -> "_Totals":
        return _Totals(*(a + b for a, b in zip(self, other, strict=True)))

    def minus(self, other: "_Totals") -> "_Totals":
        return _Totals(*(a - b for a, b in zip(self, other, strict=True)))


@dataclass
class _Span:
    time: float  # of its first sample
    until: float  # of its last
    version: int | None  # of the drafter at its last
    totals: _Totals

    def merge(self, later: "_Span") -> None:
        self.until = later.until
        self.version = later.version
        self.totals = self.totals.plus(later.totals)


class Timeline:
    """Sums samples of the engine's counters into spans of time, leaving out those with no traffic.

    When there are too many spans, neighbours are merged, and new ones are twice as long.
    """

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._span_seconds = 0.9 * SAMPLE_SECONDS  # so that at first each sample starts a span
        self._spans: list[_Span] = []
        self._last_totals = _Totals()

    async def run(self) -> None:
        """Take samples until the engine has stopped for good."""
        with contextlib.suppress(UnavailableError):
            while True:
                await asyncio.sleep(SAMPLE_SECONDS)
                self.add(await self._client.engine_status(), time.time())

    def add(self, status: EngineStatus, now: float) -> None:
        counters = status["speculation"]
        totals = _Totals(
            counters["seconds"], counters["plain_seconds"], counters["passes"], counters["tokens"]
        )
        gained = totals.minus(self._last_totals)
        self._last_totals = totals
        if min(gained) <= 0:  # idle, or a new engine has started its counts afresh
            return
        span = _Span(now, now, status["drafter"]["version"], gained)
        if self._spans and now - self._spans[-1].time < self._span_seconds:
            self._spans[-1].merge(span)
            return
        if len(self._spans) == MAX_SPANS:
            self._merge_neighbours()
        self._spans.append(span)

    def points(self) -> list[Point]:
        return [
            Point(
                time=span.time,
                until=span.until,
                decode_seconds=span.totals.seconds,
                version=span.version,
                speed_up=span.totals.plain_seconds / span.totals.seconds,
                tokens_per_pass=span.totals.tokens / span.totals.passes,
            )
            for span in self._spans
        ]

    def _merge_neighbours(self) -> None:
        for first, second in zip(self._spans[::2], self._spans[1::2], strict=True):
            first.merge(second)
        self._spans = self._spans[::2]
        self._span_seconds *= 2
