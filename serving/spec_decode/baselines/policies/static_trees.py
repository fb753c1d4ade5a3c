"""Trees whose shape is set before drafting, whatever the proposer's probabilities are."""

import heapq
from collections.abc import Sequence
from typing import Any

from serving.core.tree import Node, Tree
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder, TreePolicy
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import Work
from serving.spec_decode.proposer import Proposer

RankPath = tuple[int, ...]  # a place in a tree: the ranks of the tokens that lead there
Shape = dict[RankPath, float]  # each place's probability of acceptance, the likeliest first


def best_shape(acceptance_by_rank: Sequence[float], size: int, depth: int) -> Shape:
    """Return the `size` likeliest places, down to `depth`.

    This is the optimum of Sequoia's dynamic programme, as long as no rank is accepted more often
    than the one before it.
    """
    acceptance_by_rank = sorted(acceptance_by_rank, reverse=True)
    shape: Shape = {}
    heap: list[tuple[float, RankPath]] = [(-1.0, ())]
    while heap and len(shape) <= size:
        negated_prob, path = heapq.heappop(heap)
        shape[path] = -negated_prob
        if len(path) < depth:
            for rank, prob in enumerate(acceptance_by_rank):
                heapq.heappush(heap, (negated_prob * prob, (*path, rank)))
    del shape[()]  # the root
    return shape


class StaticTreePolicy(TreePolicy):
    """Fills one shape, made for typical acceptance rates (Medusa, Hydra, Token Recycling)."""

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self.typical_acceptance = [0.6 / (rank + 1) ** 2.2 for rank in range(self.config.width)]
        self.shape = best_shape(
            self.typical_acceptance, self.config.max_rows - 1, self.config.depth
        )

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        proposer = proposers[0]
        frontier: dict[Node, RankPath] = dict.fromkeys(builder.roots, ())
        while frontier:
            parents, frontier = frontier, {}
            for parent, ranked in builder.propose(proposer, list(parents)).items():
                for rank, (token, prob) in enumerate(ranked.items()):
                    path = (*parents[parent], rank)
                    if path not in self.shape:
                        continue
                    child = builder.add(parent, token, prob, proposer)
                    if (*path, 0) in self.shape:
                        frontier[child] = path


class SequoiaPolicy(StaticTreePolicy):
    """Fits the shape to measured acceptance, and its size and depth to the machine (Sequoia)."""

    PRIOR_STEPS = 8  # the typical acceptance rates count for this many observed steps
    REFIT_EVERY = 32  # steps

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._steps = 0
        self._hits_by_rank = [self.PRIOR_STEPS * prob for prob in self.typical_acceptance]
        self._level_seconds = 0.0  # a moving average of the time to draft one level of one tree

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        started_at = self.ctx.clock()
        super().explore(builder, proposers, budget)
        levels = max(map(len, self.shape), default=1) * len(builder.roots)
        seconds = (self.ctx.clock() - started_at) / levels
        self._level_seconds += (seconds - self._level_seconds) / 8

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        for probs in tree.root_proposals.values():
            self._steps += 1
            ranked = sorted(probs, key=probs.__getitem__, reverse=True)[: self.config.width]
            if emitted[0] in ranked:
                self._hits_by_rank[ranked.index(emitted[0])] += 1
            if self._steps % self.REFIT_EVERY == 0:
                self._refit()

    def state(self) -> list[Any]:
        return [self._steps, self._hits_by_rank]

    def restore(self, state: list[Any]) -> None:
        steps, hits_by_rank = state
        if len(hits_by_rank) == self.config.width:
            self._steps = steps
            self._hits_by_rank = hits_by_rank

    def _refit(self) -> None:
        """Choose the depth and the size that give the most expected tokens a second."""
        acceptance = [hits / (self._steps + self.PRIOR_STEPS) for hits in self._hits_by_rank]
        best_goodput = 0.0
        for depth in range(1, self.config.depth + 1):
            places = list(best_shape(acceptance, self.config.max_rows - 1, depth).items())
            expected_tokens = 1.0
            for size, (_, prob) in enumerate(places, 1):
                expected_tokens += prob
                seconds = self.ctx.costs.seconds(Work(size + 1)) + depth * self._level_seconds
                if expected_tokens / seconds > best_goodput:
                    best_goodput = expected_tokens / seconds
                    self.shape = dict(places[:size])
