"""Verification by rejection sampling. It keeps the text's distribution, but not a seed's text.

As in the papers, `p` is the target's distribution and `q` is the drafter's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from serving.core.tree import Draws, Tree
from serving.sampling.base import PendingSample
from serving.sampling.host import HostSamplerOutput, distribution, outputs_by_tree

Probs = NDArray[np.float64]
# Given p, q and some tokens drawn from q, returns a token that is distributed as p.
Scheme = Callable[[Probs, Probs, Sequence[int], Generator], int]


def recursive_rejection(
    p: Probs, q: Probs, drawn: Sequence[int], rng: Generator, *, with_replacement: bool = True
) -> int:
    """Test each draw against the residual that the earlier rejections have left.

    This is Leviathan's rule for one draw, MCSD's for several, and RSD's without replacement.
    """
    for token in drawn:
        if rng.random() * q[token] < p[token]:
            return token
        p = _residual(p, q)
        if not with_replacement:
            q = q.copy()
            q[token] = 0
            q /= q.sum() or 1
    return int(rng.choice(len(p), p=p))


def k_sequential(p: Probs, q: Probs, drawn: Sequence[int], rng: Generator) -> int:
    """Give every draw the same test, made harder by one factor (SpecTr's K-SEQ)."""
    factor = _k_sequential_factor(p, q, len(drawn))
    for token in drawn:
        if rng.random() * factor * q[token] < p[token]:
            return token
    return int(rng.choice(len(p), p=_residual(p, factor * q)))


# By their names in draft.verifier.
SCHEMES: dict[str, Scheme] = {
    "rejection": recursive_rejection,
    "distinct": partial(recursive_rejection, with_replacement=False),
    "kseq": k_sequential,
}


@dataclass(frozen=True)
class RejectionSamplerOutput(HostSamplerOutput):
    draws: Sequence[Draws | None]  # for each row
    scheme: Scheme
    rng: Generator

    def token(self, row: int) -> int:
        draws = self.draws[row]
        if draws is None:  # a leaf, or a greedy request
            return super().token(row)
        seq = self.seq
        p = distribution(self.allowed(row), seq.sampling, seq.tokens, seq.prompt_length)
        q = np.zeros_like(p)
        q[list(draws.probs)] = list(draws.probs.values())
        return self.scheme(p, q, draws.tokens, self.rng)


class RejectionSampler:
    """Samples by one of `SCHEMES`. It runs on the host, wherever the logits are."""

    def __init__(self, scheme: str) -> None:
        self._scheme = SCHEMES[scheme]
        self._rng = np.random.default_rng()

    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        outputs = [
            RejectionSamplerOutput(
                plain.seq,
                plain.logits,
                draws=[node.draws for node in tree.rows],
                scheme=self._scheme,
                rng=self._rng,
            )
            for tree, plain in zip(trees, outputs_by_tree(trees, logits.cpu()), strict=True)
        ]
        return PendingSample(wait=lambda: outputs)


def _residual(p: Probs, q: Probs) -> Probs:
    """Return the distribution to sample from after a rejection: max(p - q, 0), normalised."""
    excess = np.maximum(p - q, 0)
    return excess / excess.sum() if excess.sum() > 0 else p


def _k_sequential_factor(p: Probs, q: Probs, count: int) -> float:
    """Bisect for the least factor at which `count` draws accept no token more often than p does."""
    support = np.flatnonzero(q)
    low, high = 1.0, float(count)
    for _ in range(40):
        factor = (low + high) / 2
        one_accepted = np.minimum(q[support], p[support] / factor).sum()
        any_accepted = 1 - (1 - one_accepted) ** count
        if any_accepted > factor * one_accepted:
            low = factor
        else:
            high = factor
    return high
