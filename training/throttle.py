"""Makes training give way to requests."""

import math
import threading
import time
from collections.abc import Callable

import torch

from serving.ops.select import usable_cores

IDLE_SECONDS = 0.5  # a shorter gap is a client between two requests
POLL_SECONDS = 0.25


class StoppedError(Exception):
    """The trainer was told to stop."""


class Throttle:
    """Lets work run freely on an idle server, and for `share` of the time on a busy one."""

    def __init__(
        self,
        idle_seconds: Callable[[], float],
        share: float,
        stop: threading.Event,
        cores: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._idle_seconds = idle_seconds
        self._stop = stop
        self._clock = clock
        self._pause_per_second = 1 / share - 1 if share else math.inf
        self._cores = min(cores, usable_cores()) if cores else usable_cores()
        self._work_started = self._clock()
        self.heartbeat = self._work_started  # when the trainer last showed that it is not stuck

    def reset(self) -> None:
        """Count work from now, as the time until now was not spent on it."""
        self._work_started = self.heartbeat = self._clock()

    def wait(self) -> None:
        """Pause in proportion to the work since the last call, while the engine is busy.

        Call it before each short piece of work. It sets that work's number of threads, and raises
        StoppedError once the trainer has been told to stop.
        """
        now = self._clock()
        deadline = now + max(now - self._work_started, 1e-6) * self._pause_per_second
        while (busy := self._idle_seconds() < IDLE_SECONDS) and self._clock() < deadline:
            self.heartbeat = self._clock()
            if self._stop.wait(min(POLL_SECONDS, deadline - self._clock())):
                break
        if self._stop.is_set():
            raise StoppedError
        torch.set_num_threads(max(self._cores // 2, 1) if busy else self._cores)
        self.reset()
