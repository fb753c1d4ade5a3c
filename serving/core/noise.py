"""Gumbel noise keyed by (seed, position, token), and by nothing else.

The sampler takes the largest logit plus noise, which is an exact draw from the softmax. As the
noise does not depend on batches or drafts, neither does the text, and drafters may look at it.
serving/ops/cuda/noise.py computes the same on a device.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's finaliser


def _mix(x: int) -> int:
    for shift, factor in _ROUNDS:
        x = (x ^ x >> shift) * factor & _MASK
    return x ^ x >> 31


def seed_key(seed: int) -> int:
    """Hash a seed to a signed 64-bit integer, which fits a tensor."""
    return (_mix(seed & _MASK) ^ 1 << 63) - (1 << 63)


def noise_key(seed: int, position: int) -> int:
    """Return the key from which every token's noise at this position is derived."""
    return _mix((seed_key(seed) + (position + 1) * _STEP) & _MASK)


def gumbel(key: int, token: int) -> float:
    bits = _mix((key + token * _STEP) & _MASK) >> 12
    return -math.log(-math.log((bits + 0.5) * 2.0**-52))


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply all of `_mix` but its last step, which does not change the top 31 bits."""
    for shift, factor in _ROUNDS:
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x


def hashes(key: int, tokens: NDArray[np.int64]) -> NDArray[np.uint64]:
    x = _scramble(tokens.astype(np.uint64) * np.uint64(_STEP) + np.uint64(key))
    return x ^ x >> np.uint64(31)


def gumbels(key: int, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    bits = hashes(key, tokens) >> np.uint64(12)
    return -np.log(-np.log((bits.view(np.int64) + 0.5) * 2.0**-52))


@cache
def _steps(vocabulary: int) -> NDArray[np.uint64]:
    return np.arange(vocabulary, dtype=np.uint64) * np.uint64(_STEP)


def noise_exceeds(key: int, vocabulary: int, least: float) -> NDArray[np.bool]:
    """Mark every token whose noise reaches `least`, far faster than computing the noise."""
    threshold = int(math.exp(-math.exp(-least)) * 2**31) << 33
    return _scramble(_steps(vocabulary) + np.uint64(key)) >= np.uint64(threshold)


class SamplingNoise(NamedTuple):
    """The noise of one position of one reply. With it, a drafter can rank its tokens as the target
    would if the two had the same probabilities."""

    temperature: float
    seed: int
    position: int

    def perturb(self, logits: NDArray[Any], tokens: NDArray[np.int64]) -> NDArray[Any]:
        """Add the noise to these tokens' logits. A token of -1, which the target lacks, gets the
        mean noise."""
        if not self.temperature:
            return logits
        noise = gumbels(noise_key(self.seed, self.position), tokens)
        return logits + np.where(tokens < 0, np.euler_gamma, noise) * self.temperature

    def scores(self, probs: Mapping[int, float]) -> dict[int, float]:
        """Add the noise to a few tokens' log-probabilities. Faster than `perturb` for few."""
        key = noise_key(self.seed, self.position)
        return {t: math.log(p) + gumbel(key, t) * self.temperature for t, p in probs.items()}

    def rank(self, probs: Mapping[int, float]) -> list[int]:
        """Sort a few tokens, the one that would be sampled first."""
        scores = self.scores(probs) if self.temperature else probs
        return sorted(scores, key=scores.__getitem__, reverse=True)
