"""Decides, by replaying held-out traces, whether a candidate beats the champion."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import special

from conf.schema import GateConfig
from training.data.replay_buffer import Example
from training.recipes.base import AcceptanceEvaluator

DEPTH = 4
MIN_GAIN = 0.01  # tokens per pass; less is not worth a version


@dataclass(frozen=True)
class Verdict:
    candidate: float  # tokens per pass of a chain of DEPTH, started at every position
    champion: float
    margin: float  # the gain that noise alone could explain
    conversations: int
    promote: bool

    def scores(self) -> dict[str, float]:
        return {
            "candidate_tokens_per_pass": self.candidate,
            "champion_tokens_per_pass": self.champion,
            "held_out_conversations": self.conversations,
            "promoted": int(self.promote),
            **({"margin": self.margin} if math.isfinite(self.margin) else {}),
        }


def judge(
    candidate: AcceptanceEvaluator,
    champion: AcceptanceEvaluator,
    examples: Iterable[Example],
    config: GateConfig,
) -> Verdict:
    """A paired, one-sided t-test over conversations."""
    totals: dict[int, np.typing.NDArray[np.float64]] = defaultdict(lambda: np.zeros(3))
    for example in examples:
        accepted = [rival(example, DEPTH) for rival in (candidate, champion)]
        totals[example.trace.conversation] += [*accepted, example.size]
    new, old = ([1 + float(t[side] / t[2]) for t in totals.values()] or [1.0] for side in (0, 1))
    gains, count, margin = [a - b for a, b in zip(new, old, strict=True)], len(totals), math.inf
    if count >= config.min_conversations:
        error = statistics.stdev(gains) / math.sqrt(count)
        margin = max(float(special.stdtrit(count - 1, config.confidence)) * error, MIN_GAIN)
    mean = statistics.fmean
    return Verdict(mean(new), mean(old), margin, count, mean(gains) > margin)
