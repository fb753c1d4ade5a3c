"""The tap's side of its learner, which is another process. Nothing here makes a request wait."""

import asyncio
import logging
from collections import Counter, deque
from contextlib import suppress

import aiohttp
from starlette.responses import Response

from serving.api.errors import ApiError
from serving.api.intake.exchange import INTAKE_ROUTE, Exchange

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 128 << 20  # beyond which the oldest exchanges are dropped
SENDERS = 8
ADMIN_SECONDS = 90
ERASE_WAIT_SECONDS = 30
RETRY_SECONDS = 1
OUTCOMES = ("learned", "skipped", "dropped")
RELAYED_HEADERS = ("content-type", "content-security-policy", "location")


class LearnerClient:
    """Queues exchanges for the learner, and relays the admin's requests to it."""

    def __init__(self, socket_path: str) -> None:
        self._session = aiohttp.ClientSession(
            "http://learner", connector=aiohttp.UnixConnector(socket_path, force_close=True)
        )
        self._queue: deque[Exchange] = deque()
        self._queued_bytes = 0
        self._arrived = asyncio.Event()
        self._sending = Counter[str]()  # by tenant
        self.erasures = Counter[str]()  # by tenant; an exchange from before the last is not kept
        self.counts = Counter(dict.fromkeys(OUTCOMES, 0))

    @property
    def queued(self) -> int:
        return len(self._queue) + self._sending.total()

    def offer(self, exchange: Exchange, erasures: int) -> None:
        """Queue an exchange. `erasures` is its tenant's count from when its request arrived."""
        if erasures == self.erasures[exchange.tenant]:
            self._queue.append(exchange)
            self._queued_bytes += exchange.size
            self._arrived.set()
        while self._queued_bytes > MAX_QUEUED_BYTES:
            self._take()
            self._count_dropped("learning is behind")

    async def run(self) -> None:
        """Send what is queued, until cancelled."""
        async with self._session, asyncio.TaskGroup() as group:
            for _ in range(SENDERS):
                group.create_task(self._send_all())

    async def forget(self, tenant: str) -> None:
        """Drop a tenant's exchanges, and wait for those that the learner is already taking in."""
        self.erasures[tenant] += 1
        self._queue = deque(each for each in self._queue if each.tenant != tenant)
        self._queued_bytes = sum(each.size for each in self._queue)
        with suppress(TimeoutError):  # they are then in the engine, which the erasure reaches
            async with asyncio.timeout(ERASE_WAIT_SECONDS):
                while self._sending[tenant]:
                    await asyncio.sleep(0.05)

    async def relay(self, method: str, path: str, seconds: float = ADMIN_SECONDS) -> Response:
        """Return the learner's response, or raise a 503."""
        timeout = aiohttp.ClientTimeout(seconds)
        try:
            async with self._session.request(
                method, path, timeout=timeout, allow_redirects=False
            ) as response:
                headers = {n: response.headers[n] for n in RELAYED_HEADERS if n in response.headers}
                return Response(await response.read(), response.status, headers)
        except (aiohttp.ClientError, TimeoutError):
            message = "learning is down or starting, and requests still pass; try again shortly"
            raise ApiError(message, status=503) from None

    async def _send_all(self) -> None:
        while True:
            while not self._queue:
                self._arrived.clear()
                await self._arrived.wait()
            exchange = self._take()
            erasures = self.erasures[exchange.tenant]
            self._sending[exchange.tenant] += 1
            try:
                was_sent = await self._send(exchange)
            finally:
                self._sending[exchange.tenant] -= 1
            if not was_sent:
                self.offer(exchange, erasures)
                await asyncio.sleep(RETRY_SECONDS)

    async def _send(self, exchange: Exchange) -> bool:
        """Return False if the learner is not there. One that it fails on is not sent again."""
        timeout = aiohttp.ClientTimeout(total=None)  # a busy upstream may leave it no core for long
        try:
            async with self._session.post(
                INTAKE_ROUTE, data=exchange.encode(), timeout=timeout
            ) as response:
                status = response.status
        except aiohttp.ClientConnectorError:
            return False
        except aiohttp.ClientError:
            status = 503
        if status >= 500:
            self._count_dropped("the learner failed")
        else:
            self.counts["skipped" if status >= 400 else "learned"] += 1
        return True

    def _take(self) -> Exchange:
        exchange = self._queue.popleft()
        self._queued_bytes -= exchange.size
        return exchange

    def _count_dropped(self, reason: str) -> None:
        self.counts["dropped"] += 1
        if self.counts["dropped"].bit_count() == 1:  # ever more seldom
            log.warning("%d requests were not learned from: %s", self.counts["dropped"], reason)
