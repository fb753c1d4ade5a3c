"""Keeps the traces under a number of tokens a second."""

import time

BURST_SECONDS = 10


class TokenBucket:
    """Any trace is taken while the balance is not in debt, so long ones have the same chance."""

    def __init__(self, tokens_per_second: float | None) -> None:
        self._rate, self._balance, self._time = tokens_per_second, 0.0, time.monotonic()
        self.replicas = 1  # the replicas that divide the rate between them

    def allows(self, tokens: int) -> bool:
        if self._rate is None:
            return True
        rate, now = self._rate / self.replicas, time.monotonic()
        self._balance = min(self._balance + rate * (now - self._time), rate * BURST_SECONDS)
        self._time, allowed = now, self._balance >= 0
        self._balance -= tokens * allowed
        return allowed
