"""Release 0.1's names for `TreePolicy`, `TreeBuilder` and their methods."""

from collections.abc import Sequence

from serving.core.tree import Node, Tree
from serving.drafters.kit import Kit
from serving.spec_decode.baselines.policies.tree_builder import (
    NodeSelector,
    TreeBuilder,
    TreePolicy,
)
from serving.spec_decode.baselines.policies.tree_builder import RankedTokens as Offers
from serving.spec_decode.policy import Grown, Policy
from serving.spec_decode.policy import top_nodes as heaviest
from serving.spec_decode.proposer import Proposer

__all__ = ["Explorer", "Grown", "Growth", "Offers", "Policy", "heaviest"]


class Growth(TreeBuilder):
    """`add` and `expand` are here for their arguments' names."""

    def __init__(self, trees: Sequence[Tree], coupled: bool) -> None:
        super().__init__(trees, coupled)
        self.opinions = self.proposals

    def offers(self, source: Proposer, nodes: Sequence[Node]) -> dict[Node, Offers]:
        return self.propose(source, nodes)

    def add(self, parent: Node, token: int, chance: float, source: Proposer) -> Node:
        return super().add(parent, token, chance, source)

    def expand(self, source: Proposer, nodes: Sequence[Node], width: int) -> list[Node]:
        return super().expand(source, nodes, width)

    def by_level(
        self,
        source: Proposer,
        nodes: Sequence[Node],
        width: int,
        depth: int,
        choose: NodeSelector = list,
    ) -> None:
        self.expand_levels(source, nodes, width=width, depth=depth, select=choose)


class Explorer(TreePolicy):
    builder_class = Growth

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
