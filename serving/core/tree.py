"""A draft: a tree of tokens that may follow a sequence's newest token, which is the root."""

from collections.abc import Mapping
from dataclasses import dataclass

from serving.core.noise import SamplingNoise
from serving.core.sequence import SequenceState

CONTEXT = 32  # the most tokens that a proposer may look back from a node


@dataclass(frozen=True)
class Draws:
    """A node's sampled children, in order, and the distribution that they were drawn from.

    Only verification by rejection sampling needs them.
    """

    probs: dict[int, float]
    tokens: list[int]


@dataclass(eq=False, slots=True)
class Node:
    seq: SequenceState
    context: tuple[int, ...]  # the last tokens of the text, up to and including this node's
    parent: "Node | None" = None
    depth: int = 0
    weight: float = 1.0  # the estimated probability that verification accepts the path to here
    source: str = ""  # the name of the proposer that is credited with it
    draws: Draws | None = None

    @property
    def token(self) -> int:
        return self.context[-1]

    @property
    def next_position(self) -> int:
        """The position in the text of this node's children."""
        return len(self.seq.tokens) + self.depth

    @property
    def next_noise(self) -> SamplingNoise:
        """The noise with which the target will sample the token after this node."""
        sampling = self.seq.sampling
        return SamplingNoise(sampling.temperature, sampling.seed, self.next_position)

    @property
    def can_expand(self) -> bool:
        """Whether a child could be of use. A reply's last token always comes from the target."""
        return self.depth + 1 < self.seq.remaining

    @property
    def branch(self) -> tuple[int, ...]:
        """The draft tokens from the root down to this node."""
        return (*self.parent.branch, self.token) if self.parent else ()

    def text(self) -> list[int]:
        """Return the sequence's tokens, followed by the branch down to this node."""
        return [*self.parent.text(), self.token] if self.parent else self.seq.tokens

    def child(self, token: int, prob: float, source: str) -> "Node":
        """Make a child that belongs to no tree yet. `Tree.add` is the way to grow one."""
        context = (*self.context[1 - CONTEXT :], token)
        return Node(self.seq, context, self, self.depth + 1, self.weight * prob, source)


class Tree:
    """A policy grows it with `add`. Then `keep` chooses the nodes that the target will verify."""

    def __init__(self, seq: SequenceState) -> None:
        self.seq = seq
        self.root = Node(seq, tuple(seq.tokens[-CONTEXT:]))
        self.root_proposals: dict[str, Mapping[int, float]] = {}  # by the proposer's name
        self.rows = [self.root]  # the nodes in the forward pass, parents first
        self.parents = [-1]  # each row's parent row
        self._nodes: dict[tuple[Node | None, int], Node] = {}  # by parent and token
        self._row_of: dict[tuple[int, int], int] = {}  # by parent row and token

    @property
    def nodes(self) -> list[Node]:
        """Every node below the root, in the order in which they were added."""
        return list(self._nodes.values())

    def add(self, parent: Node, token: int, prob: float, source: str) -> Node:
        """Add a child and return it, or return the child with this token that is already there."""
        if (parent, token) not in self._nodes:
            self._nodes[parent, token] = parent.child(token, prob, source)
        return self._nodes[parent, token]

    def child(self, parent: Node, token: int) -> Node | None:
        return self._nodes.get((parent, token))

    def prune_to(self, nodes: list[Node]) -> None:
        """Drop all nodes but these, which must include their ancestors."""
        self._nodes = {(node.parent, node.token): node for node in nodes}

    def keep(self, nodes: list[Node]) -> None:
        """Lay these nodes out as rows of the pass, depth first.

        The likeliest branch comes first, so an accepted path seldom has to move in the KV cache.
        """
        children: dict[Node | None, list[Node]] = {}
        for node in sorted(nodes, key=lambda node: node.weight):
            children.setdefault(node.parent, []).append(node)
        stack = [(0, node) for node in children.get(self.root, [])]
        while stack:
            parent_row, node = stack.pop()
            row = len(self.rows)
            self._row_of[parent_row, node.token] = row
            self.rows.append(node)
            self.parents.append(parent_row)
            stack += [(row, child) for child in children.get(node, [])]

    def reject_all(self) -> None:
        """Make verification end at the root. The rows stay in the pass."""
        self._row_of.clear()

    def child_row(self, row: int, token: int) -> int | None:
        return self._row_of.get((row, token))
