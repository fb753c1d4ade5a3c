"""Predicts how long the target's forward pass takes on this machine."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from serving.core.sequence import SequenceState

MEASURED_ROWS = (1, 2, 4, 6, 8, 12, 16)
MORE_ROWS = (24, 48, 96, 192, 384, 768)  # measured until time has started to grow with the rows
LONG_CONTEXT = 1024
MIN_SWEEPS = 2
MAX_SWEEPS = 5
SWEEP_SECONDS = 1  # after which no more than the least number of sweeps is made
# Rates at which a real pass corrects the speed of the whole machine, and each term of the model.
MACHINE_RATE = 0.05
TERM_RATE = 0.02

Clock = Callable[[], float]
RunPass = Callable[[int, int], object]  # takes the rows and the cached tokens, and waits for it


class Work(NamedTuple):
    """The size of a forward pass."""

    rows: int
    cached: int = 0  # cache slots read
    pairs: int = 0  # of a row and a cached slot that it attends to

    @classmethod
    def of(cls, rows: Mapping[SequenceState, int]) -> "Work":
        """Describe a pass in which each sequence has this many rows."""
        total = cached = pairs = 0
        for seq, count in rows.items():
            total += count
            cached += seq.computed
            pairs += seq.computed * count
        return cls(total, cached, pairs)


class StepPrice(NamedTuple):
    """The modelled length of one step, as a function of the draft rows that are added to it."""

    curve_rows: tuple[int, ...]
    curve_seconds: tuple[float, ...]
    undrafted_rows: int
    fixed: float  # the seconds that no draft changes, other than the curve's
    per_pair: float

    def seconds(self, rows: int, pairs: int) -> float:
        """Return the step's length with these draft rows, which attend to `pairs` slots in all."""
        on_curve = _interpolate(self.curve_rows, self.curve_seconds, self.undrafted_rows + rows)
        return self.fixed + on_curve + pairs * self.per_pair


class CostModel:
    """Time is piecewise linear in the rows, plus two linear terms for attention.

    It is measured at start-up, and real passes then correct it as the machine's speed drifts.
    """

    def __init__(
        self,
        rows: Sequence[int],
        seconds: Sequence[float],
        per_cached: float = 0.0,
        per_pair: float = 0.0,
    ) -> None:
        self._rows = tuple(rows)
        self._seconds = tuple(seconds)
        self._per_cached = per_cached
        self._per_pair = per_pair

    @classmethod
    def of_first_rows(cls, seconds: Sequence[float]) -> "CostModel":
        """Make a model from the times of 1, 2, 3… rows. Further rows cost what those did."""
        per_row = max(seconds[-1] - seconds[0], 0) / (len(seconds) - 1)
        far = len(seconds) + MORE_ROWS[-1]
        rows = [*range(1, len(seconds) + 1), far]
        return cls(rows, [*seconds, seconds[-1] + per_row * MORE_ROWS[-1]])

    @classmethod
    def measure(cls, run: RunPass, context: int, clock: Clock = time.perf_counter) -> "CostModel":
        """Fit the model to timed passes: with no context, and then a narrow and a wide one with
        a long context."""
        rows = [count for count in MEASURED_ROWS if count <= context]
        wide = rows[-1]
        cached = min(LONG_CONTEXT, context - wide)
        shapes = [(count, 0) for count in rows] + [(1, cached), (wide, cached)]
        *seconds, narrow_long, wide_long = _time_passes(run, shapes, clock)

        narrow_attention = narrow_long - seconds[0]
        wide_attention = wide_long - seconds[rows.index(wide)]
        least = seconds[0] * 1e-6  # not zero, which no factor could correct
        per_pair = max((wide_attention - narrow_attention) / max(cached * (wide - 1), 1), least)
        per_cached = max(narrow_attention / max(cached, 1) - per_pair, least)

        # Past the last point, time is taken to grow with the rows. On a GPU that starts later.
        for count in MORE_ROWS:
            if seconds[-1] < 3 * seconds[0] and count <= context:
                rows.append(count)
                seconds += _time_passes(run, [(count, 0)], clock)
        non_decreasing = [min(seconds[index:]) for index in range(len(rows))]
        return cls(rows, non_decreasing, per_cached, per_pair)

    def seconds(self, work: Work) -> float:
        return self._attention_seconds(work) + _interpolate(self._rows, self._seconds, work.rows)

    def price(self, undrafted: Work, other_seconds: float) -> StepPrice:
        """Model a step that has this pass before any draft, and takes `other_seconds` more."""
        fixed = self._attention_seconds(undrafted) + other_seconds
        return StepPrice(self._rows, self._seconds, undrafted.rows, fixed, self._per_pair)

    def observe(self, work: Work, seconds: float) -> None:
        """Correct the model from a real pass: all of it a little, and each term by its share."""
        expected = self.seconds(work)
        # Clipped, since a pass that lost its core says nothing about the curve's shape.
        ratio = min(max(seconds / expected, 0.8), 1.25)
        machine_factor = ratio**MACHINE_RATE
        term_rate = TERM_RATE / expected  # for each second of a term

        corrected = [value * machine_factor for value in self._seconds]
        for index, weight in _neighbours(self._rows, work.rows):
            corrected[index] *= ratio ** (term_rate * self._seconds[index] * weight)
        self._seconds = tuple(corrected)
        self._per_cached *= machine_factor * ratio ** (term_rate * work.cached * self._per_cached)
        self._per_pair *= machine_factor * ratio ** (term_rate * work.pairs * self._per_pair)

    def curve(self) -> dict[int, float]:
        """Return the seconds of a pass with no context, by its number of rows."""
        return dict(zip(self._rows, self._seconds, strict=True))

    def _attention_seconds(self, work: Work) -> float:
        return work.cached * self._per_cached + work.pairs * self._per_pair


def _neighbours(curve_rows: Sequence[int], rows: int) -> tuple[tuple[int, float], ...]:
    """Return the indices and weights of the measured points that give this many rows' time."""
    below = bisect_right(curve_rows, rows) - 1
    if below == len(curve_rows) - 1:
        return ((below, rows / curve_rows[below]),)
    fraction = (rows - curve_rows[below]) / (curve_rows[below + 1] - curve_rows[below])
    return (below, 1 - fraction), (below + 1, fraction)


def _interpolate(curve_rows: Sequence[int], curve_seconds: Sequence[float], rows: int) -> float:
    seconds = 0.0
    for index, weight in _neighbours(curve_rows, rows):
        seconds += curve_seconds[index] * weight
    return seconds


def _time_passes(run: RunPass, shapes: list[tuple[int, int]], clock: Clock) -> list[float]:
    """Time a pass of each shape. The best of several sweeps excludes compilation and stalls."""
    best = [math.inf] * len(shapes)
    deadline = clock() + SWEEP_SECONDS
    for sweep in range(MAX_SWEEPS):
        if sweep >= MIN_SWEEPS and clock() >= deadline:
            break
        for index, (rows, cached) in enumerate(shapes):
            start = clock()
            run(rows, cached)
            best[index] = min(best[index], clock() - start)
    return best
