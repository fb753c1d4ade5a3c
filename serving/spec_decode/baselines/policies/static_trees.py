"""Trees of one shape for every step. A place in it is the ranks of the tokens that lead there."""

import heapq
import time
from collections.abc import Sequence
from typing import Any

from serving.core.tree import Node, Tree
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder, TreePolicy
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import Work
from serving.spec_decode.proposer import Proposer

Shape = dict[tuple[int, ...], float]  # each place's chance of being reached, the likeliest first


def best_shape(by_rank: Sequence[float], size: int, depth: int) -> Shape:
    """Where a rank is accepted no more often than the one before it, the likeliest places are the
    optimum of Sequoia's dynamic programme."""
    by_rank, shape = sorted(by_rank, reverse=True), Shape()
    heap: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
    while heap and len(shape) <= size:
        minus_chance, place = heapq.heappop(heap)
        shape[place] = -minus_chance
        for rank, prob in enumerate(by_rank if len(place) < depth else ()):
            heapq.heappush(heap, (minus_chance * prob, (*place, rank)))
    del shape[()]
    return shape


class StaticTreePolicy(TreePolicy):
    """Medusa, Hydra and Token Recycling: a shape made for typical acceptance by rank."""

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self.by_rank = [0.6 / (rank + 1) ** 2.2 for rank in range(self.config.width)]
        self.shape = best_shape(self.by_rank, self.config.max_rows - 1, self.config.depth)

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        places: dict[Node, tuple[int, ...]] = dict.fromkeys(builder.roots, ())
        while places:
            places = {
                builder.add(node, token, prob, sources[0]): place
                for node, offers in builder.offers(sources[0], list(places)).items()
                for rank, (token, prob) in enumerate(offers.items())
                if (place := (*places[node], rank)) in self.shape
            }
            places = {node: place for node, place in places.items() if (*place, 0) in self.shape}


class SequoiaPolicy(StaticTreePolicy):
    """Sequoia: the shape follows the measured acceptance by rank, and its size and depth follow
    this machine's costs."""

    PRIOR, EVERY = 8, 32  # steps

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._steps, self._hits = 0, [self.PRIOR * prob for prob in self.by_rank]
        self._level_seconds = 0.0

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        started = time.perf_counter()
        super().explore(builder, sources, budget)
        seconds = (time.perf_counter() - started) / max(map(len, self.shape), default=1)
        self._level_seconds += (seconds / len(builder.roots) - self._level_seconds) / 8

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        for guesses in tree.root_proposals.values():
            self._steps += 1
            for rank, token in enumerate(sorted(guesses, key=lambda token: -guesses[token])):
                if token == emitted[0] and rank < len(self._hits):
                    self._hits[rank] += 1
            if self._steps % self.EVERY == 0:
                self._fit()

    def state(self) -> Any:
        return [self._steps, self._hits]

    def restore(self, state: Any) -> None:
        if len(state[1]) == len(self._hits):
            self._steps, self._hits = state

    def _fit(self) -> None:
        self.by_rank = [hits / (self._steps + self.PRIOR) for hits in self._hits]
        fastest = 0.0
        for depth in range(1, self.config.depth + 1):
            places, tokens = (
                list(best_shape(self.by_rank, self.config.max_rows - 1, depth).items()),
                1.0,
            )
            for size, (_, prob) in enumerate(places, 1):
                tokens += prob
                seconds = self.ctx.costs.seconds(Work(size + 1)) + depth * self._level_seconds
                if tokens / seconds > fastest:
                    fastest, self.shape = tokens / seconds, dict(places[:size])
