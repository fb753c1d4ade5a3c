"""Samples tokens from logits in main memory, alike for plain and for speculative decoding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serving.core.noise import gumbels, noise_exceeds, noise_key
from serving.core.outputs import Logprobs
from serving.core.sampling_params import SamplingParams
from serving.core.sequence import SequenceState
from serving.core.tree import Tree
from serving.sampling.base import TOP_TOKENS, PendingSample
from serving.sampling.penalties import has_penalties, penalties_after

try:
    from serving.sampling import _scan
except ImportError:  # installed without a C compiler
    _scan = None  # type: ignore[assignment]

Scores = NDArray[np.floating]

MIN_NOISE = -4.0  # no Gumbel noise made from 52 bits is lower
RARE_NOISE = 6.0  # exceeded for one token in 400
NEGLIGIBLE = 5.5  # logits this far below the highest are left out of `likeliest`


def sample(
    logits: Scores, sampling: SamplingParams, tokens: Sequence[int], prompt_length: int
) -> int:
    """Sample the token after `tokens`, by the Gumbel-max trick. Ties go to the lowest id."""
    scores = _apply_penalties(logits, sampling, tokens, prompt_length)
    greedy_token, max_score = _argmax(scores)
    temperature = sampling.temperature
    if temperature == 0:
        return greedy_token
    key = noise_key(sampling.seed, len(tokens))
    threshold = _truncation_threshold(scores, max_score, sampling)
    draw = _scan.draw if _scan and _suits_scan(scores) else draw_in_numpy
    return draw(scores, greedy_token, threshold, temperature, key)


def draw_in_numpy(
    scores: Scores, greedy: int, threshold: float, temperature: float, key: int, /
) -> int:
    """Return the token with the highest tempered score plus noise, of those from `threshold` up.

    `greedy` is the token with the highest score, which must be finite.
    """
    max_score = float(scores[greedy])
    # Noise is costly, so it is computed only for tokens that could win. One whose score is below
    # this could do so only with rare noise, and a far cheaper test finds those.
    unlikely = max_score - (RARE_NOISE - MIN_NOISE) * temperature
    could_win = scores >= max(threshold, unlikely)
    if threshold < unlikely:
        could_win |= noise_exceeds(key, len(scores), RARE_NOISE)
    ids = np.flatnonzero(could_win)
    ids = ids[scores[ids] >= threshold]
    tempered = (scores[ids].astype(np.float64) - max_score) / temperature
    return int(ids[(tempered + gumbels(key, ids)).argmax()])


def likeliest(logits: Scores, negligible: float, count: int) -> dict[int, float]:
    """Return the top tokens' probabilities, the highest last, or none if they are not finite.

    Logits that are `negligible` below the highest are left out. `count` is at most 64.
    """
    find = _scan.likeliest if _scan and _suits_scan(logits) else likeliest_in_numpy
    return find(logits, negligible, count)


def likeliest_in_numpy(logits: Scores, negligible: float, count: int, /) -> dict[int, float]:
    max_score = logits.max()
    if not np.isfinite(max_score):
        return {}
    ids = (logits > max_score - negligible).nonzero()[0]
    probs = np.exp(logits[ids] - max_score)
    probs /= probs.sum()
    best = probs.argsort()[-count:]
    return dict(zip(ids[best].tolist(), probs[best].tolist(), strict=True))


def _suits_scan(scores: Scores) -> bool:
    return scores.dtype == np.float32 and scores.flags.c_contiguous


def distribution(
    logits: Scores, sampling: SamplingParams, tokens: Sequence[int], prompt_length: int
) -> NDArray[np.float64]:
    """Return the probabilities that `sample` draws from, at a temperature above 0."""
    scores = _apply_penalties(logits, sampling, tokens, prompt_length)
    _, max_score = _argmax(scores)
    probs = np.exp((scores.astype(np.float64) - max_score) / sampling.temperature)
    probs[scores < _truncation_threshold(scores, max_score, sampling)] = 0
    return probs / probs.sum()


def _apply_penalties(
    logits: Scores, sampling: SamplingParams, tokens: Sequence[int], prompt_length: int
) -> Scores:
    if not has_penalties(sampling, len(tokens) - prompt_length):
        return logits
    penalties = penalties_after(sampling, tokens, prompt_length)
    scores = logits.astype(np.float64)
    biased = scores[penalties.ids] + penalties.bias
    scaled = np.where(biased > 0, biased / penalties.repetition, biased * penalties.repetition)
    scores[penalties.ids] = scaled - penalties.frequency_and_presence
    return scores


def _argmax(scores: Scores) -> tuple[int, float]:
    """Return the highest score's token, and that score."""
    token = int(scores.argmax())
    score = float(scores[token])
    if not math.isfinite(score):
        raise FloatingPointError("the model's logits are not finite")
    return token, score


def _truncation_threshold(scores: Scores, max_score: float, sampling: SamplingParams) -> float:
    """Return the least score that survives top-k, top-p and min-p, applied in that order."""
    threshold = -math.inf
    if 0 < sampling.top_k < len(scores):
        threshold = float(np.partition(scores, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        ranked = np.sort(scores[scores >= threshold])[::-1]
        cumulative = np.exp((ranked.astype(np.float64) - max_score) / sampling.temperature).cumsum()
        threshold = float(ranked[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])])
    if sampling.min_p > 0:
        threshold = max(threshold, max_score + math.log(sampling.min_p) * sampling.temperature)
    return threshold


def logprobs(logits: Scores, token: int, alternatives: int) -> Logprobs:
    """Return a token's log-probability, and those of the likeliest `alternatives`."""
    scores = logits.astype(np.float64) - logits.max()
    scores -= np.log(np.exp(scores).sum())
    count = min(alternatives, len(scores))
    top = np.argpartition(-scores, max(count - 1, 0))[:count].tolist()
    top.sort(key=lambda i: (-scores[i], i))
    return Logprobs(float(scores[token]), [(i, float(scores[i])) for i in top])


@dataclass(frozen=True)
class HostSamplerOutput:
    """Samples lazily, so only the rows that verification reaches cost anything."""

    seq: SequenceState
    logits: Scores

    def token(self, row: int) -> int:
        seq = self.seq
        return sample(self.allowed(row), seq.sampling, seq.tokens, seq.prompt_length)

    def allowed(self, row: int) -> Scores:
        """Return a row's logits, with the tokens that the grammar bans masked out."""
        if self.seq.grammar is None:
            return self.logits[row]
        return np.where(self.seq.grammar.mask(self.seq.tokens), self.logits[row], -np.inf)

    def logprobs(self, row: int, token: int) -> Logprobs:
        return logprobs(self.logits[row], token, self.seq.sampling.logprobs or 0)

    def likeliest(self, row: int) -> dict[int, float]:
        return likeliest(self.logits[row], NEGLIGIBLE, TOP_TOKENS)


def outputs_by_tree(trees: Sequence[Tree], logits: Tensor) -> list[HostSamplerOutput]:
    rows = logits.numpy()
    outputs = []
    for tree in trees:
        outputs.append(HostSamplerOutput(tree.seq, rows[: len(tree.tokens)]))
        rows = rows[len(tree.tokens) :]
    return outputs


class HostSampler:
    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        return PendingSample(wait=lambda: outputs_by_tree(trees, logits))
