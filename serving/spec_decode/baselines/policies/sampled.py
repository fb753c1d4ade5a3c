"""Children that are really drawn from the drafter, as verification by rejection needs."""

from collections.abc import Sequence

import numpy as np

from serving.core.tree import Draws
from serving.spec_decode.baselines.policies.tree_builder import (
    RankedTokens,
    TreeBuilder,
    TreePolicy,
)
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposer


class SampledTreePolicy(TreePolicy):
    """The root gets `width` draws, and each level half as many as the last. No node is cut for its
    own token, which would bias the draws: a level is added only if all of it fits."""

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._random = np.random.default_rng()

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        nodes, most = builder.roots, 1
        for depth in range(self.config.depth):
            most *= (count := max(self.config.width >> depth, 1))
            if (budget := budget - most) < 0:
                return
            found, nodes = builder.offers(sources[0], nodes), []
            for node, offers in filter(lambda pair: pair[1], found.items()):
                tokens = list(offers)[:count]
                if temperature := node.seq.sampling.temperature:
                    node.draws = self.draw(offers, temperature, count)
                    tokens = list(dict.fromkeys(node.draws.tokens))
                nodes += [builder.add(node, token, offers[token], sources[0]) for token in tokens]

    def draw(self, offers: RankedTokens, temperature: float, count: int) -> Draws:
        scores = np.log(list(offers.values())) / temperature
        probs = np.exp(np.maximum(scores - scores.max(), -50))
        probs /= probs.sum()
        if self.config.verifier == "distinct":
            drawn = np.argsort(-np.log(probs) - self._random.gumbel(size=len(probs)))[:count]
        else:
            drawn = self._random.choice(len(probs), count, p=probs)
        tokens = list(offers)
        return Draws(dict(zip(tokens, probs.tolist(), strict=True)), [tokens[i] for i in drawn])
