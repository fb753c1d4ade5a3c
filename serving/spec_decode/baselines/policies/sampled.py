"""Trees whose tokens are sampled from the drafter, as verification by rejection sampling needs."""

from collections.abc import Sequence

import numpy as np

from serving.core.tree import Draws, Node
from serving.spec_decode.baselines.policies.tree_builder import (
    RankedTokens,
    TreeBuilder,
    TreePolicy,
)
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposer


class SampledTreePolicy(TreePolicy):
    """Samples `width` children of the root, and half as many for each node at each further level
    (speculative sampling, MCSD, RSD, SpecTr).

    Pruning a node because of its own token would bias the draws. So a level is added only if all
    of it fits the budget.
    """

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        # Rejection sampling needs draws that are independent of the target's keyed noise.
        self._rng = np.random.default_rng()

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        proposer = proposers[0]
        frontier = builder.roots
        level_size = 1  # at most, in one tree
        for depth in range(self.config.depth):
            count = max(self.config.width >> depth, 1)
            level_size *= count
            budget -= level_size
            if budget < 0:
                return
            proposed = builder.propose(proposer, frontier)
            frontier = []
            for node, ranked in proposed.items():
                chosen = self._choose_children(node, ranked, count)
                frontier += builder.add_children(node, chosen, count, proposer)

    def draw(self, ranked: RankedTokens, temperature: float, count: int) -> Draws:
        """Sample `count` tokens: without replacement for the `distinct` verifier, else with."""
        logits = np.log(list(ranked.values())) / temperature
        probs = np.exp(np.maximum(logits - logits.max(), -50))
        probs /= probs.sum()
        if self.config.verifier == "distinct":  # the Gumbel top-k trick
            drawn = np.argsort(-np.log(probs) - self._rng.gumbel(size=len(probs)))[:count]
        else:
            drawn = self._rng.choice(len(probs), count, p=probs)
        tokens = list(ranked)
        return Draws(dict(zip(tokens, probs.tolist(), strict=True)), [tokens[i] for i in drawn])

    def _choose_children(self, node: Node, ranked: RankedTokens, count: int) -> RankedTokens:
        """Sample a node's children and record the draws. A greedy request keeps the ranking."""
        temperature = node.seq.sampling.temperature
        if not (ranked and temperature):
            return ranked
        node.draws = self.draw(ranked, temperature, count)
        return {token: ranked[token] for token in node.draws.tokens}
