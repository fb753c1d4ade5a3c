"""Makes training give way to requests."""

import math
import threading
import time
from collections.abc import Callable

import torch

from serving.ops.select import usable_cores

QUIET_SECONDS = 0.5  # a shorter gap is a client between two requests
POLL_SECONDS = 0.25


class StoppedError(Exception):
    pass


class Throttle:
    """Work runs freely on an idle server, and for `share` of the time on a busy one."""

    def __init__(
        self,
        idle_seconds: Callable[[], float],
        share: float,
        stop: threading.Event,
        cores: int | None = None,
    ) -> None:
        self._idle_seconds, self._stop = idle_seconds, stop
        self._rest_per_second = 1 / share - 1 if share else math.inf
        self._cores = min(cores, usable_cores()) if cores else usable_cores()
        self._resumed = self.last_seen = time.monotonic()

    def restart(self) -> None:
        """The time until now was not spent working."""
        self._resumed = self.last_seen = time.monotonic()

    def wait(self) -> None:
        """Call before each short piece of work."""
        now = time.monotonic()
        deadline = now + max(now - self._resumed, 1e-6) * self._rest_per_second
        while (busy := self._idle_seconds() < QUIET_SECONDS) and time.monotonic() < deadline:
            self.last_seen = time.monotonic()
            if self._stop.wait(min(POLL_SECONDS, deadline - time.monotonic())):
                break
        if self._stop.is_set():
            raise StoppedError
        torch.set_num_threads(max(self._cores // 2, 1) if busy else self._cores)
        self.restart()
