"""Works out a request's logit biases and penalties, for the few tokens that they touch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from serving.core.sampling_params import SamplingParams


@dataclass(frozen=True)
class Penalties:
    """Changes to the logits at `ids`, which samplers apply in the order of these fields."""

    ids: NDArray[np.int64]
    bias: NDArray[np.float64]  # added
    repetition: NDArray[np.float64]  # divides a positive logit, and multiplies a negative one
    frequency_and_presence: NDArray[np.float64]  # subtracted


def has_penalties(sampling: SamplingParams, generated: int) -> bool:
    """Tell whether any logit is changed, once this many tokens have been generated."""
    return bool(
        generated < sampling.min_tokens
        or sampling.frequency_penalty
        or sampling.presence_penalty
        or sampling.logit_bias
        or sampling.bad_words
        or sampling.repetition_penalty != 1
    )


def penalties_after(
    sampling: SamplingParams, tokens: Sequence[int], prompt_length: int
) -> Penalties:
    """Work out the penalties for the token that follows `tokens`."""
    reply = tokens[prompt_length:]
    banned = list(sampling.stop_tokens) if len(reply) < sampling.min_tokens else []
    banned += [word[-1] for word in sampling.bad_words if _ends_with(reply, word[:-1])]
    repeated = tokens if sampling.repetition_penalty != 1 else []
    ids = np.unique(np.array([*sampling.logit_bias, *banned, *repeated, *reply], np.int64))

    bias = np.zeros(len(ids))
    bias[ids.searchsorted(list(sampling.logit_bias))] = list(sampling.logit_bias.values())
    bias[ids.searchsorted(banned)] = -np.inf
    repetition = np.ones(len(ids))
    repetition[ids.searchsorted(repeated)] = sampling.repetition_penalty
    counts = np.bincount(ids.searchsorted(reply), minlength=len(ids))
    presence = np.where(counts > 0, sampling.presence_penalty, 0.0)
    return Penalties(ids, bias, repetition, sampling.frequency_penalty * counts + presence)


def _ends_with(tokens: Sequence[int], end: tuple[int, ...]) -> bool:
    return not end or tuple(tokens[-len(end) :]) == end
