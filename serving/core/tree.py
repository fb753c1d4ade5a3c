"""A draft: a tree of tokens that may follow a job's newest one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from serving.core.sequence import SequenceState

if TYPE_CHECKING:
    from serving.spec_decode.calibration import Candidate

CONTEXT = 32  # the most tokens that a source may look back from a node


@dataclass(frozen=True)
class Draws:
    """Children that were sampled, in order, and the distribution that they came from."""

    probs: dict[int, float]
    tokens: list[int]


@dataclass(eq=False, slots=True)
class Node:
    seq: SequenceState
    context: tuple[int, ...]  # the text up to and including this node's token
    parent: "Node | None" = None
    depth: int = 0
    weight: float = 1.0  # the estimated chance that verification gets here
    source: str = ""
    doubt: float = 1.0  # of the next token, as the sources asked so far leave it
    candidates: "list[Candidate]" = field(default_factory=list)
    draws: Draws | None = None

    @property
    def token(self) -> int:
        return self.context[-1]

    @property
    def next_position(self) -> int:
        return len(self.seq.tokens) + self.depth

    @property
    def branch(self) -> tuple[int, ...]:
        """The drafted tokens down to this node."""
        return (*self.parent.branch, self.token) if self.parent else ()

    def text(self) -> list[int]:
        """The job's tokens, then the branch down to this node."""
        return [*self.parent.text(), self.token] if self.parent else self.seq.tokens

    def child(self, token: int, prob: float, source: str) -> "Node":
        context = (*self.context[1 - CONTEXT :], token)
        return Node(self.seq, context, self, self.depth + 1, self.weight * prob, source)


class Tree:
    def __init__(self, seq: SequenceState) -> None:
        self.seq = seq
        self.root = Node(seq, tuple(seq.tokens[-CONTEXT:]))
        self.grown = [self.root]  # every node considered, parents first
        self.rows = [self.root]  # those that the target will score, parents first
        self.parents = [-1]  # each row's parent row
        self.guesses: dict[str, Mapping[int, float]] = {}  # each source's, after the root
        self._children: dict[tuple[int, int], int] = {}

    def keep(self, nodes: list[Node]) -> None:
        """Sets the rows. Heavier branches come first, so an accepted path seldom has to move."""
        children: dict[Node | None, list[Node]] = {}
        for node in sorted(nodes, key=lambda node: node.weight):
            children.setdefault(node.parent, []).append(node)
        stack = [(0, node) for node in children.get(self.root, [])]
        while stack:
            parent, node = stack.pop()
            row = self._children[parent, node.token] = len(self.rows)
            self.rows.append(node)
            self.parents.append(parent)
            stack += [(row, child) for child in children.get(node, [])]

    def disown(self) -> None:
        """The rows stay in the pass, but verification ends at the root."""
        self._children.clear()

    def child_row(self, row: int, token: int) -> int | None:
        return self._children.get((row, token))
