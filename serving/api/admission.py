"""Admits requests within the server's queue and each tenant's own limits, or raises a 429."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from conf.keys import Tenant
from serving.api.errors import ApiError


class Admission:
    """One tenant may fill the queue. Each other one is then still let in up to its share of it."""

    def __init__(self, max_queue: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_queue = max_queue
        self._clock = clock
        self._open: Counter[str] = Counter()  # choices running or waiting, by tenant
        self._refilled_at: dict[str, float] = {}  # when each tenant's token bucket is full again

    @contextmanager
    def admit(self, tenant: Tenant, choices: int, already_held: int = 0) -> Iterator[None]:
        """Hold a slot for each of a request's choices. Its first call counts towards the rate."""
        needed = choices - already_held
        self._check_room(tenant, choices, needed)
        if not already_held:
            self._count_request(tenant)
        self._open[tenant.name] += needed
        try:
            yield
        finally:
            self._open[tenant.name] -= needed
            if not self._open[tenant.name]:
                del self._open[tenant.name]

    def _check_room(self, tenant: Tenant, choices: int, needed: int) -> None:
        limit = self._max_queue
        if choices > limit:
            raise ApiError(f"n: {choices} choices are more than api.max_queue={limit}", "n")
        if tenant.max_open and choices > tenant.max_open:
            raise ApiError(f"n: {choices} choices are more than max_open={tenant.max_open}", "n")
        if not needed:
            return
        own = self._open[tenant.name] + needed
        if tenant.max_open and own > tenant.max_open:
            raise _too_many(f"this key is at its limit of {tenant.max_open} open requests")
        share = limit // len(self._open.keys() | {tenant.name})
        if self._open.total() + needed > limit and own > share:
            raise _too_many(f"the server is at its limit of {limit} open requests")

    def _count_request(self, tenant: Tenant) -> None:
        rate = tenant.requests_per_minute
        if not rate:
            return
        now = self._clock()
        refilled_at = max(self._refilled_at.get(tenant.name, now), now) + 60 / rate
        wait = round(refilled_at - now - 60, 6)
        if wait > 0:
            raise _too_many(
                f"this key is at its limit of {rate} requests a minute", math.ceil(wait)
            )
        self._refilled_at[tenant.name] = refilled_at


def _too_many(reason: str, seconds: int = 1) -> ApiError:
    message = f"{reason}; try again shortly"
    return ApiError(message, status=429, code="rate_limit_exceeded", retry_after=seconds)
