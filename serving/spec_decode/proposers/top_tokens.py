"""From a network's logits to the few tokens that it offers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from conf.schema import DraftConfig
from serving.core.tree import Node
from serving.spec_decode.proposer import MAX_CHILDREN, Proposal

DRAWN_FROM = 64  # tokens, under a verifier that needs a distribution


def scratch_slots(config: DraftConfig) -> int:
    """The most nodes that a policy has a network run, for one job in one step."""
    return max(config.width * config.depth, 2 * config.max_rows, 4 * config.depth)


class TopTokens:
    def __init__(self, config: DraftConfig) -> None:
        self._coupled = config.verifier == "match"
        self._count = max(MAX_CHILDREN, config.width) if self._coupled else DRAWN_FROM

    def __call__(
        self,
        asked: Sequence[Node],
        run: Sequence[Node],
        logits: Tensor,
        states: Tensor,
        ids: NDArray[np.int64] | None = None,
    ) -> list[Proposal | None]:
        """There is a row for each node that was `run`. `ids` has each output's token, or -1."""
        rows = zip(run, logits.cpu().numpy(), states, strict=True)
        found = {node: self.of(node, row, state, ids) for node, row, state in rows}
        return [found.get(node) for node in asked]

    def of(
        self, node: Node, logits: NDArray[np.float32], state: Tensor, ids: NDArray[np.int64] | None
    ) -> Proposal:
        peak = logits.max()
        if not np.isfinite(peak):
            return Proposal({})  # counts as a miss
        scores = logits - peak
        probs = np.exp(scores)
        probs /= probs.sum()
        likely = np.flatnonzero(probs > 0.002)
        tokens, ranks = likely if ids is None else ids[likely], scores[likely]
        if self._coupled:  # offer those that the target's noise favours
            ranks = node.next_noise.perturb(ranks, tokens)
        best = ranks.argsort()[-self._count :]
        found = dict(zip(tokens[best].tolist(), probs[likely[best]].tolist(), strict=True))
        found.pop(-1, None)
        return Proposal(found, node.depth, state)
