"""Turns timed requests into the figures of a report."""

from typing import Any

import numpy as np

from pipeline.contestants import Run

RESAMPLES = 2000


def loops(text: str) -> bool:
    """Whether a reply ends by saying the same thing three times, which flatters any drafter."""
    return any(text[-2 * n :] == text[-3 * n : -n] for n in range(8, len(text) // 3 + 1))


def summarise(runs: dict[str, list[Run]]) -> dict[str, dict[str, Any]]:
    """Speed is total tokens over total time, after each reply's first token. Its ratio to plain
    decoding gets a 95% interval by resampling requests, the same ones for both sides."""
    plain = [timed for timed, _ in runs["plain"]]
    draws = np.random.default_rng(0).integers(len(plain), size=(RESAMPLES, len(plain)))
    samples = np.vstack([np.arange(len(plain)), draws])
    speeds, figures = {}, {}
    for name, results in runs.items():
        timings = [timed for timed, _ in results]
        tokens = np.array([timed.tokens - 1 for timed in timings])
        seconds = np.array([timed.decode_seconds for timed in timings])
        speeds[name] = (tokens[samples].sum(1) + 1e-9) / (seconds[samples].sum(1) + 1e-9)
        ratios = speeds[name] / speeds["plain"]
        counts = {key: sum(count[key] for _, count in results) for key in results[0][1]}
        figures[name] = {
            "requests": len(timings),
            "tokens_per_second": float(speeds[name][0]),
            "speed_up": float(ratios[0]),
            "speed_up_interval": np.quantile(ratios[1:], [0.025, 0.975]).tolist(),
            "first_token_seconds": float(np.median([t.first_token_seconds for t in timings])),
            "tokens_per_pass": counts["tokens"] / counts["passes"] if counts else None,
            "rows_per_pass": 1 + counts["drafted"] / counts["passes"] if counts else None,
            "same_text": sum(a.text == b.text for a, b in zip(timings, plain, strict=True)),
            "looping": sum(loops(timed.text) for timed in timings),
            "ours": bool(counts),
        }
    return figures
