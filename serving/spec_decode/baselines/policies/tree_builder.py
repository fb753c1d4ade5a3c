"""The base of the papers' policies, and the steps from which they grow their trees."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import ClassVar

from serving.core.sequence import SequenceState
from serving.core.tree import Node, Tree
from serving.spec_decode.policy import Grown, Policy, top_nodes, within_grammar
from serving.spec_decode.proposer import Proposal, Proposer

RankedTokens = dict[int, float]  # tokens and their probabilities, in the order in which to try them
NodeSelector = Callable[[list[Node]], list[Node]]


class TreeBuilder:
    """Grows one step's trees, for a whole batch.

    Ask each proposer about the roots first, and about a parent before its child.
    """

    def __init__(self, trees: Sequence[Tree], rank_by_noise: bool) -> None:
        """With `rank_by_noise`, tokens are ranked under the noise that the target samples with."""
        self.roots = [tree.root for tree in trees]
        self.proposals: dict[Node, Proposal] = {}  # the latest for each node
        self._trees = {tree.seq: tree for tree in trees}
        self._rank_by_noise = rank_by_noise

    def nodes(self, any_node: Node) -> list[Node]:
        """Return every node below the root of this node's tree, the oldest first."""
        return self._trees[any_node.seq].nodes

    def keep_only(self, root: Node, nodes: Iterable[Node]) -> None:
        """Prune a tree to these nodes, which must include their ancestors."""
        self._trees[root.seq].prune_to(list(nodes))

    def propose(self, proposer: Proposer, nodes: Sequence[Node]) -> dict[Node, RankedTokens]:
        """Ask a proposer for the tokens that may follow each node, without adding them."""
        ranked: dict[Node, RankedTokens] = {node: {} for node in nodes}
        expandable = [node for node in nodes if node.can_expand]
        if not expandable:
            return ranked
        for node, proposal in zip(expandable, proposer.propose(expandable), strict=True):
            if proposal is None:
                continue
            if node.parent is None:
                self._trees[node.seq].root_proposals[proposer.name] = proposal.probs
            self.proposals[node] = proposal
            (allowed,) = within_grammar(node, {proposer.name: proposal}).values()
            ranked[node] = self._rank(node, allowed.probs)
        return ranked

    def add(self, parent: Node, token: int, prob: float, proposer: Proposer) -> Node:
        """Add a child and return it, or return the child with this token that is already there."""
        return self._trees[parent.seq].add(parent, token, min(prob, 1), proposer.name)

    def add_children(
        self, parent: Node, ranked: RankedTokens, width: int, proposer: Proposer
    ) -> list[Node]:
        """Add the first `width` tokens as children, and return them."""
        first = islice(ranked.items(), width)
        return [self.add(parent, token, prob, proposer) for token, prob in first]

    def expand(self, proposer: Proposer, nodes: Sequence[Node], width: int) -> list[Node]:
        """Give each node up to `width` children from a proposer, and return them all."""
        children = []
        for node, ranked in self.propose(proposer, nodes).items():
            children += self.add_children(node, ranked, width, proposer)
        return children

    def expand_levels(
        self,
        proposer: Proposer,
        nodes: Sequence[Node],
        *,
        width: int,
        depth: int,
        select: NodeSelector = list,
    ) -> None:
        """Expand the nodes, then their children, and so on, for `depth` levels.

        `select` gets one tree's newest level, and returns those of its nodes to expand next.
        """
        for _ in range(depth):
            levels: dict[SequenceState, list[Node]] = {}
            for child in self.expand(proposer, nodes, width):
                levels.setdefault(child.seq, []).append(child)
            nodes = [node for level in levels.values() for node in select(level)]

    def _rank(self, node: Node, probs: dict[int, float]) -> RankedTokens:
        noise = node.next_noise
        if not self._rank_by_noise:
            noise = noise._replace(temperature=0)
        order = noise.rank({token: prob for token, prob in probs.items() if prob})
        return {token: probs[token] for token in order}


class TreePolicy(Policy):
    """Adds nodes through a `TreeBuilder`. The likeliest of them are then verified."""

    builder_class: ClassVar[type[TreeBuilder]] = TreeBuilder

    def grow(
        self, trees: Sequence[Tree], proposers: Sequence[Proposer], rows: int, floor: float
    ) -> Grown:
        # Rejection sampling draws its own random numbers, so the keyed noise says nothing there.
        builder = self.builder_class(trees, self.config.verifier == "match")
        budget = rows - 1
        self.explore(builder, proposers, budget)
        return {tree: top_nodes(tree.nodes, budget) for tree in trees}

    @abstractmethod
    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        """Add nodes to the trees. Each will keep its `budget` likeliest."""


def conditional_prob(node: Node) -> float:
    """Return the probability of a draft token, given that its parent is accepted."""
    assert node.parent is not None
    return node.weight / max(node.parent.weight, 1e-30)
