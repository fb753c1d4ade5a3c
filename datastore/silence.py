"""Times the silence of another process, for the watchdogs that restart a hung one."""

import time
from collections.abc import Callable


class SilenceTimer:
    """Counts only the time for which its owner was running.

    After a SIGSTOP of the whole server, or a laptop's sleep, the other process is not to blame.
    So a gap between two readings counts for at most `max_gap` seconds.
    """

    def __init__(self, max_gap: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_gap = max_gap
        self._clock = clock
        self.reset()

    def reset(self, seconds: float = 0.0) -> None:
        self._seconds = seconds
        self._read_at = self._clock()

    def read(self) -> float:
        self.reset(self._seconds + min(self._clock() - self._read_at, self._max_gap))
        return self._seconds
