"""The base of the papers' policies, and the steps from which they grow their trees."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence

from serving.core.tree import Node, Tree
from serving.spec_decode.policy import Grown, Policy, top_nodes, within_grammar
from serving.spec_decode.proposer import Proposal, Proposer

RankedTokens = dict[int, float]  # tokens and their probabilities, the one to try first at the front


class TreeBuilder:
    """One step's trees. Ask a source about the roots first, and about a parent before its child."""

    def __init__(self, trees: Sequence[Tree], coupled: bool) -> None:
        self._trees, self._coupled = {tree.seq: tree for tree in trees}, coupled
        self.roots = [tree.root for tree in trees]
        self.proposals: dict[Node, Proposal] = {}  # the last on each node

    def nodes(self, any_node: Node) -> list[Node]:
        """Of its tree, below the root."""
        return self._trees[any_node.seq].nodes

    def keep_only(self, root: Node, nodes: Iterable[Node]) -> None:
        self._trees[root.seq].prune_to(list(nodes))

    def offers(self, source: Proposer, nodes: Sequence[Node]) -> dict[Node, RankedTokens]:
        """Under sampling they come in the order that the target's own noise gives them."""
        found: dict[Node, RankedTokens] = {node: {} for node in nodes}
        open_ = [node for node in nodes if node.can_expand]
        for node, proposal in zip(open_, source.propose(open_) if open_ else [], strict=True):
            if not proposal:
                continue
            if not node.parent:
                self._trees[node.seq].root_proposals[source.name] = proposal.probs
            self.proposals[node] = proposal
            (allowed,) = within_grammar(node, {source.name: proposal}).values()
            found[node] = self._ordered(node, allowed.probs)
        return found

    def add(self, parent: Node, token: int, prob: float, source: Proposer) -> Node:
        """Or the child that it has already."""
        return self._trees[parent.seq].add(parent, token, min(prob, 1), source.name)

    def expand(self, source: Proposer, nodes: Sequence[Node], width: int) -> list[Node]:
        """The first `width` children of each node."""
        return [
            self.add(node, token, offers[token], source)
            for node, offers in self.offers(source, nodes).items()
            for token in list(offers)[:width]
        ]

    def by_level(
        self,
        source: Proposer,
        nodes: Sequence[Node],
        width: int,
        depth: int,
        choose: Callable[[list[Node]], list[Node]] = list,
    ) -> None:
        """`choose` is given one tree's newest level, and returns the nodes to go on from."""
        for _ in range(depth):
            levels: dict[object, list[Node]] = {}
            for child in self.expand(source, nodes, width):
                levels.setdefault(child.seq, []).append(child)
            nodes = [node for level in levels.values() for node in choose(level)]

    def _ordered(self, node: Node, probs: dict[int, float]) -> RankedTokens:
        noise = node.next_noise if self._coupled else node.next_noise._replace(temperature=0)
        ranked = noise.rank({token: prob for token, prob in probs.items() if prob})
        return {token: probs[token] for token in ranked}


class TreePolicy(Policy):
    """Adds nodes to a `Growth`, of which the heaviest get the rows."""

    def grow(
        self, trees: Sequence[Tree], sources: Sequence[Proposer], rows: int, floor: float
    ) -> Grown:
        self.explore(TreeBuilder(trees, self.config.verifier == "match"), sources, rows - 1)
        return {tree: top_nodes(tree.nodes, rows - 1) for tree in trees}

    @abstractmethod
    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        """`budget` is the nodes that each tree will keep."""
