"""Policies that stop drafting when the proposer's own probabilities fall."""

from collections.abc import Sequence

from serving.core.tree import Node
from serving.spec_decode.baselines.policies.dynamic_trees import Eagle2Policy
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder, TreePolicy
from serving.spec_decode.proposer import Proposer


class SwiftPolicy(TreePolicy):
    """Drafts a chain until the top token's probability is below `threshold` (SWIFT, CLaSp).

    The lower that probability is, the more alternatives the token gets, up to `width`.
    """

    WIDTH_FROM_CONFIDENCE = ((0.95, 1), (0.8, 3), (0.5, 5), (0.0, 10))

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        proposer = proposers[0]
        frontier = builder.roots
        for _ in range(self.config.depth):
            proposed = builder.propose(proposer, frontier)
            frontier = []
            for node, ranked in proposed.items():
                if not ranked:
                    continue
                confidence = max(ranked.values())
                children = builder.add_children(node, ranked, self._width(confidence), proposer)
                if confidence >= self.config.threshold:
                    frontier.append(children[0])

    def _width(self, confidence: float) -> int:
        width = next(width for least, width in self.WIDTH_FROM_CONFIDENCE if confidence >= least)
        return min(width, self.config.width)


class DynamicDepthPolicy(Eagle2Policy):
    """Ends EAGLE-2's search at a few set depths, if the whole beam's probability is below
    `threshold` (Dynamic Depth Decoding, DDD)."""

    CHECKED_DEPTHS = (5, 7, 9)

    def should_deepen(self, builder: TreeBuilder, beam: list[Node], budget: int) -> bool:
        if beam[0].depth not in self.CHECKED_DEPTHS:
            return True
        return sum(node.weight for node in beam) >= self.config.threshold
