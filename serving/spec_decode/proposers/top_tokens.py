"""Turns a drafter network's logits into a proposal of a few tokens."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from conf.schema import DraftConfig
from serving.core.noise import SamplingNoise
from serving.core.tree import Node
from serving.sampling.host import likeliest
from serving.spec_decode.proposer import MAX_CHILDREN, MIN_PROB, Proposal

DISTRIBUTION_TOKENS = 64  # proposed under rejection sampling, which needs a distribution
NOISE_CANDIDATES = 24  # the likeliest tokens, among which the sampling noise chooses
NEGLIGIBLE = 9.0  # logits this far below the highest are left out of the softmax


def scratch_slots(config: DraftConfig) -> int:
    """Return the most nodes that any policy has a network run, for one sequence in one step."""
    return max(config.width * config.depth, 2 * config.max_rows, 4 * config.depth)


def winning_chances(logits: NDArray[np.float32], noise: SamplingNoise) -> dict[int, float]:
    """Return the softmax's top tokens, after adding the noise with which the target will sample.

    There are none, which is a miss, if a logit is NaN.
    """
    count = NOISE_CANDIDATES if noise.temperature else MAX_CHILDREN
    probs = likeliest(logits, NEGLIGIBLE, count)
    if probs and noise.temperature:
        scores = noise.scores(probs)
        best = sorted(scores, key=scores.__getitem__)
        weights = {token: math.exp(scores[token] - scores[best[-1]]) for token in best}
        scale = sum(probs.values()) / sum(weights.values())
        probs = {token: weights[token] * scale for token in best[-MAX_CHILDREN:]}
    return {token: prob for token, prob in probs.items() if prob > MIN_PROB}


class TopTokens:
    """Proposes the likeliest tokens, or under sampling those that the target's noise favours."""

    def __init__(self, config: DraftConfig) -> None:
        self._uses_noise = config.verifier == "match"
        self._count = max(MAX_CHILDREN, config.width) if self._uses_noise else DISTRIBUTION_TOKENS

    def __call__(
        self,
        asked: Sequence[Node],
        run: Sequence[Node],
        logits: Tensor,
        states: Tensor,
        ids: NDArray[np.int64] | None = None,
    ) -> list[Proposal | None]:
        """Return a proposal for each `asked` node that was `run`, and None for the others.

        `logits` and `states` have a row for each node that was run. `ids` gives each logit's token
        in the target's vocabulary, or -1.
        """
        rows = zip(run, logits.cpu().numpy(), states, strict=True)
        found = {node: self.of(node, row, state, ids) for node, row, state in rows}
        return [found.get(node) for node in asked]

    def of(
        self,
        node: Node,
        logits: NDArray[np.float32],
        state: Tensor | None,
        ids: NDArray[np.int64] | None,
    ) -> Proposal:
        """Make the proposal for one node. It is empty, and so a miss, if a logit is NaN."""
        samples = self._uses_noise and node.seq.sampling.temperature
        count = max(self._count, NOISE_CANDIDATES) if samples else self._count
        probs = {
            index if ids is None else int(ids[index]): prob
            for index, prob in likeliest(logits, NEGLIGIBLE, count).items()
            if prob > MIN_PROB
        }
        probs.pop(-1, None)
        if samples:
            probs = {token: probs[token] for token in node.next_noise.rank(probs)[: self._count]}
        return Proposal(probs, node.depth, state)
