"""Turns a drafter network's logits into a proposal of a few tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from conf.schema import DraftConfig
from serving.core.tree import Node
from serving.spec_decode.proposer import MAX_CHILDREN, MIN_PROB, Proposal

DISTRIBUTION_TOKENS = 64  # proposed under rejection sampling, which needs a distribution


def scratch_slots(config: DraftConfig) -> int:
    """Return the most nodes that any policy has a network run, for one sequence in one step."""
    return max(config.width * config.depth, 2 * config.max_rows, 4 * config.depth)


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
        self, node: Node, logits: NDArray[np.float32], state: Tensor, ids: NDArray[np.int64] | None
    ) -> Proposal:
        """Make the proposal for one node."""
        max_logit = logits.max()
        if not np.isfinite(max_logit):
            return Proposal({})  # counts as a miss
        scores = logits - max_logit
        probs = np.exp(scores)
        probs /= probs.sum()
        likely = np.flatnonzero(probs > MIN_PROB)
        tokens = likely if ids is None else ids[likely]
        ranks = scores[likely]
        if self._uses_noise:
            ranks = node.next_noise.perturb(ranks, tokens)
        best = ranks.argsort()[-self._count :]
        found = dict(zip(tokens[best].tolist(), probs[likely[best]].tolist(), strict=True))
        found.pop(-1, None)
        return Proposal(found, node.depth, state)
