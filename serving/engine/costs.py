"""How long a pass takes on this machine, by its number of rows."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence


class CostModel:
    """Piecewise linear. Measured at start-up, then nudged by real passes as the machine drifts."""

    def __init__(self, rows: Sequence[int], seconds: Sequence[float]) -> None:
        self._rows, self._seconds = list(rows), list(seconds)

    @classmethod
    def measure(cls, run: Callable[[int], object], most: int) -> "CostModel":
        rows = [n for n in (1, 2, 4, 6, 8, 12, 16, 24, 48) if n <= most]

        def timed(n: int) -> float:
            start = time.perf_counter()
            run(n)
            return time.perf_counter() - start

        # Other processes are starting too: the fastest of several sweeps sees past them.
        sweeps, deadline = [[timed(n) for n in rows]], time.monotonic() + 2
        while len(sweeps) < 4 and time.monotonic() < deadline:
            sweeps.append([timed(n) for n in rows])
        seconds = [min(times) for times in zip(*sweeps, strict=True)]
        return cls(rows, [min(seconds[i:]) for i in range(len(rows))])

    def seconds(self, rows: int) -> float:
        if rows >= self._rows[-1]:
            return self._seconds[-1] * rows / self._rows[-1]
        i, share = self._locate(rows)
        return self._seconds[i] * (1 - share) + self._seconds[i + 1] * share

    def observe(self, rows: int, seconds: float) -> None:
        if rows >= self._rows[-1]:
            return
        # Clipped, since a pass that lost its core says nothing about the curve's shape.
        error = min(max(seconds / self.seconds(rows), 0.8), 1.25)
        i, share = self._locate(rows)
        self._seconds = [value * error**0.05 for value in self._seconds]
        self._seconds[i] *= error ** (0.02 * (1 - share))
        self._seconds[i + 1] *= error ** (0.02 * share)

    def curve(self) -> dict[int, float]:
        return dict(zip(self._rows, self._seconds, strict=True))

    def _locate(self, rows: int) -> tuple[int, float]:
        i = bisect_right(self._rows, rows) - 1
        return i, (rows - self._rows[i]) / (self._rows[i + 1] - self._rows[i])
