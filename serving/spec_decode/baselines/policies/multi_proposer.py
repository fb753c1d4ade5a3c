"""Several sources in a set order, with no calibration between them."""

from collections.abc import Sequence
from functools import partial

from serving.core.tree import Node
from serving.spec_decode.policy import Explorer, Growth, heaviest
from serving.spec_decode.proposer import Source


def _deepen(
    growth: Growth, source: Source, nodes: list[Node], width: int, depth: int, budget: int
) -> None:
    """Goes on from the nodes that are still among their tree's heaviest."""

    def choose(level: list[Node]) -> list[Node]:
        best = set(heaviest(growth.nodes(level[0]), budget - 1))
        return [node for node in level if node in best]

    growth.by_level(source, nodes, width, depth, choose)


class First(Explorer):
    """SAM-Decoding and CodeSwift: the first source with a token as likely as `threshold` drafts the
    whole tree, and the last one needs none."""

    def explore(self, growth: Growth, sources: Sequence[Source], budget: int) -> None:
        roots, config = growth.roots, self.config
        for source in sources:
            found, roots, tips = growth.offers(source, roots), [], []
            for root, offers in found.items():
                if source is sources[-1] or max(offers.values(), default=-1) >= config.threshold:
                    first = [*offers.items()][: config.width]
                    tips += [growth.add(root, *each, source) for each in first]
                else:
                    roots.append(root)
            _deepen(growth, source, tips, config.width, config.depth - 1, budget)


class Hierarchy(Explorer):
    """Hierarchy Drafting: each source in turn adds sequences, until there are `width` of them."""

    def explore(self, growth: Growth, sources: Sequence[Source], budget: int) -> None:
        begun: dict[Node, set[int]] = {root: set() for root in growth.roots}
        for source in sources:
            hungry, tips = [root for root in begun if len(begun[root]) < self.config.width], []
            for root, offers in growth.offers(source, hungry).items():
                new = [token for token in offers if token not in begun[root]]
                for token in new[: self.config.width - len(begun[root])]:
                    begun[root].add(token)
                    tips.append(growth.add(root, token, offers[token], source))
            growth.by_level(source, tips, 1, self.config.depth - 1)


class Fused(Explorer):
    """RASD: the first source drafts as EAGLE-2 does. The last one's tree loses the branches
    that do not start with one of the drafter's tokens, and is merged in by longest prefix."""

    RETRIEVED_SHARE, RETRIEVED_DEPTH = 1 / 3, 10

    def explore(self, growth: Growth, sources: Sequence[Source], budget: int) -> None:
        drafter, store, width = sources[0], sources[-1], self.config.width
        growth.by_level(
            drafter, growth.roots, width, self.config.depth, partial(heaviest, count=width)
        )
        own, likely = {}, {}
        for root in growth.roots:
            likely[root] = {node.token for node in growth.nodes(root) if node.depth == 1}
            own[root] = heaviest(growth.nodes(root), round(budget * (1 - self.RETRIEVED_SHARE)))
            growth.keep_only(root, own[root])
        tips = [
            growth.add(root, token, offers[token], store)
            for root, offers in growth.offers(store, growth.roots).items()
            for token in offers
            if token in likely[root]
        ]
        growth.by_level(
            store, tips, width, self.RETRIEVED_DEPTH - 1, partial(heaviest, count=width)
        )
        for root, drafted in own.items():
            retrieved = growth.nodes(root)[len(drafted) :]
            growth.keep_only(root, drafted + heaviest(retrieved, budget - len(drafted)))
