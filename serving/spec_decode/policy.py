"""The interface of a policy, which grows draft trees, and the cut that decides their size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from serving.core.tree import Node, Tree
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import StepPrice
from serving.spec_decode.proposer import Proposal, Proposer

GRAMMAR = "grammar"  # the name that is credited with the tokens that a grammar forces

Grown = Mapping[Tree, list[Node]]  # each tree's chosen nodes below the root, with their ancestors


class Policy(ABC):
    """Decides which nodes to ask the proposers about, and which to offer for verification."""

    def __init__(self, ctx: ProposerContext) -> None:
        self.ctx = ctx
        self.config = ctx.config

    @abstractmethod
    def grow(
        self, trees: Sequence[Tree], proposers: Sequence[Proposer], rows: int, floor: float
    ) -> Grown:
        """Grow the trees, and return at most `rows - 1` nodes of each.

        A node whose weight is below `floor` will not pay for its row in the pass.
        """

    def choose_rows(self, grown: Grown, sure_tokens: int, price: StepPrice | None) -> None:
        """Put what `grow` has just returned into the pass: all of it, or given a price, what pays.

        `sure_tokens` come with no draft at all.
        """
        if price:
            cut(grown, sure_tokens, price.seconds)
        else:
            for tree, nodes in grown.items():
                tree.keep(nodes)

    def observe(self, tree: Tree, emitted: list[int]) -> None:  # noqa: B027
        """Learn from the tokens that followed the root, for a request that allows learning."""

    def erase(self) -> None:  # noqa: B027
        """Drop whatever could reveal a tenant's text."""

    def state(self) -> Any:
        """Return what it has learned, in JSON's types, to be saved. None saves nothing."""
        return None

    def restore(self, state: Any) -> None:  # noqa: B027
        """Load what `state` returned in an earlier process."""


def rank(node: Node) -> tuple[float, int]:
    """Sort key that puts the likeliest nodes first.

    A child never comes before its parent, so any number of the first nodes form a tree.
    """
    return -node.weight, node.depth


def top_nodes(nodes: Iterable[Node], count: int) -> list[Node]:
    """Return the `count` nodes that are likeliest to be accepted."""
    return sorted(nodes, key=rank)[:count]


def within_grammar(node: Node, proposals: dict[str, Proposal]) -> dict[str, Proposal]:
    """Remove the tokens that the request's grammar bans. A token that it forces replaces all."""
    grammar = node.seq.grammar
    if grammar is None:
        return proposals
    tokens, branch = node.seq.tokens, node.branch
    forced = grammar.forced(tokens, branch)
    if forced is not None:
        return {GRAMMAR: Proposal({forced: 1.0})}
    proposed = {token for proposal in proposals.values() for token in proposal.probs}
    possible = grammar.possible(tokens, branch, proposed)
    return {
        name: replace(each, probs={t: prob for t, prob in each.probs.items() if t in possible})
        for name, each in proposals.items()
    }


def cut(grown: Grown, sure_tokens: int, seconds: Callable[[int, int], float]) -> None:
    """Keep the nodes, across the whole batch, that give the most expected tokens a second.

    This is SmartSpec's goodput, over TETRIS's ranking. `sure_tokens` come with no draft at all.
    `seconds(n, pairs)` is the length of a step whose n draft rows attend to `pairs` slots in all.
    """
    ranked = sorted((node for nodes in grown.values() for node in nodes), key=rank)
    expected_tokens = float(sure_tokens)
    best_goodput = sure_tokens / seconds(0, 0)
    best_count = pairs = 0
    for count, node in enumerate(ranked, 1):
        expected_tokens += node.weight
        pairs += node.seq.computed
        goodput = expected_tokens / seconds(count, pairs)
        if goodput > best_goodput:
            best_goodput, best_count = goodput, count
    chosen = set(ranked[:best_count])
    for tree, nodes in grown.items():
        tree.keep([node for node in nodes if node in chosen])
