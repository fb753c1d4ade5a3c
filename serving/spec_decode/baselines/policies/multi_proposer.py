"""Several sources in a set order, with no calibration between them."""

from collections.abc import Sequence
from functools import partial

from serving.core.tree import Node
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder, TreePolicy
from serving.spec_decode.policy import top_nodes
from serving.spec_decode.proposer import Proposer


def _deepen(
    builder: TreeBuilder, source: Proposer, nodes: list[Node], width: int, depth: int, budget: int
) -> None:
    """Goes on from the nodes that are still among their tree's heaviest."""

    def choose(level: list[Node]) -> list[Node]:
        best = set(top_nodes(builder.nodes(level[0]), budget - 1))
        return [node for node in level if node in best]

    builder.by_level(source, nodes, width, depth, choose)


class FallbackPolicy(TreePolicy):
    """SAM-Decoding and CodeSwift: the first source with a token as likely as `threshold` drafts the
    whole tree, and the last one needs none."""

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        roots, config = builder.roots, self.config
        for source in sources:
            found, roots, tips = builder.offers(source, roots), [], []
            for root, offers in found.items():
                if source is sources[-1] or max(offers.values(), default=-1) >= config.threshold:
                    first = [*offers.items()][: config.width]
                    tips += [builder.add(root, *each, source) for each in first]
                else:
                    roots.append(root)
            _deepen(builder, source, tips, config.width, config.depth - 1, budget)


class HierarchyDraftingPolicy(TreePolicy):
    """Hierarchy Drafting: each source in turn adds sequences, until there are `width` of them."""

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        begun: dict[Node, set[int]] = {root: set() for root in builder.roots}
        for source in sources:
            hungry, tips = [root for root in begun if len(begun[root]) < self.config.width], []
            for root, offers in builder.offers(source, hungry).items():
                new = [token for token in offers if token not in begun[root]]
                for token in new[: self.config.width - len(begun[root])]:
                    begun[root].add(token)
                    tips.append(builder.add(root, token, offers[token], source))
            builder.by_level(source, tips, 1, self.config.depth - 1)


class RasdPolicy(TreePolicy):
    """RASD: the first source drafts as EAGLE-2 does. The last one's tree loses the branches
    that do not start with one of the drafter's tokens, and is merged in by longest prefix."""

    RETRIEVED_SHARE, RETRIEVED_DEPTH = 1 / 3, 10

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        drafter, store, width = sources[0], sources[-1], self.config.width
        builder.by_level(
            drafter, builder.roots, width, self.config.depth, partial(top_nodes, count=width)
        )
        own, likely = {}, {}
        for root in builder.roots:
            likely[root] = {node.token for node in builder.nodes(root) if node.depth == 1}
            own[root] = top_nodes(builder.nodes(root), round(budget * (1 - self.RETRIEVED_SHARE)))
            builder.keep_only(root, own[root])
        tips = [
            builder.add(root, token, offers[token], store)
            for root, offers in builder.offers(store, builder.roots).items()
            for token in offers
            if token in likely[root]
        ]
        builder.by_level(
            store, tips, width, self.RETRIEVED_DEPTH - 1, partial(top_nodes, count=width)
        )
        for root, drafted in own.items():
            retrieved = builder.nodes(root)[len(drafted) :]
            builder.keep_only(root, drafted + top_nodes(retrieved, budget - len(drafted)))
