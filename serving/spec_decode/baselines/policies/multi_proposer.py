"""Policies that use several proposers in a set order, with no calibration between them."""

from collections.abc import Sequence
from functools import partial

from serving.core.tree import Node
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder, TreePolicy
from serving.spec_decode.policy import top_nodes
from serving.spec_decode.proposer import Proposer


class FallbackPolicy(TreePolicy):
    """Lets the first confident proposer draft the whole tree (SAM-Decoding, CodeSwift).

    Confident means that it has a first token as likely as `threshold`. The last one need not be.
    """

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        width, depth = self.config.width, self.config.depth

        def select(level: list[Node]) -> list[Node]:
            """Keep the nodes that are still among their tree's likeliest."""
            best = set(top_nodes(builder.nodes(level[0]), budget - 1))
            return [node for node in level if node in best]

        undrafted = builder.roots
        for proposer in proposers:
            proposed = builder.propose(proposer, undrafted)
            undrafted = []
            children = []
            for root, ranked in proposed.items():
                confident = any(prob >= self.config.threshold for prob in ranked.values())
                if confident or proposer is proposers[-1]:
                    children += builder.add_children(root, ranked, width, proposer)
                else:
                    undrafted.append(root)
            builder.expand_levels(proposer, children, width=width, depth=depth - 1, select=select)


class HierarchyDraftingPolicy(TreePolicy):
    """Takes chains from each proposer in turn, until there are `width` (Hierarchy Drafting)."""

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        width, depth = self.config.width, self.config.depth
        first_tokens: dict[Node, set[int]] = {root: set() for root in builder.roots}
        for proposer in proposers:
            unfilled = [root for root, taken in first_tokens.items() if len(taken) < width]
            chain_starts = []
            for root, ranked in builder.propose(proposer, unfilled).items():
                taken = first_tokens[root]
                new = {token: prob for token, prob in ranked.items() if token not in taken}
                children = builder.add_children(root, new, width - len(taken), proposer)
                taken.update(child.token for child in children)
                chain_starts += children
            builder.expand_levels(proposer, chain_starts, width=1, depth=depth - 1)


class RasdPolicy(TreePolicy):
    """Fuses the first proposer's EAGLE-2 tree with the last one's retrieved tree (RASD).

    A retrieved branch is dropped unless it starts with one of the drafter's tokens. The rest are
    merged in by their longest common prefix.
    """

    RETRIEVED_SHARE = 1 / 3  # of the budget
    RETRIEVED_DEPTH = 10

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        drafter, retriever = proposers[0], proposers[-1]
        width = self.config.width
        beam_search = partial(
            builder.expand_levels, width=width, select=partial(top_nodes, count=width)
        )

        beam_search(drafter, builder.roots, depth=self.config.depth)
        first_tokens = {}
        drafted = {}
        for root in builder.roots:
            nodes = builder.nodes(root)
            first_tokens[root] = {node.token for node in nodes if node.depth == 1}
            drafted[root] = top_nodes(nodes, round(budget * (1 - self.RETRIEVED_SHARE)))
            builder.keep_only(root, drafted[root])

        branch_starts = [
            builder.add(root, token, prob, retriever)
            for root, ranked in builder.propose(retriever, builder.roots).items()
            for token, prob in ranked.items()
            if token in first_tokens[root]
        ]
        beam_search(retriever, branch_starts, depth=self.RETRIEVED_DEPTH - 1)
        for root, own in drafted.items():
            retrieved = builder.nodes(root)[len(own) :]
            builder.keep_only(root, own + top_nodes(retrieved, budget - len(own)))
