"""A request's biases and penalties, as edits to a few logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from serving.core.sampling_params import SamplingParams


@dataclass(frozen=True)
class Edits:
    """At `ids`: add `bias`, divide by `factor` if positive or else multiply, and take `fine`."""

    ids: NDArray[np.int64]
    bias: NDArray[np.float64]
    factor: NDArray[np.float64]
    fine: NDArray[np.float64]


def has_edits(sampling: SamplingParams, generated: int) -> bool:
    return bool(
        generated < sampling.min_tokens
        or sampling.frequency_penalty
        or sampling.presence_penalty
        or sampling.logit_bias
        or sampling.repetition_penalty != 1
    )


def edits(sampling: SamplingParams, tokens: Sequence[int], prompt_length: int) -> Edits:
    """For the token after `tokens`."""
    reply = tokens[prompt_length:]
    banned = list(sampling.stop_tokens) if len(reply) < sampling.min_tokens else []
    seen = tokens if sampling.repetition_penalty != 1 else []
    ids = np.unique(np.array([*sampling.logit_bias, *banned, *seen, *reply], np.int64))
    bias, factor = np.zeros(len(ids)), np.ones(len(ids))
    bias[ids.searchsorted(list(sampling.logit_bias))] = list(sampling.logit_bias.values())
    bias[ids.searchsorted(banned)] = -np.inf
    factor[ids.searchsorted(seen)] = sampling.repetition_penalty
    counts = np.bincount(ids.searchsorted(reply), minlength=len(ids))
    fine = sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    return Edits(ids, bias, factor, fine.astype(np.float64))
