"""Chooses tokens from logits in main memory. Plain and speculative decoding both come here."""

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
from serving.sampling.penalties import edits, has_edits

Scores = NDArray[np.floating]

LUCK = 6.0  # noise exceeds this for one token in 400
NEGLIGIBLE = 5.5  # logits this far below the best are left out of `likeliest`


def _edited(
    logits: Scores, sampling: SamplingParams, tokens: Sequence[int], prompt_length: int
) -> Scores:
    if not has_edits(sampling, len(tokens) - prompt_length):
        return logits
    edit, scores = edits(sampling, tokens, prompt_length), logits.astype(np.float64)
    biased = scores[edit.ids] + edit.bias
    scores[edit.ids] = np.where(biased > 0, biased / edit.factor, biased * edit.factor) - edit.fine
    return scores


def _peak(scores: Scores) -> tuple[int, float]:
    if not np.isfinite(peak := float(scores[best := int(scores.argmax())])):
        raise FloatingPointError("the model's logits are not finite")
    return best, peak


def distribution(
    logits: Scores, sampling: SamplingParams, tokens: Sequence[int], prompt_length: int
) -> NDArray[np.float64]:
    """What `sample` draws from, at a temperature above 0."""
    _, peak = _peak(scores := _edited(logits, sampling, tokens, prompt_length))
    probs = np.exp((scores.astype(np.float64) - peak) / sampling.temperature)
    probs *= scores >= _cut(scores, peak, sampling)
    return probs / probs.sum()


def sample(
    logits: Scores, sampling: SamplingParams, tokens: Sequence[int], prompt_length: int
) -> int:
    """The token after `tokens`. Ties go to the lowest id."""
    best, peak = _peak(scores := _edited(logits, sampling, tokens, prompt_length))
    if (temperature := sampling.temperature) == 0:
        return best
    key, cut = noise_key(sampling.seed, len(tokens)), _cut(scores, peak, sampling)
    # Noise is never below -4, so a token this far down can win only with luck.
    hopeless = peak - (LUCK + 4) * temperature
    contends = scores >= max(cut, hopeless)
    if cut < hopeless:
        contends |= noise_exceeds(key, len(scores), LUCK)
    ids = np.flatnonzero(contends)
    ids = ids[scores[ids] >= cut]
    tempered = (scores[ids].astype(np.float64) - peak) / temperature
    return int(ids[(tempered + gumbels(key, ids)).argmax()])


def _cut(scores: Scores, peak: float, sampling: SamplingParams) -> float:
    """The least score left by top-k, top-p and min-p, in that order."""
    cut = -math.inf
    if 0 < sampling.top_k < len(scores):
        cut = float(np.partition(scores, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        ranked = np.sort(scores[scores >= cut])[::-1]
        mass = np.exp((ranked.astype(np.float64) - peak) / sampling.temperature).cumsum()
        cut = float(ranked[np.searchsorted(mass, sampling.top_p * mass[-1])])
    if sampling.min_p > 0:
        cut = max(cut, peak + math.log(sampling.min_p) * sampling.temperature)
    return cut


def logprobs(logits: Scores, token: int, alternatives: int) -> Logprobs:
    scores = logits.astype(np.float64) - logits.max()
    scores -= np.log(np.exp(scores).sum())
    count = min(alternatives, len(scores))
    top = np.argpartition(-scores, max(count - 1, 0))[:count].tolist()
    top.sort(key=lambda i: (-scores[i], i))
    return Logprobs(float(scores[token]), [(i, float(scores[i])) for i in top])


@dataclass(frozen=True)
class HostSamplerOutput:
    """Lazy, so only the rows that verification reaches are sampled."""

    seq: SequenceState
    logits: Scores

    def token(self, row: int) -> int:
        seq = self.seq
        return sample(self.allowed(row), seq.sampling, seq.tokens, seq.prompt_length)

    def allowed(self, row: int) -> Scores:
        seq, logits = self.seq, self.logits[row]
        return np.where(seq.grammar.mask(seq.tokens), logits, -np.inf) if seq.grammar else logits

    def logprobs(self, row: int, token: int) -> Logprobs:
        return logprobs(self.logits[row], token, self.seq.sampling.logprobs or 0)

    def likeliest(self, row: int) -> dict[int, float]:
        logits = self.logits[row]
        if not np.isfinite(peak := logits.max()):
            return {}
        ids = (logits > peak - NEGLIGIBLE).nonzero()[0]
        probs = np.exp(logits[ids] - peak)
        probs /= probs.sum()
        best = probs.argsort()[-TOP_TOKENS:]
        return dict(zip(ids[best].tolist(), probs[best].tolist(), strict=True))


def outputs_by_tree(trees: Sequence[Tree], logits: Tensor) -> list[HostSamplerOutput]:
    rows = logits.numpy()
    outputs = []
    for tree in trees:
        outputs.append(HostSamplerOutput(tree.seq, rows[: len(tree.rows)]))
        rows = rows[len(tree.rows) :]
    return outputs


class HostSampler:
    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        return PendingSample(wait=lambda: outputs_by_tree(trees, logits))
