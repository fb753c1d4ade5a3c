"""Tests whether the target could have written a logged reply, from the logits of its prefill.

A token's *gap* is how far its logit lies below the highest. In the target's own text, gaps have
the mean and variance that its temperature gives. Another model's text has larger ones.
"""

import math
from collections.abc import Sequence

import numpy as np

from serving.core.outputs import TokenScore
from serving.sampling.base import TOP_TOKENS
from serving.sampling.host import Scores, likeliest

CANDIDATES = 64  # over which the mean gap is worked out; the others count as one
NEGLIGIBLE = 12.0
MAX_GAP = 4.0  # so that the few tokens that a grammar or a penalty forced cannot decide
# A reply may exceed the mean by this much a token, as a quantised copy of the target's does, and
# by so many standard deviations, and by one forced token.
TOLERANCE = 0.1
DEVIATIONS = 3


def score_token(logits: Scores, token: int, temperature: float) -> TokenScore:
    top = likeliest(logits, NEGLIGIBLE, CANDIDATES)
    if not top:  # the logits are not finite
        return TokenScore(math.inf, 0.0, {})
    tokens = list(top)
    gap = min(float(logits[tokens[-1]] - logits[token]), MAX_GAP)
    best = {each: top[each] for each in tokens[-TOP_TOKENS:]}
    if not temperature:
        return TokenScore(gap, 0.0, best)
    probs = np.fromiter(top.values(), float)
    gaps = np.log(probs[-1] / probs)
    weights = np.exp(-gaps / temperature)
    weights[0] *= 1 + max(1 - probs.sum(), 0) / probs[0]  # the least likely stands for the rest
    weights /= weights.sum()
    gaps = np.minimum(gaps, MAX_GAP)
    mean = float(weights @ gaps)
    return TokenScore(gap - mean, float(weights @ (gaps - mean) ** 2), best)


def is_likely(scores: Sequence[TokenScore]) -> bool:
    noise = DEVIATIONS * math.sqrt(sum(score.variance for score in scores))
    return sum(score.excess for score in scores) <= TOLERANCE * len(scores) + noise + MAX_GAP
