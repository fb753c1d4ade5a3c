"""Children that are really drawn from the drafter, as verification by rejection needs."""

from collections.abc import Sequence

import numpy as np

from serving.core.tree import Draws
from serving.spec_decode.context import Kit
from serving.spec_decode.policy import Explorer, Growth, Offers
from serving.spec_decode.proposer import Source


class Sampled(Explorer):
    """The root gets `width` draws, and each level half as many as the last. No node is cut for its
    own token, which would bias the draws: a level is added only if all of it fits."""

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        self._random = np.random.default_rng()

    def explore(self, growth: Growth, sources: Sequence[Source], budget: int) -> None:
        nodes, most = growth.roots, 1
        for depth in range(self.config.depth):
            most *= (count := max(self.config.width >> depth, 1))
            if (budget := budget - most) < 0:
                return
            found, nodes = growth.offers(sources[0], nodes), []
            for node, offers in filter(lambda pair: pair[1], found.items()):
                tokens = list(offers)[:count]
                if temperature := node.job.sampling.temperature:
                    node.draws = self.draw(offers, temperature, count)
                    tokens = list(dict.fromkeys(node.draws.tokens))
                nodes += [growth.add(node, token, offers[token], sources[0]) for token in tokens]

    def draw(self, offers: Offers, temperature: float, count: int) -> Draws:
        scores = np.log(list(offers.values())) / temperature
        chances = np.exp(np.maximum(scores - scores.max(), -50))
        chances /= chances.sum()
        if self.config.verifier == "distinct":
            drawn = np.argsort(-np.log(chances) - self._random.gumbel(size=len(chances)))[:count]
        else:
            drawn = self._random.choice(len(chances), count, p=chances)
        tokens = list(offers)
        return Draws(dict(zip(tokens, chances.tolist(), strict=True)), [tokens[i] for i in drawn])
