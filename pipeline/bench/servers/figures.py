"""Turns timed requests into the figures of a report."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from pipeline.bench.servers.timing import Heat

Totals = NDArray[np.float64]  # [heat, tokens | seconds]


def loops(text: str) -> bool:
    """Whether a reply ends by saying the same thing three times, which flatters any drafter."""
    return any(text[-2 * n :] == text[-3 * n : -n] for n in range(8, len(text) // 3 + 1))


def speed_up(ours: Totals, base: Totals) -> dict[str, float]:
    """The ratio of total tokens over total time, with a 95% interval from a paired jackknife."""

    def log_speeds(totals: Totals) -> NDArray[np.float64]:
        whole = totals.sum(0)
        tokens, seconds = np.vstack([whole, whole - totals]).T
        return np.log(tokens / seconds)

    ratio, *without_one = log_speeds(ours) - log_speeds(base)
    freedom = len(ours) - 1
    margin = stats.t.ppf(0.975, freedom) * np.std(without_one) * freedom**0.5
    values = np.exp([ratio, ratio - margin, ratio + margin]).tolist()
    return dict(zip(("ratio", "low", "high"), values, strict=True))


def _quartiles(values: Iterable[float]) -> dict[str, float]:
    found = np.quantile(list(values), [0.5, 0.25, 0.75]).tolist()
    return dict(zip(("median", "low", "high"), found, strict=True))


def _decoding(heats: list[Heat]) -> Totals:
    return np.array([np.sum([(t.decoded, t.decode_seconds) for t in h.timings], 0) for h in heats])


def _serving(heats: list[Heat]) -> Totals:
    return np.array([(sum(t.tokens for t in heat.timings), heat.seconds) for heat in heats])


def summarise(results: dict[str, list[Heat]]) -> dict[str, dict[str, Any]]:
    """Decoding is what one client sees after its first token. Throughput is all of a heat's tokens
    over all of its time."""
    plain, figures = results["plain"], {}
    texts = [timed.text for heat in plain for timed in heat.timings]
    for name, heats in results.items():
        timings = [timed for heat in heats for timed in heat.timings]
        counts = sum((heat.counts for heat in heats), Counter[str]())
        passes = counts["passes"]
        figures[name] = {
            "requests": len(timings),
            "tokens_per_second": _quartiles(
                t.decoded / t.decode_seconds for t in timings if t.decoded
            ),
            "first_token_seconds": _quartiles(t.first_token_seconds for t in timings),
            "total_seconds": _quartiles(t.first_token_seconds + t.decode_seconds for t in timings),
            "speed_up": speed_up(_decoding(heats), _decoding(plain)),
            "throughput": float(np.divide(*_serving(heats).sum(0))),
            "throughput_gain": speed_up(_serving(heats), _serving(plain)),
            "tokens_per_pass": counts["tokens"] / passes if passes else None,
            "rows_per_pass": 1 + counts["drafted"] / passes if passes else None,
            "peak_bytes": max(heat.peak_bytes or 0 for heat in heats) or None,
            "same_text": sum(
                timed.text == text for timed, text in zip(timings, texts, strict=True)
            ),
            "looping": sum(loops(timed.text) for timed in timings),
            "ours": bool(passes),
        }
        if not passes:
            for rival in ("plain", "learned"):
                lead = speed_up(_decoding(results[rival]), _decoding(heats))
                figures[name][f"{rival}_lead"] = lead
    return figures
