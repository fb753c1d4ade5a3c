"""Decides, by replaying held-out traces, whether a candidate beats the champion."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from conf.schema import GateConfig
from serving.engine.noise import gumbels, noise_key
from serving.models.head import token_ids
from training.replay import Example
from training.teacher import Teacher
from training.unroll import ahead, unroll

DEPTH = 4
MIN_GAIN = 0.01  # tokens per pass; less is not worth a version

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Verdict:
    candidate: float  # tokens per pass of a chain of DEPTH, started at every position
    champion: float
    margin: float  # the gain that noise alone could explain
    conversations: int
    promote: bool


def in_float32(weights: Weights) -> Weights:
    """As `accepted_tokens` takes them. A copy of the whole head, so make one for many examples."""
    return {name: t.float() if t.is_floating_point() else t for name, t in weights.items()}


@torch.no_grad()
def accepted_tokens(
    weights: Weights, teacher: Teacher, example: Example, depths: int = DEPTH
) -> int:
    """Summed over positions. Exact: the verifier accepts a draft if it equals the traced token."""
    trace, ids = example.trace, token_ids(weights)
    emitted = example.tokens[example.first + 2 :]
    noise = torch.zeros(example.size, 1)
    if trace.temperature:
        positions = range(len(trace.tokens) - example.size, len(trace.tokens))
        rows = [gumbels(noise_key(trace.seed, at), ids.numpy()) for at in positions]
        noise = torch.from_numpy(np.stack(rows)) * trace.temperature
    alive, total = torch.ones(example.size, dtype=torch.bool), 0
    for depth, logits in enumerate(unroll(weights, teacher, [example], depths)):
        later, exists = ahead([example], depth)
        alive &= exists & (ids[(logits + noise[later]).argmax(1)] == emitted[later])
        total += int(alive.sum())
    return total


def judge(
    candidate: Weights,
    champion: Weights | None,
    teacher: Teacher,
    examples: Iterable[Example],
    config: GateConfig,
) -> Verdict:
    """A paired, one-sided t-test over conversations. With no champion, the rival drafts nothing."""
    rivals = [weights and in_float32(weights) for weights in (candidate, champion)]
    totals: dict[int, np.typing.NDArray[np.float64]] = defaultdict(lambda: np.zeros(3))
    for example in examples:
        accepted = [accepted_tokens(w, teacher, example) if w else 0 for w in rivals]
        totals[example.trace.conversation] += [*accepted, example.size]
    new, old = ([1 + float(t[side] / t[2]) for t in totals.values()] or [1.0] for side in (0, 1))
    gains, count, margin = [a - b for a, b in zip(new, old, strict=True)], len(totals), math.inf
    if count >= config.min_conversations:
        error = statistics.stdev(gains) / math.sqrt(count)
        margin = max(float(stats.t.ppf(config.confidence, count - 1)) * error, MIN_GAIN)
    mean = statistics.fmean
    return Verdict(mean(new), mean(old), margin, count, mean(gains) > margin)
