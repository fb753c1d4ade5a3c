"""Gumbel noise keyed by (seed, position, token), and by nothing else.

The sampler takes the largest logit plus noise, which is an exact draw from the softmax. As the
noise does not depend on batches or drafts, neither does the text, and drafters may look at it.
"""

import math

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's finaliser
MAX_GUMBEL = 37.0  # with 52 random bits


def _mix(x: int) -> int:
    for shift, factor in _ROUNDS:
        x = (x ^ x >> shift) * factor & _MASK
    return x ^ x >> 31


def noise_key(seed: int, position: int) -> int:
    return _mix((_mix(seed & _MASK) + (position + 1) * _STEP) & _MASK)


def gumbel(key: int, token: int) -> float:
    bits = _mix((key + token * _STEP) & _MASK) >> 12
    return -math.log(-math.log((bits + 0.5) * 2.0**-52))


def gumbels(key: int, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    x = tokens.astype(np.uint64) * np.uint64(_STEP) + np.uint64(key)
    for shift, factor in _ROUNDS:
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return -np.log(-np.log(((x >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52))
