"""Verification by p/q rejection. It keeps the distribution of the text, but not a seed's text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serving.core.tree import Draws, Tree
from serving.sampling.base import PendingSample
from serving.sampling.host import HostSamplerOutput, distribution, outputs_by_tree

Probs = NDArray[np.float64]
Scheme = Callable[[Probs, Probs, Sequence[int], np.random.Generator], int]


def _excess(p: Probs, q: Probs) -> Probs:
    left = np.maximum(p - q, 0)
    return left / left.sum() if left.sum() > 0 else p


def recursive(
    p: Probs,
    q: Probs,
    drawn: Sequence[int],
    random: np.random.Generator,
    distinct: bool = False,
) -> int:
    """Leviathan's rule for one draw, MCSD's for several, and RSD's for `distinct` ones."""
    for token in drawn:
        if random.random() * q[token] < p[token]:
            return token
        p = _excess(p, q)
        if distinct:
            q = np.where(np.arange(len(q)) == token, 0, q)
            q /= q.sum() or 1
    return int(random.choice(len(p), p=p))


def k_sequential(p: Probs, q: Probs, drawn: Sequence[int], random: np.random.Generator) -> int:
    """SpecTr's K-SEQ: every draw faces the same test, made harder by one factor."""
    support, low, high = np.flatnonzero(q), 1.0, float(len(drawn))
    for _ in range(40):
        factor = (low + high) / 2
        each = np.minimum(q[support], p[support] / factor).sum()
        low, high = (
            (factor, high) if 1 - (1 - each) ** len(drawn) > factor * each else (low, factor)
        )
    for token in drawn:
        if random.random() * high * q[token] < p[token]:
            return token
    return int(random.choice(len(p), p=_excess(p, high * q)))


SCHEMES: dict[str, Scheme] = {
    "rejection": recursive,
    "distinct": lambda p, q, drawn, random: recursive(p, q, drawn, random, distinct=True),
    "kseq": k_sequential,
}


@dataclass(frozen=True)
class RejectionSamplerOutput(HostSamplerOutput):
    draws: Sequence[Draws | None]  # for each row
    scheme: Scheme
    random: np.random.Generator

    def token(self, row: int) -> int:
        if not (draws := self.draws[row]):
            return super().token(row)
        seq = self.seq
        p = distribution(self.allowed(row), seq.sampling, seq.tokens, seq.prompt_length)
        (q := np.zeros_like(p))[list(draws.probs)] = list(draws.probs.values())
        return self.scheme(p, q, draws.tokens, self.random)


class RejectionSampler:
    """On the host, whatever the device."""

    def __init__(self, scheme: str) -> None:
        self._scheme, self._random = SCHEMES[scheme], np.random.default_rng()

    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        outputs = [
            RejectionSamplerOutput(
                plain.seq, plain.logits, [n.draws for n in tree.rows], self._scheme, self._random
            )
            for tree, plain in zip(trees, outputs_by_tree(trees, logits.cpu()), strict=True)
        ]
        return PendingSample(wait=lambda: outputs)
