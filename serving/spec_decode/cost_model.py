"""How long a pass takes on this machine."""

import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from serving.core.sequence import SequenceState

ROWS = (1, 2, 4, 6, 8, 12, 16, 24, 48)
LONG_CONTEXT = 1024


@dataclass(frozen=True, slots=True)
class Work:
    rows: int
    cached: int = 0  # cache slots read
    pairs: int = 0  # of a row and a cached slot that it attends to

    @classmethod
    def of(cls, rows: Mapping[SequenceState, int]) -> "Work":
        """Describe a pass in which each sequence has this many rows."""
        return cls(
            rows=sum(rows.values()),
            cached=sum(seq.computed for seq in rows),
            pairs=sum(seq.computed * count for seq, count in rows.items()),
        )


class CostModel:
    """Piecewise linear in the rows, plus attention. Measured at start-up, then nudged by real
    passes as the machine drifts."""

    def __init__(
        self,
        rows: Sequence[int],
        seconds: Sequence[float],
        per_cached: float = 0.0,
        per_pair: float = 0.0,
    ) -> None:
        self._rows, self._seconds = list(rows), list(seconds)
        self._per_cached, self._per_pair = per_cached, per_pair

    @classmethod
    def measure(cls, run: Callable[[int, int], object], context: int) -> "CostModel":
        """`run(rows, cached)` makes one pass, and returns when it is done."""

        def timed(shapes: list[tuple[int, int]]) -> list[float]:
            # The fastest of several sweeps sees past compilation, and other processes starting.
            best, deadline = [float("inf")] * len(shapes), time.monotonic() + 2.5
            for sweep in range(5):
                if sweep < 2 or time.monotonic() < deadline:
                    for i, shape in enumerate(shapes):
                        start = time.perf_counter()
                        run(*shape)
                        best[i] = min(best[i], time.perf_counter() - start)
            return best

        rows = [n for n in ROWS if n <= context]
        cached = min(LONG_CONTEXT, context - (wide := rows[len(rows) * 2 // 3]))
        *seconds, narrow_long, wide_long = timed(
            [(n, 0) for n in rows] + [(1, cached), (wide, cached)]
        )
        narrow_extra, wide_extra = narrow_long - seconds[0], wide_long - seconds[rows.index(wide)]
        least = seconds[0] * 1e-6  # not zero, or nudging could never correct it
        per_pair = max((wide_extra - narrow_extra) / max(cached * (wide - 1), 1), least)
        per_cached = max(narrow_extra / max(cached, 1) - per_pair, least)
        # Past the last point, time is taken to grow with the rows. On a GPU that starts later.
        while seconds[-1] < 3 * seconds[0] and 2 * rows[-1] <= min(context, LONG_CONTEXT):
            rows.append(2 * rows[-1])
            seconds += timed([(rows[-1], 0)])
        return cls(rows, [min(seconds[i:]) for i in range(len(rows))], per_cached, per_pair)

    def seconds(self, work: Work) -> float:
        attention = work.cached * self._per_cached + work.pairs * self._per_pair
        return attention + sum(self._seconds[i] * share for i, share in self._points(work.rows))

    def observe(self, work: Work, seconds: float) -> None:
        expected = self.seconds(work)
        # Clipped, since a pass that lost its core says nothing about the curve's shape.
        error = min(max(seconds / expected, 0.8), 1.25)
        drift = error**0.05  # of the whole machine; then each term answers for its own part

        def nudge(part: float) -> float:
            return error ** (0.02 * part / expected)

        for i, share in self._points(work.rows):
            self._seconds[i] *= nudge(self._seconds[i] * share)
        self._seconds = [value * drift for value in self._seconds]
        self._per_cached *= drift * nudge(work.cached * self._per_cached)
        self._per_pair *= drift * nudge(work.pairs * self._per_pair)

    def curve(self) -> dict[int, float]:
        return dict(zip(self._rows, self._seconds, strict=True))

    def _points(self, rows: int) -> tuple[tuple[int, float], ...]:
        """The measured points that this many rows are a weighted sum of."""
        i = bisect_right(self._rows, rows) - 1
        if i == len(self._rows) - 1:
            return ((i, rows / self._rows[i]),)
        share = (rows - self._rows[i]) / (self._rows[i + 1] - self._rows[i])
        return (i, 1 - share), (i + 1, share)
