"""A draft: a tree of tokens that may follow a sequence's newest token, which is the root."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from serving.core.noise import SamplingNoise
from serving.core.sequence import SequenceState

CONTEXT = 32  # the most tokens that a proposer may look back from a node

Branch = tuple[int, ...]  # the draft tokens from the root down to a node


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
    def branch(self) -> Branch:
        return (*self.parent.branch, self.token) if self.parent else ()

    def text(self) -> list[int]:
        """Return the sequence's tokens, followed by the branch down to this node."""
        return [*self.parent.text(), self.token] if self.parent else self.seq.tokens

    def child(self, token: int, prob: float, source: str) -> "Node":
        """Make a child that belongs to no tree yet. `Tree.add` is the way to grow one."""
        context = (*self.context[1 - CONTEXT :], token)
        return Node(self.seq, context, self, self.depth + 1, self.weight * prob, source)


class NodeStore(Protocol):
    """Holds trees that were grown outside Python. Implemented in serving/spec_decode/native/."""

    def rows(self, tree: int) -> list[Node]:
        """Return the nodes of a tree's rows after the first."""

    def nodes(self, tree: int) -> list[Node]: ...

    def root_proposals(self, tree: int) -> dict[str, Mapping[int, float]]: ...


class Tree:
    """A policy grows it with `add`. Then `keep` chooses the nodes that the target will verify.

    Those are the tree's rows in the forward pass, with the root first and parents before children.
    The engine reads them from the flat lists `tokens`, `parents` and `sources`.
    """

    def __init__(self, seq: SequenceState) -> None:
        self.seq = seq
        self.root = Node(seq, tuple(seq.tokens[-CONTEXT:]))
        self.tokens = seq.tokens[-1:]
        self.parents = [-1]  # each row's parent row
        self.sources = [""]  # the proposer that is credited with each row
        self._rejected = False
        # Each of these is made when it is first read, from the store if there is one.
        self._rows: list[Node] | None = None
        self._nodes: dict[tuple[Node | None, int], Node] | None = None  # by parent and token
        self._root_proposals: dict[str, Mapping[int, float]] | None = None
        self._store: NodeStore | None = None
        self._number = 0  # in the store

    @property
    def rows(self) -> list[Node]:
        """The node of each row."""
        if self._rows is None:
            self._rows = [self.root, *(self._store.rows(self._number) if self._store else ())]
        return self._rows

    @property
    def nodes(self) -> list[Node]:
        """Every node below the root, in the order in which they were added."""
        return list(self._edges().values())

    @property
    def root_proposals(self) -> dict[str, Mapping[int, float]]:
        """What each proposer expects after the root, by its name."""
        if self._root_proposals is None:
            self._root_proposals = self._store.root_proposals(self._number) if self._store else {}
        return self._root_proposals

    @root_proposals.setter
    def root_proposals(self, proposals: dict[str, Mapping[int, float]]) -> None:
        self._root_proposals = proposals

    def add(self, parent: Node, token: int, prob: float, source: str) -> Node:
        """Add a child and return it, or return the child with this token that is already there."""
        edges = self._edges()
        if (parent, token) not in edges:
            edges[parent, token] = parent.child(token, prob, source)
        return edges[parent, token]

    def child(self, parent: Node, token: int) -> Node | None:
        return self._edges().get((parent, token))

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
        rows = self.rows
        stack = [(0, node) for node in children.get(self.root, [])]
        while stack:
            parent_row, node = stack.pop()
            stack += [(len(rows), child) for child in children.get(node, [])]
            rows.append(node)
            self.tokens.append(node.token)
            self.parents.append(parent_row)
            self.sources.append(node.source)

    def read_from(self, store: NodeStore, number: int) -> None:
        """Become a view of one of a store's trees, in place of being grown with `add`."""
        self._store = store
        self._number = number

    def set_rows(self, tokens: list[int], parents: list[int], sources: list[str]) -> None:
        """Take the rows that its store has laid out, in place of `keep`."""
        self.tokens = tokens
        self.parents = parents
        self.sources = sources
        self._rows = None

    def reject_all(self) -> None:
        """Make verification end at the root. The rows stay in the pass."""
        self._rejected = True

    def child_row(self, row: int, token: int) -> int | None:
        if not self._rejected:
            for child in range(row + 1, len(self.tokens)):
                if self.tokens[child] == token and self.parents[child] == row:
                    return child
        return None

    def _edges(self) -> dict[tuple[Node | None, int], Node]:
        if self._nodes is None:
            stored = self._store.nodes(self._number) if self._store else []
            self._nodes = {(node.parent, node.token): node for node in stored}
        return self._nodes
