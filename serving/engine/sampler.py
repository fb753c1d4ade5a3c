"""Chooses one token from one row of logits. Plain and speculative decoding both come here."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from serving.engine.messages import Logprobs, Sampling
from serving.engine.noise import MAX_GUMBEL, gumbel, gumbels, noise_key

Scores = NDArray[np.floating]


def sample(logits: Scores, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> int:
    """The token after `tokens`. Ties go to the lowest id."""
    scores = _adjust(logits, sampling, tokens, prompt_length)
    best = int(scores.argmax())
    if not np.isfinite(scores[best]):
        raise FloatingPointError("the model's logits are not finite")
    if sampling.temperature == 0:
        return best
    scores = (scores.astype(np.float64) - scores[best]) / sampling.temperature
    key = noise_key(sampling.seed, len(tokens))
    ids = _truncate(scores, sampling)
    ids = ids[scores[ids] >= gumbel(key, best) - MAX_GUMBEL]  # no noise could lift the others
    return int(ids[(scores[ids] + gumbels(key, ids)).argmax()])


def _adjust(logits: Scores, sampling: Sampling, tokens: Sequence[int], start: int) -> Scores:
    too_short = len(tokens) - start < sampling.min_tokens
    counting = sampling.frequency_penalty or sampling.presence_penalty
    if not (too_short or counting or sampling.logit_bias or sampling.repetition_penalty != 1):
        return logits
    scores = logits.astype(np.float64)
    scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if too_short:
        scores[list(sampling.stop_tokens)] = -np.inf
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.unique(tokens)
        scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
    if counting and len(tokens) > start:
        seen, counts = np.unique(tokens[start:], return_counts=True)
        scores[seen] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    return scores


def _truncate(scores: Scores, sampling: Sampling) -> NDArray[np.int64]:
    """The ids left by top-k, top-p and min-p, in that order. The best score is 0."""
    cut = -np.inf
    if 0 < sampling.top_k < len(scores):
        cut = np.partition(scores, -sampling.top_k)[-sampling.top_k]
    if sampling.top_p < 1:
        ranked = np.sort(scores[scores >= cut])[::-1]
        mass = np.exp(ranked).cumsum()
        cut = ranked[np.searchsorted(mass, sampling.top_p * mass[-1])]
    if sampling.min_p > 0:
        cut = max(cut, np.log(sampling.min_p))
    return np.flatnonzero(scores >= cut)


def logprobs(logits: Scores, token: int, alternatives: int) -> Logprobs:
    """Of the model's own distribution, before temperature, penalties and truncation."""
    scores = logits.astype(np.float64) - logits.max()
    scores -= np.log(np.exp(scores).sum())
    count = min(alternatives, len(scores))
    top = np.argpartition(-scores, max(count - 1, 0))[:count].tolist()
    top.sort(key=lambda i: (-scores[i], i))
    return Logprobs(float(scores[token]), [(i, float(scores[i])) for i in top])
