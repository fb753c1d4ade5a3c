"""What a policy must do, and the steps that most of them are made of."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from serving.core.noise import gumbel, noise_key
from serving.core.tree import Node, Tree
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer

Grown = dict[Tree, list[Node]]  # nodes below the root, with all their ancestors
Offers = dict[int, float]  # tokens and their chances, the one to try first at the front


def rank(node: Node) -> tuple[float, int]:
    """A child never outweighs its parent, so any number of best nodes form a tree."""
    return -node.weight, node.depth


def heaviest(nodes: Iterable[Node], count: int) -> list[Node]:
    return sorted(nodes, key=rank)[:count]


def within_grammar(node: Node, proposals: dict[str, Proposal]) -> dict[str, Proposal]:
    """A token that the reply's grammar forces needs no opinion, and one that it bans has none."""
    if not (grammar := node.seq.grammar):
        return proposals
    place = node.seq.tokens, node.branch
    if (forced := grammar.forced(*place)) is not None:
        return {"grammar": Proposal({forced: 1.0})}
    possible = grammar.possible(*place, {t for each in proposals.values() for t in each.probs})
    return {
        name: Proposal({t: c for t, c in each.probs.items() if t in possible}, each.grade)
        for name, each in proposals.items()
    }


class TreeBuilder:
    """One step's trees. Ask a source about the roots first, and about a parent before its child."""

    def __init__(self, trees: Sequence[Tree], coupled: bool) -> None:
        self._trees, self._coupled = {tree.seq: tree for tree in trees}, coupled
        self._children: dict[tuple[Node, int], Node] = {}
        self.roots = [tree.root for tree in trees]
        self.proposals: dict[Node, Proposal] = {}  # the last on each node

    def nodes(self, any_node: Node) -> list[Node]:
        """Of its tree, below the root."""
        return self._trees[any_node.seq].grown[1:]

    def keep_only(self, root: Node, nodes: Iterable[Node]) -> None:
        self._trees[root.seq].grown = [root, *(kept := list(nodes))]
        others = {key: child for key, child in self._children.items() if child.seq is not root.seq}
        self._children = others | {(n.parent, n.token): n for n in kept if n.parent}

    def offers(self, source: Proposer, nodes: Sequence[Node]) -> dict[Node, Offers]:
        """Under sampling they come in the order that the target's own noise gives them."""
        found: dict[Node, Offers] = {node: {} for node in nodes}
        # The last token that a request may have comes from the target, not from a draft.
        open_ = [node for node in nodes if node.depth + 1 < node.seq.remaining]
        for node, proposal in zip(open_, source.propose(open_) if open_ else [], strict=True):
            if not proposal:
                continue
            if not node.parent:
                self._trees[node.seq].guesses[source.name] = proposal.probs
            self.proposals[node] = proposal
            (allowed,) = within_grammar(node, {source.name: proposal}).values()
            found[node] = self._ordered(node, allowed.probs)
        return found

    def add(self, parent: Node, token: int, prob: float, source: Proposer) -> Node:
        """Or the child that it has already."""
        if (parent, token) not in self._children:
            child = self._children[parent, token] = parent.child(token, min(prob, 1), source.name)
            self._trees[parent.seq].grown.append(child)
        return self._children[parent, token]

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

    def _ordered(self, node: Node, probs: dict[int, float]) -> Offers:
        temperature = node.seq.sampling.temperature * self._coupled
        key = noise_key(node.seq.sampling.seed, node.next_position) if temperature else 0
        ranks = {
            t: math.log(c) + (temperature and temperature * gumbel(key, t))
            for t, c in probs.items()
            if c
        }
        return {token: probs[token] for token in sorted(ranks, key=lambda token: -ranks[token])}


class Policy(ABC):
    def __init__(self, ctx: ProposerContext) -> None:
        self.ctx, self.config = ctx, ctx.config

    @property
    def learns(self) -> bool:
        return type(self).observe is not Policy.observe

    @abstractmethod
    def grow(
        self, trees: Sequence[Tree], sources: Sequence[Proposer], rows: int, floor: float
    ) -> Grown:
        """At most `rows - 1` nodes for each tree. One lighter than `floor` will not pay."""

    def observe(self, tree: Tree, emitted: list[int]) -> None:  # noqa: B027
        """The tokens that followed the root, of a job that allows learning."""

    def erase(self) -> None:  # noqa: B027
        """Drops whatever could tell of a tenant's text."""

    def state(self) -> Any:
        return None

    def restore(self, state: Any) -> None:  # noqa: B027
        """Takes what `state` gave in an earlier process."""


class TreePolicy(Policy):
    """Adds nodes to a `Growth`, of which the heaviest get the rows."""

    def grow(
        self, trees: Sequence[Tree], sources: Sequence[Proposer], rows: int, floor: float
    ) -> Grown:
        self.explore(TreeBuilder(trees, self.config.verifier == "match"), sources, rows - 1)
        return {tree: heaviest(tree.grown[1:], rows - 1) for tree in trees}

    @abstractmethod
    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        """`budget` is the nodes that each tree will keep."""


def cut(best: Grown, sure_tokens: int, seconds: Callable[[int, int], float]) -> None:
    """Keeps the nodes, across the whole batch, that give the most expected tokens a second.

    `seconds(n, pairs)` is the length of a step whose n drafted rows attend to `pairs` slots in all.
    """
    ranked = sorted((node for nodes in best.values() for node in nodes), key=rank)
    expected, fastest, count, pairs = float(sure_tokens), sure_tokens / seconds(0, 0), 0, 0
    for n, node in enumerate(ranked, 1):
        expected += node.weight
        pairs += node.seq.computed
        if (speed := expected / seconds(n, pairs)) > fastest:
            fastest, count = speed, n
    chosen = set(ranked[:count])
    for tree, nodes in best.items():
        tree.keep([node for node in nodes if node in chosen])
