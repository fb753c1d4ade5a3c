"""The paired speed ratio with its confidence interval, and quartiles."""

from collections.abc import Iterable, Sequence
from typing import TypedDict, final

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from pipeline.bench.harness import Measurement


@final
class Interval(TypedDict):
    """A ratio, with its 95% confidence interval."""

    ratio: float
    low: float
    high: float


@final
class Quartiles(TypedDict):
    median: float
    low: float
    high: float


def speed_up(ours: Sequence[Measurement], baseline: Sequence[Measurement]) -> Interval:
    """Compare two contestants by total tokens over total time.

    They must have been measured in the same rounds, of which there are at least two. The interval
    is from a paired jackknife over those rounds.
    """
    log_ratio, *leave_one_out = _log_speeds(ours) - _log_speeds(baseline)
    freedom = len(ours) - 1
    margin = stats.t.ppf(0.975, freedom) * np.std(leave_one_out) * freedom**0.5
    ratio, low, high = np.exp([log_ratio, log_ratio - margin, log_ratio + margin]).tolist()
    return Interval(ratio=ratio, low=low, high=high)


def tokens_per_second(rounds: Sequence[Measurement]) -> float:
    return sum(each.tokens for each in rounds) / sum(each.seconds for each in rounds)


def quartiles(values: Iterable[float]) -> Quartiles:
    median, low, high = np.quantile(list(values), [0.5, 0.25, 0.75]).tolist()
    return Quartiles(median=median, low=low, high=high)


def point_estimate(figure: Interval | Quartiles) -> float:
    return figure["ratio"] if "ratio" in figure else figure["median"]


def format_range(figure: Interval | Quartiles, digits: int = 2, separator: str = " ") -> str:
    """Format a figure as in "1.84 (1.51-2.23)"."""
    bounds = f"{figure['low']:.{digits}f}-{figure['high']:.{digits}f}"
    return f"{point_estimate(figure):.{digits}f}{separator}({bounds})"


def _log_speeds(rounds: Sequence[Measurement]) -> NDArray[np.float64]:
    """Return the log of the speed over all rounds, and then with each round left out."""
    each = np.array(rounds, dtype=np.float64)
    total = each.sum(0)
    tokens, seconds = np.vstack([total, total - each]).T
    return np.log(tokens / seconds)
