"""Assigns KV cache slots to the tree nodes that a drafter network runs in one step."""

from collections.abc import Sequence

from serving.core.batch import Segment
from serving.core.sequence import SequenceState
from serving.core.tree import Branch, Node


class DraftLayout:
    """The nodes of one sequence that have slots, in the terms of a `Segment`."""

    def __init__(self, pages: Sequence[int], trunk: int) -> None:
        """The root is the last of the `trunk` tokens."""
        self.pages = pages
        self.trunk = trunk
        self.indices: dict[Branch, int] = {(): trunk - 1}
        self.parents: list[int] = []

    def add(self, branch: Branch) -> None:
        """Give the next slot to a node whose parent has one."""
        self.indices[branch] = self.trunk + len(self.parents)
        self.parents.append(self.indices[branch[:-1]])

    def segment(self, count: int, first: int = 0) -> Segment:
        """Describe a pass over the last `count` slots, which may start within the trunk."""
        start = self.trunk + len(self.parents) - count
        return Segment(self.pages, start, count, self.trunk, self.parents, first)


class DraftSlots:
    def __init__(self, capacity: int, first: int = 0) -> None:
        """A sequence has `capacity` slots after its root's, and attends from index `first` on."""
        self._capacity = capacity
        self._first = first
        self._drafts: dict[SequenceState, DraftLayout] = {}

    def open(self, seq: SequenceState, pages: Sequence[int], trunk: int) -> None:
        """Start a step for a sequence whose root is the last of `trunk` cached tokens."""
        self._drafts[seq] = DraftLayout(pages, trunk)

    def release(self, seq: SequenceState) -> None:
        self._drafts.pop(seq, None)

    def place(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Segment]]:
        """Give a slot to each node whose parent has one, while there is room.

        Return those nodes, and the segments of a pass that runs them in that order.
        """
        by_seq: dict[SequenceState, list[Node]] = {}
        for node in nodes:
            draft = self._drafts.get(node.seq)
            branch = node.branch
            if draft and branch[:-1] in draft.indices and len(draft.parents) < self._capacity:
                draft.add(branch)
                by_seq.setdefault(node.seq, []).append(node)
        segments = [self._drafts[seq].segment(len(own), self._first) for seq, own in by_seq.items()]
        return [node for own in by_seq.values() for node in own], segments
